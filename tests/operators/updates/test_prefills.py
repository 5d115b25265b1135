"""Both scans' prefills: every kind of pool in place, and the checkpoints inside a row."""

import itertools
import math

import pytest
import torch
from support import assert_update_matches_float64, error_of, in_layout
from support.plans import PLANS
from support.refusals import assert_refused
from support.registry import OPERATORS
from support.updates import indices, make, steps_of

import ssm_cuda
from ssm_cuda import _testing

each_prefill = pytest.mark.parametrize("kind", ["selective scan", "chunk scan"])
each_pool_type = pytest.mark.parametrize("pool_type", list(_testing.BOUNDS), ids=str)
each_prefill_plan = pytest.mark.parametrize(
    "plan",
    PLANS["selective_scan"] + PLANS["chunk_scan"],
    ids=lambda p: f"{p.family}-{p}",
    indirect=True,
)

# The checkpoints lie after one token, inside a chunk, on its edge, at a row's end, and nowhere.
PACKED = {
    "cu_seqlens": [0, 1, 4, 4, 4, 204, 215, 345, 415, 420, 490],
    "state_indices": [8, 2, 3, 4, 0, -1, 6, 7, 9, 10],
    "dst_indices": [8, 2, 1, 4, 0, -1, 5, -1, 9, 10],
    "has_initial_state": [True, False, True, False, True, True, True, True, True, True],
    "checkpoint_offsets": [1, 1, 0, 0, 77, 5, 64, 70, 2, 0],
    "checkpoint_indices": [11, 12, 11, 0, 13, 14, 15, 16, -1, 8],
}
BATCHED = {
    "state_indices": [3, -1, 0, 1, 2],
    "checkpoint_offsets": [131, 9, 200, 0, 1],
    "checkpoint_indices": [4, 5, 6, 7, 8],
}


@pytest.fixture(params=["native", "reference"])
def backend(request):
    with ssm_cuda.use_backend(request.param):
        yield


def in_pages(pool):
    """Each slot lies in a page of its own, which is larger and otherwise holds NaN."""
    size = pool[0].numel()
    pages = pool.new_full((len(pool), size + 48), torch.nan)
    return pages, pages[:, 16 : 16 + size].view(pool.shape).copy_(pool)


def prefill_for(plan, batch, length, states, pool_type):
    """The decays are slow, so that a state from the wrong place shows in the last step."""
    options = {"state_rows": 17, "device": plan.device, "dtype": plan.dtype or pool_type}
    if plan.family == "chunk_scan":
        args = _testing.chunk_scan_arguments(batch, length, 2, 72, states, **options)
    else:
        args = _testing.selective_scan_arguments(batch, 40, length, states, **options)
    args["A"] /= 100
    return getattr(ssm_cuda, f"{plan.family}_update"), _testing.for_pool(args, pool_type)


def changed_slots(state, before):
    return (state != before).flatten(1).any(1).nonzero().flatten().tolist()


@pytest.mark.sanitize
@each_prefill_plan
@each_pool_type
@pytest.mark.parametrize("states", [16, 21, 136])
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("has_checkpoints", [False, True])
def test_paged_pool(plan, pool_type, states, is_packed, has_checkpoints):
    update, args = prefill_for(plan, *((1, 496) if is_packed else (5, 200)), states, pool_type)
    lists = PACKED if is_packed else BATCHED
    lists = {k: v for k, v in lists.items() if has_checkpoints or "checkpoint" not in k}
    before = args["state"]
    pages, pool = in_pages(before)
    assert_update_matches_float64(update, args | {"state": pool} | indices(plan.device, **lists))
    finals = [0, 1, 2, 4, 5, 8, 9, 10] if is_packed else [0, 1, 2, 3]
    checkpoints = [11, 12, 13, 15, 16] if is_packed else [4, 6, 8]
    assert changed_slots(pool, before) == finals + checkpoints * has_checkpoints
    assert pages.isnan().sum() == pages.numel() - pool.numel()


@pytest.mark.sanitize
@each_prefill_plan
def test_pool_whose_states_are_not_contiguous(plan):
    update, args = prefill_for(plan, 1, 496, 16, torch.bfloat16)
    args = in_layout(args, "swapped", ["state"]) | indices(plan.device, **PACKED)
    assert_update_matches_float64(update, args)


@each_prefill
def test_checkpoint_of_known_values(device, backend, kind):
    """The state halves at each step and gains 1, so from 4 it is 2 + 2 / 2^t after t steps."""
    update, args = make(kind, device, 2, 4, 5)
    args = {k: torch.ones_like(args[k]) for k in ("state", "x", "dt", "A", "B", "C")}
    args["A"] *= -math.log(2)
    args["state"] *= 4
    update(**args, **indices(device, checkpoint_offsets=[1, 3], checkpoint_indices=[3, 2]))
    expected = torch.tensor([2.0625, 2.0625, 2.25, 3.0], device=device)
    assert (args["state"].movedim(0, -1) - expected).abs().max() < 1e-5


@each_prefill
@pytest.mark.parametrize("offset", [1, 31, 32, 33, 64, 100, 129, 130])
def test_checkpoint_is_the_state_of_a_shorter_prefill(device, backend, kind, offset):
    update, args = make(kind, device, 1, 2, 130)
    shorter = steps_of(kind, args, 0, offset) | {"state": args["state"].clone()}
    update(**shorter)
    update(**args, **indices(device, checkpoint_offsets=[offset], checkpoint_indices=[1]))
    assert _testing.relative_error(args["state"][1], shorter["state"][0]) < 2e-5


@each_prefill_plan
def test_scan_goes_on_from_the_unrounded_checkpoint(plan):
    update, args = prefill_for(plan, 1, 496, 16, torch.bfloat16)
    args |= indices(plan.device, **PACKED)
    wide = args["state"].float()
    assert torch.equal(update(**args | {"state": wide}), update(**args))
    assert torch.equal(args["state"], wide.bfloat16())


@each_prefill
@pytest.mark.parametrize("pool_type", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("splits", [1, 2])
def test_states_are_not_copied(cuda, kind, pool_type, splits):
    rows, options = 128, {"state_rows": 257, "dtype": torch.bfloat16, "device": cuda}
    if kind == "chunk scan":
        args = _testing.chunk_scan_arguments(1, 2 * rows, 4, **options)
    else:
        args = _testing.selective_scan_arguments(1, 2048, 2 * rows, **options)
    args = _testing.for_pool(args, pool_type)
    own = torch.arange(rows, device=cuda)
    args |= {
        "state": in_pages(args["state"])[1],
        "cu_seqlens": torch.arange(0, 2 * rows + 1, 2, device=cuda),
        "checkpoint_offsets": own % 3,
        "checkpoint_indices": own + rows,
    }
    name = kind.replace(" ", "_")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with _testing.force_plans(**{name: {"splits": splits}}):
        y = getattr(ssm_cuda, f"{name}_update")(**args)
    held = torch.cuda.max_memory_allocated() - before - y.nbytes
    assert held < args["state"][:rows].nbytes / 4


# Each is for three rows of 4 tokens that read the slots 0, 1 and 2, of 6.
BAD_CHECKPOINTS = [
    (
        [0, 5, 1],
        [3, 4, 5],
        [1],
        "checkpoint_offsets must be from 0 to the row's 4 tokens, got 5 in row 1",
    ),
    ([-1, 4, 1], [3, 4, 5], [0], "checkpoint_offsets must be from 0 .*, got -1 in row 0"),
    ([1, 1, 2**40], [3, 4, 5], [2], "checkpoint_offsets must be .*, got 1099511627776 in row 2"),
    (
        [1, 1, 1],
        [3, 4, 6],
        [2],
        "checkpoint_indices must be pad_index or among the 6 slots of state, got 6 in row 2",
    ),
    ([1, 1, 1], [-2, 4, 5], [0], "checkpoint_indices must be pad_index .*, got -2 in row 0"),
    (
        [1, 1, 1],
        [3, 1, 5],
        [1],
        "a checkpoint needs a slot of its own, but row 1 also reads or writes slot 1",
    ),
    ([1, 1, 1], [3, 4, 3], [0, 2], "a slot .* row 2 writes slot 3 and row 0 uses it"),
    ([1, 1, 1], [3, 4, 0], [0, 2], "a slot .* row 2 writes slot 0 and row 0 uses it"),
]
each_bad_checkpoint = pytest.mark.parametrize(
    ("offsets", "slots", "refused", "message"), BAD_CHECKPOINTS, ids=range(len(BAD_CHECKPOINTS))
)


@pytest.mark.parametrize("entry_point", ["native", "reference", "operator"])
@each_prefill
@each_bad_checkpoint
def test_checkpoints_are_checked_on_the_cpu(entry_point, kind, offsets, slots, refused, message):
    update, args = make(kind, "cpu")
    args |= indices("cpu", checkpoint_offsets=offsets, checkpoint_indices=slots)
    assert_refused(OPERATORS[update.__name__], entry_point, args, error_of(entry_point), message)


@pytest.mark.sanitize
@each_prefill
@each_bad_checkpoint
def test_bad_checkpoints_are_refused_on_a_gpu(
    cuda, backend, kind, offsets, slots, refused, message
):
    """The other rows, and the pool, come out as if the refused rows were padding."""
    update, args = make(kind, cuda)
    args |= indices(cuda, checkpoint_offsets=offsets, checkpoint_indices=slots)
    spared = args | {"state": args["state"].clone()}
    padded = [-1 if row in refused else row for row in range(3)]
    expected = update(**spared, **indices(cuda, state_indices=padded))
    expected[refused] = torch.nan
    torch.testing.assert_close(update(**args), expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(args["state"], spared["state"])


@each_prefill
def test_offset_is_checked_against_its_own_packed_row(device, kind):
    update, args = make(kind, device, 1, 4, 40)
    args |= indices(
        device, cu_seqlens=[0, 10, 40], checkpoint_offsets=[11, 0], checkpoint_indices=[2, 3]
    )
    before = args["state"].clone()
    if device == "cpu":
        with pytest.raises(ValueError, match="from 0 to the row's 10 tokens, got 11 in row 0"):
            update(**args)
    else:
        assert update(**args).isnan().sum() == args["x"].numel() // 4
    assert changed_slots(args["state"], before) == ([] if device == "cpu" else [1])


@each_prefill
def test_graph_is_replayed_with_other_checkpoints(cuda, kind):
    update, args = make(kind, cuda, 1, 6, 150, torch.bfloat16)
    names = "cu_seqlens", "checkpoint_offsets", "checkpoint_indices"
    calls = [([0, 70, 150], [0, 0], [2, 3]), ([0, 9, 150], [9, 77], [5, 4])]
    args |= indices(cuda, **dict(zip(names, calls[0], strict=True)))
    update(**args)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = update(**args)
    for call in itertools.chain(calls, calls[::-1]):
        for name, values in zip(names, call, strict=True):
            args[name].copy_(torch.tensor(values))
        eager = args["state"].clone()
        expected = update(**args | {"state": eager})
        graph.replay()
        assert torch.equal(y, expected) and torch.equal(args["state"], eager)
