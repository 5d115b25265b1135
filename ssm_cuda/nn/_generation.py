"""Generating tokens, with the arguments of mamba_ssm's `generate`."""

import dataclasses
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from .._core.checks import Checker
from .._core.dtypes import INTEGERS
from ._decoder import Decoder, may_capture
from ._sampling import TokenChooser, check_sampling

_check = Checker("generate", "input_ids")
# The host waits for a GPU that replays a graph only after so many steps, to see if all rows ended.
_STEPS_BETWEEN_WAITS = 4


@dataclasses.dataclass
class GenerationOutput:
    """The result of `generate`. As in transformers, a field's name or position also indexes it."""

    sequences: Tensor
    scores: tuple[Tensor, ...] | None

    def __getitem__(self, key: str | int) -> Any:
        return vars(self)[key] if isinstance(key, str) else (self.sequences, self.scores)[key]


class GenerationMixin:
    """Adds `generate` to a model whose `forward` is like that of `MambaLMHeadModel`."""

    def generate(
        self,
        input_ids: Tensor,
        max_length: int,
        top_k: int = 1,
        top_p: float = 0.0,
        min_p: float = 0.0,
        temperature: float = 1.0,
        return_dict_in_generate: bool = False,
        output_scores: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Continues each row of `input_ids` `(batch, length)`.

        The arguments from `repetition_penalty` on are keywords.

        Args:
            max_length: The most tokens in a row of the result, with the prompt and its padding.
            top_k: Draw from this many of the likeliest tokens, or with 0 from all. With the default
                of 1, the likeliest is always taken.
            top_p: Of those, keep the fewest whose probabilities add up to this. 0 keeps all.
            min_p: Of those, keep the ones with at least this share of the likeliest's probability.
            temperature: It divides the logits before `top_p` and `min_p`. 0 takes the likeliest.
            return_dict_in_generate: Return an object with the fields `sequences` and `scores`.
            output_scores: Fill `scores` with each step's logits, before any penalty or filter.
            repetition_penalty: A factor that lowers the logits of the tokens in the row so far.
            eos_token_id: One token or a list. A row that has drawn one repeats it, and generation
                stops when all rows have.
            teacher_outputs: `(batch, any length)`, the prompt and then tokens that are taken in
                place of the drawn ones.
            vocab_size: Use only the first so many logits, which leaves out those of padding.
            cg: Whether the steps on a GPU replay a CUDA graph. By default they do, unless the model
                has hooks or modules from packages other than torch and ssm_cuda.
            enable_timing: Print how long the call took.
            streamer: Its `put` gets the prompt and then each step's `(batch, 1)` tokens on the CPU,
                and its `end` is called last. transformers' streamers are such objects.
            attention_mask: Like `input_ids`, and zero at padding, which may be on either side.

        Returns:
            `input_ids`, followed by the new tokens.
        """
        output = decode(
            input_ids, self, max_length, top_k, top_p, min_p, temperature,
            output_scores=output_scores, **kwargs,
        )  # fmt: skip
        if not output_scores:
            output.scores = None
        return output if return_dict_in_generate else output.sequences


@torch.no_grad()
def decode(
    input_ids: Tensor,
    model: Any,
    max_length: int,
    top_k: int = 1,
    top_p: float = 0.0,
    min_p: float = 0.0,
    temperature: float = 1.0,
    repetition_penalty: float = 1.0,
    eos_token_id: int | Sequence[int] | None = None,
    teacher_outputs: Tensor | None = None,
    vocab_size: int | None = None,
    cg: bool | None = None,
    enable_timing: bool = False,
    output_scores: bool = False,
    streamer: Any = None,
    attention_mask: Tensor | None = None,
) -> GenerationOutput:
    """The work of `GenerationMixin.generate`, which describes the arguments."""
    started = time.perf_counter()
    with ExitStack() as cleanup:
        if streamer is not None:
            cleanup.callback(streamer.end)  # A reader on another thread waits for this.
        _check_arguments(input_ids, max_length, teacher_outputs, vocab_size, repetition_penalty)
        check_sampling(_check, top_k, top_p, min_p, temperature)
        prompt, is_token = _left_padded(input_ids, attention_mask)
        device = prompt.device
        end_tokens = None if eos_token_id is None else torch.as_tensor(eos_token_id, device=device)
        taught_length = 0 if teacher_outputs is None else teacher_outputs.shape[1]
        uses_graph = may_capture(model, device) if cg is None else bool(cg) and prompt.is_cuda
        sampling = top_k, top_p, min_p, temperature
        chooser = TokenChooser(prompt, sampling, repetition_penalty, end_tokens, vocab_size)
        decoder = Decoder(model, max_length, uses_graph, chooser)
        cleanup.callback(decoder.close)
        if streamer is not None:
            streamer.put(input_ids.cpu())

        pieces: list[Tensor] = []
        scores = []
        unchecked_steps = _STEPS_BETWEEN_WAITS if uses_graph and streamer is None else 1
        for position in range(prompt.shape[1], max_length):
            logits = decoder.step() if pieces else decoder.prefill(prompt, is_token)
            if output_scores:
                scores.append(logits[:, :vocab_size].clone())
            is_taught = position < taught_length
            if teacher_outputs is not None and is_taught:
                decoder.tokens.copy_(teacher_outputs[:, position, None])
            pieces.append(decoder.tokens.clone())
            if streamer is not None:
                streamer.put(pieces[-1].cpu())
            # What a teacher has after its end token need not be a token.
            is_due = is_taught or len(pieces) % unchecked_steps == 0 or position == max_length - 1
            if end_tokens is not None and is_due:
                recent = torch.cat(pieces[-unchecked_steps:], 1)
                have_ended = chooser.is_end(recent).all(0).tolist()
                if True in have_ended:
                    count = len(pieces) - len(have_ended) + have_ended.index(True) + 1
                    del pieces[count:], scores[count:]
                    break
    sequences = torch.cat([input_ids, *pieces], 1)
    if enable_timing:
        if sequences.is_cuda:
            torch.cuda.current_stream(device).synchronize()
        milliseconds = 1000 * (time.perf_counter() - started)
        print(f"generated {len(pieces)} tokens a row in {milliseconds:.0f} ms")
    return GenerationOutput(sequences, tuple(scores))


def _check_arguments(
    input_ids: Tensor,
    max_length: int,
    teacher_outputs: Tensor | None,
    vocab_size: int | None,
    repetition_penalty: float,
) -> None:
    _check.required(input_ids=input_ids)
    _check.tensors(input_ids, INTEGERS, input_ids=input_ids, teacher_outputs=teacher_outputs)
    _check.rank("input_ids", input_ids, "(batch, length)", 2)
    batch, length = input_ids.shape
    if length == 0:
        raise _check.invalid("input_ids must have at least one token in each row")
    if max_length < length:
        raise _check.invalid(f"max_length includes the prompt's {length} tokens, got {max_length}")
    if teacher_outputs is not None:
        sizes = batch, *teacher_outputs.shape[-1:]
        _check.shape("teacher_outputs", teacher_outputs, "(batch, length)", *sizes)
    if vocab_size is not None and vocab_size < 1:
        raise _check.invalid(f"vocab_size must be positive, got {vocab_size}")
    if not 0 < repetition_penalty < math.inf:
        raise _check.invalid(f"repetition_penalty must be positive, got {repetition_penalty}")


def _left_padded(input_ids: Tensor, attention_mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Returns the prompts so that all end in the last column, and a mask if any is padded.

    The padding becomes a copy of its row's last token, so that its own value never matters.
    """
    if attention_mask is None:
        return input_ids, None
    _check.tensors(input_ids, None, attention_mask=attention_mask)
    _check.shape("attention_mask", attention_mask, "(batch, length)", *input_ids.shape)
    is_token = attention_mask != 0
    if is_token.all():
        return input_ids, None
    if not is_token.any(1).all():
        raise _check.invalid("attention_mask must leave at least one token in each row")
    order = is_token.to(torch.uint8).argsort(dim=1, stable=True)
    prompt, is_token = input_ids.gather(1, order), is_token.gather(1, order)
    return torch.where(is_token, prompt, prompt[:, -1:]), is_token
