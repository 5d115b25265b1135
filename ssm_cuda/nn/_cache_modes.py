"""Where a Mamba layer's convolution and scan find the tokens before a call.

Activations are `(batch, length, ...)`. In each mode `convolve` runs our kernel with a filter's
weights, `call` gives the same from a module that must be called, and `scan` runs a recurrence.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.jit import is_tracing

from .. import distributed
from .._ops.causal_conv1d import causal_conv1d, causal_conv1d_update
from ..reference._pool import SlotMapping
from ..reference._recurrence import count_rows
from ._convolution import Called
from ._recurrences import Recurrence


def is_prefill(rows: dict[str, Any]) -> bool:
    """Whether a call has indices or offsets that only a scan's kernel takes."""
    return (
        "cu_seqlens" in rows
        or "has_initial_state" in rows
        or "checkpoint_offsets" in rows
        or "checkpoint_indices" in rows
    )


def is_step(x: Tensor, rows: dict[str, Any]) -> bool:
    """Whether a step's kernel serves a call with these indices and offsets, and not a scan's."""
    keeps_each = getattr(rows.get("dst_indices"), "ndim", None) == 2
    return (x.shape[1] == 1 or keeps_each) and not is_prefill(rows)


class NoCache:
    """There are none. `packing` has seq_idx and cu_seqlens, and may have reverse."""

    states: Sequence[Tensor] = ()

    def __init__(self, packing: dict[str, Any]) -> None:
        self.packing = packing

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return causal_conv1d(x.mT, weight, bias, "silu", **self.packing).mT

    def call(self, convolution: Called, x: Tensor) -> Tensor:
        return convolution.after(None, x, self.packing)

    def scan(self, recurrence: Recurrence, *inputs: Any, **options: Any) -> Tensor:
        return recurrence.scan(None, inputs, **options, **self.packing)[0]


class ContextParallel:
    """They are on the ranks before this one. `options` has the packing and the group."""

    states: Sequence[Tensor] = ()

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return distributed.causal_conv1d(x.mT, weight, bias, "silu", **self.options).mT

    def call(self, convolution: Called, x: Tensor) -> Tensor:
        return convolution.on_windows(None, x, distributed.causal_conv1d, self.options)

    def scan(self, recurrence: Recurrence, *inputs: Any, **options: Any) -> Tensor:
        return recurrence.scan_over_ranks(inputs, **options, **self.options)


class InPlace:
    """They are in pools, a convolution's first. `rows` has the updates' indices and offsets."""

    def __init__(self, states: Sequence[Tensor], rows: dict[str, Any]) -> None:
        self.states = states
        self.rows = {name: value for name, value in rows.items() if value is not None}

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return causal_conv1d_update(self.states[0], x.mT, weight, bias, "silu", **self.rows).mT

    def call(self, convolution: Called, x: Tensor) -> Tensor:
        get = self.rows.get
        count = count_rows(x, get("cu_seqlens"))
        mapping = SlotMapping(self.states[0], count, get("state_indices"), get("dst_indices"), -1)
        before = mapping.read(x.dtype, get("has_initial_state"))
        y = convolution.after(before, x, {"cu_seqlens": get("cu_seqlens")})
        self.convolve(x, x.new_zeros(x.shape[2], 1), None)  # Only its new state is wanted.
        return y

    def scan(self, recurrence: Recurrence, *inputs: Any, **options: Any) -> Tensor:
        update = recurrence.step if is_step(inputs[0], self.rows) else recurrence.prefill
        return update(self.states[-recurrence.state_count :], inputs, **options, **self.rows)


class OnCopies:
    """They are in states that nothing writes: the caller's, or copies of the cache's rows.

    Each of `states` is replaced by the state after the call. With a group in `options`, they come
    before and after the whole sequence that its ranks share.
    """

    def __init__(self, states: Sequence[Tensor], options: dict[str, Any]) -> None:
        self.states, self.options = list(states), options
        self._convolution: Any = distributed.causal_conv1d if "group" in options else causal_conv1d

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        before = self._remember(x)
        recent = before[..., max(before.shape[2] - weight.shape[1] + 1, 0) :]
        y: Tensor = self._convolution(
            x.mT, weight, bias, "silu", initial_state=recent, **self.options
        )
        return y.mT

    def call(self, convolution: Called, x: Tensor) -> Tensor:
        if "group" in self.options:
            return convolution.on_windows(self._remember(x), x, self._convolution, self.options)
        return convolution.after(self._remember(x), x, self.options)

    def _remember(self, x: Tensor) -> Tensor:
        """Advances the convolution's state, and returns the one before."""
        before = self.states[0]
        length, kept = x.shape[1], before.shape[2]
        # A traced graph may be run on a shorter input.
        is_plain = all(value is None for value in self.options.values()) and not is_tracing()
        if is_plain and statically_known_true(length >= kept):
            after = x[:, length - kept :].mT
        else:
            # The state holds more inputs than the convolution's own: those of a wider one.
            wider = x.new_zeros(x.shape[2], kept + 1)
            _, after = self._convolution(
                x.mT, wider, initial_state=before, **self.options, return_final_state=True
            )
        self.states[0] = after.to(before.dtype, copy=True)  # A view would keep all of x alive.
        return before

    def scan(self, recurrence: Recurrence, *inputs: Any, **options: Any) -> Tensor:
        own = slice(-recurrence.state_count, None)
        y, self.states[own] = recurrence.scan(self.states[own], inputs, **options, **self.options)
        return y


CacheMode = NoCache | ContextParallel | InPlace | OnCopies


def uncached_mode(
    states: Sequence[Tensor] | None, options: dict[str, Any], group: Any
) -> CacheMode:
    """The mode of a call that writes nothing. `states` are the caller's, if it wants any."""
    if group is not None:
        options = options | {"group": group}
    if states is not None:
        return OnCopies(states, options)
    return NoCache(options) if group is None else ContextParallel(options)
