"""What every layer does with an inference cache."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn


@dataclass
class InferenceParams:
    """The states of all a model's layers. mamba_ssm's class of this name serves as well.

    While `seqlen_offset` is zero a layer starts from a zero state, and otherwise from its cached
    one. The caller advances it. Rows of the input use the cache's from `batch_size_offset` on.
    """

    max_seqlen: int
    max_batch_size: int
    seqlen_offset: int = 0
    batch_size_offset: int = 0
    key_value_memory_dict: dict[Any, Any] = field(default_factory=dict)
    lengths_per_sample: Tensor | None = None

    def reset(self, max_seqlen: int, max_batch_size: int) -> None:
        """Makes the next call the start of new sequences."""
        self.max_seqlen, self.max_batch_size, self.seqlen_offset = max_seqlen, max_batch_size, 0
        if self.lengths_per_sample is not None:
            self.lengths_per_sample.zero_()


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


class Recurrent(nn.Module):
    """A layer from `(batch, length, d_model)` to the same, whose states can be cached."""

    def __init__(self, d_model: int, layer_idx: int | None) -> None:
        super().__init__()
        self.d_model, self.layer_idx = d_model, layer_idx

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None
    ) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def _invalid(self, message: str) -> ValueError:
        return ValueError(f"{type(self).__name__}: {message}")

    def _check_input(self, x: Tensor) -> None:
        if x.dim() != 3 or x.shape[2] != self.d_model:
            expected = f"(batch, length, {self.d_model})"
            raise self._invalid(f"the input must have shape {expected}, got {tuple(x.shape)}")

    def _needs_gradient(self, *inputs: Tensor) -> bool:
        return torch.is_grad_enabled() and any(
            tensor.requires_grad for tensor in (*inputs, *self.parameters())
        )

    def _cached_states(self, params: InferenceParams, rows: int) -> list[Tensor]:
        """The states that these rows start from, as views into the cache."""
        if self.layer_idx is None:
            raise self._invalid("a layer needs a layer_idx to find its states in inference_params")
        first, cache = params.batch_size_offset, params.key_value_memory_dict
        if self.layer_idx not in cache:
            slots = max(first + rows, params.max_batch_size)
            cache[self.layer_idx] = self.allocate_inference_cache(slots, params.max_seqlen)
        slots = cache[self.layer_idx][0].shape[0]
        if not 0 <= first <= slots - rows:
            raise self._invalid(f"{rows} rows from {first} do not fit in a cache of {slots}")
        states = [state[first : first + rows] for state in cache[self.layer_idx]]
        if params.seqlen_offset == 0:
            for state in states:
                state.zero_()
        return states
