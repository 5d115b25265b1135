"""A sequence gets the same bits alone, in a batch, and packed among others.

The CPU always gives that, and a GPU does after `set_batch_invariant(True)`.
"""

import itertools

import pytest
import torch
from support import each_dtype, swap_inner_axes, with_time_contiguous
from support.plans import CHUNK_PLANS, CUDA_PLANS, batch_invariance, batch_invariance_on, threads

import ssm_cuda
from ssm_cuda import _testing

pytestmark = pytest.mark.sanitize

LENGTHS = [5, 70, 1, 0, 33, 131, 32]
# The axis of time in each one's activations, and its arguments for a batch and a length.
SCANS = {
    "selective_scan": (2, lambda b, n, **k: _testing.selective_scan_arguments(b, 70, n, 9, 2, **k)),
    "chunk_scan": (1, lambda b, n, **k: _testing.chunk_scan_arguments(b, n, 6, 72, 20, 2, **k)),
    "causal_conv1d": (2, lambda b, n, **k: _testing.causal_conv1d_arguments(b, 70, n, **k)),
}
each_scan = pytest.mark.parametrize("name", SCANS)


@pytest.fixture
def device(each_kernel):
    with batch_invariance_on(each_kernel):
        yield each_kernel


def scan(name, args, **packing):
    return getattr(ssm_cuda, name)(**args, **packing, return_final_state=True)


def prefill(name, args, **packing):
    args = _testing.for_pool(args | {"initial_state": args["initial_state"].clone()})
    return getattr(ssm_cuda, f"{name}_update")(**args, **packing), args["state"]


each_form = pytest.mark.parametrize("form", [scan, prefill])


def part(args, names, axis, first, count=1):
    return args | {k: args[k].narrow(axis, first, count).clone() for k in names if k in args}


def steps_of(name, args, first, count):
    axis = -1 if SCANS[name][0] == 2 else 1
    return part(args, _testing.ACTIVATIONS, axis, first, count)


def assert_packing_changes_no_bit(name, form, args, lengths, **options):
    offsets = [0, *itertools.accumulate(lengths)]
    with threads(3):
        y, states = form(
            name, args, cu_seqlens=torch.tensor(offsets, device=args["x"].device), **options
        )
    for row, outputs in enumerate(y.split(lengths, SCANS[name][0])):
        own = steps_of(name, part(args, ["initial_state"], 0, row), offsets[row], lengths[row])
        alone, state = form(name, own, **options)
        assert torch.equal(outputs, alone) and torch.equal(states[row], state[0]), row


@each_scan
@each_form
@each_dtype
def test_packed_by_offsets(device, name, form, dtype):
    args = SCANS[name][1](1, sum(LENGTHS), state_rows=len(LENGTHS), dtype=dtype, device=device)
    assert_packing_changes_no_bit(name, form, args, LENGTHS)


@pytest.mark.parametrize("name", ["selective_scan", "causal_conv1d"])
def test_packed_and_reversed(device, name):
    args = SCANS[name][1](1, sum(LENGTHS), state_rows=len(LENGTHS), device=device)
    assert_packing_changes_no_bit(name, scan, args, LENGTHS, reverse=True)


@pytest.mark.parametrize("swapped", [(), ("x", "dt", "z")], ids=str)
def test_packed_and_reversed_in_whole_vectors(cuda, swapped):
    options = {"state_rows": len(LENGTHS), "dtype": torch.bfloat16, "device": cuda}
    args = _testing.selective_scan_arguments(1, 40, sum(LENGTHS), **options)
    args |= {name: swap_inner_axes(args[name]) for name in swapped}
    with batch_invariance():
        assert_packing_changes_no_bit("selective_scan", scan, args, LENGTHS, reverse=True)


def test_packed_with_a_sequence_whose_decays_are_not_rounded(device):
    lengths = [50, 8200, 7]
    args = _testing.selective_scan_arguments(
        1, 8, sum(lengths), 4, state_rows=len(lengths), device=device
    )
    assert_packing_changes_no_bit("selective_scan", scan, args, lengths)


# Alone, the GPU would split the long ones. The selective scan's kernel depends on whether the
# length is a multiple of 8, and the chunk scan's on whether a time-major batch is packed.
@each_form
@each_dtype
@pytest.mark.parametrize("states", [3, 16, 128])
@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("name", ["selective_scan", "chunk_scan"])
def test_packed_in_the_shapes_of_models(cuda, name, form, dtype, states, swapped):
    lengths = [3, 2048, 77, 640, 1001, 7]
    options = {"state_rows": len(lengths), "dtype": dtype, "device": cuda}
    if name == "chunk_scan":
        args = _testing.chunk_scan_arguments(1, sum(lengths), 6, 64, states, **options)
    else:
        args = _testing.selective_scan_arguments(1, 96, sum(lengths), states, **options)
    if swapped:
        turn = with_time_contiguous if name == "chunk_scan" else swap_inner_axes
        args |= {k: turn(args[k]) for k in ("x", "z", "B", "C")}
    with batch_invariance():
        assert_packing_changes_no_bit(name, form, args, lengths)


@pytest.mark.parametrize(
    ("name", "forced"),
    [("selective_scan", plan) for plan in CUDA_PLANS.values()]
    + [("chunk_scan", plan) for plan, _ in CHUNK_PLANS.values() if not plan.get("mma_sync")],
    ids=str,
)
def test_forced_plans_change_no_bit(cuda, name, forced):
    args = SCANS[name][1](3, 520, dtype=torch.bfloat16, device=cuda)
    with batch_invariance():
        expected = scan(name, args)
        with _testing.force_plans(**{name: forced}):
            assert all(map(torch.equal, scan(name, args), expected))


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("selective_scan", {"dim": 64}), ("chunk_scan", {"heads": 2, "head_dim": 64})],
)
def test_plans_do_not_split_time(name, sizes):
    problem = sizes | {"batch": 1, "length": 100_000, "states": 16}
    assert _testing.cuda_plan(name, **problem).splits > 1
    assert _testing.cuda_plan(name, **problem, batch_invariant=True).splits == 1


def test_setting_is_read_back():
    assert ssm_cuda.get_batch_invariant() is False
    with batch_invariance():
        assert ssm_cuda.get_batch_invariant() is True
        with pytest.raises(TypeError, match="enabled must be a bool, got str"):
            ssm_cuda.set_batch_invariant("no")
    assert ssm_cuda.get_batch_invariant() is False


@each_scan
def test_packed_by_labels(device, name):
    args = SCANS[name][1](1, sum(LENGTHS), device=device) | {"initial_state": None}
    labels = torch.arange(len(LENGTHS)).repeat_interleave(torch.tensor(LENGTHS))
    y, _ = scan(name, args, seq_idx=labels[None].to(device))
    for row, outputs in enumerate(y.split(LENGTHS, SCANS[name][0])):
        alone, _ = scan(name, steps_of(name, args, sum(LENGTHS[:row]), LENGTHS[row]))
        assert torch.equal(outputs, alone), row


def assert_batch_changes_no_bit(call, args, names):
    """`call` returns tensors whose first axis is the batch."""
    rows = [part(args, names, 0, row) for row in range(len(_testing.input_of(args)))]
    with threads(3):
        together = call(args)
    for batched, *alone in zip(together, *map(call, rows), strict=True):
        assert torch.equal(batched, torch.cat(alone))


@each_scan
@each_form
@pytest.mark.parametrize("length", [1, 100])
def test_batched_scans(device, name, form, length):
    names = [*_testing.ACTIVATIONS, "initial_state"]
    assert_batch_changes_no_bit(
        lambda args: form(name, args), SCANS[name][1](7, length, device=device), names
    )


@each_dtype
@pytest.mark.parametrize("state_shape", [(70, 16), (5120, 16), (6, 40, 64), (3, 5, 7)])
@pytest.mark.parametrize("tokens", [None, 3])
def test_batched_steps(device, dtype, state_shape, tokens):
    args = _testing.state_update_arguments(
        9, *state_shape, tokens=tokens, dtype=dtype, state_dtype=dtype, device=device
    )
    assert_batch_changes_no_bit(
        lambda args: (ssm_cuda.state_update(**args), args["state"]),
        args,
        [*_testing.ACTIVATIONS, "state"],
    )


# Without the setting, Hopper would give a row of the first shape one kernel alone and three in the
# batch. A row of the second would get a larger cluster alone.
@each_dtype
@pytest.mark.parametrize(("state_shape", "groups"), [((24, 64, 128), 1), ((6, 40, 64), 2)])
@pytest.mark.parametrize("tokens", [None, 3])
def test_batched_steps_of_a_mamba2_layer(device, dtype, state_shape, groups, tokens):
    args = _testing.mamba2_step_arguments(
        9, *state_shape, groups=groups, tokens=tokens, dtype=dtype, state_dtype=dtype, device=device
    )
    assert_batch_changes_no_bit(
        lambda args: (ssm_cuda.mamba2_step(**args), args["conv_state"], args["state"]),
        args,
        [*_testing.ACTIVATIONS, "conv_state", "state"],
    )


@each_dtype
def test_batched_norms(device, dtype):
    args = _testing.rms_norm_arguments(9, 30, 1000, dtype=dtype, device=device)
    assert_batch_changes_no_bit(lambda a: ssm_cuda.rms_norm(**a), args, ["x", "z", "residual"])
