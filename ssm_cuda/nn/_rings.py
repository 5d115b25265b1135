"""The cache of `generate`, whose large Mamba-2 states are written only now and then."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._core.batch_invariance import get_batch_invariant
from ._cache import InferenceParams

RING_ENTRIES = 16
_MAX_STATES = 256  # `deferred_update` takes no larger N.
# With a smaller state, a plain step is as fast.
MIN_STATE_BYTES = 96 * 2**20


@dataclass
class DeferringParams(InferenceParams):
    """Its states lag behind, so nothing but the layers' fused steps may read them.

    Each step must be followed by `advance_rings`.
    """

    rings: dict[Any, tuple[Tensor, Tensor, Tensor]] = field(default_factory=dict)
    positions: Tensor | None = None

    def ring_for(
        self, key: Any, state: Tensor, x: Tensor, groups: int
    ) -> tuple[Tensor, ...] | None:
        """A layer's ring, made on first use, or None if deferring its writes would not pay."""
        slots, heads, head_dim, states = state.shape
        if state.nbytes < MIN_STATE_BYTES or states > _MAX_STATES or get_batch_invariant():
            return None
        if self.positions is None:
            self.positions = x.new_zeros(x.shape[0], dtype=torch.int32)
        if key not in self.rings:
            self.rings[key] = (
                x.new_empty(slots, heads, RING_ENTRIES, head_dim),
                x.new_empty(slots, groups, RING_ENTRIES, states),
                x.new_empty(slots, heads, RING_ENTRIES, dtype=torch.float32),
            )
        return self.rings[key]

    def advance_rings(self) -> None:
        if self.positions is not None:
            self.positions.add_(1).remainder_(RING_ENTRIES)
