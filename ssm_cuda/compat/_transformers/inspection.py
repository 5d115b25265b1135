"""Reads the parameters of transformers' functions, and the names that their code uses.

What a function or its code says never changes, so each patch after the first finds it cached.
"""

import dis
import functools
import inspect
import itertools
from collections.abc import Mapping
from types import CodeType
from typing import Any

from torch import nn


def function_of(value: Any) -> Any:
    """Takes off the decorators, or returns None for what is no function.

    The decorator of the kernels package makes a module of a function.
    """
    if isinstance(value, nn.Module):
        value = inspect.getclosurevars(value.forward).nonlocals.get("func", value.forward)
    return inspect.unwrap(value) if inspect.isfunction(value) else None


@functools.cache
def parameters_of(function: Any) -> Mapping[str, Any]:
    """The named parameters, with their defaults."""
    parameters = inspect.signature(function_of(function) or function).parameters.values()
    return {
        p.name: p.default for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    }


def takes_all_calls(replacement: Any, stock: Any) -> bool:
    expected = list(parameters_of(stock).items())
    return list(parameters_of(replacement).items())[: len(expected)] == expected


def names_used(kind: type, functions: dict[str, Any]) -> set[str]:
    """The names in a class's methods, and in those of `functions` that they call."""
    pending = [function_of(value) for value in vars(kind).values()]
    names: set[str] = set()
    while pending:
        function = pending.pop()
        new = set() if function is None else _names_in(function.__code__) - names
        names |= new
        pending += [functions.get(name) for name in new]
    return names


def attributes_read(method: Any, functions: dict[str, Any]) -> set[str]:
    """What a method reads of `self`, itself or as the `module` of those `functions` it calls."""
    code = (function_of(method) or method).__code__
    called = [functions[name].__code__ for name in _names_in(code) & functions.keys()]
    return set().union(
        _attributes_of(code.co_varnames[0], code),
        *(_attributes_of("module", each) for each in called),
    )


@functools.cache
def _attributes_of(variable: str, code: CodeType) -> frozenset[str]:
    names = set()
    instructions = (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for load, read in itertools.pairwise(instructions):
        # From Python 3.13 on, one instruction may name two variables.
        loaded = load.argval[-1:] if isinstance(load.argval, tuple) else (load.argval,)
        is_variable = "LOAD_FAST" in load.opname or load.opname == "LOAD_DEREF"
        if is_variable and variable in loaded and read.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            names.add(read.argval)
    return frozenset(names)


@functools.cache
def _names_in(code: CodeType) -> frozenset[str]:
    inner = (_names_in(value) for value in code.co_consts if isinstance(value, CodeType))
    return frozenset(code.co_names).union(*inner)
