"""Helpers that the tests of every operator share."""

import contextlib
import ctypes
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch.utils._pytree import tree_map

import ssm_cuda
from ssm_cuda import _testing
from support.plans import UNDER_INITCHECK

ROOT = Path(__file__).resolve().parents[2]

each_dtype = pytest.mark.parametrize(
    "dtype", list(_testing.BOUNDS), ids=lambda dtype: str(dtype).removeprefix("torch.")
)

# Which of these a kernel's refusal becomes in `torch.ops` depends on the version of torch.
OPERATOR_ERRORS = (ValueError, RuntimeError)


def error_of(entry_point, of_function=ValueError):
    """What bad input raises. `entry_point` is a function or an operator, or a name for one."""
    is_operator = isinstance(entry_point, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    return OPERATOR_ERRORS if is_operator or entry_point == "operator" else of_function


class Placement(NamedTuple):
    """Moves the arguments of a chunk scan to a device, and gives their activations a type."""

    device: str
    dtype: torch.dtype

    def __call__(self, tensors):
        if tensors is None:
            return None
        return {
            k: v.to(self.device, self.dtype if k in set("xBCzy") else v.dtype)
            if torch.is_tensor(v)
            else v
            for k, v in tensors.items()
        }


def run_python(*arguments, cwd=None, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )


_CPU_ALLOCATOR_FILLS = ctypes.c_bool.in_dll(
    ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so")),
    "FLAGS_caffe2_cpu_allocator_do_junk_fill",
)


@contextlib.contextmanager
def poisoned_allocations():
    """Fills new tensors with NaN, so that a result or workspace that was not written shows.

    torch.empty does that in deterministic mode. On the CPU the stable ABI goes past it, straight to
    the allocator, whose own filling is NaN in float32 and in every other 16-bit element.
    """
    # initcheck of compute-sanitizer would take the filling for a kernel's own writes.
    fill = not UNDER_INITCHECK
    torch.use_deterministic_algorithms(fill)
    _CPU_ALLOCATOR_FILLS.value = fill
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        _CPU_ALLOCATOR_FILLS.value = False


def public_overloads():
    names = [name.partition("::") for name in torch._C._dispatch_get_all_op_names()]
    ours = [
        name.partition(".") for space, _, name in names if space == "ssm_cuda" and name[0] != "_"
    ]
    return [getattr(getattr(torch.ops.ssm_cuda, name), kind or "default") for name, _, kind in ours]


def on_cpu(arguments):
    return {name: v.cpu() if torch.is_tensor(v) else v for name, v in arguments.items()}


def _running_on_cpu(reference, device):
    """Its many tiny kernels are slow on a GPU, and far slower under compute-sanitizer."""

    def run(**arguments):
        return tree_map(lambda result: result.to(device), reference(**on_cpu(arguments)))

    return run


def with_time_contiguous(tensor):
    """Of a tensor whose second axis is time."""
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def assert_matches_float64(scan, reference, arguments, incoming=None):
    x = _testing.input_of(arguments)
    if x.numel() < 2**20:
        reference = _running_on_cpu(reference, x.device)
    with poisoned_allocations():
        _assert_within(_testing.errors_against_float64(scan, reference, arguments, incoming))


def assert_update_matches_float64(update, arguments):
    def reference(**args):
        copies = on_cpu(args)
        y = getattr(ssm_cuda.reference, update.__name__)(**copies)
        for name in args.keys() & _testing.POOLS:
            args[name].copy_(copies[name])
        return y if y is None else y.to(args["state"].device)

    with poisoned_allocations():
        _assert_within(_testing.update_errors(update, reference, arguments))


def _assert_within(errors):
    beyond = {name: pair for name, pair in errors.items() if not pair[0] <= pair[1]}
    assert not beyond, f"(error, bound): {beyond}"


def assert_same_bits(results, expected):
    assert results.keys() == expected.keys()
    assert [name for name in results if not torch.equal(results[name], expected[name])] == []


def assert_close_in_float32(result, expected):
    """A GPU's tensor cores are held to the float32 bound, and the CPU value by value."""
    if result.is_cuda:
        error = _testing.relative_error(result, expected)
        assert error <= _testing.BOUNDS[torch.float32][0], error
    else:
        torch.testing.assert_close(result, expected)


def swap_inner_axes(tensor):
    return tensor.mT.contiguous().mT


def _inside(tensor, lead, trail):
    """A view into wider rows, whose other elements are NaN or an impossible index."""
    filler = torch.nan if _testing.is_floating(tensor) else -(2**30)
    rows = tensor.new_full((*tensor.shape[:-1], lead + tensor.shape[-1] + trail), filler)
    return rows[..., lead : lead + tensor.shape[-1]].copy_(tensor)


def _every_other(tensor):
    return _inside(tensor[..., None], 0, 1)[..., 0]


def _on_swapped(layout):
    return lambda t: layout(t.mT).mT if t.dim() > 1 else layout(t)


# The same values in another place.
LAYOUTS = {
    "contiguous": lambda t: t,
    "swapped": _on_swapped(lambda t: t.contiguous()),
    "padded": lambda t: _inside(t, 8, 8 + -t.shape[-1] % 8),
    "swapped and padded": _on_swapped(lambda t: _inside(t, 8, 8 + -t.shape[-1] % 8)),
    "unaligned": lambda t: _inside(t, 1, 2),
    "swapped and unaligned": _on_swapped(lambda t: _inside(t, 1, 2)),
    "no unit stride": _every_other,
    "first axis inside": lambda t: t.movedim(0, -1).contiguous().movedim(-1, 0),
}


def seq_idx_of(length, starts, device):
    """One row, whose value changes at each of `starts`. Values come back, and some are negative."""
    steps = torch.arange(length, device=device)
    return sum(((steps >= start).int() for start in starts), torch.zeros_like(steps)) % 3 - 1


def in_layout(arguments, layout, names=None):
    """Moves the named tensors, or all of them."""
    chosen = [
        k
        for k, v in arguments.items()
        if torch.is_tensor(v) and v.dim() and k in (names or arguments)
    ]
    return arguments | {name: LAYOUTS[layout](arguments[name]) for name in chosen}
