"""Running a language model on a prompt and then a token at a time, in a CUDA graph if asked."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._core.backends import get_backend
from .._core.library import has_kernels
from .._core.torch_internals import is_hooked
from ._cache import InferenceParams
from ._rings import DeferringParams

_CAPTURABLE_PACKAGES = ("ssm_cuda.", "torch.nn.")
_capture_lock = threading.Lock()  # torch allows one capture at a time.


def may_capture(model: Any, device: torch.device) -> bool:
    """Whether a replay is sure to do all that a call would.

    A replay runs no Python, so it would skip a hook, offloading, or another package's control flow.
    """
    if device.type != "cuda" or not has_kernels(device) or get_backend() != "native":
        return False
    if not isinstance(model, nn.Module):
        return False
    for module in model.modules():
        if is_hooked(module) or not type(module).forward.__module__.startswith(
            _CAPTURABLE_PACKAGES
        ):
            return False
    return all(
        type(parameter) is nn.Parameter and parameter.dtype != torch.float64
        for parameter in model.parameters()
    )


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """All calls share it, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


def run_and_capture(
    step: Callable[[], Tensor], device: torch.device
) -> tuple[Tensor, Callable[[], Tensor]]:
    """Runs a step, which also warms it up. Returns its result, and a function for further steps.

    That function returns the same tensor each time.
    """
    graph = torch.cuda.CUDAGraph()
    with _capture_lock, torch.cuda.device(device):
        stream, current = _capture_stream(device), torch.cuda.current_stream()
        stream.wait_stream(current)
        with torch.cuda.stream(stream):
            first = step()
        current.wait_stream(stream)
        first = first.clone()  # The memory of the copy belongs to the caller's stream.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            result = step()

    def replay() -> Tensor:
        with torch.cuda.device(device):
            graph.replay()
        return result

    return first, replay


class Decoder:
    """The cache and the graph of one call of `generate`.

    Nothing is kept on the model, where it would go stale when a weight is replaced or moved. All
    that changes between steps is in tensors at fixed addresses, as a graph needs.

    Args:
        choose: Takes a step's logits `(batch, vocabulary)`, and replaces `tokens` in place with the
            next ones. A graph has its work too.
    """

    def __init__(
        self,
        model: Any,
        max_length: int,
        uses_graph: bool,
        choose: Callable[[Tensor, Tensor], None],
    ) -> None:
        self._model, self._max_length, self._uses_graph = model, max_length, uses_graph
        self._choose = choose
        self._replay: Callable[[], Tensor] | None = None

    def prefill(self, prompt: Tensor, is_token: Tensor | None) -> Tensor:
        """Returns the logits after the prompt. `is_token` is false at padding, on the left."""
        batch, length = prompt.shape
        self.tokens = prompt[:, -1:].to(
            torch.int64, memory_format=torch.contiguous_format, copy=True
        )
        self._lengths = prompt.new_zeros(batch, dtype=torch.int32)
        # Between replays no other code can look at the states, or take a layer off its fused step.
        defers = self._uses_graph and may_capture(self._model, prompt.device)
        self._params = (DeferringParams if defers else InferenceParams)(self._max_length, batch)
        if self._uses_graph or is_token is not None:
            self._params.lengths_per_sample = self._lengths
        masking = {} if is_token is None else {"attention_mask": is_token}
        logits = self._advance(prompt, position_ids=None, **masking)
        self._lengths += length if is_token is None else is_token.sum(1)
        self._params.seqlen_offset = length
        return logits

    def step(self) -> Tensor:
        """Returns the logits after `tokens`. The next step may overwrite them."""
        if self._replay is not None:
            logits = self._replay()
        elif self._uses_graph:
            logits, self._replay = run_and_capture(self._step, self.tokens.device)
        else:
            logits = self._step()
        self._params.seqlen_offset += 1
        return logits

    def _step(self) -> Tensor:
        logits = self._advance(self.tokens, position_ids=self._lengths[:, None].long())
        self._lengths += 1
        if isinstance(self._params, DeferringParams):
            self._params.advance_rings()
        return logits

    def _advance(self, tokens: Tensor, **keywords: Any) -> Tensor:
        output = self._model(tokens, inference_params=self._params, num_last_tokens=1, **keywords)
        logits: Tensor = output.logits[:, -1]
        self._choose(logits, self.tokens)
        return logits

    def close(self) -> None:
        """Frees the graph, whose memory must not go while a replay is still running."""
        if self._replay is not None:
            stream = torch.cuda.current_stream(self.tokens.device)
            stream.synchronize()
            self._replay = None
