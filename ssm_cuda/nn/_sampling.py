"""Choosing the next token from logits `(batch, vocabulary)`."""

import math

import torch
from torch import Tensor

from .._core.checks import Checker
from ._cache import at_least_float32


def check_sampling(
    check: Checker, top_k: int, top_p: float, min_p: float, temperature: float
) -> None:
    check.integer("top_k", top_k)
    limits = [("top_p", top_p, 1), ("min_p", min_p, 1), ("temperature", temperature, math.inf)]
    for name, value, most in limits:
        check.number(name, value)
        if not 0 <= value <= most:
            raise check.invalid(f"{name} must be from 0 to {most}, got {value}")


def penalized(logits: Tensor, seen: Tensor, penalty: float) -> Tensor:
    """Moves the logits of the tokens that `seen` marks down by the factor `penalty`."""
    lowered = torch.where(logits < 0, logits * penalty, logits / penalty)
    return torch.where(seen, lowered, logits)


def outside_top_p(logits: Tensor, top_p: float) -> Tensor:
    """Marks all but the fewest tokens whose probabilities add up to `top_p`."""
    probabilities, order = logits.softmax(-1).sort(descending=True)
    before = probabilities.cumsum(-1) - probabilities
    return torch.empty_like(order, dtype=torch.bool).scatter_(-1, order, before >= top_p)


def sample(
    logits: Tensor, top_k: int = 1, top_p: float = 0.0, min_p: float = 0.0, temperature: float = 1.0
) -> Tensor:
    """Draws a token for each row. The options are those of `MambaLMHeadModel.generate`."""
    check_sampling(Checker("sample"), top_k, top_p, min_p, temperature)
    if top_k == 1 or temperature == 0:
        return logits.argmax(-1)
    tokens = None
    if top_k > 0:
        logits, tokens = logits.topk(min(top_k, logits.shape[-1]))
    logits = logits.to(at_least_float32(logits.dtype))
    # With the largest logit at zero, a small temperature cannot overflow.
    logits = (logits - logits.amax(-1, keepdim=True)) / temperature
    if 0 < top_p < 1:
        logits = logits.masked_fill(outside_top_p(logits, top_p), -math.inf)
    if min_p > 0:
        logits = logits.masked_fill(logits < math.log(min_p), -math.inf)
    chosen = torch.multinomial(logits.softmax(-1), 1)
    return (chosen if tokens is None else tokens.gather(-1, chosen)).squeeze(-1)


class TokenChooser:
    """Chooses each row's next token, and never waits for the device.

    Args:
        sampling: The options of `sample`.
        end_tokens: A row whose last new token is one of these repeats it.
    """

    def __init__(
        self, prompt: Tensor, sampling: tuple[int, float, float, float], penalty: float,
        end_tokens: Tensor | None, vocab_size: int | None,
    ) -> None:  # fmt: skip
        self._prompt, self._sampling, self._penalty = prompt, sampling, penalty
        self._end_tokens, self._vocab_size = end_tokens, vocab_size
        self._seen: Tensor | None = None
        self._is_first = True

    def is_end(self, tokens: Tensor) -> Tensor:
        assert self._end_tokens is not None
        return (tokens[..., None] == self._end_tokens.flatten()).any(-1)

    def __call__(self, logits: Tensor, tokens: Tensor) -> None:
        """Replaces `tokens` `(batch, 1)`, which the logits follow."""
        usable = logits[:, : self._vocab_size]
        if self._penalty != 1:
            if self._seen is None:
                self._seen = torch.zeros_like(logits, dtype=torch.bool)
            self._seen.scatter_(1, self._prompt.long() if self._is_first else tokens, True)
            usable = penalized(usable, self._seen[:, : self._vocab_size], self._penalty)
        chosen = sample(usable, *self._sampling)[:, None]
        if self._end_tokens is not None and not self._is_first:
            chosen = torch.where(self.is_end(tokens), tokens, chosen)
        tokens.copy_(chosen)
        self._is_first = False
