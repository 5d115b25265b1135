"""The step on packed rows, and from the state of the last accepted token."""

import math

import pytest
import torch
from support import assert_update_matches_float64, each_dtype
from support.updates import assert_only_these_rows_are_refused, changed, indices

import ssm_cuda
from ssm_cuda._testing import ACTIVATIONS
from ssm_cuda._testing import state_update_arguments as arguments

update = ssm_cuda.state_update
each_shape = pytest.mark.parametrize(
    "shape",
    [(40, 16), (6, 136), (9, 5), (2, 24, 128), (2, 5, 8), (2, 9, 256), (2, 3, 264)],
    ids=str,
)
each_backend = pytest.mark.parametrize(
    "function", [update, ssm_cuda.reference.state_update], ids=["native", "reference"]
)


def tokens_of(args, chosen):
    return args | {name: args[name][chosen] for name in ACTIVATIONS}


@each_backend
def test_known_drafts(device, function):
    """Each token halves the state and adds its x. Slot s starts at 16 * s."""
    x = torch.arange(1.0, 8, device=device)[:, None]
    ones = torch.ones(7, 4, device=device)
    state = 16 * torch.arange(10.0, device=device).view(10, 1, 1).repeat(1, 1, 4)
    routing = indices(
        device,
        cu_seqlens=[0, 3, 3, 4, 5],
        state_indices=[[1, 2, 3], [4, 5, 6], [0, 0, 0], [7, 8, 9]],
        num_accepted=[2, 3, 99, 0],
    )
    A = -math.log(2) * ones[:1]
    y = function(state, x, ones[:, :1], A, ones, ones / 4, pad_index=0, **routing)
    assert y.flatten().tolist() == pytest.approx([17, 10.5, 8.25, 0, 61, 0, 0])
    assert state[:, 0, 3].tolist() == pytest.approx([0, 17, 10.5, 8.25, 64, 80, 96, 61, 128, 144])


@pytest.mark.sanitize
@each_dtype
@each_shape
def test_packed_rows(each_kernel, dtype, shape):
    args = arguments(13, *shape, slots=17, dtype=dtype, state_dtype=dtype, device=each_kernel)
    slots = torch.arange(16, device=each_kernel).flip(0).view(4, 4)
    args |= indices(each_kernel, cu_seqlens=[0, 4, 4, 5, 8])
    for routing in (
        {},
        {"state_indices": slots[:, 0], "dst_indices": slots[:, 1]},
        {"state_indices": slots[:, 2], "dst_indices": slots},
        {"state_indices": slots} | indices(each_kernel, num_accepted=[4, 1, 0, 2]),
    ):
        assert_update_matches_float64(update, args | routing)


@pytest.mark.sanitize
@pytest.mark.parametrize("offsets", [[0], [0, 0]])
@pytest.mark.parametrize("shape", [(40, 16), (9, 5)], ids=str)
def test_tokens_without_a_row_give_zeros(device, offsets, shape):
    args = arguments(3, *shape, device=device) | indices(device, cu_seqlens=offsets)
    before = args["state"].clone()
    assert not update(**args, out=torch.ones_like(args["x"])).any()
    assert torch.equal(args["state"], before)


@each_dtype
@each_shape
def test_bits_do_not_depend_on_the_batch_or_the_packing(device, dtype, shape):
    rows = 500  # Mamba-1 then has another thread tile than alone.
    args = arguments(rows, *shape, dtype=dtype, state_dtype=dtype, device=device)
    before, own = args.pop("state"), torch.arange(rows + 1, device=device)

    def first_row(args, **routing):
        state = before.clone()
        return update(state, **args, **routing).flatten()[: before[0, ..., 0].numel()], state[0]

    alone = first_row(tokens_of(args, slice(1)))
    strided = args | {"B": args["B"].repeat_interleave(2, -1)[..., ::2]}
    for other in (
        first_row(args),
        first_row(strided),
        first_row(args, cu_seqlens=own),
        first_row(tokens_of(args, (None, slice(3))), **indices(device, dst_indices=[[0, 1, 2]])),
    ):
        assert all(map(torch.equal, other, alone))


@each_shape
def test_accepted_tokens_give_the_bits_of_single_steps(device, shape):
    args = arguments(12, *shape, slots=4, device=device)
    pool = args.pop("state")
    state = pool[:1].clone()
    expected = torch.cat([update(state, **tokens_of(args, slice(t, t + 1))) for t in range(12)])
    done, accepted = 0, 1
    for count in (2, 4, 1, 3, 2):
        drafts = [*range(done, done + count), *[0] * (4 - count)]
        routing = indices(device, state_indices=[[0, 1, 2, 3]], num_accepted=[accepted])
        y = update(pool, **tokens_of(args, torch.tensor([drafts], device=device)), **routing)
        assert torch.equal(y[0, :count], expected[done : done + count])
        done, accepted = done + count, count
    assert torch.equal(pool[accepted - 1], state[0])


def ragged(device, rows, shape=(2, 8, 16)):
    """Each row has two tokens and three slots."""
    own = torch.arange(rows + 1, device=device)
    slots = torch.arange(3 * rows, device=device).view(rows, 3)
    args = arguments(2 * rows + 3, *shape, slots=3 * rows, device=device)
    return args | {"cu_seqlens": 2 * own, "state_indices": slots, "num_accepted": own[1:] % 4}


@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("num_accepted", 1, 4, "num_accepted must be from 0 to the 3 columns of state_indices"),
        ("num_accepted", 2, -1, "num_accepted must be .*, got -1 in row 2"),
        ("cu_seqlens", 3, 8, "no more tokens than the 3 columns of state_indices, got 4 in row 2"),
        ("cu_seqlens", 2, 1, "cu_seqlens must rise from 0"),
        ("state_indices", 5, 9, "state_indices must be pad_index or among the 9 slots"),
        ("state_indices", 5, 0, "a slot that one row writes must be no other's"),
    ],
)
def test_bad_rows_raise_on_the_cpu(name, place, value, message):
    args = ragged("cpu", 3)
    before = args["state"].clone()
    with pytest.raises(ValueError, match=message):
        update(**args | {name: changed(args[name], place, value)})
    assert torch.equal(args["state"], before)


each_kind_of_check = pytest.mark.parametrize(
    ("rows", "shape"), [(5, (2, 8, 16)), (128, (2, 8, 16)), (129, (2, 8, 16)), (5, (9, 5))], ids=str
)


@pytest.mark.sanitize
@each_backend
@each_kind_of_check
def test_bad_rows_are_refused_on_a_gpu(cuda, function, rows, shape):
    def check(name, place, value, bad_rows):
        args = ragged(cuda, rows, shape)
        assert_only_these_rows_are_refused(
            function,
            args | {name: changed(args[name], place, value)},
            {name: args[name]},
            {row: slice(3 * row, 3 * row + 3) for row in bad_rows},
            lambda y, row: y[2 * row : 2 * row + (4 if name == "cu_seqlens" else 2)],
        )

    check("num_accepted", 1, 4, [1])
    check("num_accepted", 2, -(2**40), [2])
    check("cu_seqlens", rows, 2 * rows + 2, [rows - 1])
    check("state_indices", 5, 3 * rows, [1])
    check("state_indices", 1, 3 * rows - 1, [0, rows - 1])


@pytest.mark.sanitize
@each_backend
@each_kind_of_check
@pytest.mark.parametrize(("place", "value"), [(0, 1), (2, 1), (3, -5), (5, 2**40)])
def test_bad_offsets_stop_every_row_on_a_gpu(cuda, function, rows, shape, place, value):
    args = ragged(cuda, rows, shape)
    before = args["state"].clone()
    y = function(**args | {"cu_seqlens": changed(args["cu_seqlens"], place, value)})
    assert y.isnan().all() and torch.equal(args["state"], before)


def test_graph_replays_with_other_rows(cuda):
    args, graph = ragged(cuda, 3), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = update(**args)
    for name, values in indices(cuda, cu_seqlens=[0, 3, 3, 4], num_accepted=[3, 1, 2]).items():
        args[name].copy_(values)
    state = args["state"].clone()
    graph.replay()
    assert torch.equal(y, update(**args | {"state": state})) and torch.equal(args["state"], state)
