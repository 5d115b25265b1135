"""Defines the cases of the linear scan, S5 and Gamma, and runs their baselines on them."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import baselines
import timing
import torch
from differentiable import Implementation, Problem, case
from harness import Case, Errors, Trial
from results import FORWARD, OURS
from torch import Tensor

import ssm_cuda
from ssm_cuda import _testing
from ssm_cuda._testing import Arguments

LOOP = "step-by-step loop"
FLOAT_BYTES = 4


def _by_doubling(a: Tensor, b: Tensor) -> Tensor:
    """The linear scan in a few steps, for lengths at which the reference would take minutes."""
    distance, pad = 1, torch.nn.functional.pad
    while distance < b.shape[1]:
        earlier = (0, 0, distance, -distance)
        a, b, distance = a * pad(a, earlier), b + a * pad(b, earlier), 2 * distance
    return b


def _linear_case(name: str, shape: tuple[int, int, int], device: str = "cuda") -> Case:
    make = functools.partial(_testing.linear_scan_arguments, *shape, device=device)
    reference = _by_doubling if shape[1] > 2**16 else None
    problem = Problem("linear_scan", make, reference=reference)
    size = shape[0] * shape[1] * shape[2] * FLOAT_BYTES
    return case(name, device, f"{shape}, float32", problem, (3, 8), size)


def linear_cases() -> Iterator[Case]:
    yield _linear_case("linear-wide", (16, 4096, 2048))
    yield _linear_case("linear-long", (1, 262144, 256))
    yield _linear_case("linear-cpu", (1, 4096, 2048), "cpu")
    yield _linear_case("linear-cpu-long", (1, 65536, 256), "cpu")
    yield _linear_case("linear-cpu-small", (1, 128, 256), "cpu")


def _s5_loop(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, discretization: str
) -> Tensor:
    h, outputs = A.new_zeros(len(x), len(A)), []
    for x_t, dt_t in zip(x.unbind(1), dt.unbind(1), strict=True):
        decay = torch.exp(dt_t * A)
        h = decay * h + (decay - 1) / A * (x_t.to(B.dtype) @ B.T)
        outputs.append(2 * (h @ C.T).real + D * x_t)
    return torch.stack(outputs, 1)


def _s5_baselines(device: str) -> Iterator[Implementation]:
    if device == "cpu":
        yield Implementation(LOOP, _s5_loop)
    elif module := baselines.lrnnx("simplified_scan"):

        def time_contiguous(args: Arguments) -> Arguments:
            """lrnnx takes a complex input, with time contiguous."""
            args = args | {"x": args["x"].to(torch.complex64)}
            return args | {k: args[k].mT.contiguous().mT for k in ("x", "dt", "y")}

        def scan(x: Tensor, dt: Tensor, **others: Any) -> Tensor:
            y: Tensor = module.s5_inner_fn(x.mT, dt.mT, **others)
            return y.mT

        yield Implementation("lrnnx", scan, time_contiguous)


def _s5_case(name: str, shape: tuple[int, int, int], device: str = "cuda") -> Case:
    make = functools.partial(
        _testing.s5_arguments, *shape, modes=shape[2], discretization="zoh", device=device
    )
    problem = Problem("s5_scan", make, functools.partial(_s5_baselines, device))
    size = shape[0] * shape[1] * shape[2] * FLOAT_BYTES
    description = f"{shape}, P = H, zoh, dt per step, float32"
    return case(name, device, description, problem, (3, 8), size)


def _s5_step_trial(name: str, step: Callable[..., Tensor], batch: int, width: int) -> Trial:
    args = _testing.for_pool(_testing.s5_arguments(batch, width, modes=width, device="cuda"))
    args["D"] = args["B"].real.contiguous()  # The baseline takes no vector.
    call = functools.partial(step, **args)

    def errors() -> Errors:
        return _testing.update_errors(step, ssm_cuda.reference.s5_update, args)

    # The baseline's blocks race on the state when there are more than 128 features.
    faults = () if name == OURS else ("y", "state")
    return Trial(name, FORWARD, call, errors, known_faults=faults)


def _s5_step_case(batch: int, width: int) -> Case:
    def trials() -> Iterator[Trial]:
        yield _s5_step_trial(OURS, ssm_cuda.s5_update, batch, width)
        if module := baselines.lrnnx("triton.simplified_state_update"):
            yield _s5_step_trial("lrnnx", module.simplified_state_update, batch, width)

    roofline = timing.memory_roofline("cuda", (5 * width + 7 * batch) * width * FLOAT_BYTES)
    description = f"batch {batch}, H = P = {width}, zoh, D as a matrix"
    return Case(f"s5-step-{batch}", "cuda", description, trials, roofline)


def s5_cases() -> Iterator[Case]:
    yield _s5_case("s5-scan", (16, 4096, 256))
    yield _s5_step_case(1, 256)
    yield _s5_step_case(64, 256)
    yield _s5_case("s5-cpu", (1, 4096, 256), "cpu")
    yield _s5_case("s5-cpu-small", (1, 128, 32), "cpu")


def _gamma_loop(u: Tensor, A: Tensor, B: Tensor, C: Tensor, dt: float, D: Tensor) -> Tensor:
    h, outputs = u.new_zeros(len(u), len(A)), []
    for u_t in u.unbind(1):
        h = h + dt * (h @ A.T + u_t @ B.T)
        outputs.append(h @ C.T + D * u_t)
    return torch.stack(outputs, 1)


def _gamma_case(name: str, shape: tuple[int, int, int], hidden: int, device: str = "cuda") -> Case:
    def make(seed: int) -> Arguments:
        args = _testing.gamma_arguments(*shape, hidden=hidden, device=device, seed=seed)
        del args["discretization"]
        return args | {"A": ssm_cuda.gamma_matrix(hidden, device=device), "dt": 0.1}

    problem = Problem("gamma_scan", make, lambda: iter([Implementation(LOOP, _gamma_loop)]))
    size = shape[0] * shape[1] * shape[2] * FLOAT_BYTES
    description = f"{shape}, hidden {hidden}, euler, float32"
    return case(name, device, description, problem, (2, 5), size, by_wall=True)


def gamma_cases() -> Iterator[Case]:
    yield _gamma_case("gamma", (8, 1024, 128), 256)
    yield _gamma_case("gamma-cpu", (1, 1024, 128), 256, "cpu")
    yield _gamma_case("gamma-cpu-small", (1, 128, 16), 32, "cpu")
