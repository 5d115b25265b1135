"""Checks of what only Python can see: an argument's class, layout, device and storage.

The shapes and types that an operator takes are checked in csrc/params alone. The shape checks here
are for layers and for functions that have no operator. All of these can be traced.
"""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from . import check_only
from .dtypes import ALL_FLOATS

_NUMBERS = (int, float, torch.SymFloat, Real)


def _type_name(dtype: object) -> str:
    return repr(dtype).removeprefix("torch.")


def _listed(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} or {names[-1]}" if names[:-1] else names[0]


def _is_freed(tensor: Tensor) -> bool:
    has_storage = check_only.has_address(tensor)
    return has_storage and tensor.untyped_storage().nbytes() == 0 and tensor.numel() > 0


class Checker:
    """The checks of one call. Each accepts None for a tensor, except `required`."""

    def __init__(self, operator: str, x_name: str = "x") -> None:
        self.operator = operator
        self.x_name = x_name  # This input decides the call's device.

    def invalid(self, message: str) -> ValueError:
        return ValueError(f"{self.operator}: {message}")

    def _mistyped(self, name: str, expected: str, got: str) -> TypeError:
        return TypeError(f"{self.operator}: {name} must be {expected}, got {got}")

    def required(self, **tensors: Any) -> None:
        for name, tensor in tensors.items():
            if not isinstance(tensor, Tensor):
                raise self._mistyped(name, "a tensor", type(tensor).__name__)

    def flags(self, **flags: Any) -> None:
        for name, flag in flags.items():
            if not isinstance(flag, int):
                raise self._mistyped(name, "a bool", type(flag).__name__)

    def integer(self, name: str, value: Any, any_size: bool = False) -> None:
        if not isinstance(value, (int, torch.SymInt)):
            raise self._mistyped(name, "an int", type(value).__name__)
        # In compiled code a comparison would constrain a symbolic size.
        is_plain = not torch.compiler.is_compiling() and isinstance(value, int)
        if is_plain and not any_size and not -(2**63) <= value < 2**63:
            raise self.invalid(f"{name} must fit in 64 bits, got {value}")

    def number(self, name: str, value: Any) -> None:
        if not isinstance(value, _NUMBERS):
            raise self._mistyped(name, "a number", type(value).__name__)

    def mode(self, name: str, value: Any, modes: Sequence[str]) -> int:
        """The number that the operator takes for a mode's name, in any letter case."""
        if not isinstance(value, str):
            raise self._mistyped(name, "a str", type(value).__name__)
        if value.lower() not in modes:
            listed = _listed([f'"{mode}"' for mode in modes])
            raise self.invalid(f"{name} must be {listed}, got {value!r}")
        return modes.index(value.lower())

    def dtype(self, name: str, dtype: Any, allowed: tuple[torch.dtype, ...]) -> None:
        if dtype is not None and dtype not in allowed:
            listed = _listed([_type_name(each) for each in allowed])
            raise self._mistyped(name, listed, _type_name(dtype))

    def dense(self, **tensors: Any) -> None:
        """They are strided tensors with memory.

        Sharding and offloading free a parameter's storage between its uses, and keep its shape.
        torch's own operators would crash on it.
        """
        for name, tensor in tensors.items():
            if tensor is None:
                continue
            if not isinstance(tensor, Tensor):
                raise self._mistyped(name, "a tensor or None", type(tensor).__name__)
            if tensor.layout != torch.strided or tensor.is_nested:
                kind = "nested" if tensor.is_nested else _type_name(tensor.layout)
                raise self._mistyped(name, "a dense tensor", kind)
            if not torch.compiler.is_compiling() and _is_freed(tensor):
                raise self.invalid(f"{name} must have memory, got a tensor whose storage is empty")

    def on_device_of(self, x: Tensor, name: str, tensor: Tensor | None) -> None:
        if tensor is not None and tensor.device != x.device:
            like = f"{x.device} like {self.x_name}"
            raise self.invalid(f"{name} must be on {like}, got {tensor.device}")

    def tensors(self, x: Tensor, dtypes: tuple[torch.dtype, ...] | None, /, **tensors: Any) -> None:
        """They are dense, on the device of x, and have one of these types if any are given."""
        self.dense(**tensors)
        for name, tensor in tensors.items():
            self.on_device_of(x, name, tensor)
            if tensor is not None and dtypes is not None:
                self.dtype(name, tensor.dtype, dtypes)

    def floating(self, x: Tensor, **others: Any) -> None:
        self.tensors(x, ALL_FLOATS, **{self.x_name: x}, **others)

    def rank(self, name: str, tensor: Tensor, axes: str, rank: int) -> None:
        if tensor.dim() != rank:
            raise self.invalid(f"{name} must have shape {axes}, got {tuple(tensor.shape)}")

    def shape(self, name: str, tensor: Tensor | None, axes: str, *sizes: int) -> None:
        if tensor is not None and (tensor.dim() != len(sizes) or tensor.shape != sizes):
            got = tuple(tensor.shape)
            raise self.invalid(f"{name} must have shape {axes} = {sizes}, got {got}")

    def resolved(self, name: str, tensor: Tensor) -> None:
        """For a tensor that is written. Dynamo cannot ask, and leaves this to the operator."""
        if not torch.compiler.is_dynamo_compiling() and (tensor.is_conj() or tensor.is_neg()):
            raise self.invalid(f"{name} is written, so it must not be a lazy conjugate or negation")

    def writable(self, name: str, tensor: Tensor) -> None:
        self.resolved(name, tensor)
        check_only.run("written", self.operator, True, (name,), tensor)

    def limits(self, name: str, value: Any) -> None:
        if not isinstance(value, tuple | list) or not all(isinstance(v, _NUMBERS) for v in value):
            raise self._mistyped(name, "two numbers (min, max)", repr(value))

    def dt_limit(self, limit: Any) -> None:
        self.limits("dt_limit", limit)
        check_only.run("rows", self.operator, True, ("batch", "length", "dt_limit"), 0, 0, limit)

    def rows(self, x: Tensor, length: int | None = None, **tensors: Tensor | None) -> None:
        """Checks how the rows of `x` `(batch, length, ...)` are packed, and which slots they use.

        `tensors` are among seq_idx, cu_seqlens, state and the slot arguments of a prefill. Their
        values are read where that needs no synchronisation.
        """
        self.tensors(x, None, **tensors)
        sizes = x.shape[0], x.shape[1] if length is None else length
        if torch.jit.is_tracing():  # Sizes are then tensors.
            sizes = int(sizes[0]), int(sizes[1])
        names = ("batch", "length", *tensors)
        check_only.run("rows", self.operator, True, names, *sizes, *tensors.values())

    def agreeing_offsets(self, x: Tensor, seq_idx: Tensor, cu_seqlens: Tensor) -> Tensor:
        """Offsets that may stand for `seq_idx` too, which must have the same boundaries.

        `x` is `(batch, length, ...)`. Where the values cannot be read, offsets that disagree come
        back as bad ones, which give NaN.
        """
        self.rows(x, cu_seqlens=cu_seqlens)
        self.rows(x, seq_idx=seq_idx)
        steps = torch.arange(x.shape[1], device=cu_seqlens.device)
        labels = torch.searchsorted(cu_seqlens.contiguous(), steps, right=True)
        differ = (labels.diff() != 0) != (seq_idx[0].diff() != 0)
        disagree = (differ & (steps[1:] < cu_seqlens[-1])).any()
        if cu_seqlens.is_cpu and not torch.compiler.is_compiling() and disagree:
            raise self.invalid("seq_idx and cu_seqlens must mark the same boundaries")
        return cu_seqlens + disagree
