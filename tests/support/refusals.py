"""Calls an operator with bad input, through each of its entry points."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import ssm_cuda
from ssm_cuda._testing import POOLS
from support.registry import tensors_in

# The function with each backend, and `torch.ops` with real and with fake tensors.
ENTRY_POINTS = ["native", "reference", "operator", "traced"]


def _call(operator, entry_point, args):
    if entry_point in ("native", "reference"):
        with ssm_cuda.use_backend(entry_point):
            operator.function(**args)
    elif entry_point == "operator":
        operator.entry_point("operator")(**args)
    else:
        with FakeTensorMode() as mode:
            fakes = {name: mode.from_tensor(value) for name, value in tensors_in(args).items()}
            operator.entry_point("operator")(**args | fakes)


def assert_refused(operator, entry_point, args, error, pattern):
    """The message names the operator, and each pool keeps its values and its version."""
    pools = [value for name, value in tensors_in(args).items() if name in POOLS]
    before = [(pool.clone(), pool._version) for pool in pools]
    with pytest.raises(error, match=f"{operator.name_in_errors}: {pattern}"):
        _call(operator, entry_point, args)
    for pool, (values, version) in zip(pools, before, strict=True):
        assert torch.equal(pool, values) and pool._version == version
