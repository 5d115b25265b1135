"""The trials of an operator whose reference is quick enough for a whole case."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import timing
import torch
from harness import BOTH, FORWARD, OURS, Case, Trial, outputs_and_gradients
from torch import Tensor

import ssm_cuda
from ssm_cuda import _testing
from ssm_cuda._testing import Arguments, Results

Layer = Callable[..., Tensor]


@dataclass
class Peer:
    name: str
    layer: Layer
    # Gives the arguments and the incoming gradient, "y", the form that it wants. It is not timed.
    prepare: Callable[[Arguments], Arguments] = dict


@dataclass
class Problem:
    operator: str
    make: Callable[..., Arguments]  # From a seed.
    peers: Callable[[], Iterator[Peer]]
    reference: Layer | None = None  # By default the library's.


def _differentiated(layer: Layer, args: Arguments, incoming: Tensor) -> Callable[[], Results]:
    leaves = {k: v.detach().requires_grad_() for k, v in args.items() if torch.is_tensor(v)}
    return lambda: outputs_and_gradients(layer(**args | leaves), leaves, incoming)


def _trials(problem: Problem) -> Iterator[Trial]:
    args, incoming = problem.make(seed=0), _testing.input_of(problem.make(seed=1))
    reference = problem.reference or getattr(ssm_cuda.reference, problem.operator)
    exact = _differentiated(reference, _testing.in_float64(args), incoming.double())()

    def errors(results: Results) -> dict[str, tuple[float, float]]:
        comparable = {k: v if exact[k].is_complex() else v.real for k, v in results.items()}
        return {
            k: (_testing.relative_error(v, exact[k]), _testing.bound(k, v))
            for k, v in comparable.items()
        }

    def trials_of(peer: Peer) -> Iterator[Trial]:
        own = peer.prepare(args | {"y": incoming})
        own_incoming = own.pop("y")
        forward = functools.partial(peer.layer, **own)
        both = _differentiated(peer.layer, own, own_incoming)
        yield Trial(peer.name, FORWARD, forward, lambda: errors({"y": forward()}))
        yield Trial(peer.name, BOTH, both, lambda: errors(both()))

    for peer in [Peer(OURS, getattr(ssm_cuda, problem.operator)), *problem.peers()]:
        yield from trials_of(peer)


def case(
    name: str,
    device: str,
    words: str,
    problem: Problem,
    passes: tuple[int, int],
    tensor_bytes: int,
    **goals: Any,
) -> Case:
    """`passes` counts the large tensors that each direction reads or writes."""

    def floor_us(direction: str) -> float:
        return timing.floor_time(device, passes[direction == BOTH] * tensor_bytes)

    return Case(name, device, words, floor_us, functools.partial(_trials, problem), **goals)
