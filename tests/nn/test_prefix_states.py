"""A layer's `step` that keeps a state from inside a row."""

import pytest
import torch
from support.layers import assert_near

from ssm_cuda.nn import Mamba, Mamba2

each_layer = pytest.mark.parametrize("kind", [Mamba, Mamba2])


def indices(device, **values):
    return {name: torch.tensor(each, device=device) for name, each in values.items()}


@each_layer
@pytest.mark.parametrize(("length", "offset"), [(1, 1), (90, 2), (90, 70)])
@torch.no_grad()
def test_a_checkpoint_is_the_state_after_the_prefix(kind, length, offset, device):
    layer, x = kind(32, device=device), torch.randn(1, length, 32, device=device)
    pool, whole, prefix = (layer.allocate_inference_cache(slots, 0) for slots in (4, 1, 1))
    slots = indices(device, state_indices=[1], checkpoint_offsets=[offset], checkpoint_indices=[3])
    assert_near(layer.step(x, *pool, **slots)[0], layer.step(x, *whole)[0])
    layer.step(x[:, :offset], *prefix)
    for states, last, kept in zip(pool, whole, prefix, strict=True):
        assert_near(states[[1, 3]], torch.cat([last, kept]))
        assert not states[[0, 2]].any()


@each_layer
@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"dst_indices": [[2, 3]]}, "dst_indices must have shape"),
        ({"attention_mask": [[0, 1]]}, "attention_mask cannot go with checkpoints"),
    ],
)
@torch.no_grad()
def test_a_refused_checkpoint_changes_nothing(kind, other, message, device):
    layer = kind(32, device=device)
    pool = layer.allocate_inference_cache(7, 0)
    slots = indices(device, checkpoint_offsets=[1], checkpoint_indices=[6], **other)
    with pytest.raises(ValueError, match=message):
        layer.step(torch.randn(1, 2, 32, device=device), *pool, **slots)
    assert not any(states.any() for states in pool)
