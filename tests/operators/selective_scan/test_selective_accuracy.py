"""Outputs and all gradients against float64, on every instruction set and split of time."""

import pytest
import torch
from support import each_dtype, swap_inner_axes
from support.selective_scan import TILE, arguments, assert_right, seq_idx_of

import ssm_cuda
from ssm_cuda import _testing

both_directions = pytest.mark.parametrize("reverse", [False, True], ids=["onward", "reverse"])


@pytest.mark.sanitize
@each_dtype
@both_directions
@pytest.mark.parametrize("states", [3, 16, 36])
@pytest.mark.parametrize("swapped", ["", "x z dt B C", "x z B C", "dt"])
def test_every_kernel(each_plan, dtype, reverse, states, swapped):
    """Whole and partial tiles and blocks, in sizes that allow 16-byte accesses."""
    args = arguments(2, 72, 3 * TILE + 8, states, dtype=dtype, device=each_plan)
    args |= {name: swap_inner_axes(args[name]) for name in swapped.split()}
    assert_right(args | {"reverse": reverse})


@both_directions
@pytest.mark.parametrize("length", [1, 2, 5, TILE - 1, TILE, TILE + 1, 2 * TILE, 2 * TILE + 1, 197])
def test_lengths(each_plan, length, reverse):
    assert_right(arguments(2, 35, length, device=each_plan) | {"reverse": reverse})


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("states", [1, 2, 4, 5, 8, 17, 32, 50])
def test_state_sizes(each_plan, states, dtype):
    assert_right(arguments(2, 24, 72, states, dtype=dtype, device=each_plan))


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize(("dim", "groups"), [(1, 1), (6, 6), (36, 3), (192, 2), (260, 2)])
def test_groups(each_plan, dim, groups, swap):
    args = arguments(2, dim, 40, 16, groups, dtype=torch.bfloat16, device=each_plan)
    assert_right(args | {name: swap_inner_axes(args[name]) for name in ("x", "z", "dt") if swap})


@pytest.mark.parametrize("left_out", ["D", "z", "dt_bias", "initial_state", "D z initial_state"])
@each_dtype
def test_optional_arguments(each_plan, left_out, dtype):
    args = arguments(2, 64, 72, dtype=dtype, device=each_plan)
    assert_right(args | dict.fromkeys(left_out.split()))


@pytest.mark.parametrize("softplus", [False, True])
@pytest.mark.parametrize("limit", [None, (0.01, 0.05), (0.0, float("inf"))])
@pytest.mark.parametrize(("dtype", "length"), [(torch.float32, 45), (torch.bfloat16, 40)])
def test_dt_transform(each_plan, softplus, limit, dtype, length):
    args = arguments(2, 20, length, dtype=dtype, device=each_plan)
    if not softplus:
        args["dt"], args["dt_bias"] = args["dt"] * 0.02, args["dt_bias"] * -0.005
    assert_right(args | {"dt_softplus": softplus, "dt_limit": limit})


@pytest.mark.sanitize
@pytest.mark.parametrize("reverse", [False, True])
def test_an_only_channel_may_have_any_stride(device, reverse):
    args = arguments(2, 1, 40, dtype=torch.bfloat16, device=device) | {"reverse": reverse}
    strided = {name: args[name].as_strided((2, 1, 40), (40, 1, 1)) for name in ("x", "dt", "z")}
    y = ssm_cuda.selective_scan(**args | strided)
    assert torch.equal(y, ssm_cuda.selective_scan(**args))


def test_broadcast_views(device):
    args = arguments(3, 20, 40, device=device)
    args["dt"] = args["dt"][:, :, :1].expand(-1, -1, 40)
    args["x"] = args["x"][:1].expand(3, -1, -1)
    args["B"] = args["B"][:1, :, :1].expand(3, -1, 40)
    args["A"] = args["A"][:, :1].expand(-1, 16)
    assert_right(args, {"y": torch.ones((), device=device).expand(3, 20, 40)})


@each_dtype
@pytest.mark.parametrize("out_dtype", list(_testing.BOUNDS))
def test_out_dtype(device, dtype, out_dtype):
    args = arguments(2, 48, 72, 1, 2, dtype=dtype, device=device) | {"out_dtype": out_dtype}
    assert ssm_cuda.selective_scan(**args).dtype == out_dtype
    assert_right(args)


@pytest.mark.sanitize
@both_directions
@pytest.mark.parametrize(
    ("dtype", "states"), [(torch.float32, 20), *((torch.bfloat16, n) for n in (4, 16, 40))]
)
def test_seq_idx(each_plan, reverse, dtype, states):
    length = 5 * TILE + 8
    starts = [[1, 2, 31, 32, 33, 100, length - 1], [], [64], [96, 128]]
    seq_idx = torch.stack([seq_idx_of(length, row, each_plan) for row in starts])
    args = arguments(len(starts), 40, length, states, dtype=dtype, device=each_plan)
    assert_right(args | {"seq_idx": seq_idx, "reverse": reverse})


@pytest.mark.sanitize
@both_directions
@pytest.mark.parametrize("initial", [False, True])
@pytest.mark.parametrize(
    "offsets", [[0, 165], [0, 0, 1, 2, 32, 32, 32, 63, 160, 165, 165], [0, 64, 128], [0, 0, 0]]
)
def test_cu_seqlens(each_plan, reverse, initial, offsets):
    args = arguments(1, 40, offsets[-1], 18, device=each_plan, state_rows=len(offsets) - 1)
    args["cu_seqlens"] = torch.tensor(offsets, dtype=torch.int32, device=each_plan)
    assert_right(args | {"reverse": reverse} | ({} if initial else {"initial_state": None}))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("swapped", ["", "x z dt B C", "x z B C"])
def test_cu_seqlens_in_aligned_16_bits(each_plan, dtype, swapped):
    offsets = [0, 0, 1, 2, 8, 15, 32, 32, 63, 160, 168, 168]
    args = arguments(
        1, 40, offsets[-1], 13, dtype=dtype, device=each_plan, state_rows=len(offsets) - 1
    )
    args |= {name: swap_inner_axes(args[name]) for name in swapped.split()}
    assert_right(args | {"cu_seqlens": torch.tensor(offsets, device=each_plan)})


@pytest.mark.sanitize
@both_directions
@pytest.mark.parametrize("length", [1, 3, 9, TILE + 1, 197])
def test_channel_last_lengths(each_plan, reverse, length):
    """The channels are a multiple of 8, so any length takes the fastest kernels."""
    args = arguments(2, 40, length, dtype=torch.bfloat16, device=each_plan) | {"reverse": reverse}
    assert_right(args | {name: swap_inner_axes(args[name]) for name in ("x", "z", "dt")})


@pytest.mark.sanitize
@both_directions
@pytest.mark.parametrize("blocks", [1, 2, 5, 11, 1000])
@pytest.mark.parametrize("packed", [False, True])
def test_stream_k_changes_no_bit(cuda, reverse, blocks, packed):
    """Shares of several sequences, of parts of two, and of the middle of one."""
    length = 4 * TILE + 8
    args = arguments(3, 72, length, dtype=torch.bfloat16, device=cuda) | {"reverse": reverse}
    if packed:
        args["seq_idx"] = seq_idx_of(length, [5, 32, 70], cuda).expand(3, -1)

    def scan(**forced):
        with _testing.force_plans(selective_scan=forced):
            return _testing.differentiate(ssm_cuda.selective_scan, args)[0]

    torch.testing.assert_close(scan(stream_k_blocks=blocks), scan(splits=1), rtol=0, atol=0)


@pytest.mark.parametrize("swapped", ["", "x z dt"])
def test_the_kernels_for_reverse_change_no_output(cuda, swapped):
    args = arguments(2, 72, 3 * TILE + 8, dtype=torch.bfloat16, device=cuda) | {"reverse": True}
    args |= {name: swap_inner_axes(args[name]) for name in swapped.split()}

    def scan(**changes):
        with _testing.force_plans(selective_scan={"splits": 1}):
            return ssm_cuda.selective_scan(**args | changes, return_final_state=True)

    # A limit on dt selects the general kernel, and this one is never reached.
    torch.testing.assert_close(scan(), scan(dt_limit=(0.0, 1e9)), rtol=0, atol=0)


@pytest.mark.parametrize("A", [0.0, 0.5, -500.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_decay_of_either_sign(each_plan, A, dtype):
    args = arguments(1, 8, 136, dtype=dtype, device=each_plan)
    assert_right(args | {"A": args["A"].abs() / 16 * A})


@both_directions
def test_two_pieces_equal_one(device, reverse):
    args = arguments(2, 16, 90, device=device) | {"reverse": reverse}
    y, final_state = ssm_cuda.selective_scan(**args, return_final_state=True)
    state = args["initial_state"]
    for piece in [slice(0, 37), slice(37, 90)][:: -1 if reverse else 1]:
        part = {name: args[name][..., piece] for name in ("x", "dt", "B", "C", "z")}
        part["initial_state"] = state
        y_part, state = ssm_cuda.selective_scan(**args | part, return_final_state=True)
        assert _testing.relative_error(y_part, y[..., piece]) < 1e-6
    assert _testing.relative_error(state, final_state) < 1e-6
