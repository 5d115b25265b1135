"""Results that float16 can hold are right, even where a product on the way to them could not."""

import pytest
import torch
from support import assert_matches_float64, seq_idx_of, with_time_contiguous

import ssm_cuda
from ssm_cuda import _testing

# The gate, the size of dy, and the size of x. dy silu(z) underflows in float16, or overflows.
each_scale = pytest.mark.parametrize(("gate", "dy", "x"), [(-8, 1e-4, 300), (300, 300, 1e-4)])


def scaled(args, gate, dy, x):
    """Types whose rounding of a gradient would hide the error are float32."""
    noise = args["z"].float()
    args |= {"z": (gate + 0.1 * noise).half(), "x": (x * args["x"].float()).half()}
    args |= {"dt": args["dt"].float(), "initial_state": x * args["initial_state"]}
    return args, {"y": (dy * noise.flip(1)).half()}


def assert_right(name, args, incoming):
    """dx is left out: it is itself beyond the range."""
    function, reference = getattr(ssm_cuda, name), getattr(ssm_cuda.reference, name)
    errors = _testing.errors_against_float64(function, reference, args, incoming)
    assert {k: pair for k, pair in errors.items() if k != "dx" and not pair[0] <= pair[1]} == {}


def assert_forward_right(args):
    results = ssm_cuda.chunk_scan(**args, return_final_state=True)
    wide = {name: tensor.double() for name, tensor in args.items()}
    exact = ssm_cuda.reference.chunk_scan(**wide, return_final_state=True)
    for result, expected in zip(results, exact, strict=True):
        assert (result - expected).norm() <= _testing.BOUNDS[torch.float16][0] * expected.norm()


@each_scale
@pytest.mark.parametrize("form", ["plain", "packed", "time contiguous", "D for each channel"])
def test_chunk_scan(each_chunk_plan, gate, dy, x, form):
    if each_chunk_plan.device == "cuda" and each_chunk_plan.dtype != torch.float16:
        pytest.skip("the plan is for another type")
    place = {"dtype": torch.float16, "device": each_chunk_plan.device}
    args, incoming = scaled(_testing.chunk_scan_arguments(2, 200, 6, 72, 24, **place), gate, dy, x)
    if form == "packed":
        args["seq_idx"] = seq_idx_of(200, [3, 70, 131], place["device"]).repeat(2, 1)
    if form == "time contiguous":
        args |= {name: with_time_contiguous(args[name]) for name in "xBCz"}
    if form == "D for each channel":
        args["D"] = args["D"][:, None].repeat(1, 72)
    assert_right("chunk_scan", args, incoming)


def test_chunk_scan_with_gates_of_every_size(device):
    """Each head and chunk then has a scale of its own, and dx stays in range."""
    args = _testing.chunk_scan_arguments(2, 300, 6, 64, 128, dtype=torch.float16, device=device)
    sizes = 2.0 ** (torch.arange(300, device=device)[:, None] // 50 + torch.arange(6).to(device))
    args["z"] = (args["z"] * sizes[..., None] / 32).half()
    assert_matches_float64(ssm_cuda.chunk_scan, ssm_cuda.reference.chunk_scan, args)


@pytest.mark.parametrize(
    ("x", "dt", "B", "C"),
    [(1e-2, 1e-2, 3e3, 1e-3), (30, 1e-2, 1e-3, 3e3), (3e3, 1e-8, 30, 30), (1e-3, 1, 100, 100)],
    ids=["large B", "small B", "tiny scores", "huge scores"],
)
def test_chunk_scan_with_factors_of_any_size(device, x, dt, B, C):
    """The state and the scores then leave the range for which their usual scales are chosen."""
    args = _testing.chunk_scan_arguments(2, 200, 4, 24, 72, dtype=torch.float16, device=device)
    args = {name: args[name] * size for name, size in {"x": x, "B": B, "C": C}.items()} | {
        "dt": dt * args["dt"].float().abs(),
        "A": torch.full((4,), -0.02 / dt, device=device),
    }
    assert_forward_right(args)


def test_chunk_scan_of_an_input_that_has_nearly_decayed(device):
    """The largest x times the largest weight is 2^45 times what reaches the final state."""
    args = _testing.chunk_scan_arguments(2, 64, 4, 24, 72, dtype=torch.float16, device=device)
    args["x"][:, 1:] = 0
    decay = {"dt": torch.ones_like(args["dt"]), "A": torch.full((4,), -0.5, device=device)}
    assert_forward_right({name: args[name] for name in "xBC"} | decay)


@each_scale
def test_selective_scan(each_plan, gate, dy, x):
    args = _testing.selective_scan_arguments(2, 64, 200, dtype=torch.float16, device=each_plan)
    assert_right("selective_scan", *scaled(args, gate, dy, x))
