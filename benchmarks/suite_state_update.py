"""Defines the decoding step's cases, and runs its baselines on them."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import baselines
import timing
import torch
from harness import Case, Errors, Trial, dtype_for, dtype_name, errors_of
from results import FORWARD, OURS
from torch import Tensor

import ssm_cuda
from ssm_cuda import _testing
from ssm_cuda._testing import Arguments

Make = Callable[[], Arguments]

WITH_BATCH = ("state", *_testing.ACTIVATIONS)


def _ends(args: Arguments) -> Arguments:
    """The first and the last row."""
    return {k: v[[0, -1]] if k in WITH_BATCH and v is not None else v for k, v in args.items()}


def _errors(make: Make, results: dict[str, Tensor]) -> Errors:
    wide = _testing.in_float64(_ends(make()))
    exact = {"y": ssm_cuda.reference.state_update(**wide), "state": wide["state"]}
    return errors_of({k: v[[0, -1]] for k, v in results.items()}, exact)


def trial(name: str, step: Callable[..., Tensor], args: Arguments, make: Make) -> Trial:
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


def _ggml_trial(ggml: baselines.Ggml, make: Make, threads: int) -> Trial:
    """It has no skip, gate or bias."""
    args = make()
    state, x, A = args["state"], args["x"], args["A"]
    if state.dim() == 3:
        state, x = state[:, :, None], x[..., None]
    else:
        A = A[:, None]
    dt, B, C = (t[:, None] for t in (args["dt"] + args["dt_bias"], args["B"], args["C"]))
    run = ggml.ssm_scan(state, x[:, None], dt, A, B, C, threads)

    def errors() -> Errors:
        return _errors(lambda: args | {"D": None, "z": None}, {"y": run().view_as(args["x"])})

    return Trial("ggml", FORWARD, run, errors)


def _trials(make: Make, device: str) -> Iterator[Trial]:
    ours = trial(OURS, ssm_cuda.state_update, make(), make)
    if device == "cuda":
        yield ours
        if module := baselines.mamba_ssm("ops.triton.selective_state_update"):
            yield trial("mamba_ssm", module.selective_state_update, _per_channel(make()), make)
        return
    smallest = functools.partial(
        _testing.state_update_arguments, 1, *[1] * (make()["state"].dim() - 1)
    )
    yield replace(ours, smallest_call=trial(OURS, ssm_cuda.state_update, smallest(), smallest).call)
    if ggml := baselines.Ggml.find():
        theirs = _ggml_trial(ggml, make, torch.get_num_threads())
        yield replace(theirs, smallest_call=_ggml_trial(ggml, smallest, 1).call)


def _case(
    name: str,
    batch: int,
    shape: tuple[int, ...],
    *,
    device: str = "cuda",
    groups: int = 1,
    state_dtype: torch.dtype = torch.float32,
) -> Case:
    dtype = dtype_for(device)

    def make() -> Arguments:
        """As in the models, Mamba-2's gate is left to its norm."""
        args = _testing.state_update_arguments(
            batch, *shape, groups=groups, dtype=dtype, state_dtype=state_dtype, device=device
        )
        return args | ({"z": None} if len(shape) == 3 else {})

    activations = 2 if len(shape) == 3 else 4  # Mamba-1 has a dt and a z for each channel too.
    channel_bytes = 2 * shape[-1] * state_dtype.itemsize + activations * dtype.itemsize
    roofline = timing.memory_roofline(device, batch * math.prod(shape[:-1]) * channel_bytes)
    description = f"batch {batch}, state {shape} in {dtype_name(state_dtype)}, G = {groups}"
    return Case(name, device, description, functools.partial(_trials, make, device), roofline)


def cases() -> Iterator[Case]:
    mamba1, mamba2 = (5120, 16), (128, 64, 128)
    for batch in (1, 16, 256):
        yield _case(f"step-mamba2-{batch}", batch, mamba2, groups=8)
    yield _case("step-mamba2-256-bfloat16", 256, mamba2, groups=8, state_dtype=torch.bfloat16)
    for batch in (1, 256):
        yield _case(f"step-mamba1-{batch}", batch, mamba1)

    yield _case("step-cpu-mamba1", 1, (1536, 16), device="cpu")
    yield _case("step-cpu-mamba2", 1, (24, 64, 128), device="cpu")
