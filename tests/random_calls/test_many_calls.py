"""Calls side by side in threads and streams, and one after another for a long time."""

import contextlib
import gc
import random
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import sampling
from support.outcomes import run, snapshot
from support.processes import process_context
from support.recipes import WITH_RECIPES, random_call

import ssm_cuda
from ssm_cuda import _testing

THREADS = 4
# torch's attention does not give the same bits twice on a GPU.
REPRODUCIBLE = [name for name in WITH_RECIPES if name not in ("fmha", "mla")]


def same_values(first, second):
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


def test_threads_and_streams_give_the_results_of_one(device):
    """Every thread makes the same calls, from shared inputs, in an order of its own."""
    calls = [random_call(name, seed, device) for name in REPRODUCIBLE for seed in range(4)]
    jobs = [(call, *run(snapshot(call))) for call in calls]
    count = torch.get_num_threads()

    def work(thread):
        torch.set_num_threads(count)  # For torch's own products.
        outcomes = []
        on_own_stream = torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else None
        with on_own_stream or contextlib.nullcontext():
            for call, expected, backward in random.Random(thread).sample(jobs, len(jobs)):
                results, _ = run(snapshot(call) if call.written else call, backward)
                outcomes += [(call, key, results[key], expected[key]) for key in expected]
            return [
                (c.function.__name__, key) for c, key, *pair in outcomes if not same_values(*pair)
            ]

    if device == "cuda":
        torch.cuda.synchronize()
    with ThreadPoolExecutor(THREADS) as pool:
        assert list(pool.map(work, range(THREADS))) == [[]] * THREADS


def _step(name, device):
    slots = torch.tensor([1], device=device)
    if name == "state_update":
        args = _testing.state_update_arguments(1, 2, 8, 8, slots=2, device=device)
        return args | {"state_indices": slots, "dt_limit": (0.0, 1.0)}
    if name == "causal_conv1d_update":
        args = _testing.causal_conv1d_arguments(1, 8, 1, state_rows=2, device=device)
        return _testing.for_pool(args) | {"state_indices": slots}
    if name == "s5_update":
        return _testing.for_pool(_testing.s5_arguments(1, 4, modes=4, device=device))
    return _testing.for_pool(_testing.gamma_arguments(1, 4, hidden=4, device=device))


def _growth(call, times, device):
    """In bytes for each call on the host, and in all on the device."""

    def held_after(calls):
        for _ in range(calls):
            call()
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return pages * 4096, torch.cuda.memory_allocated() if device == "cuda" else 0

    before, after = held_after(times // 10), held_after(times)
    return (after[0] - before[0]) / times, after[1] - before[1]


def _take_100_000_steps(name, device):
    args, step = _step(name, device), getattr(ssm_cuda, name)
    tensors = [value for value in args.values() if torch.is_tensor(value)]

    def references():
        return [(sys.getrefcount(tensor), tensor._use_count()) for tensor in tensors]

    before = references()
    on_host, on_device = _growth(lambda: step(**args), 100_000, device)
    assert on_host < 8, on_host  # The smallest allocation takes 32 bytes.
    assert on_device == 0, on_device
    assert references() == before
    assert args["state"].isfinite().all()


@pytest.fixture(scope="module")
def new_process():
    """Other tests leave freed memory, which would hide a leak. Also, once a process has used the
    GPU profiler and then captured a graph, CUPTI keeps 24 bytes for every launch of any kernel."""
    with ProcessPoolExecutor(1, process_context()) as pool:
        yield pool


@pytest.mark.costly(2)
@pytest.mark.parametrize(
    "name", ["state_update", "causal_conv1d_update", "s5_update", "gamma_update"]
)
def test_100_000_steps_leak_nothing(name, device, new_process):
    new_process.submit(_take_100_000_steps, name, device).result()


@pytest.mark.parametrize("operator", WITH_RECIPES)
def test_no_call_keeps_a_tensor(operator, device):
    """Forward, backward or refused."""
    for seed in range(6 if sampling.is_full_run else 2):
        call = random_call(operator, seed, device)
        tensors = {name: v for name, v in call.args.items() if torch.is_tensor(v)}
        storages = [tensor.untyped_storage() for tensor in tensors.values()]

        def users(storages=storages):
            return [torch._C._storage_Use_Count(storage._cdata) for storage in storages]

        before = users()
        run(call)
        name, first = next(iter(tensors.items()))
        with pytest.raises((ValueError, TypeError)):
            call.function(**call.args | {name: torch.zeros_like(first, dtype=torch.uint8)})
        if users() != before:
            gc.collect()
        assert users() == before
