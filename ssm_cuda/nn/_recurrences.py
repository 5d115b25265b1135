"""Each model's recurrence, as a layer sees it.

Activations have time on their second axis, for Mamba-1 too. `inputs` are a scan's arguments from
`x` to `dt_softplus`, and `states` are the recurrence's part of a cache, which is its end.
"""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from .. import distributed
from .._ops import mixer
from .._ops.chunk_scan import chunk_scan
from .._ops.mamba3 import mamba3_scan, mamba3_update
from .._ops.scan_updates import chunk_scan_update, selective_scan_update
from .._ops.selective_scan import selective_scan
from .._ops.state_update import state_update
from ._cache import StateShape


class Recurrence(Protocol):
    state_count: int

    def state_shapes(self, *sizes: int) -> Sequence[StateShape]:
        """From the sizes that a layer of this model has."""

    def scan(
        self, states: Sequence[Tensor] | None, inputs: Sequence[Any], **options: Any
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """Returns y and the final states. It has a derivative, and None stands for zero states.

        With a `group` among the options, its ranks share the sequence.
        """

    def scan_over_ranks(self, inputs: Sequence[Any], **options: Any) -> Tensor:
        """Only y, from zero states, for a sequence that the ranks of a group share."""

    def prefill(self, states: Sequence[Tensor], inputs: Sequence[Any], **options: Any) -> Tensor:
        """The scan in place on pools."""

    def step(self, states: Sequence[Tensor], inputs: Sequence[Any], **options: Any) -> Tensor:
        """A few tokens in place on pools."""


class FusedRecurrence(Recurrence, Protocol):
    fused: mixer.FusedMixer


def _time_last(inputs: Sequence[Any]) -> tuple[Any, ...]:
    """Views in the selective scan's order of axes."""
    x, dt, A, B, C, D, z, *others = inputs
    return x.mT, dt.mT, A, B.mT, C.mT, D, z if z is None else z.mT, *others


class SelectiveRecurrence:
    """The recurrence of Mamba-1."""

    fused, state_count = mixer.MAMBA, 1

    def state_shapes(self, *sizes: int) -> Sequence[StateShape]:
        return [StateShape("ssm_state", "dim, N", sizes)]

    def scan(
        self, states: Sequence[Tensor] | None, inputs: Sequence[Any], **options: Any
    ) -> tuple[Tensor, Sequence[Tensor]]:
        options["initial_state"] = None if states is None else states[0]
        scan: Any = distributed.selective_scan if "group" in options else selective_scan
        y, final_state = scan(*_time_last(inputs), **options, return_final_state=True)
        return y.mT, [final_state]

    def scan_over_ranks(self, inputs: Sequence[Any], **options: Any) -> Tensor:
        return distributed.selective_scan(*_time_last(inputs), **options).mT

    def prefill(self, states: Sequence[Tensor], inputs: Sequence[Any], **options: Any) -> Tensor:
        return selective_scan_update(states[0], *_time_last(inputs), **options).mT

    def step(self, states: Sequence[Tensor], inputs: Sequence[Any], **options: Any) -> Tensor:
        return state_update(states[0], *inputs, **options)


class ChunkRecurrence:
    """The recurrence of Mamba-2."""

    fused, state_count = mixer.MAMBA2, 1

    def state_shapes(self, *sizes: int) -> Sequence[StateShape]:
        return [StateShape("ssm_state", "H, P, N", sizes)]

    def scan(
        self, states: Sequence[Tensor] | None, inputs: Sequence[Any], **options: Any
    ) -> tuple[Tensor, Sequence[Tensor]]:
        options["initial_state"] = None if states is None else states[0]
        scan: Any = distributed.chunk_scan if "group" in options else chunk_scan
        y, final_state = scan(*inputs, **options, return_final_state=True)
        return y, [final_state]

    def scan_over_ranks(self, inputs: Sequence[Any], **options: Any) -> Tensor:
        return distributed.chunk_scan(*inputs, **options)

    def prefill(self, states: Sequence[Tensor], inputs: Sequence[Any], **options: Any) -> Tensor:
        return chunk_scan_update(states[0], *inputs, **options)

    def step(self, states: Sequence[Tensor], inputs: Sequence[Any], **options: Any) -> Tensor:
        return state_update(states[0], *inputs, **options)


def _without_one_rank(states: Sequence[Any], options: dict[str, Any]) -> Sequence[Any]:
    """A cache's `k_state` always has an axis of ranks, and that of a SISO call has none."""
    phase, state, k, v = states
    return states if k is None or "x_weight" in options else (phase, state, k.squeeze(1), v)


class TrapezoidRecurrence:
    """The recurrence of Mamba-3."""

    state_count = 4

    def state_shapes(self, *sizes: int) -> Sequence[StateShape]:
        H, P, N, K, R = sizes
        return [
            StateShape("angle_state", "H, K", (H, K)),
            StateShape("ssm_state", "H, P, N", (H, P, N)),
            StateShape("k_state", "R, H, N", (R, H, N)),
            StateShape("v_state", "H, P", (H, P)),
        ]

    def scan(
        self, states: Sequence[Tensor] | None, inputs: Sequence[Any], **options: Any
    ) -> tuple[Tensor, Sequence[Tensor]]:
        if states is None:
            return mamba3_scan(*inputs, **options), ()
        phase, state, k, v = _without_one_rank(states, options)
        y, phase, state, k, v = mamba3_scan(
            *inputs, **options, initial_phase=phase, initial_state=state, initial_B=k, initial_x=v,
            return_final_state=True,
        )  # fmt: skip
        return y, [phase, state, k if "x_weight" in options else k.unsqueeze(1), v]

    def scan_over_ranks(self, inputs: Sequence[Any], **options: Any) -> Tensor:
        raise NotImplementedError("Mamba-3 has no scan over ranks")

    def prefill(self, states: Sequence[Tensor], inputs: Sequence[Any], **options: Any) -> Tensor:
        return mamba3_update(*_without_one_rank(states, options), *inputs, **options)

    step = prefill
