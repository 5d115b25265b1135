"""A CPU kernel maps the pages of a large, new result at once. It must take no others."""

import ctypes
import mmap
import sys

import pytest
import torch

from ssm_cuda import _testing

pytestmark = [pytest.mark.sanitize, pytest.mark.skipif(sys.platform != "linux", reason="mincore")]
PAGE_FLOATS = mmap.PAGESIZE // 4
ROWS, WIDTH = 300, PAGE_FLOATS


def unmapped_rows(floats):
    memory = mmap.mmap(-1, 4 * ROWS * floats, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.float32).view(ROWS, floats)


def mapped_pages(tensor):
    flags = torch.zeros(tensor.numel() // PAGE_FLOATS, dtype=torch.uint8)
    start, to = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_void_p(flags.data_ptr())
    assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(tensor.nbytes), to) == 0
    return (flags & 1).bool()


def write_gradient(rows, time_contiguous):
    """Fills `rows` with the gradient of a convolution's input, and checks it."""
    into = rows[None] if time_contiguous else rows.T[None]
    a = _testing.causal_conv1d_arguments(*into.shape)
    args = [a["x"], a["weight"], a["bias"], 1, None, None, None, False, a["x"], None, 1]
    backward = torch.ops.ssm_cuda._causal_conv1d_backward
    backward.into(*args, 1, [into])
    torch.testing.assert_close(into, backward.default(*args)[0])


@pytest.mark.parametrize("time_contiguous", [False, True])
def test_pages_between_rows_stay_unmapped(time_contiguous):
    whole = unmapped_rows(2 * WIDTH)
    write_gradient(whole[:, :WIDTH], time_contiguous)
    assert mapped_pages(whole).tolist() == [True, False] * ROWS


@pytest.mark.parametrize("time_contiguous", [False, True])
def test_bytes_between_rows_are_kept(time_contiguous):
    whole = unmapped_rows(WIDTH)
    whole[: ROWS // 2] = 7  # The last page stays unmapped, so the result counts as new.
    write_gradient(whole[:-1, 3:-5], time_contiguous)
    assert not mapped_pages(whole)[-1]
    between = torch.cat([whole[:, :3], whole[:, -5:]], 1)
    assert (between[: ROWS // 2] == 7).all() and (between[ROWS // 2 :] == 0).all()
