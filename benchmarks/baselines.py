"""Loads the implementations that ours are compared with. Each is optional."""

import ctypes
import importlib
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

DISTRIBUTIONS = ("mamba_ssm", "causal_conv1d", "lrnnx", "transformers", "llama_cpp_python", "vllm")


def versions() -> dict[str, str]:
    found = {}
    for name in DISTRIBUTIONS:
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return found


def _optional(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        print(f"skipping {name}: {error}", file=sys.stderr)
        return None


def _without_init(package: str, module: str) -> ModuleType | None:
    """Skips the package's __init__, which imports all its models and what they depend on."""
    if package not in sys.modules:
        spec = importlib.util.find_spec(package.split(".")[0]) and importlib.util.find_spec(package)
        if spec is None:
            return None
        sys.modules[package] = importlib.util.module_from_spec(spec)
    return _optional(f"{package}.{module}")


def mamba_ssm(module: str) -> ModuleType | None:
    return _without_init("mamba_ssm", module)


def lrnnx(module: str) -> ModuleType | None:
    return _without_init("lrnnx.ops", module)


def causal_conv1d() -> ModuleType | None:
    return _optional("causal_conv1d") if importlib.util.find_spec("causal_conv1d") else None


def transformers(model: str) -> ModuleType | None:
    if importlib.util.find_spec("transformers") is None:
        return None
    return _optional(f"transformers.models.{model}.modeling_{model}")


def vllm(module: str) -> ModuleType | None:
    """Without these settings vLLM reports its use, and probes a public address."""
    if importlib.util.find_spec("vllm") is None:
        return None
    for name, value in (
        ("VLLM_NO_USAGE_STATS", "1"),
        ("DO_NOT_TRACK", "1"),
        ("VLLM_HOST_IP", "127.0.0.1"),
    ):
        os.environ.setdefault(name, value)
    return _optional(f"vllm.{module}")


class _InitParams(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


class Ggml:
    """llama.cpp's tensor library, from the binaries in llama-cpp-python 0.3.38."""

    _FLOAT32, _INT32 = 0, 26

    def __init__(self, library: Path) -> None:
        self._library = ctypes.CDLL(str(library))

    @classmethod
    def find(cls) -> "Ggml | None":
        spec = importlib.util.find_spec("llama_cpp")
        if spec is None or spec.origin is None:
            return None
        library = next(Path(spec.origin).parent.glob("lib/libggml-cpu.*"), None)
        return None if library is None else cls(library)

    def _call(self, name: str, *args: object) -> ctypes.c_void_p:
        function = getattr(self._library, f"ggml_{name}")
        function.restype = ctypes.c_void_p
        return ctypes.c_void_p(function(*args))

    def ssm_scan(
        self, state: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, threads: int
    ) -> Callable[[], Tensor]:
        """A function that runs the scan, softplus included, and returns y in the shape of x.

        state is (batch, H, P, N), x (batch, length, H, P), dt (batch, length, H), A (H, N) or
        (H, 1), and B and C (batch, length, G, N). They are copied in once, outside the function.
        """
        inputs = [state, x, dt, A, B, C, torch.arange(len(x), dtype=torch.int32)]
        arena = torch.empty(2 * sum(t.numel() * 4 for t in inputs) + 2**24, dtype=torch.uint8)
        context = self._call("init", _InitParams(arena.numel(), arena.data_ptr(), False))

        def memory(handle: ctypes.c_void_p, like: Tensor) -> Tensor:
            start = (self._call("get_data", handle).value or 0) - arena.data_ptr()
            return arena[start : start + like.numel() * 4].view(like.dtype).view(like.shape)

        def new_tensor(values: Tensor) -> ctypes.c_void_p:
            sizes = (ctypes.c_int64 * values.dim())(*reversed(values.shape))
            kind = self._FLOAT32 if values.is_floating_point() else self._INT32
            handle = self._call("new_tensor", context, kind, values.dim(), sizes)
            memory(handle, values).copy_(values)
            return handle

        kept_states = ctypes.c_int64(1)
        result = self._call("ssm_scan", context, *map(new_tensor, inputs), kept_states)
        graph = self._call("new_graph", context)
        self._call("build_forward_expand", graph, result)
        y = memory(result, x)

        def run() -> Tensor:
            self._call("graph_compute_with_ctx", context, graph, threads)
            return y

        return run
