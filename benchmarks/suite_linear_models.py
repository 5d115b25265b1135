"""The cases of the linear scan, S5 and Gamma, and their peers' ways of running them."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import peers
import timing
import torch
from differentiable import Peer, Problem, case
from harness import BOTH, FORWARD, OURS, Case, Trial
from torch import Tensor

import ssm_cuda
from ssm_cuda import _testing
from ssm_cuda._testing import Arguments

LOOP = "step-by-step loop"
FLOAT_BYTES = 4


def _from_zero(
    arguments: Callable[..., Arguments], *shape: int, **options: Any
) -> Callable[..., Arguments]:
    def make(seed: int) -> Arguments:
        args = arguments(*shape, seed=seed, **options)
        return {k: v for k, v in args.items() if k not in ("initial_state", "discretization")}

    return make


def _by_doubling(a: Tensor, b: Tensor) -> Tensor:
    """The linear scan in a few steps, for lengths at which the reference would take minutes."""
    distance, pad = 1, torch.nn.functional.pad
    while distance < b.shape[1]:
        earlier = (0, 0, distance, -distance)
        a, b, distance = a * pad(a, earlier), b + a * pad(b, earlier), 2 * distance
    return b


def _linear_case(
    name: str, shape: tuple[int, int, int], share: float, device: str = "cuda"
) -> Case:
    make = _from_zero(_testing.linear_scan_arguments, *shape, device=device)
    reference = _by_doubling if shape[1] > 2**16 else None
    problem = Problem("linear_scan", make, lambda: iter(()), reference)
    size = shape[0] * shape[1] * shape[2] * FLOAT_BYTES
    return case(name, device, f"{shape}, float32", problem, (3, 8), size, shares={FORWARD: share})


def linear_cases() -> Iterator[Case]:
    yield _linear_case("linear-wide", (16, 4096, 2048), 0.8)
    yield _linear_case("linear-long", (1, 262144, 256), 0.55)
    yield _linear_case("linear-cpu", (1, 4096, 2048), 0.5, "cpu")
    yield _linear_case("linear-cpu-long", (1, 65536, 256), 0.5, "cpu")


def _s5_loop(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, discretization: str
) -> Tensor:
    h, outputs = A.new_zeros(len(x), len(A)), []
    for x_t, dt_t in zip(x.unbind(1), dt.unbind(1), strict=True):
        decay = torch.exp(dt_t * A)
        h = decay * h + (decay - 1) / A * (x_t.to(B.dtype) @ B.T)
        outputs.append(2 * (h @ C.T).real + D * x_t)
    return torch.stack(outputs, 1)


def _s5_peers(device: str) -> Iterator[Peer]:
    if device == "cpu":
        yield Peer(LOOP, _s5_loop)
    elif module := peers.lrnnx("simplified_scan"):

        def along_time(args: Arguments) -> Arguments:
            """Its input is complex."""
            args = args | {"x": args["x"].to(torch.complex64)}
            return args | {k: args[k].mT.contiguous().mT for k in ("x", "dt", "y")}

        def scan(x: Tensor, dt: Tensor, **others: Any) -> Tensor:
            y: Tensor = module.s5_inner_fn(x.mT, dt.mT, **others)
            return y.mT

        yield Peer("lrnnx", scan, along_time)


def _s5_case(
    name: str, shape: tuple[int, int, int], targets: dict[str, float], device: str = "cuda"
) -> Case:
    zero_state = _from_zero(_testing.s5_arguments, *shape, modes=shape[2], device=device)
    problem = Problem(
        "s5_scan",
        lambda seed: zero_state(seed) | {"discretization": "zoh"},
        functools.partial(_s5_peers, device),
    )
    size = shape[0] * shape[1] * shape[2] * FLOAT_BYTES
    words = f"{shape}, P = H, zoh, dt per step, float32"
    return case(name, device, words, problem, (3, 8), size, targets=targets)


def _s5_step_trial(name: str, step: Callable[..., Tensor], batch: int, width: int) -> Trial:
    args = _testing.for_pool(_testing.s5_arguments(batch, width, modes=width, device="cuda"))
    args["D"] = args["B"].real.contiguous()  # The peer takes no vector.
    call = functools.partial(step, **args)

    def errors() -> dict[str, tuple[float, float]]:
        return _testing.update_errors(step, ssm_cuda.reference.s5_update, args)

    # The peer's blocks race on the state when there are more than 128 features.
    return Trial(name, FORWARD, call, errors, may_be_wrong=name != OURS)


def _s5_step_case(batch: int, width: int) -> Case:
    def trials() -> Iterator[Trial]:
        yield _s5_step_trial(OURS, ssm_cuda.s5_update, batch, width)
        if module := peers.lrnnx("triton.simplified_state_update"):
            yield _s5_step_trial("lrnnx", module.simplified_state_update, batch, width)

    def floor_us(direction: str) -> float:
        return timing.floor_time("cuda", (5 * width + 7 * batch) * width * FLOAT_BYTES)

    words = f"batch {batch}, H = P = {width}, zoh, D as a matrix"
    return Case(f"s5-step-{batch}", "cuda", words, floor_us, trials, {FORWARD: 15})


def s5_cases() -> Iterator[Case]:
    yield _s5_case("s5-scan", (16, 4096, 256), {FORWARD: 1.7, BOTH: 2.2})
    yield _s5_step_case(1, 256)
    yield _s5_step_case(64, 256)
    yield _s5_case("s5-cpu", (1, 4096, 256), {FORWARD: 5, BOTH: 5}, "cpu")


def _gamma_loop(u: Tensor, A: Tensor, B: Tensor, C: Tensor, dt: float, D: Tensor) -> Tensor:
    h, outputs = u.new_zeros(len(u), len(A)), []
    for u_t in u.unbind(1):
        h = h + dt * (h @ A.T + u_t @ B.T)
        outputs.append(h @ C.T + D * u_t)
    return torch.stack(outputs, 1)


def _gamma_case(
    name: str, shape: tuple[int, int, int], hidden: int, target: float, device: str = "cuda"
) -> Case:
    random = _from_zero(_testing.gamma_arguments, *shape, hidden=hidden, device=device)
    problem = Problem(
        "gamma_scan",
        lambda seed: random(seed) | {"A": ssm_cuda.gamma_matrix(hidden, device=device), "dt": 0.1},
        lambda: iter([Peer(LOOP, _gamma_loop)]),
    )
    size = shape[0] * shape[1] * shape[2] * FLOAT_BYTES
    words = f"{shape}, hidden {hidden}, euler, float32"
    targets = {FORWARD: target, BOTH: target}
    return case(name, device, words, problem, (2, 5), size, targets=targets, by_wall=True)


def gamma_cases() -> Iterator[Case]:
    yield _gamma_case("gamma", (8, 1024, 128), 256, 200)
    yield _gamma_case("gamma-cpu", (1, 1024, 128), 256, 5, "cpu")
