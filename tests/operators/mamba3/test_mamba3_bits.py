"""What changes no bit: the CPU's threads, and the sequences beside one's own."""

import pytest
import torch
from support import assert_same_bits, each_dtype, poisoned_allocations, seq_idx_of
from support.mamba3 import (
    FINAL,
    INITIAL,
    POOLS,
    arguments,
    assert_right,
    each_variant,
    offsets_of,
    scan,
    tokens_of,
    without,
)
from support.plans import batch_invariance_on, on_each_instruction_set, threads

import ssm_cuda
from ssm_cuda import _testing

pytestmark = pytest.mark.sanitize
LENGTHS = [5, 70, 1, 0, 33, 131, 32]
SUMS_OVER_HEADS = ("dB", "dC", "drate")


def assert_same_for_any_threads(args, incoming=None):
    results = []
    for count in (1, 2, 5, 16):
        with threads(count), poisoned_allocations():
            found = _testing.differentiate(ssm_cuda.mamba3_scan, args, incoming)[0]
        results.append(without(found, *SUMS_OVER_HEADS))
        assert_same_bits(results[-1], results[0])


@on_each_instruction_set
@each_variant
@pytest.mark.parametrize(
    "shape", [(13, 20, 9, 1), (1, 33, 10, 1), (2, 80, 4, 2), (1, 200, 8, 1)], ids=str
)
def test_threads_matter_only_to_the_sums_over_heads(each_kernel, ranks, shape):
    assert_same_for_any_threads(arguments(1, 100, *shape, ranks=ranks))


@on_each_instruction_set
@each_variant
@pytest.mark.parametrize("packing", ["whole", "cu_seqlens", "seq_idx"])
def test_splits_of_the_backward_pass(each_kernel, ranks, packing):
    edge = 8 * (32 // (ranks or 1))  # The CPU splits time only after so many tokens.
    lengths = [0, edge, 0, 1, edge - 2, edge + 9]
    args = arguments(1, sum(lengths), 2, 6, 8, ranks=ranks, state_rows=6 if "cu" in packing else 1)
    args["A"] -= 20  # A state outlives a split.
    if packing == "cu_seqlens":
        args[packing] = offsets_of(lengths)
    if packing == "seq_idx":
        args[packing] = seq_idx_of(sum(lengths), [edge - 1, 3 * edge + 1], "cpu")[None]
    # A gradient of any other final state keeps time in one piece.
    incoming = {"y": args["z"].flip(1), "final_x": args["initial_x"].flip(1)}
    assert_same_for_any_threads(args, incoming)
    with threads(8):
        assert_right(args, incoming)


@on_each_instruction_set
@each_variant
@pytest.mark.parametrize("tokens", [None, 40])
def test_threads_change_no_bit_of_an_update(each_kernel, ranks, tokens):
    """Threads may share a head, whose phase and last B are replaced in place."""
    results = []
    for count in (1, 7):
        args = _testing.mamba3_update_arguments(1, 3, 400, 128, tokens=tokens, ranks=ranks)
        with threads(count):
            results.append({"y": ssm_cuda.mamba3_update(**args)} | {k: args[k] for k in POOLS})
    assert_same_bits(*results)


@pytest.fixture
def device(each_kernel):
    with batch_invariance_on(each_kernel):
        yield each_kernel


def prefill(**args):
    args = _testing.for_pool(args | {name: args[name].clone() for name in INITIAL})
    y = ssm_cuda.mamba3_update(**args)
    return {"y": y} | {name: args[pool] for name, pool in zip(FINAL, POOLS, strict=True)}


def row_of(tensors, names, row):
    return tensors | {name: tensors[name][row : row + 1] for name in names}


each_form = pytest.mark.parametrize("form", [scan, prefill])


@each_form
@each_variant
@each_dtype
def test_packed_by_offsets(device, form, ranks, dtype):
    options = {"ranks": ranks, "state_rows": len(LENGTHS), "dtype": dtype, "device": device}
    args, offsets = arguments(1, sum(LENGTHS), 6, 72, 20, 2, **options), offsets_of(LENGTHS)
    with threads(3):
        packed = form(**args, cu_seqlens=offsets.to(device))
    for row, y in enumerate(packed["y"].split(LENGTHS, 1)):
        alone = form(**tokens_of(row_of(args, INITIAL, row), offsets[row], offsets[row + 1]))
        assert_same_bits(row_of(packed, FINAL, row) | {"y": y}, alone)


@each_variant
def test_packed_by_labels(device, ranks):
    args = without(arguments(1, sum(LENGTHS), 6, 72, 20, 2, ranks=ranks, device=device), *INITIAL)
    labels, offsets = torch.repeat_interleave(torch.tensor(LENGTHS)), offsets_of(LENGTHS)
    packed = scan(**args, seq_idx=labels[None].to(device))["y"]
    for row, y in enumerate(packed.split(LENGTHS, 1)):
        assert torch.equal(y, scan(**tokens_of(args, offsets[row], offsets[row + 1]))["y"]), row


@each_form
@each_variant
@pytest.mark.parametrize("length", [1, 100])
def test_batched(device, form, ranks, length):
    args = arguments(5, length, 6, 72, 20, 2, ranks=ranks, device=device)
    with threads(3):
        batched = form(**args)
    for row in range(5):
        alone = form(**row_of(args, (*_testing.MAMBA3_ACTIVATIONS, *INITIAL), row))
        assert_same_bits(row_of(batched, list(batched), row), alone)
