"""Outputs and all gradients against float64, on every instruction set and GPU plan."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import LAYOUTS, Placement, each_dtype, seq_idx_of, with_time_contiguous
from support.chunk_scan import CHUNK, arguments, assert_right, scan
from support.sampling import examples

import ssm_cuda
from ssm_cuda import _testing


@pytest.fixture
def place(each_chunk_plan):
    return each_chunk_plan


@pytest.fixture
def check(place):
    return lambda args, incoming=None: assert_right(place(args), place(incoming))


@pytest.mark.parametrize(
    "length", [1, 2, 7, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 192, 193, 257, 384, 385]
)
def test_lengths(check, length):
    check(arguments(2, length, 5, 20, 11))


@pytest.mark.parametrize(
    ("head_dim", "states"), [(1, 1), (3, 96), (32, 16), (64, 128), (80, 64), (128, 256), (113, 5)]
)
def test_state_sizes(check, head_dim, states):
    heads = 2 if states > 1 else 16  # Two values alone would often cancel by chance.
    check(arguments(1, 37, heads, head_dim, states))


@pytest.mark.parametrize("head_dim", [32, 64, 80, 128])
@pytest.mark.parametrize("states", [16, 32, 64, 128, 256])
def test_sizes_of_models(check, place, head_dim, states):
    if place.device == "cpu":
        pytest.skip("only a GPU has kernels for certain sizes")
    check(arguments(1, 3 * CHUNK + 1, 4, head_dim, states))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("head_dim", "states"), [(64, 128), (80, 16), (8, 84), (72, 200), (9, 300)]
)
def test_more_chunks_and_heads_than_stages(check, head_dim, states):
    check(arguments(1, 7 * CHUNK + 1, 3, head_dim, states))
    check(arguments(1, CHUNK + 1, 8, head_dim, states))


@each_dtype
@pytest.mark.parametrize(("heads", "groups"), [(3, 1), (6, 6), (14, 2), (29, 1)])
def test_groups(place, dtype, heads, groups):
    assert_right(arguments(2, 140, heads, 8, 6, groups, dtype=dtype, device=place.device))


@pytest.mark.sanitize
@pytest.mark.parametrize("states", [64, 128, 256])
def test_no_state_and_no_gradient_of_one(place, states):
    """As in training. The kernels then fill their largest tiles from zeros."""
    args = place(arguments(1, 2 * CHUNK + 1, 4, 64, states) | {"initial_state": None, "z": None})
    assert_right(args, {"y": args["x"].flip(1)})


@pytest.mark.parametrize("left_out", ["D", "z", "dt_bias", "initial_state", "D z initial_state"])
def test_optional_arguments(check, left_out):
    check(arguments(2, 70, 4, 16, 8) | dict.fromkeys(left_out.split()))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("length", "head_dim", "states", "starts"),
    [(40, 21, 8, None), (150, 70, 140, None), (150, 21, 8, range(0, 150, 7))],
)
def test_skip_for_each_channel(check, length, head_dim, states, starts):
    args = arguments(2, length, 8, head_dim, states)  # With fewer heads dA may cancel by chance.
    if starts:  # The first row has more chunks than a launch expects, and the second has fewer.
        args["seq_idx"] = torch.stack([seq_idx_of(length, row, "cpu") for row in (starts, [])])
    check(args | {"D": args["x"][0, 0].flip(0)})


@pytest.mark.sanitize
@pytest.mark.parametrize("length", [1, 64, 100, 129])
@pytest.mark.parametrize("initial", [False, True])
def test_short_rows_without_final_states(place, length, initial):
    args = place(arguments(5, length, 8, 16, 8) | ({} if initial else {"initial_state": None}))
    y, _ = scan(**args)
    assert torch.equal(ssm_cuda.chunk_scan(**args), y)
    assert torch.ops.ssm_cuda.chunk_scan(**args, return_final_state=False)[1].shape == (0,)
    assert_right(args)
    assert_right(args, place({"y": arguments(5, length, 8, 16, 8, seed=1)["x"]}))


@pytest.mark.sanitize
@pytest.mark.parametrize("x_dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("z_dtype", [None, torch.float32, torch.bfloat16, torch.float16])
def test_mixed_types_in_whole_rows(place, x_dtype, z_dtype):
    """A GPU's float32 kernels read and write such tensors in place, each in its own type."""
    args = arguments(1, 3 * CHUNK + 1, 3, 40, 136, device=place.device)
    assert_right(args | {"x": args["x"].to(x_dtype), "z": z_dtype and args["z"].to(z_dtype)})


@pytest.mark.parametrize("softplus", [False, True])
@pytest.mark.parametrize("limit", [None, (0.01, 0.05), (0.0, float("inf"))])
def test_dt_transform(check, softplus, limit):
    args = arguments(2, 45, 4, 8, 8)
    if not softplus:
        args["dt"], args["dt_bias"] = args["dt"] * 0.02, args["dt_bias"] * -0.005
    check(args | {"dt_softplus": softplus, "dt_limit": limit})


@pytest.mark.parametrize("A", [0.0, 0.5, -1e-2, -500.0])
def test_decay_of_either_sign(check, A):
    args = arguments(1, 136, 4, 8, 8)
    check(args | {"A": torch.full_like(args["A"], A)})


def test_gradient_of_a_decay_that_forgets_nearly_everything(check):
    """It is e^-10 of the terms whose difference is the usual way to it."""
    args = arguments(1, 300, 3, 8, 8) | {"dt_softplus": False, "dt_bias": None}
    check(args | {"dt": 1 + 0.05 * args["dt"], "A": torch.full((3,), -10.0)})


@pytest.mark.parametrize("exponent", [-1e-4, -10.0], ids=["slow", "fast"])
def test_long(place, exponent):
    """The float64 loop runs over the pieces side by side, each from its true start."""
    pieces, steps = 256, 256
    args, other = (arguments(1, pieces * steps, 4, 2, 3, seed=seed) for seed in (0, 1))
    args |= {"z": None, "D": None, "dt": args["dt"] * 0.25, "dt_bias": torch.full((4,), -4.0)}
    args["A"] = torch.linspace(1.0, 1.5, 4) * exponent / 0.018
    incoming = place({"y": other["x"], "final_state": other["initial_state"]})

    def in_pieces(initial_state, **args):
        folded = {
            k: args[k].reshape(pieces, steps, *args[k].shape[2:]) for k in ("x", "dt", "B", "C")
        }
        _, from_zero = ssm_cuda.reference.chunk_scan(**args | folded)
        dt = torch.nn.functional.softplus(folded["dt"] + args["dt_bias"])
        states = [initial_state[0]]
        for decay, added in zip((dt.sum(1) * args["A"]).exp(), from_zero, strict=True):
            states.append(decay[:, None, None] * states[-1] + added)
        starts = torch.stack(states[:-1])
        y, _ = ssm_cuda.reference.chunk_scan(**args | folded, initial_state=starts)
        return y.reshape(args["x"].shape), states[-1][None]

    errors = _testing.errors_against_float64(ssm_cuda.chunk_scan, in_pieces, place(args), incoming)
    assert {name: pair for name, pair in errors.items() if not pair[0] <= pair[1]} == {}


def test_a_sequence_for_every_few_steps(check):
    """There are far more chunks than a launch expects."""
    length = 5 * CHUNK
    seq_idx = seq_idx_of(length, range(0, length, 3), "cpu")[None]
    check(arguments(1, length, 3, 9, 5) | {"seq_idx": seq_idx})


@pytest.mark.sanitize
def test_seq_idx(check):
    length = 5 * CHUNK + 8
    starts = [[1, 2, 31, 32, 33, 100, length - 1], [], [64], [70, 75, 128]]
    seq_idx = torch.stack([seq_idx_of(length, row, "cpu") for row in starts])
    check(arguments(len(starts), length, 3, 9, 5) | {"seq_idx": seq_idx})


@pytest.mark.sanitize
@pytest.mark.parametrize("initial", [False, True])
@pytest.mark.parametrize(
    "offsets",
    [
        [0, 165],
        [0, 0, 1, 2, 32, 32, 32, 63, 160, 165, 165],
        [0, 64, 128],
        [0, 0, 0],
        [0, 3, 200, 329, 700],
    ],
)
def test_cu_seqlens(check, initial, offsets):
    args = arguments(1, offsets[-1], 3, 9, 5, state_rows=len(offsets) - 1)
    args["cu_seqlens"] = torch.tensor(offsets, dtype=torch.int32)
    check(args | ({} if initial else {"initial_state": None}))


def test_a_huge_state_that_nothing_is_added_to(place):
    args = arguments(1, 200, 2, 8, 8)
    args |= {"x": 0 * args["x"], "C": 0 * args["C"], "A": torch.zeros(2)}
    args = place(args | {"initial_state": torch.full((1, 2, 8, 8), 2.0**70)})
    y, final_state = scan(**args)
    assert not y.any() and torch.equal(final_state, args["initial_state"])


def test_a_state_that_cancels(check):
    """The third chunk takes back what the first has added, so the fourth starts from nothing."""
    args = arguments(1, 256, 8, 16, 8) | {"initial_state": None, "A": torch.zeros(8)}
    for name in ("dt", "B"):
        args[name][:, 128:192] = args[name][:, :64]
    args["x"][:, 64:128] = 0
    args["x"][:, 128:192] = -args["x"][:, :64]
    check(args)


def test_agrees_with_the_selective_scan(device):
    args = arguments(2, 50, 4, 6, 5, 2, device=device)

    def channels(tensor):
        return tensor.repeat_interleave(6, dim=-1)

    y, final_state = ssm_cuda.selective_scan(
        **{name: args[name].flatten(2).mT for name in ("x", "z")},
        **{name: args[name].movedim(1, -1) for name in ("B", "C")},
        **{name: channels(args[name]) for name in ("D", "dt_bias")},
        dt=channels(args["dt"]).mT,
        A=channels(args["A"])[:, None].expand(-1, 5),
        dt_softplus=True,
        initial_state=args["initial_state"].flatten(1, 2),
        return_final_state=True,
    )
    expected = y.mT.unflatten(2, (4, 6)), final_state.unflatten(1, (4, 6))
    # A GPU's tensor cores are held to the float32 bounds, and not value by value.
    torch.testing.assert_close(
        scan(**Placement("cpu", torch.float32)(args)), expected, check_device=False
    )
    assert_right(args)


# As a model passes x, B and C to a scan that continues from its convolution.
ALL_LAYOUTS = LAYOUTS | {"time inside": lambda t: with_time_contiguous(t) if t.dim() > 1 else t}


@st.composite
def calls(draw, place):
    dtypes = st.sampled_from(list(_testing.BOUNDS))
    mixed = place.dtype == torch.float32  # Other types stay, or their kernels would hardly run.
    packing = draw(st.sampled_from([None, "seq_idx", "cu_seqlens"]))
    batch = 1 if packing == "cu_seqlens" else draw(st.integers(1, 3))
    groups, length = (
        draw(st.integers(1, 3)),
        draw(st.integers(3, 100 if place.device == "cpu" else 300)),
    )
    cuts = st.lists(st.integers(0, length), max_size=5).map(sorted)
    offsets = [0, *draw(cuts), length]
    sizes = [groups * draw(st.integers(3, 5)), draw(st.integers(1, 70)), draw(st.integers(1, 20))]
    rows = len(offsets) - 1 if packing == "cu_seqlens" else None
    args = arguments(batch, length, *sizes, groups, state_rows=rows, seed=draw(st.integers(0, 999)))
    args["dt_bias"] += 2  # Keeps float16 results clear of its denormals.
    if draw(st.booleans()):
        args["D"] = args["z"][0, 0].clone()
    if packing == "cu_seqlens":
        args["cu_seqlens"] = torch.tensor(offsets)
    if packing == "seq_idx":
        args["seq_idx"] = torch.stack([seq_idx_of(length, draw(cuts), "cpu") for _ in range(batch)])
    for name in draw(st.sets(st.sampled_from(["D", "z", "dt_bias", "initial_state"]))):
        del args[name]
    for name, value in place(args).items():
        if torch.is_tensor(value):
            if value.is_floating_point() and (mixed or name not in set("xBCz")):
                value = value.to(draw(dtypes))
            args[name] = ALL_LAYOUTS[draw(st.sampled_from(list(ALL_LAYOUTS)))](value)
    return args | {"dt_limit": draw(st.sampled_from([None, (0.0601, 0.3001)]))}


def well_conditioned_incoming(args):
    """Of three random incoming gradients, the one whose sums for each head cancel least.

    With a few heads they can all cancel by chance, and a relative error then says nothing.
    The CPU's float32 results decide.
    """
    generator = torch.Generator(args["x"].device).manual_seed(1)
    outputs = dict(zip(("y", "final_state"), scan(**args), strict=True))
    candidates = [_testing.random_incoming(outputs, generator) for _ in range(3)]

    def size(incoming):
        on_cpu = Placement("cpu", torch.float32)
        results, _ = _testing.differentiate(ssm_cuda.chunk_scan, on_cpu(args), on_cpu(incoming))
        sums = [results[name] for name in ("dA", "dD", "ddt_bias") if name in results]
        return math.prod(float(gradient.float().norm()) for gradient in sums)

    return max(candidates, key=size)


@examples(40)
@given(data=st.data())
def test_random_calls(place, data):
    args = data.draw(calls(place))
    assert_right(args, well_conditioned_incoming(args))
    assert ssm_cuda.chunk_scan(**args).stride() == torch.empty_like(args["x"]).stride()
