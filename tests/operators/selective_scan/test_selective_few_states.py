"""The GPU's scans for one to four states. These shapes are small, so the tests force them."""

import math

import pytest
import torch
from support import assert_same_bits, each_dtype
from support.draws import TYPES, Draw
from support.outcomes import faults_of
from support.recipes import Call
from support.registry.common import with_any_dt
from support.selective_scan import arguments, assert_right, halving

import ssm_cuda
from ssm_cuda import _testing

WINDOW = 256
both_directions = pytest.mark.parametrize("reverse", [False, True], ids=["onward", "reverse"])
# The last windows have every width of row group, and their rows move in quads or in single steps.
each_length = pytest.mark.parametrize(
    "length", [1, 4, 32, 49, 100, 196, WINDOW, WINDOW + 1, 2 * WINDOW + 16]
)


def with_block_channels(channels):
    return _testing.force_plans(selective_scan={"few_states_channels": channels})


@pytest.fixture(params=[5, 16, 128])
def device(cuda, request):
    with with_block_channels(request.param):
        yield cuda


@pytest.mark.sanitize
@both_directions
@pytest.mark.parametrize("states", [1, 2, 3, 4])
@each_length
def test_lengths(device, reverse, states, length):
    assert_right(arguments(2, 38, length, states, 2, device=device) | {"reverse": reverse})


@pytest.mark.sanitize
@each_length
def test_lengths_of_a_simple_call(device, length):
    assert_right(arguments(2, 38, length, 1, 2, device=device) | {"z": None})


@pytest.mark.parametrize(
    "change",
    [
        lambda args: {"reverse": True},
        lambda args: {"dt_limit": (0.01, 0.05)},
        lambda args: {"dt_softplus": False, "dt": args["dt"].abs() / 8, "dt_bias": None},
        lambda args: {"dt": args["dt"].half()},
        lambda args: {"x": args["x"].half()},
    ],
    ids=["reverse", "dt_limit", "no softplus", "dt", "x"],
)
def test_a_call_that_is_nearly_simple(device, change):
    args = arguments(2, 24, 49, 1, 4, device=device) | {"z": None}
    assert_right(args | change(args))


@each_dtype
@pytest.mark.parametrize("out_dtype", list(_testing.BOUNDS))
@pytest.mark.parametrize("length", [49, WINDOW + 20])
def test_types_without_a_gate(device, dtype, out_dtype, length):
    args = arguments(2, 24, length, 1, 4, dtype=dtype, device=device)
    assert_right(args | {"z": None, "initial_state": None, "out_dtype": out_dtype})


def test_random_calls(device, seeds):
    """The operator's own recipe seldom gives all the activations one stride between channels."""
    for seed in seeds:
        draw = Draw(seed)
        groups = draw.randint(1, 3)
        shape = draw.randint(1, 3), groups * draw.size(40, 1), draw.size(700, 1)
        args = with_any_dt(draw, arguments(*shape, draw.randint(1, 4), groups, **draw.options()))
        args = draw.retyped(draw.some_of(args, "D", "z", "initial_state"))
        args = {k: v.to(device) if torch.is_tensor(v) else v for k, v in args.items()}
        args |= {name: draw.placed(args[name], device) for name in "ABC"}
        args |= {"reverse": draw.chance(0.3), "out_dtype": draw.choice(TYPES)}
        draw.placed = torch.Tensor.to  # The incoming gradients stay contiguous.
        call = Call(ssm_cuda.selective_scan, args | {"return_final_state": True}, draw)
        assert not faults_of(call), f"seed {seed}{call}"


def test_more_channels_than_a_block_has(device):
    assert_right(arguments(1, 300, 40, 2, device=device) | {"dt_limit": (0.01, 0.05)})


@pytest.mark.sanitize
@each_dtype
@pytest.mark.parametrize("shifted", ["x", "dt", "z"])
def test_alignment_changes_no_bit(device, dtype, shifted):
    args = arguments(2, 9, WINDOW + 4, 2, dtype=dtype, device=device)
    expected, incoming = _testing.differentiate(ssm_cuda.selective_scan, args)
    tensor = args[shifted]
    args[shifted] = torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)
    assert_same_bits(_testing.differentiate(ssm_cuda.selective_scan, args, incoming)[0], expected)


@both_directions
@pytest.mark.parametrize(("forward", "backward"), [(16, -1), (-1, 16)])
def test_checkpoints_suit_the_other_kernels(cuda, reverse, forward, backward):
    def scan(**args):
        with with_block_channels(forward):
            return ssm_cuda.selective_scan(**args)

    args = arguments(2, 20, WINDOW + 45, 2, device=cuda) | {"reverse": reverse}
    with with_block_channels(backward):
        errors = _testing.errors_against_float64(scan, ssm_cuda.reference.selective_scan, args)
    assert all(error <= bound for error, bound in errors.values()), errors


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("poisoned", ["x", "dt", "B", "C", "z"])
def test_no_step_sees_a_later_one(device, poisoned, value):
    args = arguments(1, 6, 60, 2, device=device)
    clean = ssm_cuda.selective_scan(**args)
    for step in (7, 8, 43):
        tensor = args[poisoned].clone()
        tensor[..., step] = value
        y = ssm_cuda.selective_scan(**args | {poisoned: tensor})
        assert torch.equal(y[..., :step], clean[..., :step])
        assert not y[..., step].isfinite().any()


def test_nan_stays_in_its_channel(device):
    """Eight channels share a warp."""
    args = arguments(2, 16, 20, 2, device=device)
    clean, incoming = _testing.differentiate(ssm_cuda.selective_scan, args)
    args["dt"][0, 3] = math.nan
    results, _ = _testing.differentiate(ssm_cuda.selective_scan, args, incoming)
    for name in ("y", "dx", "ddt", "dz"):
        assert results[name][0, 3].isnan().all(), name
        results[name][0, 3] = clean[name][0, 3]
        assert torch.equal(results[name], clean[name]), name


def test_a_tiny_state_may_grow_by_more_than_the_largest_float(device):
    args = halving([2.0**-120] + [0] * 139, device)
    args["dt"] *= 1.5
    y = ssm_cuda.selective_scan(**args | {"A": -args["A"]})
    expected = 1.5 * 2 ** (1.5 * torch.arange(140, dtype=torch.float64, device=device) - 120)
    torch.testing.assert_close(y[0, 0].double(), expected, rtol=1e-4, atol=0)
