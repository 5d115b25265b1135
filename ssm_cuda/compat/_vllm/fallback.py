"""Tells the user which layers run on ssm_cuda, and why the others stay with the engine."""

import functools
import logging

import torch

from ..._core.library import why_no_kernels

# A child of vLLM's logger has its format and its level.
_LOGGER = logging.getLogger("vllm.ssm_cuda")


@functools.cache
def report(layer: str, obstacle: str | None) -> None:
    """Logs each message once."""
    if obstacle is None:
        _LOGGER.info("ssm_cuda serves %s.", layer)
    else:
        _LOGGER.warning("ssm_cuda leaves %s to vLLM: %s.", layer, obstacle)


@functools.cache
def obstacle_on(device: torch.device) -> str | None:
    """What keeps any layer on this device with the engine, or None."""
    from vllm import envs

    # The engine's promise also covers how a prompt is cut into steps, which ours does not.
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set"
    return why_no_kernels(device)
