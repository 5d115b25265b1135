"""Inputs that border on unmapped memory, where any access beside them faults.

compute-sanitizer misses some of TMA's accesses, and PyTorch's allocator hides most.
"""

import contextlib
import ctypes
import types

import pytest
import torch
from support import assert_same_bits, each_dtype

from ssm_cuda import _testing
from ssm_cuda._cli import selfcheck

PAGE = 2**21
SIZE = ctypes.c_size_t


@contextlib.contextmanager
def lone_pages(count):
    """Tensors of bytes, with reserved and unmapped addresses on both sides of each."""
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name, *args):
        assert getattr(driver, name)(*args) == 0, name

    pinned = on_a_device = 1
    read_and_write, device = 3, torch.cuda.current_device()
    properties = (ctypes.c_int * 8)(pinned, 0, on_a_device, device)
    access = (ctypes.c_int * 3)(on_a_device, device, read_and_write)
    base, handle, span = SIZE(), SIZE(), SIZE((2 * count + 1) * PAGE)
    call("cuMemAddressReserve", ctypes.byref(base), span, SIZE(PAGE), SIZE(0), SIZE(0))
    starts = [base.value + (2 * i + 1) * PAGE for i in range(count)]
    for start in starts:
        call("cuMemCreate", ctypes.byref(handle), SIZE(PAGE), properties, SIZE(0))
        call("cuMemMap", SIZE(start), SIZE(PAGE), SIZE(0), handle, SIZE(0))
        call("cuMemRelease", handle)
        call("cuMemSetAccess", SIZE(start), SIZE(PAGE), access, SIZE(1))
    layout = {"shape": (PAGE,), "typestr": "|u1", "version": 2}
    yield [
        torch.as_tensor(
            types.SimpleNamespace(__cuda_array_interface__=layout | {"data": (start, False)}),
            device="cuda",
        )
        for start in starts
    ]
    torch.cuda.synchronize()
    for start in starts:
        call("cuMemUnmap", SIZE(start), SIZE(PAGE))
    call("cuMemAddressFree", base, span)


def moved_to(page, tensor, at_end):
    tensor = tensor.clone()
    memory = page[PAGE - tensor.nbytes :] if at_end else page[: tensor.nbytes]
    return memory.view(tensor.dtype).as_strided(tensor.shape, tensor.stride()).copy_(tensor)


def results_of(operator, args):
    if "state" in args:
        y = operator(**args)
        pools = {name: args[name] for name in args.keys() & _testing.POOLS}
        return pools | ({} if y is None else {"y": y})
    return _testing.differentiate(operator, args)[0]


@each_dtype
@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("entry", selfcheck._OPERATORS, ids=lambda entry: entry[0].__name__)
def test_nothing_beside_an_input_is_touched(cuda, entry, dtype, at_end):
    operator, _, calls = entry
    for args in calls(dtype, cuda).values():
        tensors = {name: v for name, v in args.items() if torch.is_tensor(v)}
        with lone_pages(len(tensors)) as pages:
            fenced = {
                name: moved_to(page, tensor, at_end)
                for page, (name, tensor) in zip(pages, tensors.items(), strict=True)
            }
            assert_same_bits(results_of(operator, args | fenced), results_of(operator, args))
