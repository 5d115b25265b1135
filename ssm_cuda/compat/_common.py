"""What several of the interfaces share."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from .._backends import use_backend

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def on_reference(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Makes a `*_ref` twin: the same function in plain PyTorch."""

    @functools.wraps(function)
    def twin(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        with use_backend("reference"):
            return function(*args, **kwargs)

    return twin


def activation_of(name: str | None) -> str | None:
    return "silu" if name == "swish" else name
