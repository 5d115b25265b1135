"""Defines the cases of an inference engine: prefills and steps in paged pools, beside vLLM's."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import vllm_calls
from harness import Case, Errors, Trial, dtype_for, dtype_name, errors_of
from results import FORWARD, OURS
from torch import Tensor

import ssm_cuda
from ssm_cuda import _testing
from ssm_cuda._testing import Arguments

# Each has the shape of a state, and its groups.
MODELS: dict[str, tuple[tuple[int, ...], int]] = {
    "Nemotron-H": ((128, 64, 128), 8),
    "Granite 4": ((128, 64, 128), 1),
    "Falcon-H1": ((24, 128, 256), 1),
    "Mamba 2.8B": ((5120, 16), 1),
    "tiny": ((4, 8, 16), 2),
}
PREFILL_TOKENS, CHECKED_TOKENS, DRAFT_TOKENS, RING_ENTRIES = 8192, 128, 4, 16
CONV_CHANNELS, CONV_WIDTH = 10240, 4
PAGE_REST_BYTES = 2**16  # A page also holds the slot's other tensors.
Make = Callable[[], Arguments]


def _paged(pool: Tensor) -> Tensor:
    """The same values, with the last axis contiguous, and with more between the slots."""
    size = pool[0].numel()
    pages = pool.new_zeros(len(pool), size + PAGE_REST_BYTES // pool.element_size())
    return pages[:, :size].view(pool.shape).copy_(pool)


def _in_pages(args: Arguments, *shape: int) -> Arguments:
    """It gives the rows shuffled slots. Slot 0 marks padding."""
    device = args["x"].device
    order = torch.randperm(torch.Size(shape).numel(), generator=torch.Generator().manual_seed(0))
    slots = (order + 1).to(device, torch.int32).view(shape)
    paged = {name: _paged(args[name]) for name in args.keys() & _testing.POOLS}
    return args | paged | {"state_indices": slots, "pad_index": 0}


def _indices(values: Any, like: Tensor) -> Tensor:
    return torch.as_tensor(values).to(like.device, torch.int32)


def _packed_drafts(args: Arguments, batch: int) -> Arguments:
    packed = {name: args[name].flatten(0, 1) for name in args.keys() & _testing.ACTIVATIONS}
    return args | packed | {"cu_seqlens": _indices(range(0, batch + 1), args["x"]) * DRAFT_TOKENS}


def _requests(count: int, resumed: bool, like: Tensor) -> Arguments:
    offsets = _indices(range(0, PREFILL_TOKENS + 1, PREFILL_TOKENS // count), like)
    resumes = torch.full((count,), resumed, device=like.device)
    return {"cu_seqlens": offsets, "has_initial_state": resumes}


def _prefill(requests: int, resumed: bool, pool: torch.dtype, device: str) -> Arguments:
    (heads, head_dim, states), groups = MODELS["Nemotron-H"]
    args = _testing.chunk_scan_arguments(
        1, PREFILL_TOKENS, heads, head_dim, states, groups, dtype=dtype_for(device), device=device,
        state_rows=requests + 1,
    )  # fmt: skip
    del args["z"]
    args = _testing.for_pool(args, pool) | _requests(requests, resumed, args["x"])
    return _in_pages(args, requests)


def _step_of(
    make: Callable[..., Arguments], model: str, batch: int, pool: torch.dtype, device: str,
    **options: Any,
) -> Arguments:  # fmt: skip
    """As in the models, Mamba-2's gate is left to its norm."""
    shape, groups = MODELS[model]
    place = {"dtype": dtype_for(device), "state_dtype": pool, "device": device}
    args = make(batch, *shape, groups=groups, **place, **options)
    return {name: value for name, value in args.items() if name != "z" or len(shape) == 2}


def _plain_step(model: str, batch: int, pool: torch.dtype, device: str) -> Arguments:
    args = _step_of(_testing.state_update_arguments, model, batch, pool, device, slots=batch + 1)
    return _in_pages(args, batch)


def _drafts(model: str, batch: int, pool: torch.dtype, device: str) -> Arguments:
    sizes = {"slots": batch * DRAFT_TOKENS + 1, "tokens": DRAFT_TOKENS}
    args = _step_of(_testing.state_update_arguments, model, batch, pool, device, **sizes)
    accepted = _indices(range(batch), args["x"]) % DRAFT_TOKENS + 1
    return _in_pages(_packed_drafts(args, batch), batch, DRAFT_TOKENS) | {"num_accepted": accepted}


def _deferred_step(model: str, batch: int, pool: torch.dtype, device: str) -> Arguments:
    """The rows are at every position in turn, so one in 16 folds its ring."""
    args = _step_of(_testing.deferred_update_arguments, model, batch, pool, device, slots=batch + 1)
    positions = (_indices(range(batch), args["x"]) + RING_ENTRIES // 2) % RING_ENTRIES
    return _in_pages(args, batch) | {"positions": positions}


def _deferred_drafts(model: str, batch: int, pool: torch.dtype, device: str) -> Arguments:
    """The counts are those of rows that accept every draft, so one row in 4 folds its ring."""
    entries = RING_ENTRIES + DRAFT_TOKENS
    sizes = {"slots": batch + 1, "tokens": DRAFT_TOKENS, "entries": entries}
    args = _step_of(_testing.deferred_update_arguments, model, batch, pool, device, **sizes)
    del args["positions"]
    slots = _indices(range(batch + 1), args["x"])
    count = slots * DRAFT_TOKENS % RING_ENTRIES + DRAFT_TOKENS
    counters = {"ring_start": slots % entries, "ring_count": count, "max_tokens": DRAFT_TOKENS}
    return _in_pages(_packed_drafts(args, batch), batch) | counters


def _convolution(rows: int, tokens: int, device: str) -> Arguments:
    """`tokens` counts those of all rows. The channels are contiguous in every tensor."""
    dtype, has_drafts = dtype_for(device), tokens == rows * DRAFT_TOKENS
    kept = CONV_WIDTH - 1 + has_drafts * (DRAFT_TOKENS - 1)
    args = _testing.causal_conv1d_arguments(
        1, CONV_CHANNELS, tokens, CONV_WIDTH, channel_last=True, kept=kept, dtype=dtype,
        device=device, state_rows=rows + 1,
    )  # fmt: skip
    args = _testing.for_pool(
        args | {name: args[name].to(dtype) for name in ("weight", "bias")}, dtype
    )
    args = _in_pages(args | {"state": args["state"].mT}, rows)
    args["state"], x = args["state"].mT, args["x"]
    if tokens == rows:
        return args | {"x": x[0].T}
    if not has_drafts:
        return args | _requests(rows, True, x)
    accepted = _indices(range(rows), x) % DRAFT_TOKENS + 1
    offsets = _indices(range(0, tokens + 1, DRAFT_TOKENS), x)
    return args | {"cu_seqlens": offsets, "num_accepted": accepted}


def _exact(operator: Callable[..., Tensor], args: Arguments) -> Tensor:
    """Of a prefill, this has only the first tokens of the first request."""
    if "has_initial_state" in args:
        axis, names = (1, ("x", "dt", "B", "C")) if "dt" in args else (2, ("x",))
        args = args | {name: args[name].narrow(axis, 0, CHECKED_TOKENS) for name in names}
        args |= {name: args[name][:1] for name in ("state_indices", "has_initial_state")}
        del args["cu_seqlens"]
    y: Tensor = getattr(ssm_cuda.reference, operator.__name__)(**_testing.in_float64(args))
    return y


def _trials(
    operator: Callable[..., Tensor], baseline: Callable[[Arguments], vllm_calls.Call], make: Make
) -> Iterator[Trial]:
    """Each trial is checked first, while its pools are still those that `make` gives."""
    exact = _exact(operator, make())

    def trial(name: str, call: Callable[[], Tensor]) -> Trial:
        def errors() -> Errors:
            y = call()[tuple(slice(size) for size in exact.shape)]
            return errors_of({"y": y}, {"y": exact})

        return Trial(name, FORWARD, call, errors)

    yield trial(OURS, functools.partial(operator, **make()))
    if exact.is_cuda and (call := baseline(make())):
        yield trial("vllm", call)


STEPS = {
    "step": (ssm_cuda.state_update, vllm_calls.step, _plain_step, "one token"),
    "drafts": (ssm_cuda.state_update, vllm_calls.step, _drafts, "4 tokens, each state kept"),
    "deferred": (
        ssm_cuda.deferred_update,
        vllm_calls.deferred_step,
        _deferred_step,
        "one token, deferred writes",
    ),
    "deferred-drafts": (
        ssm_cuda.deferred_update,
        vllm_calls.deferred_step,
        _deferred_drafts,
        "4 tokens, deferred writes",
    ),
}


def _step_case(kind: str, model: str, batch: int, pool: torch.dtype, device: str = "cuda") -> Case:
    operator, baseline, make, words = STEPS[kind]
    arguments = functools.partial(make, model, batch, pool, device)
    return Case(
        f"serve-{kind}-{model.split()[0].lower()}-{batch}-{dtype_name(pool)}",
        device,
        f"{model}, {words}, batch {batch}, {dtype_name(pool)} pool",
        functools.partial(_trials, operator, baseline, arguments),  # type: ignore[arg-type]
    )


def _prefill_cases(pool: torch.dtype) -> Iterator[Case]:
    for requests, resumed in ((1, False), (64, False), (64, True)):
        kind = "resumed" if resumed else "new"
        make = functools.partial(_prefill, requests, resumed, pool, "cuda")
        yield Case(
            f"serve-prefill-{requests}-{kind}-{dtype_name(pool)}",
            "cuda",
            f"Nemotron-H, {PREFILL_TOKENS} tokens in {requests} {kind} "
            f"request{'s' * (requests > 1)}, {dtype_name(pool)} pool",
            functools.partial(_trials, ssm_cuda.chunk_scan_update, vllm_calls.prefill, make),
        )


def _convolution_cases() -> Iterator[Case]:
    steps = [(batch, batch) for batch in (1, 64, 256, 512)]
    for rows, tokens in (
        *steps,
        (64, 64 * DRAFT_TOKENS),
        (1, PREFILL_TOKENS),
        (64, PREFILL_TOKENS),
    ):
        make = functools.partial(_convolution, rows, tokens, "cuda")
        yield Case(
            f"serve-conv-{rows}-{tokens}",
            "cuda",
            f"{CONV_CHANNELS} channels, batch {rows}, {tokens // rows} "
            f"token{'s' * (tokens > rows)} a row",
            functools.partial(_trials, ssm_cuda.causal_conv1d_update, vllm_calls.convolution, make),
        )


def cases() -> Iterator[Case]:
    for pool in (torch.float32, torch.bfloat16):
        yield from _prefill_cases(pool)
        for kind in STEPS:
            yield _step_case(kind, "Nemotron-H", 64 if "drafts" in kind else 256, pool)
    for kind in ("step", "deferred"):
        for batch in (1, 16, 512):
            yield _step_case(kind, "Nemotron-H", batch, torch.bfloat16)
    for kind in ("step", "deferred", "deferred-drafts"):
        for model in ("Granite 4", "Falcon-H1"):
            yield _step_case(kind, model, 64, torch.bfloat16)
    for batch in (1, 256):
        yield _step_case("step", "Mamba 2.8B", batch, torch.bfloat16)
    yield from _convolution_cases()
    for kind in STEPS:
        yield _step_case(kind, "tiny", 5, torch.float32, "cpu")
