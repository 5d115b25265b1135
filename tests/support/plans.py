"""What the tests force on the kernels, in place of their own choices."""

import contextlib
import os
from typing import NamedTuple

import pytest
import torch

import ssm_cuda
from ssm_cuda import _testing
from ssm_cuda._core import library

# What is forced on the selective scan's plan.
CUDA_PLANS = {
    "chosen": {},
    "whole": {"splits": 1},
    "halves": {"splits": 2},
    "thirds": {"splits": 3, "backward_stages": 1},
    "tiles": {"splits": 128},
    "stream_k": {"stream_k_blocks": 5},
    "few_states": {"few_states_channels": 16},
}

# What is forced on the chunk scan's plan, and the types that it is tried with.
CHUNK_PLANS = {
    "chosen": ({}, ["bfloat16", "float16", "float32"]),
    "alone": ({"head_tiles_per_block": 1, "splits": 1}, ["bfloat16", "float32"]),
    "split": (
        {"head_tiles_per_block": 3, "splits": 3, "rounds": 3, "summary_parts": 2},
        ["bfloat16", "float16", "float32"],
    ),
    "prefix": (
        {"head_tiles_per_block": 2, "splits": 3, "recomputes_prefix": True},
        ["bfloat16", "float32"],
    ),
    "joined": ({"splits": 2, "joins_rows": True}, ["bfloat16", "float32"]),
    "mma_sync": (
        {"mma_sync": True, "head_tiles_per_block": 2, "splits": 2},
        ["bfloat16", "float16", "float32"],
    ),
    "small": ({"mma_sync": True, "shared_bytes": 100 * 1024}, ["bfloat16", "float32"]),
}

# Of the linear scan and S5. Zero is the plan's own.
GROUP_TILES = (0, 1, 3)

# Whatever a convolution's size: the thread-tile kernels wherever they apply, or never.
CONV_KERNELS = {"planned": 0, "thread_tiles": 1, "streaming": -1}


# That tool of compute-sanitizer does not see what TMA writes.
UNDER_INITCHECK = os.environ.get("SSM_CUDA_TEST_INITCHECK") == "1"


def force_chunk_plan(mma_sync=False, **choices):
    return _testing.force_plans(chunk_scan=choices | {"mma_sync": mma_sync or UNDER_INITCHECK})


@contextlib.contextmanager
def instruction_set(name):
    ops = torch.ops.ssm_cuda
    active, best = ops._cpu_isa()
    if library.CPU_ISAS.index(name) > best:
        pytest.skip(f"this processor has no {name}")
    ops._set_cpu_isa(library.CPU_ISAS.index(name))
    try:
        yield
    finally:
        ops._set_cpu_isa(active)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def batch_invariance():
    ssm_cuda.set_batch_invariant(True)
    try:
        yield
    finally:
        ssm_cuda.set_batch_invariant(False)


def batch_invariance_on(device):
    """The CPU has it without being asked."""
    return batch_invariance() if device == "cuda" else contextlib.nullcontext()


@contextlib.contextmanager
def any_plan(device, choice):
    """`choice` picks one of a list."""
    ops = torch.ops.ssm_cuda
    if device == "cpu":
        name = choice(library.CPU_ISAS[: ops._cpu_isa()[1] + 1])
        with instruction_set(name), threads(choice([1, 2, 3, 7])):
            yield
        return
    with (
        _force_on_gpu("selective_scan", choice(list(CUDA_PLANS))),
        _force_on_gpu("chunk_scan", choice(list(CHUNK_PLANS))),
        _force_on_gpu("linear_scan", choice(GROUP_TILES)),
        _force_on_gpu("causal_conv1d", choice(list(CONV_KERNELS))),
    ):
        yield


class Plan(NamedTuple):
    """A device, and what is forced on the kernels of one family of operators there.

    On the CPU the choice is an instruction set. On a GPU it is a key of the family's table above.
    """

    family: str
    device: str
    choice: str | int | None = None
    threads: int | None = None
    dtype: torch.dtype | None = None

    def __str__(self):
        parts = [str(part).removeprefix("torch.") for part in self[1:] if part is not None]
        return "-".join(parts)


def _plans(family, gpu_choices):
    on_cpu = [Plan(family, "cpu", name) for name in library.CPU_ISAS]
    return on_cpu + [Plan(family, "cuda", choice) for choice in gpu_choices]


PLANS = {
    "default": [Plan("default", "cpu"), Plan("default", "cuda")],
    "kernels": _plans("kernels", [None]),
    "selective_scan": _plans("selective_scan", CUDA_PLANS),
    "linear_scan": _plans("linear_scan", GROUP_TILES),
    "causal_conv1d": _plans("causal_conv1d", CONV_KERNELS),
    # The CPU divides the work in one way for a single thread, and in another for several.
    "chunk_scan": [
        Plan("chunk_scan", "cpu", name, count) for name in library.CPU_ISAS for count in (1, 3)
    ]
    + [
        Plan("chunk_scan", "cuda", name, dtype=getattr(torch, dtype))
        for name, (_, dtypes) in CHUNK_PLANS.items()
        for dtype in dtypes
    ],
}

on_each_instruction_set = pytest.mark.parametrize(
    "each_kernel", _plans("kernels", []), ids=str, indirect=True
)


def _force_on_gpu(family, choice):
    if family == "selective_scan":
        return _testing.force_plans(selective_scan=CUDA_PLANS[choice])
    if family == "chunk_scan":
        return force_chunk_plan(**CHUNK_PLANS[choice][0])
    if family == "linear_scan":
        return _testing.force_plans(lookback_scan={"group_tiles": choice})
    if family == "causal_conv1d":
        return _testing.force_plans(causal_conv1d={"thread_tiles": CONV_KERNELS[choice]})
    return contextlib.nullcontext()


@contextlib.contextmanager
def forced(plan):
    with contextlib.ExitStack() as stack:
        if plan.device == "cuda":
            stack.enter_context(_force_on_gpu(plan.family, plan.choice))
        elif plan.choice is not None:
            stack.enter_context(instruction_set(plan.choice))
        if plan.threads is not None:
            stack.enter_context(threads(plan.threads))
        yield


def device_fixture(plans):
    """A fixture that forces each of the plans in turn, and gives the name of its device."""

    @pytest.fixture(params=plans, ids=str)
    def fixture(request):
        with forced(request.param):
            yield request.param.device

    return fixture
