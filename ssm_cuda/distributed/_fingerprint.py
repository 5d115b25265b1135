"""A few numbers that stand for everything about a call that must be the same on every rank.

Ranks may differ in the length, the strides, the values and the types of their tensors with an axis
of time, in the values of `initial_state`, which only one of them reads, and in their backend.

Parameters may differ by rounding, because a layer computes `A` on each rank and processors do not
round alike. So their values go into a checksum that changes little when they change little.
"""

import json
import math
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core.checks import Checker
from .._core.dtypes import compute_dtype

_PARAMETERS = ("A", "D", "dt_bias", "weight", "bias")
_WITH_TIME_AXIS = ("x", "dt", "B", "C", "z", "seq_idx")
_ROUNDING = 1e-6  # The root mean square of the differences that count as rounding.
_DIRECTIONS = 4  # A difference may happen to be nearly orthogonal to one, but not to all.
_MAX_DESCRIPTION_BYTES = 4096


def _checksum(values: Tensor) -> Tensor:
    """The projections of float64 values on a few fixed pseudo-random directions."""
    positions = torch.arange(_DIRECTIONS * len(values), dtype=torch.float64, device=values.device)
    return positions.square_().cos_().view(_DIRECTIONS, len(values)) @ values


def _compressed(values: Tensor) -> Tensor:
    """Makes differences between large values relative, and every value finite."""
    return values.asinh().nan_to_num_(nan=2000, posinf=1000, neginf=-1000)


def _describe_tensor(name: str, tensor: Tensor, time_axis: int) -> str:
    sizes = [str(size) for size in tensor.shape]
    if name in _WITH_TIME_AXIS:
        sizes[time_axis] = "length"
    kind = str(tensor.dtype).removeprefix("torch.") + " " if name in _PARAMETERS else ""
    has_gradient = tensor.requires_grad and torch.is_grad_enabled()
    return f"a {kind}tensor of shape ({', '.join(sizes)})" + " with a gradient" * has_gradient


def _describe_call(operator: str, a: Any, return_final_state: bool) -> dict[str, str]:
    """All that is compared except the values of tensors, in the words of an error message."""
    arguments = a._asdict() | {"return_final_state": return_final_state}
    tensors = [value for value in arguments.values() if isinstance(value, Tensor)]
    dtype = compute_dtype(*tensors, out_dtype=arguments.pop("out_dtype", None))
    description = {"the function": operator}
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            description[name] = _describe_tensor(name, value, 1 if a.x.dim() == 4 else -1)
        elif name == "dt_limit" and value is not None:
            description[name] = str(tuple(float(limit) + 0.0 for limit in value))  # -0.0 is 0.0.
        elif name == "activation":
            description[name] = "silu" if value else "None"
        else:  # It is a flag, which may be any int, or a tensor that was left out.
            description[name] = str(None if value is None else bool(value))
    return description | {"the type of the state": str(dtype).removeprefix("torch.")}


class Fingerprint:
    """`numbers` is made on the device of the call, and nothing here but `explain` waits for it."""

    def __init__(self, check: Checker, a: Any, return_final_state: bool) -> None:
        self._description = _describe_call(check.operator, a, return_final_state)
        tensors = {name: getattr(a, name, None) for name in (*_PARAMETERS, "cu_seqlens")}
        check.dense(**tensors)
        self._values = {
            name: tensor.detach().double().flatten()
            for name, tensor in tensors.items()
            if tensor is not None
        }
        names = [name for name in _PARAMETERS if name in self._values]
        parameters = torch.cat([self._values[name] for name in names])
        # The first term lets one 16-bit value be rounded the other way.
        epsilon = max(torch.finfo(getattr(a, name).dtype).eps for name in names)
        self._tolerance = epsilon + _ROUNDING * math.sqrt(len(parameters))

        # The digest stays below 2**24, so that the sum keeps the checksum's digits.
        digest = zlib.crc32(json.dumps(self._description).encode()) / 2**8
        call_sums = _checksum(_compressed(parameters)) + digest
        offset_sums = call_sums
        if a.cu_seqlens is not None:  # The factor puts a difference of one far above the tolerance.
            offset_sums = _checksum(self._values["cu_seqlens"]) * (self._tolerance / _ROUNDING)
        self.numbers = torch.cat([call_sums, offset_sums])

    def all_match(self, gathered: Tensor) -> Tensor:
        """Whether the ranks' numbers agree. Every rank comes to the same answer."""
        lowest, highest = gathered.aminmax(dim=0)
        return (highest - lowest).max() <= self._tolerance

    def explain(self, gather: Callable[[Tensor], Tensor]) -> str:
        """Names what differs. All ranks call it, and `gather` stacks their tensors by rank."""
        text = json.dumps(self._description).encode().ljust(_MAX_DESCRIPTION_BYTES)
        texts = gather(torch.tensor(list(text), dtype=torch.uint8, device=self.numbers.device))
        first, *others = (json.loads(bytes(row)) for row in texts.tolist())
        for rank, other in enumerate(others, 1):
            for name in first:
                if first[name] != other[name]:
                    return _difference(name, first[name], other[name], rank)

        largest, message = -1.0, ""
        for name, values in self._values.items():
            gathered = gather(values)
            if gathered.numel() == 0:
                continue
            compared = gathered if name == "cu_seqlens" else _compressed(gathered)
            size, position = (compared - compared[0]).abs().flatten().max(0)
            if size > largest:
                rank, index = divmod(int(position), len(values))
                expected, got = (f"{gathered[each, index]:.12g}" for each in (0, rank))
                largest = float(size)
                message = _difference(name, f"{expected} at flat index {index}", got, rank)
        return message


def _difference(name: str, on_first: str, on_other: str, rank: int) -> str:
    got = f"{on_first} on rank 0 and {on_other} on rank {rank}"
    return f"{name} must be the same on every rank of the group, got {got}"
