"""What the tests of torch.func, of FLOP counts and of exports share."""

import collections

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from ssm_cuda._testing import BOUNDS, bound, named_error
from support.registry import floats_in, tensors_in


def function_of(sample, args, entry_point="function"):
    """It takes a dict of the arguments that differ from `args`, and gives the outputs by name."""
    call, names = sample.operator.entry_point(entry_point), sample.outputs

    def function(changes):
        return dict(zip(names, tree_leaves(call(**args | changes)), strict=False))

    return function


def squares(results):
    """A loss whose second derivative is not zero."""
    parts = [
        torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in results.values()
    ]
    return sum(y.to(torch.promote_types(y.dtype, torch.float32)).square().mean() for y in parts)


def variants(args, count=3):
    """Valid arguments of the same shapes, with other values and other sequence boundaries."""

    def varied(name, value, index):
        if name == "seq_idx":
            return value.roll(index, 1)
        if name == "cu_seqlens":
            return torch.cat([(value[:-1] - index).clamp(min=0), value[-1:]])
        return value * (1 - index / 8)

    tensors = tensors_in(args)
    return [{k: varied(k, v, index) for k, v in tensors.items()} for index in range(count)]


def assert_close_to(results, expected, args):
    """Within the bounds of the narrowest type among the arguments."""
    assert results.keys() == expected.keys()
    types = [value.dtype for value in floats_in(args).values() if value.dtype in BOUNDS]
    narrowest = max(types, key=BOUNDS.get, default=torch.float32)
    beyond = {}
    for name, result in results.items():
        error = named_error(name, result.detach().cpu(), expected[name].detach().cpu())
        rounded = result if result.dtype != torch.float64 else result.float()
        if not error <= bound(name, rounded, narrowest):
            beyond[name] = error
    assert not beyond, beyond


def flops_of(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def calls_of(function):
    """How often it runs each of our kernels."""
    calls = collections.Counter()

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "ssm_cuda":
                calls[operator.name().removeprefix("ssm_cuda::")] += 1
            return operator(*args, **kwargs or {})

    with Counting():
        function()
    return calls


def dynamic_shapes(first, second):
    """Axes are dynamic if their sizes differ in two calls, and equal if they differ alike."""
    dims = {}

    def dim(pair):
        return dims.setdefault(pair, torch.export.Dim(f"size_{pair[0]}"))

    def axes(name):
        pairs = enumerate(zip(first[name].shape, second[name].shape, strict=True))
        return {axis: dim(pair) for axis, pair in pairs if pair[0] != pair[1]}

    return ({name: axes(name) for name in first},)
