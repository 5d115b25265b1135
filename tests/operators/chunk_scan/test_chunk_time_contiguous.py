"""Hopper reads 16-bit activations in place if time is contiguous in whole 8-element vectors."""

import pytest
import torch
from support import (
    assert_matches_float64,
    assert_update_matches_float64,
    seq_idx_of,
    with_time_contiguous,
)
from support.chunk_scan import CHUNK, arguments, assert_right, scan

import ssm_cuda
from ssm_cuda import _testing

ACTIVATIONS = ("x", "z", "B", "C", "dt")


@pytest.fixture
def place(each_chunk_plan):
    return each_chunk_plan


def time_major(args, names=ACTIVATIONS):
    return args | {k: with_time_contiguous(args[k]) for k in names if args.get(k) is not None}


@pytest.mark.parametrize("length", [8, 64, 71, 72, 136, 7 * CHUNK + 8])
def test_lengths(place, length):
    assert_right(time_major(place(arguments(2, length, 4, 20, 11, 2))))


@pytest.mark.parametrize(("head_dim", "states"), [(1, 1), (64, 128), (72, 200), (9, 300), (8, 0)])
def test_state_sizes(place, head_dim, states):
    args = time_major(place(arguments(1, 136, 3, head_dim, states)))
    assert_right(args | {"D": args["x"][0, 0].clone()})


@pytest.mark.parametrize("names", ["x", "x B", "x z C", "z B C"])
@pytest.mark.parametrize("incoming", [torch.clone, with_time_contiguous])
def test_mixed_layouts(place, names, incoming):
    args = place(arguments(2, 136, 3, 24, 16))
    assert_right(time_major(args, names.split()), {"y": incoming(args["z"].flip(1))})


@pytest.mark.parametrize("start", [3, 8])
def test_nothing_around_a_slice_is_read(place, start):
    args = place(arguments(2, 72, 3, 20, 11))
    for name in ACTIVATIONS:
        shape = [size + 16 * (axis == 1) + (axis > 1) for axis, size in enumerate(args[name].shape)]
        wider = with_time_contiguous(args[name].new_full(shape, torch.nan))
        inside = wider.narrow(1, start, 72)[tuple(slice(size) for size in args[name].shape)]
        args[name] = inside.copy_(args[name])
    assert_right(args)


def test_sequences_that_start_inside_a_vector_of_8_steps(place):
    args = arguments(1, 136, 3, 8, 8) | {"seq_idx": seq_idx_of(136, [5, 70], "cpu")[None]}
    assert_right(time_major(place(args)))


@pytest.mark.parametrize(("length", "states"), [(520, 128), (523, 127)])
def test_gradients_of_many_projections(place, length, states):
    """A GPU writes those with the states contiguous, and then copies them."""
    assert_right(time_major(place(arguments(1, length, 2, 4, states))))


@pytest.mark.parametrize("chunk_size", [20, 256])
@pytest.mark.parametrize("name", ["chunk_states", "chunk_readout"])
def test_stages(place, name, chunk_size):
    args = time_major(place(getattr(_testing, f"{name}_arguments")(chunk_size, 2, 72, 3, 8, 8)))
    assert_matches_float64(getattr(ssm_cuda, name), getattr(ssm_cuda.reference, name), args)


def test_update(place):
    args = time_major(place(_testing.for_pool(arguments(2, 72, 3, 16, 8))))
    assert_update_matches_float64(ssm_cuda.chunk_scan_update, args)


def test_hopper_copies_no_activation(cuda):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper has these kernels")
    args = arguments(4, 2048, 32, 64, 128, dtype=torch.bfloat16, device=cuda)

    def peak_bytes(args):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        scan(**args)
        return torch.cuda.max_memory_allocated() - before

    assert peak_bytes(time_major(args)) < peak_bytes(args) + args["x"].nbytes / 4
