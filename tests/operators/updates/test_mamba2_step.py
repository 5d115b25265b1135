"""The fused step of a Mamba-2 layer, on the shapes of real models."""

import pytest
import torch
from support import assert_update_matches_float64, each_dtype

import ssm_cuda
from ssm_cuda import _testing

# Each has H, P, N and G.
MODELS = {
    "130m": (24, 64, 128, 1),
    "2.7b": (80, 64, 128, 1),
    "nemotron-h": (128, 64, 128, 8),
    "falcon-h1": (24, 128, 256, 1),
    "few channels": (3, 2, 8, 1),
}


def arguments(model, batch, device, **options):
    *shape, groups = MODELS[model]
    return _testing.mamba2_step_arguments(batch, *shape, groups=groups, device=device, **options)


@pytest.mark.sanitize
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("batch", [1, 3])
@each_dtype
def test_models_match_float64(device, model, batch, dtype):
    args = arguments(model, batch, device, dtype=dtype, state_dtype=dtype)
    assert_update_matches_float64(ssm_cuda.mamba2_step, args)


def test_a_small_batch_takes_one_launch(cuda):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("it needs Hopper")
    args = arguments("130m", 2, cuda) | {"state_indices": torch.tensor([1, 0], device=cuda)}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        ssm_cuda.mamba2_step(**args)
        torch.cuda.synchronize()
    assert sum("ssm::" in event.name for event in trace.events()) == 1


@pytest.mark.sanitize
def test_bad_slots_change_neither_pool(cuda):
    args = arguments("130m", 6, cuda, slots=7)
    args["conv_state"] = args["conv_state"][:5]
    before = {name: args[name].clone() for name in ("conv_state", "state")}
    slots = torch.tensor([2, 4, -1, 4, 6, -(2**40)], device=cuda)
    y = ssm_cuda.mamba2_step(**args, state_indices=slots)
    assert y[0].isfinite().all() and not y[2].any() and y[[1, 3, 4, 5]].isnan().all()
    for name, pool in before.items():
        assert (args[name] != pool).flatten(1).any(1).nonzero().flatten().tolist() == [2]
