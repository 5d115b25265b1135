"""What the tests of Mamba-3's operators share."""

import pytest
import torch

import ssm_cuda
from ssm_cuda import _testing
from ssm_cuda._testing import MAMBA3_ACTIVATIONS, MAMBA3_OUTPUTS, POOL_OF
from support import assert_matches_float64

arguments = _testing.mamba3_scan_arguments
# A chunk has 64 rows on a GPU and 32 on the CPU. A row is one rank of a token.
CHUNK_ROWS = 64
INITIAL, FINAL, POOLS = tuple(POOL_OF), MAMBA3_OUTPUTS[1:], tuple(POOL_OF.values())

each_variant = pytest.mark.parametrize("ranks", [None, 3, 4], ids=["SISO", "rank 3", "rank 4"])


def chunk_tokens(ranks):
    """A GPU pads the ranks to a power of two."""
    return CHUNK_ROWS >> ((ranks or 1) - 1).bit_length()


def scan(**args):
    results = ssm_cuda.mamba3_scan(**args, return_final_state=True)
    return dict(zip(MAMBA3_OUTPUTS, results, strict=True))


def assert_right(args, incoming=None):
    assert_matches_float64(ssm_cuda.mamba3_scan, ssm_cuda.reference.mamba3_scan, args, incoming)


def assert_close(results, expected, args):
    """Within the bounds that the scan has for these arguments."""
    operands = _testing.operand_type(args)
    for name, value in expected.items():
        result = results[name]
        error = _testing.named_error(name, result.cpu(), value.cpu())
        assert error <= _testing.bound(name, result, operands), (name, error)


def without(args, *names):
    return {name: value for name, value in args.items() if name not in names}


def tokens_of(args, begin, end):
    return args | {name: args[name][:, begin:end] for name in args.keys() & MAMBA3_ACTIVATIONS}


def offsets_of(lengths):
    return torch.tensor([0, *lengths]).cumsum(0)
