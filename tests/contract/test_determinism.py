"""Every operator gives the same bits each time, from any thread, stream or CUDA graph."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_same_bits, on_cpu, sampling
from support.plans import threads
from support.registry import (
    each_sample,
    each_sample_and_entry_point,
    each_sample_and_plan,
    has_kernels,
    tensors_in,
)


def wanted_of(operator):
    """The backward passes of some hybrid operators are torch's, which promises less."""
    return () if operator.is_hybrid else None


@each_sample_and_plan("repeated", has_kernels)
def test_same_bits_every_time(sample, plan):
    args = sample.arguments_for(plan)
    expected, incoming = sample.run(args)
    for _ in range(20 if plan.device == "cuda" or sampling.is_full_run else 3):
        assert_same_bits(sample.run(args, incoming)[0], expected)


@each_sample("any_threads")
def test_thread_count_changes_no_bit(sample):
    args = sample.arguments("cpu")
    wanted = wanted_of(sample.operator)
    expected, incoming = sample.run(args, wanted=wanted)
    for count in (1, 3, 16):
        with threads(count):
            assert_same_bits(sample.run(args, incoming, wanted=wanted)[0], expected)


@each_sample(where=has_kernels)
def test_python_threads(sample, device):
    calls = [sample.arguments(device, **sample.operator.sizes[1]) for _ in range(8)]
    for factor, args in enumerate(calls, 1):
        args[sample.operator.input].mul_(factor)
    expected = [sample.run(args)[0] for args in calls]
    count = torch.get_num_threads()
    with ThreadPoolExecutor(4, initializer=torch.set_num_threads, initargs=[count]) as pool:
        for (results, _), alone in zip(pool.map(sample.run, calls), expected, strict=True):
            assert_same_bits(results, alone)


def blank_copies(args):
    return {name: torch.zeros_like(value) for name, value in tensors_in(args).items()}


def fill(copies, args):
    for name, copy in copies.items():
        copy.copy_(args[name])


@each_sample()
def test_side_stream(sample, cuda):
    """The inputs get their values late, so a kernel on another stream would read zeros."""
    args, wanted = sample.arguments(cuda, **sample.operator.long), wanted_of(sample.operator)
    expected, incoming = sample.run(args, wanted=wanted)
    late = blank_copies(args)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        fill(late, args)
        results, _ = sample.run(args | late, incoming, wanted=wanted)
    torch.cuda.synchronize()
    assert_same_bits(results, expected)


def move_offsets(offsets):
    """A step's rows have a few tokens each, so there the last token becomes padding."""
    if offsets[-1] == 3000:
        offsets.copy_(torch.tensor([0, 1000, 1033, 3000]))
    else:
        offsets.clamp_(max=int(offsets[-1]) - 1)


@each_sample_and_entry_point()
def test_cuda_graph(sample, entry_point, cuda):
    """Capture would fail if the operator synchronised the host."""
    operator = sample.operator
    args, wanted = sample.arguments(cuda, **operator.long), wanted_of(operator)
    call, held = operator.entry_point(entry_point), blank_copies(args)
    _, incoming = sample.run(args, call=call, wanted=wanted)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results, _ = sample.run(args | held, incoming, call, wanted)
    for _ in range(3):
        fill(held, args)
        graph.replay()
        assert_same_bits(results, sample.run(args, incoming, call, wanted)[0])
        args[operator.input].mul_(-2)
        if "cu_seqlens" in args:
            move_offsets(args["cu_seqlens"])


@each_sample(where=has_kernels)
def test_second_gpu(sample, cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    args = sample.arguments("cuda:0")
    moved = {name: value.to("cuda:1") for name, value in tensors_in(args).items()}
    first, second = (sample.run(each, wanted=())[0] for each in (args, args | moved))
    assert_same_bits(on_cpu(second), on_cpu(first))
