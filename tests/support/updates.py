"""The four in-place operators behind one way of making their arguments."""

import pytest
import torch

import ssm_cuda
from ssm_cuda import _testing

KINDS = ("mamba1 step", "mamba2 step", "conv", "wide conv", "selective scan", "chunk scan")
DECODING = ("mamba1 decoding step", "mamba2 decoding step")  # One token, whatever the length.
each_update = pytest.mark.parametrize("kind", KINDS + DECODING)
each_update_by_token = pytest.mark.parametrize("kind", KINDS[:4])
each_packed_update = pytest.mark.parametrize("kind", KINDS[2:])


def make(kind, device, batch=3, slots=6, length=4, state_dtype=torch.float32, **options):
    """The function, and its arguments."""
    options["device"] = device
    if kind.endswith("step"):
        shape = (40, 16) if kind.startswith("mamba1") else (2, 24, 16)
        tokens = None if kind in DECODING else length
        return ssm_cuda.state_update, _testing.state_update_arguments(
            batch, *shape, tokens=tokens, slots=slots, state_dtype=state_dtype, **options
        )
    options["state_rows"] = slots
    if kind.endswith("conv"):
        function = ssm_cuda.causal_conv1d_update
        args = _testing.causal_conv1d_arguments(
            batch, 40, length, 4 if kind == "conv" else 6, channel_last=True, **options
        )
    elif kind == "selective scan":
        function = ssm_cuda.selective_scan_update
        args = _testing.selective_scan_arguments(batch, 40, length, **options)
    else:
        function = ssm_cuda.chunk_scan_update
        args = _testing.chunk_scan_arguments(batch, length, 2, 24, 16, **options)
    return function, _testing.for_pool(args, state_dtype)


def step_axis(kind):
    return 2 if kind.endswith(("conv", "selective scan")) else 1


def steps_of(kind, args, begin, end):
    names = [name for name in _testing.ACTIVATIONS if name in args]
    return args | {name: args[name].narrow(step_axis(kind), begin, end - begin) for name in names}


def indices(device, **lists):
    return {name: torch.tensor(values, device=device) for name, values in lists.items()}


def changed(values, place, value):
    """A copy with another value at this place of its flattened elements."""
    copy = values.contiguous().clone()
    copy.view(-1)[place] = value
    return copy


def assert_only_these_rows_are_refused(update, args, good, refused, tokens_of):
    """`good` mends the call `args`. tokens_of(y, row) gives the outputs of a row. `refused` maps
    each bad row to the slots that it would write."""
    before, mended = args["state"].clone(), args | good | {"state": args["state"].clone()}
    y, expected = update(**args), update(**mended)
    for row, slots in refused.items():
        tokens_of(expected, row).fill_(torch.nan)
        mended["state"][slots] = before[slots]
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(args["state"], mended["state"])


def packed(kind, device, **options):
    """Sequences that are short, empty, fresh and padded."""
    update, args = make(kind, device, 1, 9, 150, **options)
    return update, args | indices(
        device,
        cu_seqlens=[0, 1, 3, 3, 3, 70, 81, 150],
        state_indices=[8, 2, 3, 4, 0, -1, 6],
        dst_indices=[8, 2, 1, 4, 5, -1, 6],
        has_initial_state=[True, False, True, False, True, True, False],
    )
