"""Outputs, the four final states and all gradients against float64, for every plan."""

import math

import pytest
import torch
from support import LAYOUTS, each_dtype, in_layout, poisoned_allocations, seq_idx_of
from support.mamba3 import (
    FINAL,
    INITIAL,
    arguments,
    assert_close,
    assert_right,
    chunk_tokens,
    each_variant,
    offsets_of,
    scan,
    without,
)

import ssm_cuda
from ssm_cuda import _testing
from ssm_cuda._ops.mamba3 import A_FORMS, PAIRINGS

pytestmark = pytest.mark.sanitize
each_pairing = pytest.mark.parametrize("pairing", PAIRINGS)


@pytest.mark.costly(2)
@pytest.mark.parametrize("ranks", [None, 4])
@pytest.mark.parametrize(("states", "pairs"), [(128, 32), (128, 64), (64, 16)])
def test_the_shapes_of_models(each_chunk_plan, ranks, states, pairs):
    length = 2 * chunk_tokens(ranks) + 7
    assert_right(each_chunk_plan(arguments(1, length, 6, 64, states, ranks=ranks, pairs=pairs)))


@each_variant
@pytest.mark.parametrize("chunks", [0.5, 1, 2, 3, 4, 6])
@pytest.mark.parametrize("more", [-1, 0, 1])
def test_lengths_around_the_edges_of_chunks_and_splits(each_chunk_plan, ranks, chunks, more):
    length = int(chunks * chunk_tokens(ranks)) + more
    assert_right(each_chunk_plan(arguments(1, length, 8, 8, 8, ranks=ranks)))


@each_variant
@pytest.mark.parametrize("length", [1, 2, 3])
def test_few_tokens(each_chunk_plan, ranks, length):
    assert_right(each_chunk_plan(arguments(3, length, 8, 16, 16, ranks=ranks)))


@pytest.mark.parametrize("ranks", range(1, 9))
@pytest.mark.parametrize("each_rank", [False, True])
@each_pairing
def test_ranks(each_chunk_plan, ranks, each_rank, pairing):
    options = {"ranks": ranks, "each_rank": each_rank, "pairing": pairing}
    assert_right(each_chunk_plan(arguments(2, 3 * chunk_tokens(ranks) + 1, 6, 12, 16, **options)))


@pytest.mark.parametrize("ranks", [None, 2])
@pytest.mark.parametrize("groups", [1, 2, 7, 14])
@pytest.mark.parametrize("own_rates", [False, True])
def test_groups_and_rates(each_chunk_plan, ranks, groups, own_rates):
    args = arguments(2, 70, 14, 8, 12, groups, ranks=ranks, own_rates=own_rates)
    assert_right(each_chunk_plan(args))


@pytest.mark.parametrize("pairs", [0, 1, 2, 7, 8, 9, 16, 17, 19, 20])
@pytest.mark.parametrize("ranks", [None, 2])
@each_pairing
def test_turning_pairs(each_chunk_plan, pairs, ranks, pairing):
    args = arguments(1, 67, 6, 8, 40, ranks=ranks, pairs=pairs, pairing=pairing)
    assert_right(each_chunk_plan(args))


@pytest.mark.parametrize(
    ("head_dim", "states"),
    [(1, 2), (7, 3), (33, 9), (65, 6), (130, 17), (5, 66), (3, 130), (9, 258)],
)
@pytest.mark.parametrize("ranks", [None, 3])
def test_odd_sizes(each_chunk_plan, head_dim, states, ranks):
    length = chunk_tokens(ranks) + 3
    args = arguments(2, length, 5, head_dim, states, ranks=ranks, pairs=states // 2)
    assert_right(each_chunk_plan(args))


@pytest.mark.parametrize(
    ("A_form", "floor"),
    [*((form, 0.0) for form in A_FORMS), ("heavy_tail", 0.7), ("softplus", 0.7)],
)
@pytest.mark.parametrize("dt_softplus", [False, True])
def test_forms_of_A_and_dt(each_chunk_plan, A_form, floor, dt_softplus):
    args = arguments(2, 70, 6, 8, 8, A_form=A_form) | {"A_floor": floor, "dt_softplus": dt_softplus}
    if not dt_softplus:
        args |= {"dt": args["dt"].abs() / 10, "dt_bias": args["dt_bias"].exp()}
    assert_right(each_chunk_plan(args))


@pytest.mark.parametrize("ranks", [None, 2])
@pytest.mark.parametrize(
    "absent",
    [
        "D",
        "z z_weight",
        "z z_weight y_weight",
        "B_bias",
        "C_bias",
        *INITIAL,
        " ".join(INITIAL),
    ],
)
def test_each_option_left_out(each_chunk_plan, ranks, absent):
    assert_right(each_chunk_plan(without(arguments(2, 70, 6, 8, 8, ranks=ranks), *absent.split())))


@pytest.mark.costly(2)
@pytest.mark.parametrize("ranks", [None, 3])
def test_each_gradient_alone(each_chunk_plan, ranks):
    """The heads share the rate here, unlike in the contract suite."""
    args = each_chunk_plan(arguments(1, chunk_tokens(ranks) + 3, 6, 8, 8, 2, ranks=ranks))
    everything, incoming = _testing.differentiate(ssm_cuda.mamba3_scan, args)
    for name in filter(lambda name: _testing.is_floating(args[name]), args):
        leaf = args[name].detach().requires_grad_()
        with poisoned_allocations():
            outputs = list(scan(**args | {name: leaf}).values())
            (alone,) = torch.autograd.grad(outputs, leaf, list(incoming.values()))
        assert _testing.relative_error(alone, everything[f"d{name}"]) <= 1e-6, name


@each_variant
@pytest.mark.parametrize("output", _testing.MAMBA3_OUTPUTS)
def test_gradient_from_one_output(each_chunk_plan, ranks, output):
    args = each_chunk_plan(arguments(2, 2 * chunk_tokens(ranks) + 3, 6, 8, 8, ranks=ranks))
    generator = torch.Generator(each_chunk_plan.device).manual_seed(0)
    assert_right(args, _testing.random_incoming({output: scan(**args)[output]}, generator))


def lengths_around(chunk):
    return {
        "on the edges": [chunk, chunk, 0, 2 * chunk],
        "beside the edges": [chunk - 1, 2, chunk - 1, 1, chunk + 3],
        "single tokens": [0, 1, 1, 1, chunk - 4, 1, 1, 1, 0, 0],
        "one long": [3, 4 * chunk + 1, 5],
    }


@each_variant
@pytest.mark.parametrize("kind", lengths_around(0))
@pytest.mark.parametrize("padding", [0, 9])
def test_packed_by_offsets(each_chunk_plan, ranks, kind, padding):
    lengths = lengths_around(chunk_tokens(ranks))[kind]
    args = arguments(1, sum(lengths) + padding, 6, 8, 8, 2, ranks=ranks, state_rows=len(lengths))
    assert_right(each_chunk_plan(args | {"cu_seqlens": offsets_of(lengths)}))


@each_variant
@pytest.mark.parametrize("kind", lengths_around(0))
def test_packed_by_labels(each_chunk_plan, ranks, kind):
    *starts, length = offsets_of(lengths_around(chunk_tokens(ranks))[kind]).tolist()
    rows = [seq_idx_of(length, each, "cpu") for each in (set(starts), [length - 1], [])]
    args = arguments(3, length, 6, 8, 8, 2, ranks=ranks) | {"seq_idx": torch.stack(rows)}
    assert_right(each_chunk_plan(args))


@pytest.mark.parametrize("ranks", [None, 4])
@pytest.mark.parametrize("log_decay", [0, -1e-4, -1, -10])
def test_slow_and_fast_decay(each_chunk_plan, ranks, log_decay):
    """With a fast decay the rate's gradient is tiny beside the terms of a token with itself."""
    args = arguments(1, 5 * chunk_tokens(ranks), 8, 8, 8, ranks=ranks, A_form="log_decay")
    args = each_chunk_plan(args | {"A": torch.full_like(args["A"], log_decay)})
    assert_right(args)
    assert_right(args, {"y": args["z"].flip(1)})


@each_variant
def test_large_steps_and_saturated_inputs(each_chunk_plan, ranks):
    """A phase turns several times in a step."""
    args = arguments(2, 70, 6, 8, 8, ranks=ranks)
    args |= {"dt_bias": args["dt_bias"] + 6, "A": args["A"] - 30}
    assert_right(each_chunk_plan(args | {name: 8 * args[name] for name in ("trap", "rate")}))


@pytest.mark.parametrize("scale", [1e-5, 1e-2])
def test_small_rates_keep_their_digits(each_kernel, scale):
    args = without(arguments(2, 70, 3, 4, 8, device=each_kernel), "initial_phase")
    args["rate"] = scale * args["rate"].abs()
    exact = scan(**_testing.in_float64(args))["final_phase"]
    assert _testing.relative_error(scan(**args)["final_phase"], exact) < 2e-5


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_ranks_term_in_any_layout(each_chunk_plan, layout):
    args = each_chunk_plan(arguments(2, 20, 6, 12, 8, 2, ranks=3, each_rank=True))
    incoming = _testing.differentiate(ssm_cuda.mamba3_scan, args)[1]
    assert_right(in_layout(args, layout), in_layout(incoming, layout))


@each_variant
@each_dtype
def test_views_of_one_projection(device, ranks, dtype):
    """The layer's activations share rows of an odd width."""
    args = arguments(2, 70, 6, 16, 16, ranks=ranks, pairs=3, dtype=dtype, device=device)
    names = _testing.MAMBA3_ACTIVATIONS
    parts = [args[name].flatten(2) for name in names]
    views = torch.cat(parts, 2).split([part.shape[2] for part in parts], 2)
    assert_right(args | {k: v.view(args[k].shape) for k, v in zip(names, views, strict=True)})


def by_convolution(x, dt, A, B, C, trap, rate, A_form, return_final_state):
    """For one channel, one pair and a constant decay. A pair is a complex number."""
    length = x.shape[1]
    phase = (math.pi * rate.tanh() * dt).cumsum(1)
    k, q = (torch.view_as_complex(each) * torch.exp(1j * phase) for each in (B, C))
    U, decay = x[..., 0] * k, A.detach()[0, 0, 0]
    earlier = torch.cat([0 * U[:, :1], U[:, :-1]], 1)
    added = dt * (trap.sigmoid() * U + (-trap).sigmoid() * decay.exp() * earlier)
    powers = (decay * torch.arange(length, device=x.device)).exp()[:, None]
    spectra = torch.fft.fft(added, 2 * length, 1) * torch.fft.fft(powers, 2 * length, 0)
    h = torch.fft.ifft(spectra, dim=1)[:, :length]
    last = [torch.view_as_real(each[:, -1]) for each in (h, k)]
    return (
        (h * q.conj()).real[..., None],
        phase[:, -1, :, None],
        last[0][:, :, None],
        last[1],
        x[:, -1],
    )


@pytest.mark.costly(3)
@pytest.mark.parametrize(("log_decay", "drift"), [(-0.02, 0), (-0.02, 2), (-1e-4, 0)])
def test_phases_over_a_long_sequence(each_chunk_plan, log_decay, drift):
    """With a drift the phase turns a thousand times. A phase that is not wrapped loses its digits,
    and the rate's gradient is lost in noise if it is summed from the end of the sequence."""
    args = arguments(1, 65536, 2, 1, 2, pairs=1, A_form="log_decay")
    args = {name: args[name] for name in ("x", "dt", "A", "B", "C", "trap", "rate", "A_form")}
    args |= {"dt": 0.03 * args["dt"].abs() + 0.01, "rate": args["rate"] + drift}
    args = each_chunk_plan(args | {"A": torch.full_like(args["A"], log_decay)})
    incoming = {"y": args["x"].flip(1)}
    results, _ = _testing.differentiate(ssm_cuda.mamba3_scan, args, incoming)
    exact, _ = _testing.differentiate(by_convolution, _testing.in_float64(args), incoming)
    assert_close(results, without(exact, "dA", *FINAL), args)
    # Each step's advance is rounded to float32, and the final states have the sum of those errors.
    error = _testing.named_error("final_phase", results["final_phase"], exact["final_phase"])
    assert error < 2e-5 + 2e-7 * exact["final_phase"].abs().max()
