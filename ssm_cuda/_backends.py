"""Which implementation the Python functions call."""

import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from . import _library, reference
from ._checks import ALL_FLOATS, Checker

Operator = Callable[..., Any]

_BUILT_IN = ("native", "reference")
_backends: dict[str, dict[str, Operator]] = {
    "native": {},
    "reference": {name: getattr(reference, name) for name in reference.__all__},
}
# It is checked at the first call, so that it may name a backend that is registered after import.
_active = os.environ.get("SSM_CUDA_BACKEND") or "native"
# The process's own choice, and then those of the open blocks. Threads may close them in any order.
_choices: dict[object, str] = {None: _active}
_lock = threading.Lock()


def _require_known(source: str, name: str) -> None:
    if name not in _backends:
        known = ", ".join(repr(backend) for backend in _backends)
        raise ValueError(f"{source} must be one of {known}, got {name!r}")


def add_references(functions: Mapping[str, Operator]) -> None:
    """For operators outside `ssm_cuda.reference`. Backends may then replace them too."""
    _backends["reference"].update(functions)


def is_known(name: str) -> bool:
    return name in _backends


def get_backend() -> str:
    """The name of the backend in use."""
    return _active


def set_backend(name: str) -> None:
    """Chooses the backend for the whole process: "native", "reference" or a registered one."""
    global _active
    _require_known("set_backend: name", name)
    with _lock:
        _active = _choices[next(reversed(_choices))] = name


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Like `set_backend`, until the block ends."""
    global _active
    _require_known("use_backend: name", name)
    block = object()
    with _lock:
        _active = _choices[block] = name
    try:
        yield
    finally:
        with _lock:
            del _choices[block]
            _active = next(reversed(_choices.values()))


def register_backend(name: str, operators: Mapping[str, Operator]) -> None:
    """Adds a backend, or replaces one that was registered before.

    `operators` maps names such as "selective_scan" to functions with the same parameters and
    results as ssm_cuda's. They are called with arguments that have been checked. Operators that are
    left out stay native.
    """
    if not isinstance(name, str):
        raise TypeError(f"register_backend: name must be a str, got {type(name).__name__}")
    if name in _BUILT_IN:
        raise ValueError(f"register_backend: name must not be a built-in backend, got {name!r}")
    if not isinstance(operators, Mapping):
        kind = type(operators).__name__
        raise TypeError(f"register_backend: operators must be a mapping, got {kind}")
    for operator, function in operators.items():
        if operator not in _backends["reference"]:
            known = ", ".join(_backends["reference"])
            raise ValueError(f"register_backend: operators must be among {known}, got {operator!r}")
        if not callable(function):
            kind = type(function).__name__
            raise TypeError(f"register_backend: {operator} must be a function, got {kind}")
    _backends[name] = dict(operators)


def chosen(operator: str) -> Operator | None:
    """The function that the backend in use has for an operator, if any."""
    _require_known("SSM_CUDA_BACKEND", _active)
    return _backends[_active].get(operator)


def replacement(operator: str, arguments: Any, wide: bool = False) -> Operator | None:
    """The function that serves a named tuple of checked arguments, or None if the kernels do."""
    function = chosen(operator) or _fallback(operator, arguments, wide)
    if function is None or torch.compiler.is_compiling():
        return function
    Checker(operator.removeprefix("hybrid_"), ALL_FLOATS).memory(**arguments._asdict())
    return functools.partial(_library.call, function)


def _fallback(operator: str, arguments: Sequence[Any], wide: bool) -> Operator | None:
    # As in torch, the type of a tensor without axes does not count.
    dtypes = [v.dtype if isinstance(v, Tensor) and v.dim() > 0 else v for v in arguments]
    wide = wide or any(dtype is torch.float64 or dtype is torch.complex128 for dtype in dtypes)
    if wide or not _library.has_kernels(arguments[0].device):
        return _backends["reference"][operator]
    return None
