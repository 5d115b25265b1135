"""The selective scan's cases, and its peers' ways of running them."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import peers
import timing
import torch
from harness import BOTH, FORWARD, OURS, Case, Trial, outputs_and_gradients
from torch import Tensor

import ssm_cuda
from ssm_cuda import _testing
from ssm_cuda._testing import Arguments

Shape = tuple[int, int, int, int, int | None]  # batch, dim, length, N, G
Scan = Callable[..., Tensor]

# Which tensors have their last two axes swapped in memory. "mixed" is what transformers passes.
LAYOUTS = {"": (), "channel-last": ("x", "dt", "z", "B", "C"), "mixed": ("x", "z", "B", "C")}
POSITIONAL = ("x", "dt", "A", "B", "C", "D", "z", "dt_bias", "dt_softplus")


class Sample:
    """The first and last batch row, and the first and last channel of each group.

    The reference is too slow for a whole case. If only these get an incoming gradient, it gives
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

    def exact(self, args: Arguments, incoming: Tensor) -> _testing.Results:
        small = {k: self.of(k, v.detach()) if torch.is_tensor(v) else v for k, v in args.items()}
        scan, gradient = ssm_cuda.reference.selective_scan, {"y": self.of("y", incoming)}
        return _testing.differentiate(scan, _testing.in_float64(small), gradient)[0]

    def errors(
        self, results: _testing.Results, exact: _testing.Results
    ) -> dict[str, tuple[float, float]]:
        errors = {}
        for name, result in results.items():
            sample = self.of(name if name == "y" else name[1:], result)
            error = _testing.relative_error(sample, exact[name])
            errors[name] = error, _testing.bound(name, result)
        return errors


def _positional(function: Scan) -> Scan:
    return lambda **args: function(*(args.get(name) for name in POSITIONAL))


def peer_scans(device: str) -> Iterator[tuple[str, Scan]]:
    if device == "cuda" and (module := peers.mamba_ssm("ops.selective_scan_interface")):
        yield "mamba_ssm", _positional(module.selective_scan_fn)
    if device == "cpu" and hasattr(module := peers.transformers("mamba"), "mamba_selective_scan"):
        assert module is not None
        yield "transformers", _positional(module.mamba_selective_scan)


def _ggml_trial(ggml: peers.Ggml, args: Arguments, sample: Sample) -> Trial:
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
        """The arguments, and the incoming gradient."""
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
    args, incoming = problem.inputs()
    args |= {name: args[name].mT.contiguous().mT for name in LAYOUTS[layout]}
    incoming = torch.empty_like(args["x"], dtype=incoming.dtype).copy_(incoming)
    leaves = {k: v.detach().requires_grad_() for k, v in args.items() if torch.is_tensor(v)}

    def forward(scan: Scan) -> _testing.Results:
        return {"y": scan(**args)}

    def both(scan: Scan, gradient: Tensor) -> _testing.Results:
        return outputs_and_gradients(scan(**args | leaves), leaves, gradient)

    def trials_of(name: str, scan: Scan) -> Iterator[Trial]:
        yield Trial(
            name, FORWARD, lambda: forward(scan), lambda: sample.errors(forward(scan), exact)
        )
        if name == "transformers":
            return  # Its backward through the Python loop takes minutes.
        gradient = incoming if name == OURS else incoming.to(dtype)

        def errors() -> dict[str, tuple[float, float]]:
            # A peer's float32 results are made from 16-bit ones.
            found = sample.errors(both(scan, sample.mask(gradient)), exact)
            loosest = _testing.BOUNDS[dtype].gradient
            return found if name == OURS else {k: (e, loosest) for k, (e, _) in found.items()}

        yield Trial(name, BOTH, lambda: both(scan, gradient), errors)

    yield from trials_of(OURS, ssm_cuda.selective_scan)
    for name, scan in peer_scans(device):
        yield from trials_of(name, scan)
    if device == "cpu" and (ggml := peers.Ggml.find()):
        yield _ggml_trial(ggml, args, sample)


def _case(
    name: str,
    shape: Shape,
    targets: tuple[float, ...] = (),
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

    def floor_us(direction: str) -> float:
        """The backward reads the inputs again, writes their gradients, and needs the decays too."""
        passes = 1 if direction == FORWARD else 2
        moved = (2 * passes - 1) * inputs * dtype.itemsize + passes * elements * out_size
        return timing.floor_time(device, moved, passes * elements * states)

    words = [f"({batch}, {dim}, {length})", f"N = {states}", str(dtype).removeprefix("torch.")]
    words += [f"G = {groups}"] * bool(groups) + [layout] * bool(layout)
    words += [f"threads = {threads}"] * (device == "cpu")
    trials = functools.partial(
        _trials, Problem(shape, device, dtype, tuple(changes.items())), layout
    )
    wanted = dict(zip((FORWARD, BOTH), targets, strict=False))
    return Case(name, device, ", ".join(words), floor_us, trials, wanted, threads)


def cases() -> Iterator[Case]:
    models: dict[str, tuple[Shape, tuple[float, float]]] = {
        "130m": ((8, 1536, 2048, 16, None), (2.7, 2.5)),
        "2.8b": ((4, 5120, 4096, 16, None), (2.8, 2.5)),
        "prefill": ((1, 5120, 2048, 16, None), (1.8, 2.0)),
        "long": ((1, 2048, 65536, 16, None), (2.0, 2.0)),
        "vision": ((128, 384, 197, 16, None), (3.0, 3.0)),
    }
    for name, (shape, targets) in models.items():
        yield _case(f"scan-{name}", shape, targets)
    yield _case("scan-2.8b-float32", models["2.8b"][0], (1, 1), dtype=torch.float32)
    yield _case("scan-vmamba", (128, 384, 3136, 1, 4), (1, 1), z=None, out_dtype=torch.float32)
    for layout in ("channel-last", "mixed"):
        for name, (shape, _) in models.items():
            yield _case(f"scan-{name}-{layout}", shape, layout=layout)

    on_cpu = functools.partial(_case, device="cpu", dtype=torch.float32)
    shape = (1, 1536, 2048, 16, None)
    yield on_cpu("scan-cpu", shape, (20,))
    yield on_cpu("scan-cpu-channel-last", shape, (20,), layout="channel-last")
    yield on_cpu("scan-cpu-1-thread", shape, threads=1)
    yield on_cpu("scan-cpu-small", (1, 256, 128, 16, None))
