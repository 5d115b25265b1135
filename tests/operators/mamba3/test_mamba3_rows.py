"""The GPU's step checks up to 256 rows itself, and more in a kernel before it."""

import pytest
import torch
from support import assert_same_bits
from support.mamba3 import POOLS

import ssm_cuda
from ssm_cuda import _testing

pytestmark = pytest.mark.sanitize


@pytest.mark.parametrize("rows", [256, 257])
@pytest.mark.parametrize("states", [8, 5])
def test_the_first_and_the_last_row_collide(cuda, rows, states):
    args = _testing.mamba3_update_arguments(rows, 1, 4, states, device=cuda)
    slots = torch.arange(rows, device=cuda)
    slots[-1] = 0
    pools = {name: args[name].clone() for name in POOLS}
    padded = slots.where(slots > 0, -1)
    expected = ssm_cuda.mamba3_update(**args | pools, state_indices=padded)
    expected[[0, -1]] = torch.nan
    y = ssm_cuda.mamba3_update(**args, state_indices=slots)
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)
    assert_same_bits({name: args[name] for name in POOLS}, pools)
