"""Imports vLLM without its engine, and turns the plug-in on. Without vLLM it skips the test.

Without a GPU, the engine's own Triton kernels run in Triton's interpreter. vLLM changes settings of
torch as it loads, so these tests are best run by themselves.
"""

# ruff: noqa: E402

import functools
import importlib.util
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

if importlib.util.find_spec("vllm") is None:
    pytest.skip("vLLM is not installed", allow_module_level=True)

# Otherwise vLLM reports its usage, and probes a public address to learn its own.
os.environ.update(
    VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo"
)
TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if TRITON_DEVICE == "cpu":
    # Only with an empty list of GPUs does vLLM accept a Triton that has no driver.
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
else:
    os.environ["TRITON_F32_DEFAULT"] = "ieee"

import vllm.platforms


class Platform(vllm.platforms.interface.UnspecifiedPlatform):
    """It needs none of vLLM's compiled libraries, and its layers take the code for GPUs."""

    @classmethod
    def get_device_name(cls, device_id=0):
        return "unnamed"

    @classmethod
    def is_pin_memory_available(cls):
        return torch.cuda.is_available()


vllm.platforms._current_platform = Platform()

import triton
from vllm.config.mamba import MambaConfig
from vllm.model_executor.layers.mamba import mamba_mixer2, ops, short_conv
from vllm.model_executor.layers.mamba.ops import causal_conv1d, ssu_dispatch

import ssm_cuda_vllm


class _WithFixedGrid:
    """The function for this kernel's grid replaces arguments, which the interpreter cannot bear."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        def launch(*args, **options):
            named = dict(zip(self.kernel.arg_names, args, strict=False)) | options
            self.kernel[grid(named)](*args, **options)

        return launch


def _adapt_the_interpreter():
    from triton.runtime import interpreter

    # torch may have imported Triton, whose own functions were then defined for compiling.
    interpreted = functools.cache(interpreter.InterpretedFunction)
    triton.JITFunction.__call__ = lambda self, *args, **kw: interpreted(self.fn)(*args, **kw)
    # A comparison of scalars keeps their integer type, which loads and stores refuse in a mask.
    memory = interpreter._interpreter
    interpreter._interpreter = SimpleNamespace(
        load=lambda places, mask, *rest: memory.load(places, mask.astype(bool), *rest),
        store=lambda places, values, mask: memory.store(places, values, mask.astype(bool)),
    )
    kernel = causal_conv1d._causal_conv1d_fwd_kernel
    causal_conv1d._causal_conv1d_fwd_kernel = _WithFixedGrid(kernel)


def _forbid_tuning():
    """It takes minutes, and the interpreter cannot do it."""
    for module in (ops.ssd_bmm, ops.ssd_chunk_scan, ops.ssd_chunk_state, ops.ssd_state_passing):
        for kernel in vars(module).values():
            if isinstance(kernel, triton.runtime.Autotuner):
                kernel.configs = kernel.configs[-1:]


if TRITON_DEVICE == "cpu":
    _adapt_the_interpreter()
_forbid_tuning()
ssu_dispatch._mamba_ssu_backend = ssu_dispatch.TritonSSUBackend(MambaConfig())

# vLLM registers its operators only for its platform's device.
_LIBRARY = torch.library.Library("vllm", "IMPL")
_LIBRARY.impl("mamba_mixer2", mamba_mixer2.mamba_mixer2, "CUDA")
_LIBRARY.impl("short_conv", short_conv.short_conv, "CUDA")

with mock.patch.dict(os.environ, SSM_CUDA_VLLM="1"):
    ssm_cuda_vllm.register()
