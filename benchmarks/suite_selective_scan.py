"""Defines the selective scan's cases, and runs its baselines on them."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import baselines
import differentiable
import timing
import torch
from differentiable import Function
from harness import Case, Errors, Trial, dtype_name, errors_of
from results import FORWARD, OURS
from torch import Tensor

import ssm_cuda
from ssm_cuda import _testing
from ssm_cuda._testing import Arguments

Shape = tuple[int, int, int, int, int | None]  # batch, dim, length, N, G

# Which tensors have their last two axes swapped in memory. "mixed" is what transformers passes.
LAYOUTS = {"": (), "channel-last": ("x", "dt", "z", "B", "C"), "mixed": ("x", "z", "B", "C")}
POSITIONAL = ("x", "dt", "A", "B", "C", "D", "z", "dt_bias", "dt_softplus")


class Sample:
    """The first and last batch row, and the first and last channel of each group.

    The reference is too slow for a whole case. If only these get an output gradient, it gives
    every gradient from them alone.
    """

    def __init__(self, shape: Shape) -> None:
        batch, dim, _, _, groups = shape
        width = dim // (groups or 1)
        self.rows = sorted({0, batch - 1})
        self.channels = [c for first in range(0, dim, width) for c in (first, first + width - 1)]

    def of(self, name: str, tensor: Tensor) -> Tensor:
        if name in ("A", "D", "dt_bias"):
            return tensor[self.channels].cpu()
        tensor = tensor[self.rows]
        return (tensor if name in ("B", "C") else tensor[:, self.channels]).cpu()

    def mask(self, gradient: Tensor) -> Tensor:
        masked = torch.zeros_like(gradient)
        for row in self.rows:
            masked[row, self.channels] = gradient[row, self.channels]
        return masked

    def exact(self, args: Arguments, grad_y: Tensor) -> _testing.Results:
        small = {k: self.of(k, v.detach()) if torch.is_tensor(v) else v for k, v in args.items()}
        scan, gradient = ssm_cuda.reference.selective_scan, {"y": self.of("y", grad_y)}
        return _testing.differentiate(scan, _testing.in_float64(small), gradient)[0]

    def errors(self, results: _testing.Results, exact: _testing.Results) -> Errors:
        samples = {k: self.of(k if k == "y" else k[1:], v) for k, v in results.items()}
        return errors_of(samples, exact)


def _positional(function: Function) -> Function:
    return lambda **args: function(*(args.get(name) for name in POSITIONAL))


def baseline_scans(device: str) -> Iterator[tuple[str, Function]]:
    if device == "cuda" and (module := baselines.mamba_ssm("ops.selective_scan_interface")):
        yield "mamba_ssm", _positional(module.selective_scan_fn)
    if device == "cpu" and hasattr(
        module := baselines.transformers("mamba"), "mamba_selective_scan"
    ):
        assert module is not None
        yield "transformers", _positional(module.mamba_selective_scan)


def _ggml_trial(ggml: baselines.Ggml, args: Arguments, sample: Sample) -> Trial:
    """It has no skip, gate, bias or backward, and is given the layout that it wants."""
    args = args | {"dt": args["dt"] + args["dt_bias"][:, None], "D": None, "z": None}
    args["dt_bias"] = None
    x, A = args["x"], args["A"]
    B, C = (args[name].mT[:, :, None] for name in "BC")
    state = x.new_zeros(len(x), len(A), 1, A.shape[1])
    run = ggml.ssm_scan(state, x.mT[..., None], args["dt"].mT, A, B, C, torch.get_num_threads())
    return Trial(
        "ggml", FORWARD, run, lambda: sample.errors({"y": run()[..., 0].mT}, sample.exact(args, x))
    )


@dataclass(frozen=True)
class Problem:
    """The values of a case, whatever their layout."""

    shape: Shape
    device: str
    dtype: torch.dtype
    changes: tuple[tuple[str, Any], ...]

    def inputs(self) -> tuple[Arguments, Tensor]:
        """The arguments, and the output gradient."""
        make = functools.partial(_testing.selective_scan_arguments, *self.shape, device=self.device)
        args = make(dtype=self.dtype) | dict(self.changes)
        del args["initial_state"]
        return args, make(dtype=args.get("out_dtype", self.dtype), seed=1)["x"]


@functools.cache
def _exact(problem: Problem) -> _testing.Results:
    return Sample(problem.shape).exact(*problem.inputs())


def _trials(problem: Problem, layout: str) -> Iterator[Trial]:
    device, dtype = problem.device, problem.dtype
    sample, exact = Sample(problem.shape), _exact(problem)
    args, grad_y = problem.inputs()
    args |= {name: args[name].mT.contiguous().mT for name in LAYOUTS[layout]}
    grad_y = torch.empty_like(args["x"], dtype=grad_y.dtype).copy_(grad_y)
    compare = functools.partial(sample.errors, exact=exact)

    def trials_of(name: str, scan: Function, gradient: Tensor) -> Iterator[Trial]:
        return differentiable.trials(name, scan, args, gradient, compare, sample.mask(gradient))

    yield from trials_of(OURS, ssm_cuda.selective_scan, grad_y)
    if args.get("reverse"):  # No baseline has it.
        return
    for name, scan in baseline_scans(device):
        for trial in trials_of(name, scan, grad_y.to(dtype)):
            # The backward pass through transformers' Python loop takes minutes.
            if name != "transformers" or trial.direction == FORWARD:
                yield trial
    if device == "cpu" and (ggml := baselines.Ggml.find()):
        yield _ggml_trial(ggml, args, sample)


def _case(
    name: str,
    shape: Shape,
    *,
    device: str = "cuda",
    dtype: torch.dtype = torch.bfloat16,
    layout: str = "",
    threads: int = 2,
    **changes: Any,
) -> Case:
    batch, dim, length, states, groups = shape
    elements = batch * dim * length
    out_size = changes.get("out_dtype", dtype).itemsize
    inputs = (2 if "z" in changes else 3) * elements + 2 * batch * (groups or 1) * states * length

    def roofline_us(direction: str) -> float:
        """The backward reads the inputs again, writes their gradients, and needs the decays too."""
        passes = 1 if direction == FORWARD else 2
        moved = (2 * passes - 1) * inputs * dtype.itemsize + passes * elements * out_size
        return timing.roofline_time(device, moved, passes * elements * states)

    description = [f"({batch}, {dim}, {length})", f"N = {states}", dtype_name(dtype)]
    description += [f"G = {groups}"] * bool(groups) + [layout] * bool(layout)
    description += ["no z"] * ("z" in changes) + ["our y in float32"] * ("out_dtype" in changes)
    description += ["reverse"] * ("reverse" in changes)
    description += [f"threads = {threads}"] * (device == "cpu")
    trials = functools.partial(
        _trials, Problem(shape, device, dtype, tuple(changes.items())), layout
    )
    return Case(name, device, ", ".join(description), trials, roofline_us, threads)


def cases() -> Iterator[Case]:
    models: dict[str, Shape] = {
        "130m": (8, 1536, 2048, 16, None),
        "2.8b": (4, 5120, 4096, 16, None),
        "prefill": (1, 5120, 2048, 16, None),
        "long": (1, 2048, 65536, 16, None),
        "vision": (128, 384, 197, 16, None),
    }
    for name, shape in models.items():
        yield _case(f"scan-{name}", shape)
    yield _case("scan-2.8b-float32", models["2.8b"], dtype=torch.float32)
    yield _case("scan-130m-64-states", (8, 1536, 2048, 64, None))
    yield _case("scan-130m-reverse", models["130m"], reverse=True)
    yield _case("scan-vision-reverse", models["vision"], layout="channel-last", reverse=True)
    for stage in range(4):
        shape = (128, 384 << stage, 3136 >> 2 * stage, 1, 4)
        yield _case(f"scan-vmamba-{stage + 1}", shape, z=None, out_dtype=torch.float32)
    yield _case("scan-vmamba-1-4-states", (128, 384, 3136, 4, 4), z=None, out_dtype=torch.float32)
    for layout in ("channel-last", "mixed"):
        for name, shape in models.items():
            yield _case(f"scan-{name}-{layout}", shape, layout=layout)

    on_cpu = functools.partial(_case, device="cpu", dtype=torch.float32)
    shape = (1, 1536, 2048, 16, None)
    yield on_cpu("scan-cpu", shape)
    yield on_cpu("scan-cpu-channel-last", shape, layout="channel-last")
    yield on_cpu("scan-cpu-1-thread", shape, threads=1)
    yield on_cpu("scan-cpu-small", (1, 256, 128, 16, None))
