"""The convolution's update in an engine's pools: layouts, checkpoints and the sliding window."""

import itertools

import pytest
import torch
from support import assert_update_matches_float64, each_dtype, swap_inner_axes
from support.updates import assert_only_these_rows_are_refused, changed, indices

import ssm_cuda
from ssm_cuda import _testing

update = ssm_cuda.causal_conv1d_update
each_width = pytest.mark.parametrize("width", [1, 2, 3, 4, 6])
each_pool = pytest.mark.parametrize("pool", ["paged", "contiguous"])
each_backend = pytest.mark.parametrize(
    "function", [update, ssm_cuda.reference.causal_conv1d_update], ids=["native", "reference"]
)


def arguments(device, batch, length, slots, width=4, spare=0, pool="paged", dim=40, **options):
    """Every tensor has one type. A paged pool has contiguous channels, and gaps between slots."""
    kept = width - 1 + spare
    args = _testing.causal_conv1d_arguments(
        batch, dim, length, width, channel_last=True, kept=kept, state_rows=slots, device=device,
        **options,
    )  # fmt: skip
    dtype = args["x"].dtype
    args = _testing.for_pool(args, dtype) | {k: args[k].to(dtype) for k in ("weight", "bias")}
    if pool == "paged":
        pages = args["state"].new_zeros(slots, kept + 1, dim)
        args["state"] = pages[:, :kept].mT.copy_(args["state"])
    return args


@pytest.mark.sanitize
@each_dtype
@each_pool
@pytest.mark.parametrize(
    ("width", "spare"), [(1, 0), (2, 0), (2, 2), (3, 0), (3, 1), (4, 0), (4, 1)]
)
def test_steps_and_prefills_give_the_bits_of_the_convolution(device, dtype, pool, width, spare):
    args = arguments(device, 3, 48, 5, width, spare, pool, dim=1048, dtype=dtype)
    slots = torch.tensor([4, 0, 2], device=device)
    for filter_dtype in (dtype, torch.float32):
        args |= {name: args[name].to(filter_dtype) for name in ("weight", "bias")}
        x, state = args["x"], args["state"]
        expected = ssm_cuda.causal_conv1d(
            x, args["weight"], args["bias"], "silu", initial_state=state[slots, :, spare:]
        )
        inputs, others = torch.cat([state[slots], x], 2), state[[1, 3]]
        for begin, end in itertools.pairwise([0, 1, 2, 4, 4, 8, 15, 24, 25, 48]):
            y = update(**args | {"x": x[..., begin:end]}, state_indices=slots)
            assert torch.equal(y, expected[..., begin:end])
            assert torch.equal(state[slots], inputs[..., end : end + state.shape[2]])
        assert torch.equal(state[[1, 3]], others)


@each_width
@pytest.mark.parametrize("length", [1, 4, 7, 50])
@pytest.mark.parametrize("dim", [40, 9])
def test_out_may_be_x(device, width, length, dim):
    args = arguments(device, 3, length, 3, width, dim=dim)
    state = args["state"].clone()
    expected = update(**args | {"state": state})
    assert update(**args, out=args["x"]) is args["x"]
    assert torch.equal(args["x"], expected) and torch.equal(args["state"], state)


def digits(device, state, x):
    """Eight equal channels, whose output has the last four inputs as its decimal digits."""
    state, x = (
        torch.tensor(v, device=device).float()[..., None].repeat(1, 1, 8) for v in (state, x)
    )
    weight = torch.tensor([1000.0, 100, 10, 1], device=device).repeat(8, 1)
    return {"state": state.mT, "x": x.mT, "weight": weight}


@each_backend
def test_known_sliding_window(device, function):
    args = digits(device, [[1, 2, 3, 4, 5]] * 5, [[6, 7, 8, 9, 6, 7, 8, 8]])
    args |= indices(
        device,
        cu_seqlens=[0, 3, 4, 4, 5, 6],
        state_indices=[1, 2, 3, 0, 4],
        num_accepted=[1, 3, 2, 99, 0],
    )
    y = function(**args, pad_index=0, out=args["x"])
    assert y[0, 5].tolist() == [1236, 2367, 3678, 3459, 0, 1237, 0, 0]
    untouched = [1, 2, 3, 4, 5]
    expected = [untouched, [2, 3, 6, 7, 8], [4, 5, 9, 4, 5], untouched, [2, 3, 7, 4, 5]]
    assert args["state"][:, 5].tolist() == expected


@each_backend
def test_known_checkpoints(device, function):
    args = digits(device, [[1, 2, 3]] * 6, [[4, 5, 6, 7, 8]] * 3)
    args |= indices(device, checkpoint_offsets=[1, 0, 4], checkpoint_indices=[3, 4, 5])
    assert function(**args)[:, 5].tolist() == [[1234, 2345, 3456, 4567, 5678]] * 3
    assert args["state"][:, 5].tolist() == [*[[6, 7, 8]] * 3, [2, 3, 4], [1, 2, 3], [5, 6, 7]]


@pytest.mark.sanitize
@each_width
@each_pool
def test_checkpoint_after_every_number_of_tokens(each_kernel, width, pool):
    rows, length = 42, 41
    args = arguments(each_kernel, 1, rows * length, 2 * rows, width, pool=pool)
    own = torch.arange(rows + 1, device=each_kernel)
    args |= {"cu_seqlens": own * length, "has_initial_state": own[1:] % 3 > 0}
    args |= {"checkpoint_offsets": own[:-1], "checkpoint_indices": own[:-1] + rows}
    assert_update_matches_float64(update, args)


@pytest.mark.sanitize
@each_width
@each_pool
@pytest.mark.parametrize("drafts", [0, 3, 6, 40])
def test_accepted_tokens_give_the_bits_of_the_convolution(each_kernel, width, pool, drafts):
    """A prefill fills the window's first entries. Then each call has some drafts rejected."""
    device, most = each_kernel, 1 + drafts
    args = arguments(device, 2, 9 + 5 * most, 2, width, drafts, pool, dtype=torch.bfloat16)
    x, state = args.pop("x"), args.pop("state")
    expected = ssm_cuda.causal_conv1d(x, **args)
    fresh = torch.zeros(2, dtype=torch.bool, device=device)
    update(state[..., : width - 1], x[..., :9], **args, has_initial_state=fresh)
    done, accepted = [9, 9], [1, 1]
    for counts in ([most, 1], [1, most], [most // 2 + 1, 1], [most, most], [1, 1]):
        wanted = [slice(first, first + count) for first, count in zip(done, counts, strict=True)]
        tokens = swap_inner_axes(x.new_full((2, 40, most), 7))
        for row in range(2):
            tokens[row, :, : counts[row]] = x[row, :, wanted[row]]
        update(state, tokens, **args, **indices(device, num_accepted=accepted), out=tokens)
        for row in range(2):
            assert torch.equal(tokens[row, :, : counts[row]], expected[row, :, wanted[row]])
        done, accepted = [part.stop for part in wanted], counts


def ragged(device, rows, width=4, dim=40):
    """Each row has two tokens, in a window that holds three."""
    own = torch.arange(rows + 1, device=device)
    args = arguments(device, 1, 2 * rows + 3, rows + 1, width, 2, dim=dim)
    return args | {"cu_seqlens": 2 * own, "state_indices": own[1:], "num_accepted": own[1:] % 4}


@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("num_accepted", 1, 4, "num_accepted must be from 0 to 3 for a window of 5 entries"),
        ("num_accepted", 2, -1, "num_accepted must be .*, got -1 in row 2"),
        ("cu_seqlens", 3, 8, "a row's number of tokens must be from 0 to 3 .*, got 4 in row 2"),
    ],
)
def test_bad_counts_raise_on_the_cpu(name, place, value, message):
    args = ragged("cpu", 3)
    before = args["state"].clone()
    with pytest.raises(ValueError, match=message):
        update(**args | {name: changed(args[name], place, value)})
    assert torch.equal(args["state"], before)


each_kind_of_check = pytest.mark.parametrize(
    ("rows", "width", "dim"), [(5, 4, 40), (256, 4, 40), (257, 4, 40), (5, 4, 9), (5, 6, 40)]
)


@pytest.mark.sanitize
@each_backend
@each_kind_of_check
def test_bad_rows_of_a_window_are_refused_on_a_gpu(cuda, function, rows, width, dim):
    def check(name, place, value, bad_rows):
        args = ragged(cuda, rows, width, dim)
        assert_only_these_rows_are_refused(
            function,
            args | {name: changed(args[name], place, value)},
            {name: args[name]},
            {row: [row + 1] for row in bad_rows},
            lambda y, row: y[..., 2 * row : 2 * row + (4 if name == "cu_seqlens" else 2)],
        )

    check("num_accepted", 1, 4, [1])
    check("num_accepted", 2, -(2**40), [2])
    check("cu_seqlens", rows, 2 * rows + 2, [rows - 1])
    check("state_indices", 0, rows, [0, rows - 1])


@pytest.mark.sanitize
@each_backend
@each_kind_of_check
@pytest.mark.parametrize(("place", "value"), [(0, 1), (2, 1), (3, -5), (5, 2**40)])
def test_bad_offsets_stop_every_window_on_a_gpu(cuda, function, rows, width, dim, place, value):
    args = ragged(cuda, rows, width, dim)
    before = args["state"].clone()
    y = function(**args | {"cu_seqlens": changed(args["cu_seqlens"], place, value)})
    assert y.isnan().all() and torch.equal(args["state"], before)


@pytest.mark.sanitize
@each_backend
@each_kind_of_check
@pytest.mark.parametrize("length", [1, 20])
def test_bad_checkpoints_are_refused_on_a_gpu(cuda, function, rows, width, dim, length):
    def check(name, place, value, bad_rows):
        own = torch.arange(rows, device=cuda)
        good = {"checkpoint_offsets": own * 0 + 1, "checkpoint_indices": own + rows}
        args = arguments(cuda, rows, length, 2 * rows, width, dim=dim) | good
        refused = {row: [row, row + rows] for row in bad_rows}
        bad = args | {name: changed(args[name], place, value)}
        assert_only_these_rows_are_refused(function, bad, good, refused, lambda y, row: y[row])

    check("checkpoint_offsets", 1, length + 1, [1])
    check("checkpoint_offsets", 1, -1, [1])
    check("checkpoint_indices", 2, 2 * rows, [2])
    check("checkpoint_indices", 2, 2, [2])
    check("checkpoint_indices", 2, rows - 1, [2, rows - 1])
    check("checkpoint_indices", 2, rows, [0, 2])


@pytest.mark.sanitize
@each_kind_of_check
def test_repeated_slots_of_one_token_are_refused_on_a_gpu(cuda, rows, width, dim):
    slots = torch.arange(rows, device=cuda)
    assert_only_these_rows_are_refused(
        update,
        arguments(cuda, rows, 1, rows, width, dim=dim)
        | {"state_indices": changed(slots, 1, rows - 1)},
        {"state_indices": slots},
        {1: [1], rows - 1: [rows - 1]},
        lambda y, row: y[row],
    )
