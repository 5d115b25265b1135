"""Builds the forward and the forward + backward trials of a differentiable function."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import timing
import torch
from harness import Case, Errors, Trial, errors_of
from results import BOTH, FORWARD, OURS
from torch import Tensor

import ssm_cuda
from ssm_cuda import _testing
from ssm_cuda._testing import Arguments, Results

Function = Callable[..., Tensor]


def passes(function: Function, args: Arguments, grad_y: Tensor) -> dict[str, Callable[[], Results]]:
    """A call for each direction. The backward pass computes every floating argument's gradient."""
    leaves = {k: v.detach().requires_grad_() for k, v in args.items() if _testing.is_floating(v)}
    with_leaves, inputs = args | leaves, list(leaves.values())
    names = ["y", *(f"d{name}" for name in leaves)]

    def both() -> Results:
        y = function(**with_leaves)
        return dict(zip(names, (y.detach(), *torch.autograd.grad(y, inputs, grad_y)), strict=True))

    return {FORWARD: lambda: {"y": function(**args)}, BOTH: both}


def trials(
    name: str,
    function: Function,
    args: Arguments,
    grad_y: Tensor,
    compare: Callable[[Results], Errors],
    checked_grad_y: Tensor | None = None,
) -> Iterator[Trial]:
    """With `checked_grad_y`, the check uses another output gradient than the timed call does."""
    checked = passes(function, args, grad_y if checked_grad_y is None else checked_grad_y)

    def errors(direction: str) -> Errors:
        return compare(checked[direction]())

    for direction, call in passes(function, args, grad_y).items():
        yield Trial(name, direction, call, functools.partial(errors, direction))


class Sampled(Protocol):
    """A case that is checked on only some of its channels."""

    def __hash__(self) -> int: ...
    def inputs(self) -> tuple[Arguments, Tensor]: ...
    def sample(self, tensors: dict[str, Any]) -> dict[str, Any]: ...
    def errors(self, results: Results) -> Errors: ...


@functools.lru_cache(maxsize=1)
def _exact_sample(problem: Sampled, reference: Callable[..., Any]) -> Results:
    args, grad_y = problem.inputs()
    few = _testing.in_float64(problem.sample(args))
    return _testing.differentiate(reference, few, problem.sample({"y": grad_y}))[0]


def sampled_errors(
    problem: Sampled, results: Results, reference: Callable[..., Any], operands: torch.dtype
) -> Errors:
    """Compares the sample with the reference in float64. `operands` is as for `_testing.bound`."""
    bound = functools.partial(_testing.bound, operands=operands)
    return errors_of(problem.sample(results), _exact_sample(problem, reference), bound)


def sampled_trials(name: str, function: Function, problem: Sampled) -> Iterator[Trial]:
    """In the check, only the sample of the output gets a gradient."""
    args, grad_y = problem.inputs()
    masked = torch.zeros_like(grad_y)
    problem.sample({"y": masked})["y"].copy_(problem.sample({"y": grad_y})["y"])
    return trials(name, function, args, grad_y, problem.errors, masked)


def against(
    reference: Function, args: Arguments, grad_y: Tensor, operands: torch.dtype = torch.float32
) -> Callable[[Results], Errors]:
    """A comparison with the reference in float64. `operands` is as for `_testing.bound`."""
    exact = passes(reference, _testing.in_float64(args), grad_y.double())[BOTH]()

    def compare(results: Results) -> Errors:
        # A baseline that takes a real argument as a complex one returns a complex gradient.
        comparable = {k: v if exact[k].is_complex() else v.real for k, v in results.items()}
        return errors_of(comparable, exact, functools.partial(_testing.bound, operands=operands))

    return compare


def without_state(args: Arguments) -> Arguments:
    return {k: v for k, v in args.items() if k != "initial_state" and v is not None}


@dataclass
class Implementation:
    name: str
    function: Function
    # This converts the arguments, and the output gradient under the key "y". It is not timed.
    prepare: Callable[[Arguments], Arguments] = dict


@dataclass
class Problem:
    """An operator whose reference is quick enough to check a whole case."""

    operator: str
    make: Callable[..., Arguments]  # It takes a `seed`.
    baselines: Callable[[], Iterator[Implementation]] = lambda: iter(())
    reference: Function | None = None  # The default is the one in ssm_cuda.reference.

    def trials(self) -> Iterator[Trial]:
        args, grad_y = without_state(self.make(seed=0)), _testing.input_of(self.make(seed=1))
        reference = self.reference or getattr(ssm_cuda.reference, self.operator)
        compare = against(reference, args, grad_y)
        for each in [Implementation(OURS, getattr(ssm_cuda, self.operator)), *self.baselines()]:
            own = each.prepare(args | {"y": grad_y})
            own_grad_y = own.pop("y")
            yield from trials(each.name, each.function, own, own_grad_y, compare)


def case(
    name: str,
    device: str,
    description: str,
    problem: Problem,
    tensors_moved: tuple[int, int],
    tensor_bytes: int,
    by_wall: bool = False,
) -> Case:
    """`tensors_moved` counts the large tensors that each direction reads or writes."""
    roofline = timing.memory_roofline(device, *(count * tensor_bytes for count in tensors_moved))
    return Case(name, device, description, problem.trials, roofline, by_wall=by_wall)
