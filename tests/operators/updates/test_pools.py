"""Slots, padding and packed sequences, for every in-place operator."""

import itertools

import pytest
import torch
from support import assert_update_matches_float64, each_dtype, in_layout
from support.updates import (
    KINDS,
    each_packed_update,
    each_update,
    each_update_by_token,
    indices,
    make,
    packed,
    step_axis,
    steps_of,
)

import ssm_cuda
from ssm_cuda import _testing
from ssm_cuda._testing import relative_error


@pytest.fixture(params=["native", "reference"])
def backend(request):
    with ssm_cuda.use_backend(request.param):
        yield


def changed_slots(state, before):
    return (state != before).flatten(1).any(1).nonzero().flatten().tolist()


@pytest.mark.sanitize
@each_update
@each_dtype
@pytest.mark.parametrize("length", [4, 37])
def test_reads_one_slot_and_writes_another(each_kernel, kind, dtype, length):
    update, args = make(kind, each_kernel, length=length, dtype=dtype, state_dtype=dtype)
    before = args["state"].clone()
    slot_mapping = indices(each_kernel, state_indices=[4, 4, 0], dst_indices=[1, 5, 0])
    assert_update_matches_float64(update, args | slot_mapping)
    assert changed_slots(args["state"], before) == [0, 1, 5]


@each_update
def test_indices_pick_what_a_pool_of_its_own_would_hold(device, backend, kind):
    update, args = make(kind, device)
    own = args["state"][[5, 0, 2]]
    expected = update(**args | {"state": own})
    assert torch.equal(update(**args, **indices(device, state_indices=[5, 0, 2])), expected)
    assert torch.equal(args["state"][[5, 0, 2]], own)


@pytest.mark.sanitize
@each_update
@pytest.mark.parametrize("pad", [-1, 0, 2**31 + 5])
@pytest.mark.parametrize("length", [4, 37])
def test_padded_rows(device, backend, kind, pad, length):
    update, args = make(kind, device, slots=2, length=length)
    before = args["state"].clone()
    args["x"][1:] = torch.nan
    y = update(**args, **indices(device, state_indices=[1, pad, pad]), pad_index=pad)
    assert changed_slots(args["state"], before) == [1]
    assert y[0].isfinite().all() and y[0].any() and not y[1:].any()


@each_update
def test_pad_index_does_not_apply_to_the_default_slots(device, backend, kind):
    update, args = make(kind, device)
    before = args["state"].clone()
    assert update(**args, pad_index=0)[0].any()
    assert changed_slots(args["state"], before) == [0, 1, 2]


@each_update
def test_padded_destination_drops_the_state(device, backend, kind):
    update, args = make(kind, device)
    before = args["state"].clone()
    expected = update(**args | {"state": before.clone()})
    assert torch.equal(update(**args, **indices(device, dst_indices=[-1, 4, -1])), expected)
    assert changed_slots(args["state"], before) == [4]


@pytest.mark.sanitize
@each_update
@pytest.mark.parametrize(("batch", "slots"), [(0, 0), (0, 2), (2, 0)])
def test_no_rows_or_no_slots(device, backend, kind, batch, slots):
    update, args = make(kind, device, batch, slots)
    y = update(**args, state_indices=torch.full((batch,), -1, device=device))
    assert y.shape == args["x"].shape and not y.any()


@pytest.mark.sanitize
@each_update
@pytest.mark.parametrize("bad", [-2, 6, 2**32 + 1, -(2**62)])
@pytest.mark.parametrize("name", ["state_indices", "dst_indices"])
def test_bad_slot_on_a_gpu(cuda, backend, kind, bad, name):
    update, args = make(kind, cuda, length=12)
    before = args["state"].clone()
    y = update(**args, **indices(cuda, **{name: [0, bad, 2]}))
    assert y[1].isnan().all() and y[::2].isfinite().all()
    assert changed_slots(args["state"], before) == [0, 2]


def assert_only_these_rows_are_refused(update, args, lists, refused):
    """The other rows, and the pool, come out as if those were padding."""
    device, spared = args["state"].device, args["state"].clone()
    padded = [-1 if row in refused else slot for row, slot in enumerate(lists["state_indices"])]
    expected = update(
        **args | {"state": spared}, **indices(device, **lists | {"state_indices": padded})
    )
    expected[refused] = torch.nan
    y = update(**args, **indices(device, **lists))
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(args["state"], spared)


@pytest.mark.sanitize
@each_update
@pytest.mark.parametrize("rows", [6, 64, 65, 150])
def test_rows_with_one_slot_are_refused_on_a_gpu(cuda, backend, kind, rows):
    slots = [1, -1, -1, *range(3, rows - 1), 1]
    update, args = make(kind, cuda, rows, rows, length=12)
    assert_only_these_rows_are_refused(update, args, {"state_indices": slots}, [0, rows - 1])


@pytest.mark.sanitize
@each_update
@pytest.mark.parametrize(
    ("sources", "targets", "refused"),
    [
        ([0, 1, 2], [4, 3, 4], [0, 2]),
        ([0, 1, 2], [3, 0, 4], [0, 1]),
        ([0, 0, 0], [-1, -1, 0], [0, 1, 2]),
        ([0, 0, 2], [3, 4, 2], []),
        ([0, -1, 2], [3, 3, -1], []),
    ],
)
def test_destinations_that_collide_are_refused_on_a_gpu(
    cuda, backend, kind, sources, targets, refused
):
    lists = {"state_indices": sources, "dst_indices": targets}
    assert_only_these_rows_are_refused(*make(kind, cuda), lists, refused)


@pytest.mark.sanitize
@each_update_by_token
def test_token_slots_that_collide_are_refused_on_a_gpu(cuda, backend, kind):
    targets = [[3, 4, -1, 5], [6, 6, 1, -1], [-1, 5, 7, 8]]
    lists = {"state_indices": [0, 1, 2], "dst_indices": targets}
    assert_only_these_rows_are_refused(*make(kind, cuda, 3, 9), lists, [0, 2])


@pytest.mark.sanitize
@each_update_by_token
@pytest.mark.parametrize("state_dtype", [torch.float32, torch.float16])
def test_state_after_each_token(each_kernel, kind, state_dtype):
    update, args = make(kind, each_kernel, 2, 9, state_dtype=state_dtype)
    targets = [[3, 0, 4, 5], [1, -1, 1, 8]]
    before = args["state"].clone()
    assert_update_matches_float64(update, args | indices(each_kernel, dst_indices=targets))
    assert changed_slots(args["state"], before) == [0, 1, 3, 4, 5, 8]
    for row, slot, tokens in [(0, 3, 1), (0, 0, 2), (0, 5, 4), (1, 1, 3), (1, 8, 4)]:
        alone = before.clone()
        update(**steps_of(kind, args, 0, tokens) | {"state": alone})
        assert torch.equal(args["state"][slot], alone[row])


@pytest.mark.sanitize
@each_update_by_token
def test_one_bad_token_slot_stops_the_row(cuda, kind):
    update, args = make(kind, cuda, 1, 9)
    before = args["state"].clone()
    assert update(**args, **indices(cuda, dst_indices=[[3, 4, 5, 9]])).isnan().all()
    assert torch.equal(args["state"], before)


@pytest.mark.sanitize
@each_packed_update
@each_dtype
def test_packed_sequences(each_kernel, kind, dtype):
    assert_update_matches_float64(*packed(kind, each_kernel, dtype=dtype))


@pytest.mark.sanitize
@pytest.mark.parametrize("states", [16, 128, 260])
def test_chunk_scan_with_every_plan(each_chunk_plan, states):
    device = each_chunk_plan.device
    args = packed("chunk scan", device)[1]
    args |= _testing.for_pool(
        _testing.chunk_scan_arguments(1, 150, 3, 72, states, state_rows=9, device=device)
    )
    args = in_layout(each_chunk_plan(args), "padded", ["state"])
    before = args["state"].clone()
    assert_update_matches_float64(ssm_cuda.chunk_scan_update, args)
    assert changed_slots(args["state"], before) == [1, 2, 4, 5, 6, 8]


@each_packed_update
def test_each_packed_sequence_is_as_alone(device, backend, kind):
    update, args = packed(kind, device)
    args["state"][[2, 4, 6]] = torch.nan
    before = args["state"].clone()
    y = update(**args)
    lists = [
        args.pop(name).tolist() for name in ("state_indices", "dst_indices", "has_initial_state")
    ]
    spans = itertools.pairwise(args.pop("cu_seqlens").tolist())
    for (begin, end), source, target, resumes in zip(spans, *lists, strict=True):
        own = y.narrow(step_axis(kind), begin, end - begin)
        if source == -1:
            assert not own.any()
            continue
        state = before[source][None].clone() if resumes else torch.zeros_like(before[:1])
        alone = update(**steps_of(kind, args, begin, end) | {"state": state})
        assert relative_error(own, alone) < 2e-5
        assert relative_error(args["state"][target], state[0]) < 2e-5


@pytest.mark.sanitize
@each_packed_update
@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize(
    "offsets", [[0, 99, 2**40], [-7, 20, 10], [30, -(2**40), 5], [5, 15, 20], [0, 30, 20]]
)
def test_bad_offsets_give_nan_and_write_no_slot_on_a_gpu(cuda, kind, backend, offsets):
    for state_dtype in (torch.float32, torch.bfloat16):
        update, args = make(kind, cuda, 1, 4, 40, state_dtype)
        before = args["state"].clone()
        with ssm_cuda.use_backend(backend):
            y = update(**args, **indices(cuda, cu_seqlens=offsets, state_indices=[1, -1]))
        assert y.isnan().all()
        assert torch.equal(args["state"], before)


@pytest.mark.sanitize
@each_packed_update
@pytest.mark.parametrize("offsets", [[0, 9, 21], [0, 0, 0], [0]])
def test_steps_after_the_last_offset_start_from_zero_and_touch_no_slot(device, kind, offsets):
    update, args = make(kind, device, 1, 4, 70)
    slots, end = [3, 1][: len(offsets) - 1], offsets[-1]
    rows = indices(device, cu_seqlens=offsets) | {
        "state_indices": torch.tensor(slots).to(device, int)
    }
    unpadded = steps_of(kind, args, 0, end) | {"state": args["state"].clone()}
    padding = steps_of(kind, args, end, 70) | {"state": torch.zeros_like(args["state"])}
    expected = torch.cat([update(**unpadded, **rows), update(**padding)], step_axis(kind))
    assert relative_error(update(**args, **rows), expected) < 2e-5
    assert relative_error(args["state"], unpadded["state"]) < 2e-5


@pytest.mark.parametrize(
    ("kind", "whole"),
    [("conv", "causal_conv1d"), ("selective scan", "selective_scan"), ("chunk scan", "chunk_scan")],
)
@pytest.mark.parametrize("cuts", [[], [1, 2, 3], [64, 65, 130], [33, 33, 99]], ids=str)
def test_prefill_in_pieces_gives_the_whole(device, kind, whole, cuts):
    update, args = make(kind, device, 2, 2, 131)
    inputs = {name: v for name, v in args.items() if name != "state"}
    y, final = getattr(ssm_cuda, whole)(
        **inputs, initial_state=args["state"], return_final_state=True
    )
    pieces = [update(**steps_of(kind, args, *span)) for span in itertools.pairwise([0, *cuts, 131])]
    assert relative_error(torch.cat(pieces, step_axis(kind)), y) < 2e-5
    assert relative_error(args["state"], final) < 2e-5


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "conv" not in kind])
def test_out(device, backend, kind):
    update, args = make(kind, device)
    expected = update(**args | {"state": args["state"].clone()})
    out = torch.full_like(expected, torch.nan)
    assert update(**args, out=out) is out and torch.equal(out, expected)
