"""The single step's cases, and its peers' ways of running them."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import peers
import timing
import torch
from harness import FORWARD, OURS, Case, Trial
from torch import Tensor

import ssm_cuda
from ssm_cuda import _testing
from ssm_cuda._testing import Arguments

Make = Callable[[], Arguments]

WITH_BATCH = ("state", *_testing.ACTIVATIONS)


def _ends(args: Arguments) -> Arguments:
    """The first and the last row."""
    return {k: v[[0, -1]] if k in WITH_BATCH and v is not None else v for k, v in args.items()}


def _errors(make: Make, results: dict[str, Tensor]) -> dict[str, tuple[float, float]]:
    wide = _testing.in_float64(_ends(make()))
    exact = {"y": ssm_cuda.reference.state_update(**wide), "state": wide["state"]}
    return {
        k: (_testing.relative_error(v[[0, -1]], exact[k]), _testing.bound(k, v))
        for k, v in results.items()
    }


def _trial(name: str, step: Callable[..., Tensor], args: Arguments, make: Make) -> Trial:
    """It is checked first, while its state is still the one that `make` gives."""
    call = functools.partial(step, *args.values())
    return Trial(name, FORWARD, call, lambda: _errors(make, {"y": call(), "state": args["state"]}))


def _per_channel(args: Arguments) -> Arguments:
    """mamba_ssm takes a head's values as views with stride 0."""
    if args["state"].dim() == 3:
        return args
    head_dim = args["x"].shape[2]
    views = {k: args[k][..., None].expand(*args[k].shape, head_dim) for k in ("dt", "D", "dt_bias")}
    return args | views | {"A": args["A"][:, None, None].expand(args["state"].shape[1:])}


def _ggml_trial(ggml: peers.Ggml, make: Make, threads: int) -> Trial:
    """It has no skip, gate or bias."""
    args = make()
    state, x, A = args["state"], args["x"], args["A"]
    if state.dim() == 3:
        state, x = state[:, :, None], x[..., None]
    else:
        A = A[:, None]
    dt, B, C = (t[:, None] for t in (args["dt"] + args["dt_bias"], args["B"], args["C"]))
    run = ggml.ssm_scan(state, x[:, None], dt, A, B, C, threads)

    def errors() -> dict[str, tuple[float, float]]:
        return _errors(lambda: args | {"D": None, "z": None}, {"y": run().view_as(args["x"])})

    return Trial("ggml", FORWARD, run, errors)


def _trials(make: Make, device: str) -> Iterator[Trial]:
    ours = _trial(OURS, ssm_cuda.state_update, make(), make)
    if device == "cuda":
        yield ours
        if module := peers.mamba_ssm("ops.triton.selective_state_update"):
            yield _trial("mamba_ssm", module.selective_state_update, _per_channel(make()), make)
        return
    least = functools.partial(
        _testing.state_update_arguments, 1, *[1] * (make()["state"].dim() - 1)
    )
    yield replace(ours, least=_trial(OURS, ssm_cuda.state_update, least(), least).call)
    if ggml := peers.Ggml.find():
        theirs = _ggml_trial(ggml, make, torch.get_num_threads())
        yield replace(theirs, least=_ggml_trial(ggml, least, 1).call)


def _case(
    name: str,
    batch: int,
    shape: tuple[int, ...],
    target: float | None,
    *,
    device: str = "cuda",
    groups: int = 1,
    state_dtype: torch.dtype = torch.float32,
    **goals: Any,
) -> Case:
    dtype = torch.bfloat16 if device == "cuda" else torch.float32

    def make() -> Arguments:
        """As in the models, Mamba-2's gate is left to its norm."""
        args = _testing.state_update_arguments(
            batch, *shape, groups=groups, dtype=dtype, state_dtype=state_dtype, device=device
        )
        return args | ({"z": None} if len(shape) == 3 else {})

    def floor_us(direction: str) -> float:
        channel_bytes = (
            2 * shape[-1] * state_dtype.itemsize + (2 if len(shape) == 3 else 4) * dtype.itemsize
        )
        return timing.floor_time(device, batch * math.prod(shape[:-1]) * channel_bytes)

    words = (
        f"batch {batch}, state {shape} in {str(state_dtype).removeprefix('torch.')}, G = {groups}"
    )
    targets = {} if target is None else {FORWARD: target}
    return Case(
        name, device, words, floor_us, functools.partial(_trials, make, device), targets, **goals
    )


def cases() -> Iterator[Case]:
    mamba1, mamba2 = (5120, 16), (128, 64, 128)
    yield _case("step-mamba2-1", 1, mamba2, 1, groups=8, most_adds=2.5)
    yield _case("step-mamba2-16", 16, mamba2, 1, groups=8)
    yield _case("step-mamba2-256", 256, mamba2, 1, groups=8, shares={FORWARD: 0.93})
    yield _case(
        "step-mamba2-256-bfloat16",
        256,
        mamba2,
        1.5,
        groups=8,
        state_dtype=torch.bfloat16,
        shares={FORWARD: 0.9},
    )
    yield _case("step-mamba1-1", 1, mamba1, 1, most_adds=2.5)
    yield _case("step-mamba1-256", 256, mamba1, 1)

    yield _case("step-cpu-mamba1", 1, (1536, 16), 5, device="cpu")
    yield _case("step-cpu-mamba2", 1, (24, 64, 128), 1, device="cpu")
