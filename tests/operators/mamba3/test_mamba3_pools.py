"""The prefill and the step, on four pools."""

import pytest
import torch
from support import assert_same_bits, assert_update_matches_float64, each_dtype
from support.mamba3 import POOLS, chunk_tokens, each_variant, offsets_of, without
from support.updates import indices

import ssm_cuda
from ssm_cuda import _testing
from ssm_cuda._ops.mamba3 import PAIRINGS

pytestmark = pytest.mark.sanitize
update = ssm_cuda.mamba3_update
each_form = pytest.mark.parametrize("tokens", [None, 1, 2, 37])


def make(device, batch=3, sizes=(4, 20, 16, 2), slots=6, **options):
    return _testing.mamba3_update_arguments(batch, *sizes, slots=slots, device=device, **options)


def copies(args):
    return {name: args[name].clone() for name in POOLS}


def assert_only_these_slots_changed(args, before, slots):
    for name in POOLS:
        changed = (args[name] != before[name]).flatten(1).any(1)
        assert changed.nonzero().flatten().tolist() == slots, name


@pytest.mark.parametrize("ranks", [None, *range(1, 9)])
@pytest.mark.parametrize(
    "sizes",
    [(4, 64, 128, 1), (6, 64, 64, 3), (2, 130, 256, 2), (3, 7, 6, 1), (2, 33, 40, 1)],
    ids=str,
)
@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("state_dtype", list(_testing.BOUNDS), ids=str)
def test_steps(each_kernel, ranks, sizes, pairing, state_dtype):
    for dtype, each_rank in ((torch.float32, False), (torch.bfloat16, True)):
        options = {"ranks": ranks, "pairing": pairing, "each_rank": each_rank, "dtype": dtype}
        args = make(each_kernel, 2, sizes, 2, state_dtype=state_dtype, **options)
        assert_update_matches_float64(update, args)


@pytest.mark.parametrize(
    ("pairs", "A_form", "absent"),
    [
        (0, "direct", ""),
        (1, "log_decay", "D"),
        (7, "softplus", "z z_weight"),
        (8, "heavy_tail", "B_bias"),
        (17, "direct", "C_bias"),
        (20, "softplus", "dt_bias"),
    ],
)
@pytest.mark.parametrize("pairing", PAIRINGS)
@each_variant
def test_options_of_a_step(device, pairs, pairing, A_form, absent, ranks):
    options = {"pairs": pairs, "pairing": pairing, "A_form": A_form, "own_rates": pairs % 2 == 1}
    args = make(device, sizes=(4, 20, 40, 2), ranks=ranks, **options)
    args["A_floor"] = 0.7 if A_form in ("heavy_tail", "softplus") else 0.0
    assert_update_matches_float64(update, without(args, *absent.split()))


@each_form
@pytest.mark.parametrize("name", ["state", "B_state", "x_state", *_testing.MAMBA3_ACTIVATIONS])
def test_each_argument_has_its_own_type(device, tokens, name):
    args = make(device, tokens=tokens, ranks=2, dtype=torch.bfloat16)
    assert_update_matches_float64(update, args | {name: args[name].half()})


@each_form
@each_variant
@each_dtype
def test_reads_one_slot_and_writes_another(each_kernel, tokens, ranks, dtype):
    args = make(each_kernel, 4, tokens=tokens, ranks=ranks, dtype=dtype, state_dtype=dtype)
    before = copies(args)
    slots = indices(each_kernel, state_indices=[4, 4, 0, 2], dst_indices=[1, 5, 0, -1])
    assert_update_matches_float64(update, args | slots)
    assert_only_these_slots_changed(args, before, [0, 1, 5])


@each_form
@each_variant
def test_padded_rows(device, tokens, ranks):
    args = make(device, tokens=tokens, ranks=ranks, each_rank=ranks == 3)
    before = copies(args)
    args["x"][1:] = torch.nan
    y = update(**args, **indices(device, state_indices=[1, 7, 7]), pad_index=7)
    assert_only_these_slots_changed(args, before, [1])
    assert y[0].isfinite().all() and y[0].any() and not y[1:].any()


@each_form
@each_variant
def test_a_fresh_row_reads_nothing(device, tokens, ranks):
    args = make(device, tokens=tokens, ranks=ranks, slots=3)
    cleared = copies(args)
    for name in POOLS:
        args[name][1], cleared[name][1] = torch.nan, 0
    y = update(**args, **indices(device, has_initial_state=[True, False, True]))
    expected = {"y": update(**args | cleared)} | cleared
    torch.testing.assert_close({"y": y} | copies(args), expected)


@each_variant
@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_packed_prefills(each_chunk_plan, ranks, state_dtype):
    """The sequences are short, empty, fresh and padded, and padding follows the last."""
    chunk = chunk_tokens(ranks)
    lengths = [1, 2, 0, 0, 2 * chunk + 3, 11, chunk, 0]
    options = {"tokens": sum(lengths) + 5, "ranks": ranks, "state_dtype": state_dtype}
    args = make("cpu", 1, slots=10, **options) | indices(
        "cpu",
        state_indices=[8, 2, 3, 4, 0, -1, 6, 9],
        dst_indices=[8, 2, 1, 4, 5, -1, 6, 9],
        has_initial_state=[True, False, True, False, True, True, False, True],
    )
    args = each_chunk_plan(args | {"cu_seqlens": offsets_of(lengths)})
    before = copies(args)
    assert_update_matches_float64(update, args)
    assert_only_these_slots_changed(args, before, [1, 2, 4, 5, 6, 8])


@each_form
@each_variant
def test_out_may_be_x(device, tokens, ranks):
    """The last x must be kept before the output replaces it."""
    args = make(device, tokens=tokens, ranks=ranks)
    pools = copies(args)
    expected = {"y": update(**args | pools)} | pools
    assert_same_bits({"y": update(**args, out=args["x"])} | copies(args), expected)


@pytest.mark.parametrize("name", ["phase_state", "B_state", "x_state"])
def test_pools_that_share_memory_are_refused(device, name):
    args = make(device)
    args[name] = args["state"].flatten()[: args[name].numel()].view(args[name].shape)
    before = copies(args)
    with pytest.raises(ValueError, match="must not share memory"):
        update(**args)
    assert_same_bits(copies(args), before)


BAD_SLOTS = [
    ({"state_indices": [0, 6, 2]}, [1]),
    ({"state_indices": [0, -(2**62), 2]}, [1]),
    ({"state_indices": [0, 1, 2], "dst_indices": [0, 2**32 + 1, 2]}, [1]),
    ({"state_indices": [1, 0, 1]}, [0, 2]),
    ({"state_indices": [0, 1, 2], "dst_indices": [3, 0, 4]}, [0, 1]),
]


@each_form
@pytest.mark.parametrize("lists", [lists for lists, _ in BAD_SLOTS], ids=str)
def test_bad_slots_raise_on_the_cpu(tokens, lists):
    args = make("cpu", tokens=tokens)
    before = copies(args)
    with pytest.raises(ValueError, match=r"mamba3_update: .*(slot|indices)"):
        update(**args, **indices("cpu", **lists))
    assert_same_bits(copies(args), before)


@each_form
@each_variant
@pytest.mark.parametrize(("lists", "refused"), BAD_SLOTS, ids=str)
def test_bad_slots_give_nan_on_a_gpu(cuda, tokens, ranks, lists, refused):
    """The other rows, and the pools, come out as if the bad rows were padding."""
    args = make(cuda, tokens=tokens, ranks=ranks)
    padded = {k: [-1 if row in refused else v[row] for row in range(3)] for k, v in lists.items()}
    pools = copies(args)
    expected = update(**args | pools, **indices(cuda, **padded))
    expected[refused] = torch.nan
    y = update(**args, **indices(cuda, **lists))
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)
    assert_same_bits(copies(args), pools)


@pytest.mark.parametrize(
    "offsets", [[0, 30, 20, 37], [0, 5, 9, 38], [1, 5, 9, 37], [0, -(2**40), 9, 37]]
)
def test_bad_offsets_give_nan_on_a_gpu(cuda, offsets):
    args = make(cuda, 1, tokens=37, ranks=2)
    before = copies(args)
    assert update(**args, **indices(cuda, cu_seqlens=offsets)).isnan().all()
    assert_same_bits(copies(args), before)
