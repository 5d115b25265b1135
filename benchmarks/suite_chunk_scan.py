"""Defines the chunk scan's cases, and runs its baselines on them."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import baselines
import differentiable
import timing
import torch
from differentiable import Function
from harness import Case, Errors, Trial, dtype_name
from results import FORWARD, OURS
from torch import Tensor

import ssm_cuda
from ssm_cuda import _testing
from ssm_cuda._testing import Arguments, Results

Shape = tuple[int, int, int, int, int, int]  # batch, length, H, P, N, G

HAVE_CHANNELS = ("x", "z", "y", "dx", "dz")
PACKED_LENGTHS = (50, 4000)


def packed_labels(batch: int, length: int) -> Tensor:
    """A seq_idx whose sequences have random lengths within PACKED_LENGTHS."""
    generator = torch.Generator().manual_seed(0)
    ends = torch.randint(*PACKED_LENGTHS, (batch * length,), generator=generator).cumsum(0)
    return torch.bucketize(torch.arange(batch * length), ends, right=True).view(batch, length).int()


@dataclass(frozen=True)
class Problem:
    shape: Shape
    device: str = "cuda"
    dtype: torch.dtype = torch.bfloat16
    gated: bool = False
    packed: bool = False
    wide_B_and_C: bool = False  # They are float32, whatever the type of x.
    channel_D: bool = False

    def inputs(self) -> tuple[Arguments, Tensor]:
        """The arguments, and the output gradient."""
        make = functools.partial(
            _testing.chunk_scan_arguments, *self.shape, dtype=self.dtype, device=self.device
        )
        args: Arguments = make() | ({} if self.gated else {"z": None})
        if self.packed:
            args["seq_idx"] = packed_labels(*self.shape[:2]).to(self.device)
        if self.wide_B_and_C:
            args |= {name: args[name].float() for name in "BC"}
        if self.channel_D:
            args["D"] = args["D"][:, None] + torch.linspace(0, 1, self.shape[3], device=self.device)
        return differentiable.without_state(args), make(seed=1)["x"]

    def sample(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """Each head's first and last channel, since the reference is too slow for a whole case.

        Channels are independent. If only these get an output gradient, they give every gradient.
        """
        step = self.shape[3] - 1
        names = HAVE_CHANNELS + ("D", "dD") * self.channel_D
        return {k: v[..., ::step] if k in names else v for k, v in tensors.items()}

    def errors(self, results: Results) -> Errors:
        reference = ssm_cuda.reference.chunk_scan
        return differentiable.sampled_errors(self, results, reference, self.dtype)


def gpu_baselines() -> Iterator[tuple[str, Function]]:
    """mamba_ssm's function has no default chunk size, so it runs with both of the usual ones."""
    module = baselines.mamba_ssm("ops.triton.ssd_combined")
    for chunk_size in (128, 256) if module else ():
        assert module is not None
        scan = functools.partial(module.mamba_chunk_scan_combined, chunk_size=chunk_size)
        yield f"mamba_ssm (chunks of {chunk_size})", scan


def _cpu_baseline_trials(problem: Problem, args: Arguments) -> Iterator[Trial]:
    x, dt, A, B, C, D, bias = (args[name] for name in ("x", "dt", "A", "B", "C", "D", "dt_bias"))
    if scan := getattr(baselines.transformers("mamba2"), "mamba2_chunk_scan", None):
        call = functools.partial(scan, x, dt, A, B, C, 64, D, bias, dt_softplus=True)
        yield Trial("transformers", FORWARD, call, lambda: problem.errors({"y": call()}))
    if ggml := baselines.Ggml.find():
        # It has no skip, bias or backward.
        state = x.new_zeros(len(x), *x.shape[2:], B.shape[3])
        run = ggml.ssm_scan(state, x, dt + bias, A[:, None], B, C, torch.get_num_threads())
        yield Trial("ggml", FORWARD, run, lambda: problem.errors({"y": run() + D[:, None] * x}))


def _without_wgmma() -> contextlib.AbstractContextManager[None]:
    return _testing.force_plans(chunk_scan={"mma_sync": True})


def _trials(problem: Problem, portable: bool) -> Iterator[Trial]:
    with _without_wgmma() if portable else contextlib.nullcontext():
        yield from differentiable.sampled_trials(OURS, ssm_cuda.chunk_scan, problem)
    if problem.device == "cpu":
        yield from _cpu_baseline_trials(problem, problem.inputs()[0])
        return
    # Mixed types are to be compared with our own float32 case.
    for name, scan in () if problem.wide_B_and_C else gpu_baselines():
        yield from differentiable.sampled_trials(name, scan, problem)


def _case(
    name: str,
    shape: Shape,
    *,
    portable: bool = False,
    threads: int = 2,
    **options: Any,
) -> Case:
    problem = Problem(shape, **options)
    batch, length, heads, head_dim, states, groups = shape
    step_bytes = problem.dtype.itemsize * batch * length
    outputs = step_bytes * heads * head_dim
    B_itemsize = torch.float32.itemsize if problem.wide_B_and_C else problem.dtype.itemsize
    B_and_C = 2 * B_itemsize * batch * length * groups * states
    inputs = (1 + problem.gated) * outputs + step_bytes * heads + B_and_C
    roofline = timing.memory_roofline(problem.device, inputs + outputs, 3 * inputs + 2 * outputs)

    description = [f"({batch}, {length}, {heads}, {head_dim})", f"N = {states}", f"G = {groups}"]
    description += [dtype_name(problem.dtype)]
    description += (
        ["with z"] * problem.gated + ["packed"] * problem.packed + ["mma.sync"] * portable
    )
    description += ["B and C in float32"] * problem.wide_B_and_C
    description += ["a D for each channel"] * problem.channel_D
    description += [f"threads = {threads}"] * (problem.device == "cpu")
    trials = functools.partial(_trials, problem, portable)
    return Case(name, problem.device, ", ".join(description), trials, roofline, threads)


def cases() -> Iterator[Case]:
    large = (4, 4096, 80, 64, 128, 1)
    yield _case("ssd-2.7b", large)
    yield _case("ssd-2.7b-portable", large, portable=True)
    yield _case("ssd-130m", (8, 2048, 24, 64, 128, 1))
    yield _case("ssd-groups", (1, 8192, 128, 64, 128, 8))
    yield _case("ssd-long", (1, 65536, 32, 64, 128, 1))
    yield _case("ssd-short", (1, 512, 80, 64, 128, 1))
    yield _case("ssd-2.7b-packed", large, packed=True)
    yield _case("ssd-2.7b-gated", large, gated=True)
    yield _case("ssd-2.7b-float16", large, dtype=torch.float16)
    yield _case("ssd-2.7b-float32", large, dtype=torch.float32)
    yield _case("ssd-2.7b-mixed", large, wide_B_and_C=True)
    yield _case("ssd-2.7b-channel-d", large, channel_D=True)
    for rows, length in ((256, 64), (83, 197)):  # They have about as many tokens.
        yield _case(f"ssd-2.7b-rows-of-{length}", (rows, length, *large[2:]))

    on_cpu = functools.partial(_case, device="cpu", dtype=torch.float32)
    shape = (1, 2048, 24, 64, 128, 1)
    yield on_cpu("ssd-cpu", shape)
    yield on_cpu("ssd-cpu-1-thread", shape, threads=1)
    yield on_cpu("ssd-cpu-small", (1, 128, 4, 64, 16, 1))


def size_cases() -> Iterator[Case]:
    """These are a suite of their own, since mamba_ssm tunes its kernels anew for each."""
    for head_dim, states in itertools.product((32, 64, 80, 128), (16, 32, 64, 128, 256)):
        shape = (4, 2048, 48, head_dim, states, 1)
        yield _case(f"ssd-size-{head_dim}x{states}", shape)
