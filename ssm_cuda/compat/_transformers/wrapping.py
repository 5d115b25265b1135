"""Makes the objects that take the place of transformers' functions and methods."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

Arguments = dict[str, Any]  # A call's arguments, by name.
Forward = Callable[[Any, Arguments], Any]
Wrapper = Callable[[Any, Arguments, Forward], Any]

# A module that accelerate has placed keeps its `forward` after the patch is undone, so every
# replacement of a method asks this first.
is_patched = False
# This maps each method that `replace` has made to the function that it runs.
replacements: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def in_place_of(stock: Any, function: Callable[..., Any]) -> Any:
    """Gives what a modeling file should hold for `function`, where it has held `stock`.

    The kernels package makes a module of a function, and a model holds a copy of that module. To
    unpickle the copy, it calls the type of whatever the file holds under that name.
    """
    if not isinstance(stock, nn.Module):
        return function

    class Replacement:
        def __new__(cls) -> Any:
            return type(stock)()

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

    return object.__new__(Replacement)


def replace(method: Callable[..., Any], replacement: Callable[..., Any]) -> Any:
    """Gives a method that runs `replacement` while the patch is in place."""

    @functools.wraps(method)
    def replaced(*args: Any, **kwargs: Any) -> Any:
        return (replacement if is_patched else method)(*args, **kwargs)

    replacements[replaced] = replacement
    return replaced


def wrap(method: Callable[..., Any], like: Callable[..., Any], wrapper: Wrapper) -> Any:
    """Runs `wrapper` around a method that takes the parameters of `like`.

    The wrapper gets the module, the arguments by name, and a function that calls the method with
    those two. That function empties the dict of the arguments that were passed by position.
    """
    parameters = list(inspect.signature(like).parameters.values())[1:]
    names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    @functools.wraps(method)
    def wrapped(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        positional = names[: len(args)]
        # The method itself refuses surplus and repeated arguments.
        if not is_patched or len(args) > len(names) or any(name in kwargs for name in positional):
            return method(self, *args, **kwargs)

        def forward(module: Any, arguments: Arguments) -> Any:
            return method(module, *[arguments.pop(name) for name in positional], **arguments)

        return wrapper(self, dict(zip(positional, args, strict=True), **kwargs), forward)

    return wrapped
