"""What the Python sides of the in-place operators share.

`a` is an operator's arguments as a named tuple, which begins with the state and `x`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from . import _backends, _library
from ._checks import ALL_FLOATS, INTEGERS, NATIVE_FLOATS, Checker

# Checks the arguments, and returns the length that `cu_seqlens` must reach.
Check = Callable[[Checker, Any], int]


def check_slots(check: Checker, a: Any, rows: int, tokens: int | None = None) -> None:
    has_initial_state = getattr(a, "has_initial_state", None)
    check.integer("pad_index", a.pad_index)
    check.writable("state", a.state)
    if a.state_indices is None and a.state.shape[0] < rows:
        raise check.invalid(
            f"without state_indices, state must have a slot for each of the {rows} rows, "
            f"got {a.state.shape[0]}"
        )
    check.tensors(a.x, INTEGERS, state_indices=a.state_indices, dst_indices=a.dst_indices)
    check.tensors(a.x, (torch.bool,), has_initial_state=has_initial_state)
    axes = "(batch,)" if getattr(a, "cu_seqlens", None) is None else "(sequences,)"
    check.shape("state_indices", a.state_indices, axes, rows)
    if a.dst_indices is not None and a.dst_indices.dim() == 2 and tokens is not None:
        check.shape("dst_indices", a.dst_indices, "(batch, tokens)", rows, tokens)
    else:
        check.shape("dst_indices", a.dst_indices, axes, rows)
    check.shape("has_initial_state", has_initial_state, axes, rows)


def _check_out(check: Checker, x: Tensor, out: Tensor | None) -> None:
    if out is not None:
        check.tensors(x, (x.dtype,), out=out)
        check.shape_of_x("out", out, x)
        check.writable("out", out)


def _check_routes(check: Checker, a: Any) -> None:
    """Reads the indices, where that needs neither a synchronisation nor a graph break."""
    given = a.dst_indices if a.state_indices is None else a.state_indices
    if given is None or not given.is_cpu or is_compiling():
        return
    slots = len(a.state)
    sources = range(len(given)) if a.state_indices is None else a.state_indices.tolist()
    targets = sources if a.dst_indices is None else a.dst_indices.tolist()
    uses = []
    writers: dict[int, int] = {}
    for row, (source, target) in enumerate(zip(sources, targets, strict=True)):
        if a.state_indices is not None and source == a.pad_index:
            continue
        written = target if isinstance(target, list) else [target]
        written = [slot for slot in written if slot != a.pad_index]
        for name, slot in [("state_indices", source), *(("dst_indices", s) for s in written)]:
            if not 0 <= slot < slots:
                raise check.invalid(
                    f"{name} must be pad_index or among the {slots} slots of state, "
                    f"got {slot} in row {row}"
                )
            uses.append((row, slot))
        writers |= dict.fromkeys(written, row)
    for row, slot in uses:
        if writers.get(slot, row) != row:
            raise check.invalid(
                "a slot that one row writes must be no other's, but "
                f"row {writers[slot]} writes slot {slot} and row {row} uses it"
            )


class InPlace:
    """One operator. Calling it is its Python function's whole work."""

    def __init__(
        self,
        name: str,
        arguments: Any,
        check: Check,
        for_backend: Callable[[Any], Any] | None = None,
    ) -> None:
        self.name, self.arguments = name, arguments
        self.check, self.for_backend = check, for_backend
        overloads = getattr(torch.ops.ssm_cuda, name)
        self.operator, self.into = overloads.default, getattr(overloads, "out", None)
        self.has_dt = "dt" in arguments._fields
        self.pad_place = arguments._fields.index("pad_index")
        self.positional = arguments._fields.index("dt_limit" if self.has_dt else "state_indices")
        torch.library.register_fake(self.operator)(self._output_shape)
        if self.into is not None:
            torch.library.register_fake(self.into)(self._no_output)

    def __call__(self, args: Sequence[Any], out: Tensor | None = None) -> Tensor:
        # The binding checks everything too, and changes nothing when it refuses. Checking here
        # first would cost more than the step. Whatever it refuses gets a second look below.
        native = not is_compiling() and _backends.get_backend() == "native"
        if native and self._has_plain_options(args) and not _tracks(*args, out):
            try:
                return self._run(args, out)
            except (RuntimeError, TypeError, ValueError):
                pass
        return self._check_and_run(self.arguments(*args), out)

    def _has_plain_options(self, args: Sequence[Any]) -> bool:
        """torch would turn almost anything into a bool or a number."""
        if type(args[self.pad_place]) is not int:
            return False
        if not self.has_dt:
            return True
        softplus, limit = args[self.positional - 1], args[self.positional]
        return type(softplus) is bool and (limit is None or _is_plain_limit(limit))

    def _run(self, args: Sequence[Any], out: Tensor | None) -> Tensor:
        if out is None:
            y: Tensor = self.operator(*args)
        else:
            self.into(*args, y := out)  # type: ignore[misc]  # Only then is there an `out`.
        # The stable ABI does not do it. Compiled code does.
        if not is_compiling():
            torch.autograd.graph.increment_version((args[0],) if out is None else (args[0], out))
        return y

    def _check_and_run(self, a: Any, out: Tensor | None) -> Tensor:
        check = Checker(self.name, ALL_FLOATS)
        length = self.check(check, a)
        _check_out(check, a.x, out)
        for name, value in (*zip(a._fields, a, strict=True), ("out", out)):
            if isinstance(value, Tensor) and _has_derivative(value):
                raise RuntimeError(
                    f"{self.name}: it works in place and has no derivative, but {name} requires "
                    "a gradient. Call it under torch.no_grad()."
                )
        function = _backends.replacement(self.name, a)
        if function is None:
            y: Tensor = _library.call(self._run, a, out)
            return y
        check.offsets(getattr(a, "cu_seqlens", None), length)
        _check_routes(check, a)
        a = a if self.for_backend is None else self.for_backend(a)
        keywords = {field: getattr(a, field) for field in a._fields[self.positional :]}
        if self.into is not None:
            keywords["out"] = out
        y = function(*a[: self.positional], **keywords)
        return y

    def _output_shape(self, *args: Any) -> Tensor:
        a = self.arguments(*args)
        self.check(Checker(self.name, NATIVE_FLOATS), a)
        _pin_offset(a.state)
        return torch.empty_like(a.x)

    def _no_output(self, *args: Any) -> None:
        check, count = Checker(self.name, NATIVE_FLOATS), len(self.arguments._fields)
        a, out = self.arguments(*args[:count]), args[count] if len(args) > count else None
        self.check(check, a)
        check.required(out=out)
        _check_out(check, a.x, out)
        _pin_offset(a.state)
        _pin_offset(out)


def _pin_offset(written: Any) -> None:
    """Inductor takes the offset of a view that an operator writes for zero if it is symbolic."""
    offset = written.storage_offset()
    if isinstance(offset, torch.SymInt):
        for symbol in offset.node.expr.free_symbols:
            offset.node.shape_env.evaluate_expr(symbol)


def _is_plain_limit(limit: Any) -> bool:
    plain = (float, int)
    return (
        type(limit) in (tuple, list)
        and len(limit) == 2
        and type(limit[0]) in plain
        and type(limit[1]) in plain
        and limit[0] <= limit[1]
    )


def _tracks(*args: Any) -> bool:
    """Whether autograd may be following one of them."""
    if forward_ad._current_level >= 0:
        return True
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*args)  # type: ignore[attr-defined]


def _has_derivative(tensor: Tensor) -> bool:
    if torch.is_grad_enabled() and tensor.requires_grad:
        return True
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None
