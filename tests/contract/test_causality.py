"""No later step changes an earlier output, whatever it holds: padding is often `torch.empty`."""

import math

import pytest
import torch
from support import assert_matches_float64, each_dtype, with_time_contiguous

import ssm_cuda
from ssm_cuda import _testing

LENGTH, CUT = 256, 230
each_filler = pytest.mark.parametrize("filler", [math.nan, math.inf, -math.inf, 1000, 60000])


def padded(args, names, axis, filler, cut=CUT):
    changed = {name: args[name].clone() for name in names}
    for tensor in changed.values():
        tensor.movedim(axis, 0)[cut:] = filler
    return args | changed


def assert_start_is_unchanged(function, args, names, axis, filler, cut=CUT):
    """The named inputs get the filler together, and one at a time."""
    clean = function(**args).narrow(axis, 0, cut)
    assert clean.isfinite().all()
    for chosen in [names, *([name] for name in names)]:
        y = function(**padded(args, chosen, axis, filler, cut))
        assert torch.equal(y.narrow(axis, 0, cut), clean), chosen


@pytest.mark.sanitize
@each_filler
def test_chunk_scan(each_chunk_plan, filler):
    for head_dim, states, cut in [(64, 128, CUT), (20, 9, 65), (72, 256, 127)]:
        args = each_chunk_plan(_testing.chunk_scan_arguments(1, LENGTH, 3, head_dim, states))
        assert_start_is_unchanged(ssm_cuda.chunk_scan, args, _testing.ACTIVATIONS, 1, filler, cut)


def test_chunk_scan_with_the_largest_value(each_chunk_plan):
    """`nan_to_num` gives it, and in float32 it would round to an infinite bfloat16."""
    args = each_chunk_plan(_testing.chunk_scan_arguments(1, 100, 3, 20, 9))
    largest = torch.finfo(args["x"].dtype).max
    assert_start_is_unchanged(ssm_cuda.chunk_scan, args, ["x", "B", "C"], 1, largest, cut=70)


@each_dtype
@each_filler
def test_chunk_scan_with_time_contiguous(device, dtype, filler):
    args = _testing.chunk_scan_arguments(2, LENGTH, 3, 64, 64, dtype=dtype, device=device)
    args |= {name: with_time_contiguous(args[name]) for name in "xBCz"}
    assert_start_is_unchanged(ssm_cuda.chunk_scan, args, _testing.ACTIVATIONS, 1, filler)


@pytest.mark.parametrize("filler", [math.nan, math.inf])
def test_one_bad_value_reaches_the_rest_of_its_own_channel_alone(each_chunk_plan, filler):
    args = each_chunk_plan(_testing.chunk_scan_arguments(1, 200, 3, 64, 64))
    clean = ssm_cuda.chunk_scan(**args)
    reached = torch.zeros_like(clean, dtype=torch.bool)
    for channel in range(0, 64, 3):
        step = 64 + channel * 7 % 64
        args["x"][0, step, 1, channel] = filler
        reached[0, step:, 1, channel] = True
    y = ssm_cuda.chunk_scan(**args)
    assert torch.equal(~y.isfinite(), reached)
    assert torch.equal(y[~reached], clean[~reached])


@pytest.mark.costly(2)
@pytest.mark.parametrize("filler", [1000, 60000])
def test_large_padding_leaves_the_gradients_of_earlier_steps_right(each_chunk_plan, filler):
    args = each_chunk_plan(_testing.chunk_scan_arguments(1, LENGTH, 5, 64, 128))
    grad_y = padded({"y": args["z"].flip(1)}, ["y"], 1, 0)

    def first_steps(scan):
        def run(**args):
            y, final_state = scan(**args)
            return y[:, :CUT], torch.zeros_like(final_state)

        return run

    for names in (_testing.ACTIVATIONS, ["B", "C"]):
        assert_matches_float64(
            first_steps(ssm_cuda.chunk_scan),
            first_steps(ssm_cuda.reference.chunk_scan),
            padded(args, names, 1, filler),
            {"y": grad_y["y"][:, :CUT]},
        )


@each_dtype
@each_filler
def test_selective_scan(each_plan, dtype, filler):
    args = _testing.selective_scan_arguments(2, 40, LENGTH, dtype=dtype, device=each_plan)
    assert_start_is_unchanged(ssm_cuda.selective_scan, args, _testing.ACTIVATIONS, 2, filler)


@each_dtype
@each_filler
@pytest.mark.parametrize("channel_last", [False, True])
@pytest.mark.parametrize("width", [2, 4, 6])
def test_convolution(device, dtype, filler, channel_last, width):
    args = _testing.causal_conv1d_arguments(
        2, 40, LENGTH, width, channel_last=channel_last, dtype=dtype, device=device
    )
    assert_start_is_unchanged(ssm_cuda.causal_conv1d, args, ["x"], 2, filler)


@each_filler
def test_linear_models(device, filler):
    args = _testing.linear_scan_arguments(2, LENGTH, 40, device=device)
    assert_start_is_unchanged(ssm_cuda.linear_scan, args, ["a", "b"], 1, filler)
    args = _testing.s5_arguments(2, LENGTH, 8, modes=40, device=device)
    assert_start_is_unchanged(ssm_cuda.s5_scan, args, ["x", "dt"], 1, filler)
    args = _testing.gamma_arguments(2, LENGTH, 8, hidden=35, device=device)
    assert_start_is_unchanged(ssm_cuda.gamma_scan, args, ["u"], 1, filler)
