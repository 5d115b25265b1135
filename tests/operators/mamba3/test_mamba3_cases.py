"""Values that can be checked by hand, and identities of the recurrence."""

import itertools
import math

import pytest
import torch
from support import each_dtype, seq_idx_of
from support.mamba3 import (
    FINAL,
    INITIAL,
    POOLS,
    arguments,
    assert_close,
    chunk_tokens,
    each_variant,
    scan,
    tokens_of,
    without,
)

import ssm_cuda
from ssm_cuda import _testing

pytestmark = pytest.mark.sanitize
QUARTER_TURN = math.atanh(0.5)


def one_head(x, B, C, dt=1.0, decay=1.0, now=1.0, rate=0.0, **others):
    """P and K are 1. `now` is the sigmoid of trap, and only x changes from token to token."""

    def each_token(value):
        value = torch.tensor(value, dtype=torch.float32)
        return value.expand(1, len(x), *value.shape).clone()

    args = {
        "x": torch.tensor(x, dtype=torch.float32).view(1, -1, 1, 1),
        "dt": each_token([dt]),
        "A": each_token([math.log(decay)]),
        "B": each_token(B).unsqueeze(-2),
        "C": each_token(C).unsqueeze(-2),
        "trap": each_token([now]).logit().clamp(max=30),
        "rate": each_token([rate]),
        "A_form": "log_decay",
    }
    return args | {k: v if isinstance(v, str) else torch.tensor(v) for k, v in others.items()}


def biased(pairing):
    biases = {key: [[1.0] * 4] for key in ["B_bias", "C_bias"]}
    return one_head(
        [1, 0], [0, 1, 2, 3], [0, 9, 99, 999], rate=QUARTER_TURN, pairing=pairing, **biases
    )


CASES = {
    "trapezoid": (
        one_head([4, 8, 0, 0], [1, 0], [1, 0], decay=0.5, now=0.5),
        {"y": [2, 6, 5, 2.5]},
    ),
    "sense and wrap": (
        one_head([1, 0, 0, 0, 0], [1, 0], [1, 2], rate=QUARTER_TURN),
        {
            "y": [1, -2, -1, 2, 1],
            "final_phase": [math.pi / 2],
            "final_state": [0, 1],
            "final_B": [0, 1],
        },
    ),
    "adjacent pairs": (biased("adjacent"), {"y": [4321, 4292]}),
    "halves": (biased("halves"), {"y": [4321, 3923]}),
    "state, D and gate": (
        one_head(
            *([4], [1, 0], [1, 0]),
            dt=2,
            decay=0.5,
            now=0.25,
            D=[2.0],
            z=[[[[math.log(3)]]]],
            initial_phase=[[[0.0]]],
            initial_state=[[[[3.0, 0.0]]]],
            initial_B=[[[2.0, 0.0]]],
            initial_x=[[[5.0]]],
        ),
        {"y": [14.25 * math.log(3)], "final_state": [11, 0], "final_x": [4]},
    ),
    "two ranks": (
        one_head(
            *([2, 0], [[1, 0], [0, 1]], [[1, 2], [3, 4]]),
            decay=0.5,
            now=0.5,
            D=[1.0],
            x_weight=[[[1.0], [2.0]]],
            y_weight=[[[1.0], [10.0]]],
        ),
        {"y": [157, 115], "final_state": [1, 2]},
    ),
}
each_case = pytest.mark.parametrize(("args", "values"), CASES.values(), ids=CASES)


def assert_has_values(results, values, args):
    expected = {k: torch.tensor(v).view(results[k].shape) for k, v in values.items()}
    assert_close(results, expected, args)


def in_steps(args):
    """Runs a scan's arguments a token at a time, and names the results as the scan does."""
    zeros = scan(**tokens_of(args, 0, 0))
    pools = [zeros[name] for name in FINAL]
    args, outputs = without(args, *INITIAL), []
    for t in range(args["x"].shape[1]):
        token = {name: args[name][:, t] for name in args.keys() & _testing.MAMBA3_ACTIVATIONS}
        outputs.append(ssm_cuda.mamba3_update(*pools, **args | token))
    return {"y": torch.stack(outputs, 1)} | dict(zip(FINAL, pools, strict=True))


@each_case
def test_known_values(each_chunk_plan, args, values):
    args = each_chunk_plan(args)
    assert_has_values(scan(**args), values, args)


@each_case
def test_known_values_in_steps(each_kernel, args, values):
    args = {k: v.to(each_kernel) if torch.is_tensor(v) else v for k, v in args.items()}
    assert_has_values(in_steps(args), values, args)


@each_case
def test_known_values_of_the_reference(args, values):
    with ssm_cuda.use_backend("reference"):
        assert_has_values(scan(**args), values, args)


@each_variant
def test_pieces_equal_one_scan(each_chunk_plan, ranks):
    """So do their gradients, which pass from piece to piece through all four states."""
    chunk = chunk_tokens(ranks)
    cuts = [0, 1, 1, chunk, 2 * chunk + 1, 2 * chunk + 9]
    args = each_chunk_plan(arguments(2, cuts[-1], 8, 20, 18, 2, ranks=ranks))

    def in_pieces(return_final_state, **args):
        outputs = []
        for begin, end in itertools.pairwise(cuts):
            y, *states = ssm_cuda.mamba3_scan(
                **tokens_of(args, begin, end), return_final_state=return_final_state
            )
            args |= dict(zip(INITIAL, states, strict=True))
            outputs.append(y)
        return torch.cat(outputs, 1), *states

    expected, incoming = _testing.differentiate(ssm_cuda.mamba3_scan, args)
    assert_close(_testing.differentiate(in_pieces, args, incoming)[0], expected, args)


@each_variant
@each_dtype
def test_steps_equal_one_scan(each_kernel, ranks, dtype):
    args = arguments(2, 70, 4, 20, 32, 2, ranks=ranks, dtype=dtype, device=each_kernel)
    assert_close(in_steps(args), scan(**args), args)


@each_variant
def test_prefill_equals_the_scan(each_chunk_plan, ranks):
    args = each_chunk_plan(arguments(2, 150, 4, 20, 32, 2, ranks=ranks))
    expected, pooled = scan(**args), _testing.for_pool(args)
    results = {"y": ssm_cuda.mamba3_update(**pooled)}
    results |= {name: pooled[pool] for name, pool in zip(FINAL, POOLS, strict=True)}
    assert_close(results, expected, args)


def test_without_turns_and_late_shares_it_is_the_chunk_scan(each_chunk_plan):
    args = each_chunk_plan(_testing.chunk_scan_arguments(2, 150, 4, 20, 16, 2))
    y, final_state = ssm_cuda.chunk_scan(**_testing.in_float64(args), return_final_state=True)
    dt = args["dt"]
    own = {"A": args["A"].expand_as(dt), "trap": torch.full_like(dt, torch.inf), "rate": dt * 0}
    assert_close(scan(**args | own), {"y": y, "final_state": final_state}, args)


def test_one_rank_with_weights_of_one_is_siso(each_chunk_plan):
    args = each_chunk_plan(arguments(2, 70, 3, 20, 16))
    mimo = {name: args[name].unsqueeze(2) for name in "BC"}
    mimo |= {name: args[name].unsqueeze(1) for name in ("B_bias", "C_bias", "initial_B")}
    ones = torch.ones(3, 1, 20, device=each_chunk_plan.device)
    results = scan(**args | mimo, x_weight=ones, z_weight=ones, y_weight=ones)
    assert_close(results | {"final_B": results["final_B"][:, 0]}, scan(**args), args)


def test_only_differences_of_phase_reach_the_output(each_chunk_plan):
    args = without(each_chunk_plan(arguments(2, 70, 3, 20, 16)), "initial_state", "initial_B")
    y = scan(**args)["y"].double()
    exact = ssm_cuda.mamba3_scan(**_testing.in_float64(without(args, "initial_phase")))
    assert _testing.relative_error(y, exact) <= _testing.BOUNDS[args["x"].dtype].output


def test_small_turns_show_on_top_of_a_large_phase(each_chunk_plan):
    """y is minus the sine of the turn since the first token. A 16-bit phase near pi loses it."""
    x, turn = [1, *[0] * 7], 5e-4
    args = one_head(x, [1, 0], [0, 1], rate=turn / math.pi, initial_phase=[[[math.pi]]])
    args = each_chunk_plan(args)
    y = scan(**args)["y"].flatten().double().cpu()
    torch.testing.assert_close(y, -turn * torch.arange(len(x)).double(), rtol=2e-2, atol=5e-6)


def test_phases_come_out_between_zero_and_two_pi(each_kernel):
    args = arguments(2, 70, 3, 4, 64, own_rates=True, device=each_kernel)
    args |= {"dt_bias": args["dt_bias"] + 5, "initial_phase": 9 - 3 * args["initial_phase"]}
    args["initial_phase"][:, 0], args["rate"][:, :, 0] = 0, -1e-12
    for results in (scan(**args), in_steps(tokens_of(args, 0, 2))):
        phases = results["final_phase"].double()
        assert phases.min() >= 0 and phases.max() < 2 * math.pi


@pytest.mark.parametrize("ranks", [None, 3])
@pytest.mark.parametrize("filler", [math.nan, math.inf, -math.inf, 60000])
def test_no_later_token_reaches_an_output(each_chunk_plan, ranks, filler):
    """The next token's dt and trap give the weight with which a token enters the carried state."""
    chunk = chunk_tokens(ranks)
    args = each_chunk_plan(arguments(1, 3 * chunk, 3, 24, 16, ranks=ranks))
    clean = scan(**args)["y"]
    for cut in (1, chunk - 1, chunk, chunk + 1, 2 * chunk + 5):
        for name in _testing.MAMBA3_ACTIVATIONS:
            spoiled = args[name].clone()
            spoiled[:, cut:] = filler
            y = scan(**args | {name: spoiled})["y"]
            assert torch.equal(y[:, :cut], clean[:, :cut]), (cut, name)


@each_variant
@pytest.mark.parametrize("packing", ["cu_seqlens", "seq_idx"])
def test_nan_stays_in_its_sequence(each_chunk_plan, ranks, packing):
    """That holds for the gradients too."""
    begin, end, length = chunk_tokens(ranks) - 3, chunk_tokens(ranks) + 4, 80
    bounds = {
        "cu_seqlens": torch.tensor([0, begin, end, length]),
        "seq_idx": seq_idx_of(length, [begin, end], "cpu")[None],
    }
    rows = 3 if packing == "cu_seqlens" else 1
    args = arguments(1, length, 3, 24, 16, ranks=ranks, state_rows=rows)
    args = each_chunk_plan(args | {packing: bounds[packing]})
    clean, incoming = _testing.differentiate(ssm_cuda.mamba3_scan, args)
    for name in _testing.MAMBA3_ACTIVATIONS:
        args[name][:, begin:end] = math.nan
    results, _ = _testing.differentiate(ssm_cuda.mamba3_scan, args, incoming)
    for name in ("y", *(f"d{name}" for name in _testing.MAMBA3_ACTIVATIONS)):
        for part in (slice(begin), slice(end, None)):
            assert torch.equal(results[name][:, part], clean[name][:, part]), name
    for name in (*FINAL, *(f"d{name}" for name in INITIAL)):
        assert torch.equal(results[name][::2], clean[name][::2]), name


@pytest.mark.parametrize("A_form", ["direct", "log_decay"])
def test_an_infinite_decay_forgets_everything(each_chunk_plan, A_form):
    args = each_chunk_plan(arguments(1, 100, 3, 24, 16, A_form=A_form))
    args["A"][:, 41] = -math.inf
    fresh = scan(**without(tokens_of(args, 41, 100), *INITIAL))
    y = scan(**args)["y"]
    assert y.isfinite().all()
    assert_close({"y": y[:, 41:]}, {"y": fresh["y"]}, args)


@pytest.mark.parametrize(("ranks", "pairing"), [(None, "adjacent"), (1, "halves"), (4, "halves")])
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_the_default_pairing_is_the_models(device, ranks, pairing, backend):
    args = _testing.mamba3_scan_arguments(
        1, 5, 2, 4, 8, ranks=ranks, pairing=pairing, device=device
    )
    with ssm_cuda.use_backend(backend):
        y = ssm_cuda.mamba3_scan(**args)
        del args["pairing"]
        assert torch.equal(ssm_cuda.mamba3_scan(**args), y)
