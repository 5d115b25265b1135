"""Runs of steps with deferred writes against one scan, and counters that are bad."""

import functools
import math
import random

import pytest
import torch
from support import assert_same_bits, each_dtype

import ssm_cuda
from ssm_cuda import _testing

ACTIVATIONS = _testing.ACTIVATIONS
RING = ("ring_x", "ring_B", "ring_dt")
SLOTS = [5, 0, 3]


def test_two_steps_by_hand(each_kernel):
    def tensor(*values, shape):
        return torch.tensor(values, device=each_kernel).view(shape)

    state, A = tensor(8.0, shape=(1, 1, 1, 1)), tensor(-math.log(2), shape=1)
    ring = [state.new_zeros(1, 1, 2, 1), state.new_zeros(1, 1, 2, 1), state.new_zeros(1, 1, 2)]

    def step(position, x, dt, B, C):
        x, B, C = (tensor(each, shape=(1, 1, 1)) for each in (x, B, C))
        dt, positions = tensor(dt, shape=(1, 1)), tensor(position, shape=1)
        return ssm_cuda.deferred_update(state, *ring, x, dt, A, B, C, positions=positions).item()

    assert step(0, x=3.0, dt=1.0, B=2.0, C=5.0) == pytest.approx((8 / 2 + 3 * 2) * 5)
    assert state.item() == 8 and [part.flatten()[0].item() for part in ring] == [3, 2, 1]
    assert step(1, x=1.0, dt=2.0, B=7.0, C=2.0) == pytest.approx((10 / 4 + 2 * 7) * 2)
    assert state.item() == pytest.approx(10 / 4 + 2 * 7)


class Run:
    """Three sequences in pools whose rings start full of NaN, and the exact scan of them."""

    def __init__(self, device, dtype, entries, shape=(6, 40, 24), length=60):
        scan = _testing.chunk_scan_arguments(3, length, *shape, 2, dtype=dtype, device=device)
        self.exact_arguments = _testing.in_float64(scan)
        self.exact = ssm_cuda.reference.chunk_scan(**self.exact_arguments)
        self.tokens = {name: scan.pop(name) for name in ACTIVATIONS}
        pools = _testing.deferred_update_arguments(
            3, *shape, groups=2, entries=entries, slots=7, dtype=dtype, device=device
        )
        self.pools = {"state": pools["state"]} | {n: pools[n].fill_(torch.nan) for n in RING}
        self.pools["state"][SLOTS] = scan.pop("initial_state")
        self.slots = torch.tensor(SLOTS, device=device)
        self.fixed = scan | self.pools | {"state_indices": self.slots}

    def assert_output(self, y, exact):
        assert _testing.relative_error(y, exact) <= _testing.bound("y", y)

    def assert_folds_to_the_scan(self, lengths, count, start=None):
        targets = torch.tensor([1, 2, 6], device=count.device)
        slots = {"state_indices": self.slots, "dst_indices": targets}
        ssm_cuda.fold_ring(*self.pools.values(), self.fixed["A"], count, start, **slots)
        for row, length in enumerate(lengths):
            args = self.exact_arguments
            args = args | {name: args[name][:, :length] for name in ACTIVATIONS}
            _, exact = ssm_cuda.reference.chunk_scan(**args, return_final_state=True)
            self.assert_output(self.pools["state"][targets[row]], exact[row])


@pytest.mark.sanitize
@each_dtype
@pytest.mark.parametrize("entries", [1, 16])
@pytest.mark.parametrize("flushes_early", [False, True])
def test_plain_steps_equal_one_scan(each_kernel, dtype, entries, flushes_early):
    run, outputs, rng = Run(each_kernel, dtype, entries), [], random.Random(0)
    positions = torch.zeros(3, dtype=torch.int32, device=each_kernel)
    for t in range(41):
        flush = positions == entries - 1
        if flushes_early:
            flush |= torch.tensor([rng.random() < 0.1 for _ in SLOTS], device=each_kernel)
        token = {name: value[:, t] for name, value in run.tokens.items()}
        before = run.pools["state"][SLOTS]
        options = {"positions": positions, "flush": flush if flushes_early else None}
        outputs.append(ssm_cuda.deferred_update(**run.fixed, **token, **options))
        assert torch.equal((run.pools["state"][SLOTS] != before).flatten(1).any(1), flush)
        positions = torch.where(flush, 0, positions + 1)
    run.assert_output(torch.stack(outputs, 1), run.exact[:, :41])
    run.assert_folds_to_the_scan([41] * 3, positions)


@pytest.mark.sanitize
@each_dtype
@pytest.mark.parametrize(("entries", "most"), [(20, 4), (12, 6)])
def test_drafts_rejections_and_folds_equal_one_scan(each_kernel, dtype, entries, most):
    run, rng = Run(each_kernel, dtype, entries, length=20 * most), random.Random(0)
    start, count = torch.zeros(2, 7, dtype=torch.int32, device=each_kernel)
    done = [0, 0, 0]
    for _ in range(20):
        lengths = [rng.randint(0, most) for _ in SLOTS]
        accepted = [rng.randint(min(length, 1), length) for length in lengths]

        def drafts(value, row, done=done, lengths=lengths, accepted=accepted):
            """The rejected tokens are poison."""
            tokens = value[row, done[row] : done[row] + lengths[row]].clone()
            tokens[accepted[row] :] = torch.nan
            return tokens

        packed = {n: torch.cat([drafts(v, row) for row in range(3)]) for n, v in run.tokens.items()}
        tokens = torch.tensor(lengths, device=each_kernel)
        y = ssm_cuda.deferred_update(
            **run.fixed, **packed, ring_start=start, ring_count=count, max_tokens=most,
            cu_seqlens=torch.nn.functional.pad(tokens.cumsum(0), (1, 0)),
        )  # fmt: skip
        for row, part in enumerate(y.split(lengths)):
            exact = run.exact[row, done[row] : done[row] + accepted[row]]
            run.assert_output(part[: accepted[row]], exact)
        folded = torch.where(count[SLOTS] + tokens > entries - most, count[SLOTS], 0)
        start[SLOTS] = (start[SLOTS] + folded) % entries
        count[SLOTS] += count.new_tensor(accepted) - folded
        done = [before + added for before, added in zip(done, accepted, strict=True)]
    run.assert_folds_to_the_scan(done, count[SLOTS], start[SLOTS])


def pools_of(args):
    return {name: args[name].clone() for name in ("state", *RING)}


def ragged_arguments(device):
    args = _testing.deferred_update_arguments(6, 4, 24, 32, groups=2, slots=5, device=device)
    del args["positions"]
    indices = {
        "cu_seqlens": [0, 2, 4, 6],
        "state_indices": [3, 1, 0],
        "ring_start": [15, 15, 0, 15, 0],
        "ring_count": [13, 13, 0, 13, 0],
    }
    return (
        args | {n: torch.tensor(v, device=device) for n, v in indices.items()} | {"max_tokens": 2}
    )


# Each has an argument's values, the rows that they spoil, and the start of the CPU's message.
BAD = [
    ("ring_count", [13, 15, 0, 13, 0], [1], "ring_start and ring_count must lie inside"),
    ("ring_count", [13, -1, 0, 13, 0], [1], "ring_start and ring_count must lie inside"),
    ("ring_count", [13, 2**32, 0, 13, 0], [1], "ring_start and ring_count must lie inside"),
    ("ring_start", [15, 16, 0, 15, 0], [1], "ring_start and ring_count must lie inside"),
    ("ring_start", [15, -(2**40), 0, 15, 0], [1], "ring_start and ring_count must lie inside"),
    ("state_indices", [3, 5, 0], [1], "state_indices must be pad_index or among the 5 slots"),
    ("state_indices", [3, 3, 0], [0, 1], "a slot that one row writes must be no other's"),
    ("cu_seqlens", [0, 2, 5, 6], [1], "a row must have at most max_tokens = 2 tokens, got 3"),
    ("cu_seqlens", [0, 4, 2, 6], [0, 1, 2], "cu_seqlens must rise"),
    ("cu_seqlens", [1, 2, 4, 2**33], [0, 1, 2], "cu_seqlens must rise"),
]


@pytest.mark.sanitize
@pytest.mark.every_case
@pytest.mark.parametrize(("name", "values", "rows", "message"), BAD)
def test_a_bad_row_changes_nothing(device, name, values, rows, message):
    args = ragged_arguments(device) | {name: torch.tensor(values, device=device)}
    before = pools_of(args)
    if device == "cpu":
        with pytest.raises(ValueError, match=f"deferred_update: {message}"):
            ssm_cuda.deferred_update(**args)
        return assert_same_bits(pools_of(args), before)
    copies = pools_of(args)
    exact = ssm_cuda.reference.deferred_update(**args | copies)
    y = ssm_cuda.deferred_update(**args)
    torch.testing.assert_close([y, pools_of(args)], [exact, copies], equal_nan=True)
    assert y[2:4].isnan().all() and y[5].isnan().any() == (2 in rows)
    slots = [[3, 1, 0][row] for row in rows]
    assert all(torch.equal(args[pool][slots], before[pool][slots]) for pool in before)


NO_ROOM = "must lie inside the ring's 16 entries"
NO_SLOT = "must be pad_index or among the 5 slots"
SHARED_SLOT = "a slot that one row writes must be no other's"
# Each has a form of the call, its bad arguments, the rows that they spoil, and the CPU's message.
# A multiple of 2**32 would pass for zero in a kernel that narrowed it.
BAD_OF_ROWS = [
    *(
        (form, {name: [3, value, 0]}, [1], f"{message} {NO_ROOM}")
        for form, name, values, message in [
            ("step", "positions", [16, -1, 2**32, 2**63 - 1, -(2**63)], "positions"),
            ("flushed step", "positions", [16, -1], "positions"),
            ("two tokens", "positions", [15], "positions"),
            ("fold", "count", [17, -1, 2**32, 2**63 - 1], "start and count"),
            ("fold", "start", [16, -1, 2**32, -(2**63)], "start and count"),
        ]
        for value in values
    ),
    *(
        (form, {name: [3, slot, 0]}, [1], f"{name} {NO_SLOT}")
        for form, name in [
            ("step", "state_indices"),
            ("fold", "state_indices"),
            ("fold", "dst_indices"),
        ]
        for slot in (5, -2, 2**32 + 1)
    ),
    ("fold", {"count": [3, 17, 0], "dst_indices": [3, 2, 0]}, [1], f"start and count {NO_ROOM}"),
    (
        "fold",
        {"state_indices": [3, 5, 0], "dst_indices": [3, 2, 0]},
        [1],
        f"state_indices {NO_SLOT}",
    ),
    ("step", {"state_indices": [3, 3, 0]}, [0, 1], SHARED_SLOT),
    ("fold", {"state_indices": [3, 3, 0]}, [0, 1], SHARED_SLOT),
    ("fold", {"dst_indices": [2, 2, 0]}, [0, 1], SHARED_SLOT),
    ("fold", {"dst_indices": [1, 2, 0]}, [0, 1], SHARED_SLOT),
]


def call_inside_larger_pools(form, device, changes):
    """Returns the call, and the memory of its pools, which has two more slots on each side."""
    options = {"groups": 2, "slots": 9, "device": device}
    if form == "fold":
        function, args = ssm_cuda.fold_ring, _testing.fold_ring_arguments(3, 4, 24, 32, **options)
        values = {"count": [3, 9, 16], "start": [3, 15, 0]}
    else:
        function, tokens = ssm_cuda.deferred_update, 2 if form == "two tokens" else None
        args = _testing.deferred_update_arguments(3, 4, 24, 32, tokens=tokens, **options)
        values = {"positions": [3, 9, 0]} | ({"flush": [True] * 3} if "flushed" in form else {})
    values |= {"state_indices": [3, 1, 0]} | changes
    memory = pools_of(args)
    args |= {name: pool[2:-2] for name, pool in memory.items()}
    args |= {name: torch.tensor(each, device=device) for name, each in values.items()}
    return functools.partial(function, **args), memory


@pytest.mark.sanitize
@pytest.mark.every_case
@pytest.mark.parametrize(("form", "bad", "rows", "message"), BAD_OF_ROWS)
def test_a_bad_row_of_a_plain_step_or_a_fold_changes_nothing(device, form, bad, rows, message):
    call, memory = call_inside_larger_pools(form, device, bad)
    before = pools_of(memory)
    if device == "cpu":
        with pytest.raises(ValueError, match=f"{call.func.__name__}: {message}"):
            call()
        return assert_same_bits(memory, before)
    # A GPU writes what it would if those rows were padding, and gives them NaN in place of zeros.
    slots = [-1 if row in rows else slot for row, slot in enumerate([3, 1, 0])]
    padded, expected = call_inside_larger_pools(form, device, bad | {"state_indices": slots})
    y, expected_y = call(), padded()
    assert_same_bits(memory, expected)
    for name, pool in memory.items():
        changed = (pool != before[name]).flatten(1).any(1).nonzero().flatten() - 2
        assert set(changed.tolist()) <= set(slots) - {-1}, name
    if form != "fold":
        expected_y[rows] = torch.nan
        torch.testing.assert_close(y, expected_y, rtol=0, atol=0, equal_nan=True)


def test_a_row_has_the_same_bits_alone(each_kernel):
    args = _testing.deferred_update_arguments(40, 4, 64, 128, tokens=3, device=each_kernel)
    of_rows = (*ACTIVATIONS, "positions", "state", *RING)
    rows = [args | {name: args[name][i : i + 1].clone() for name in of_rows} for i in (0, 39)]
    y = ssm_cuda.deferred_update(**args)
    for index, row in zip((0, 39), rows, strict=True):
        assert torch.equal(ssm_cuda.deferred_update(**row)[0], y[index])
        assert torch.equal(row["state"][0], args["state"][index])
