"""chunk_states and chunk_readout."""

import math

import pytest
import torch
from support import assert_close_in_float32, assert_matches_float64, assert_same_bits
from support.chunk_scan import arguments, halving, scan

import ssm_cuda
from ssm_cuda import _testing
from ssm_cuda._testing import differentiate

each_stage = pytest.mark.parametrize("stage", ["chunk_states", "chunk_readout"])


def make(stage, chunk_size, *shape, **options):
    return getattr(_testing, f"{stage}_arguments")(chunk_size, *shape, **options)


def assert_right(stage, args, incoming=None):
    functions = getattr(ssm_cuda, stage), getattr(ssm_cuda.reference, stage)
    assert_matches_float64(*functions, args, incoming)


@each_stage
@pytest.mark.parametrize("chunk_size", [1, 5, 32, 48, 64, 256])
@pytest.mark.parametrize("length", [1, 31, 64, 65, 197])
def test_sizes(each_chunk_plan, stage, chunk_size, length):
    assert_right(stage, each_chunk_plan(make(stage, chunk_size, 2, length, 6, 20, 7, 2)))


@pytest.mark.sanitize
@each_stage
@pytest.mark.parametrize(("head_dim", "states"), [(64, 128), (80, 136)])
def test_wide_heads_and_long_chunks(each_chunk_plan, stage, head_dim, states):
    assert_right(stage, each_chunk_plan(make(stage, 200, 1, 450, 2, head_dim, states)))


@pytest.mark.parametrize(
    "changes", [{"initial_state": None}, {"dt_bias": None, "dt_limit": (0.2, 0.5)}]
)
def test_options_of_the_states(device, changes):
    assert_right("chunk_states", make("chunk_states", 40, 2, 100, 3, 8, 8, device=device) | changes)


@pytest.mark.parametrize("D", [None, torch.linspace(-1, 1, 24).view(3, 8)])
def test_options_of_the_readout(device, D):
    assert_right(
        "chunk_readout",
        make("chunk_readout", 40, 2, 100, 3, 8, 8, device=device)
        | {"D": D if D is None else D.to(device)},
    )


@pytest.mark.parametrize(
    ("poisoned", "untouched"), [("x", ["dC", "dstates", "ddA_cumsum"]), ("C", ["dx", "dD"])]
)
def test_nan_spoils_no_gradient_that_lacks_it(each_chunk_plan, poisoned, untouched):
    args = each_chunk_plan(make("chunk_readout", 150, 1, 300, 3, 8, 8))
    clean, incoming = differentiate(ssm_cuda.chunk_readout, args)
    args[poisoned][:, 40] = math.nan
    results, _ = differentiate(ssm_cuda.chunk_readout, args, incoming)
    assert_same_bits(*({name: r[name] for name in untouched} for r in (results, clean)))


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_halving(backend):
    args = halving([1, 1, 1])
    C, initial = args.pop("C"), torch.full((1, 1, 1, 1), 8.0)
    with ssm_cuda.use_backend(backend):
        states, sums, final_state = ssm_cuda.chunk_states(
            **args, chunk_size=2, initial_state=initial
        )
        y = ssm_cuda.chunk_readout(args["x"], states, C, sums, torch.tensor([10.0]))
        clamped = ssm_cuda.chunk_readout(args["x"], states, C, -sums)
    assert states.flatten().tolist() == pytest.approx([8, 3.5])
    assert (sums / -math.log(2)).flatten().tolist() == pytest.approx([1, 2, 1, 1])
    assert final_state.item() == pytest.approx(2.75)
    assert y.flatten().tolist() == pytest.approx([14, 12, 11.75])
    assert clamped.flatten().tolist() == pytest.approx([8, 8, 3.5])


def test_stages_complete_a_scan_of_separate_chunks(device):
    args = arguments(2, 100, 4, 16, 8, 2, device=device) | {"z": None}
    carried = {k: v for k, v in args.items() if k not in ("C", "D", "z")}
    states, dA_cumsum, final_state = ssm_cuda.chunk_states(**carried, chunk_size=24)
    alone = {
        "D": None,
        "initial_state": None,
        "seq_idx": (torch.arange(100, device=device) // 24).expand(2, -1),
    }
    y = scan(**args | alone)[0] + ssm_cuda.chunk_readout(
        args["x"], states, args["C"], dA_cumsum, args["D"]
    )
    for result, expected in zip((y, final_state), scan(**args), strict=True):
        assert_close_in_float32(result, expected)
