"""Small calls that between them launch every CUDA kernel, in each form that is compiled."""

import itertools
from functools import partial

import torch

import ssm_cuda
from ssm_cuda import _testing, hybrid
from support import in_layout, seq_idx_of, with_time_contiguous
from support.draws import TYPES, Draw
from support.outcomes import run
from support.plans import CONV_KERNELS, UNDER_INITCHECK
from support.recipes import Call

ops = torch.ops.ssm_cuda


def _call(function, args, device):
    """It wants every gradient, from every output."""
    draw = Draw(0)
    draw.one_of, draw.chance = lambda *values: values[-1], lambda probability: probability > 0.3
    moved = {k: v.to(device) if torch.is_tensor(v) else v for k, v in args.items()}
    first = next(iter(moved.values()))

    def in_order_of_first(values, device):
        values = values.to(device)
        alike = values.shape == first.shape
        return torch.empty_like(first, dtype=values.dtype).copy_(values) if alike else values

    draw.placed = in_order_of_first
    return Call(function, moved, draw)


def selective_scans(dtype):
    for states, swapped in itertools.product((3, 16), ("", "x z", "x z dt")):
        args = _testing.selective_scan_arguments(2, 72, 136, states, dtype=dtype)
        args = in_layout(args, "swapped", swapped.split()) if swapped else args
        # The limit keeps 16-bit scans out of the pipelined kernel.
        for limit, blocks in itertools.product((torch.inf, 9.0), (0, 4)):
            limited = args | {"dt_limit": (0.0, limit)}
            plan = {"splits": 3, "stream_k_blocks": blocks}
            yield ssm_cuda.selective_scan, limited, {"selective_scan": plan}
        if states == 16:
            yield ssm_cuda.selective_scan, args | {"reverse": True}
    for swapped in ("", "x z", "x z dt"):
        args = _testing.selective_scan_arguments(2, 40, 72, 36, dtype=dtype)
        yield (
            ssm_cuda.selective_scan,
            in_layout(args, "swapped", swapped.split()) if swapped else args,
        )
    for length, states in itertools.product((299, 300), (1, 2)):
        args = _testing.selective_scan_arguments(2, 24, length, states, dtype=dtype)
        args |= {"z": None} if states == 1 else {}
        yield ssm_cuda.selective_scan, args, {"selective_scan": {"few_states_channels": 16}}
    args = _testing.selective_scan_arguments(1, 8, 40, dtype=dtype, state_rows=3)
    packed = args | {"cu_seqlens": torch.tensor([0, 9, 9, 40])}
    yield ssm_cuda.selective_scan, packed | {"return_final_state": True}
    yield ssm_cuda.selective_scan_update, _testing.for_pool(packed)


def chunk_scans(dtype):
    """Whole heads and aligned rows, so that no output is copied."""
    for states, mma_sync in itertools.product((64, 128, 256), (False, True)):
        if dtype == torch.float32 and states > 128:
            continue
        args = _testing.chunk_scan_arguments(1, 200, 3, 64, states, dtype=dtype)
        turned = {k: with_time_contiguous(args[k]) for k in ("x", "B", "C", "z")}
        layouts = [args] if mma_sync or dtype == torch.float32 else [args, args | turned]
        for each, recomputes_prefix in itertools.product(layouts, (False, True)):
            plan = {"mma_sync": mma_sync, "head_tiles_per_block": 2, "splits": 2}
            plan["recomputes_prefix"] = recomputes_prefix
            yield ssm_cuda.chunk_scan, each, {"chunk_scan": plan}
            if each is args:
                narrow = _testing.for_pool(args, torch.bfloat16)
                yield ssm_cuda.chunk_scan_update, narrow, {"chunk_scan": plan}
        # The second split starts inside one of the caller's chunks.
        readout = _testing.chunk_readout_arguments(150, 1, 200, 3, 64, states, dtype=dtype)
        yield ssm_cuda.chunk_readout, readout, {"chunk_scan": {"mma_sync": mma_sync, "splits": 2}}


def chunk_scan_parts(dtype):
    args = _testing.chunk_scan_arguments(1, 70, 2, 8, 8, dtype=dtype, state_rows=3)
    packed = args | {"cu_seqlens": torch.tensor([0, 9, 9, 70])}
    yield ssm_cuda.chunk_scan, packed | {"D": torch.ones(2, 8), "return_final_state": True}
    for length in (71, 72):
        whole = _testing.chunk_scan_arguments(1, length, 2, 8, 8, dtype=dtype)
        yield ssm_cuda.chunk_scan, whole | {"B": with_time_contiguous(whole["B"])}
    yield ssm_cuda.chunk_scan_update, _testing.for_pool(packed)
    yield ssm_cuda.chunk_states, _testing.chunk_states_arguments(32, 1, 70, 2, 8, 8, dtype=dtype)
    yield ssm_cuda.chunk_readout, _testing.chunk_readout_arguments(32, 1, 70, 2, 8, 8, dtype=dtype)


def steps(dtype):
    shapes = (40, 16), (40, 24), (8, 256), (2, 8, 32), (2, 8, 256), (9, 5), (2, 3, 5)
    make = partial(_testing.state_update_arguments, dtype=dtype)
    other = torch.float16 if dtype == torch.float32 else torch.float32  # For the general kernel.
    for shape, state_dtype, tokens in itertools.product(shapes, TYPES, (None, 2)):
        yield ssm_cuda.state_update, make(2, *shape, state_dtype=state_dtype, tokens=tokens)
    yield ssm_cuda.state_update, make(2, 8200, 16)
    for shape, state_dtype in itertools.product(((40, 16), (2, 8, 32)), TYPES):
        args = make(2, *shape, state_dtype=state_dtype)
        yield ssm_cuda.state_update, args | {"z": args["z"].to(other)}


def mamba2_steps(dtype):
    for states in (5, 32):
        args = _testing.deferred_update_arguments(2, 2, 24, states, tokens=2, state_dtype=dtype)
        yield ssm_cuda.deferred_update, args
    yield ssm_cuda.mamba2_step, _testing.mamba2_step_arguments(2, 2, 24, 32, state_dtype=dtype)


def mamba3(dtype):
    make = partial(_testing.mamba3_scan_arguments, dtype=dtype)
    # A small kernel adds to SISO's dx, and initcheck would not have seen TMA write that.
    seen = {"chunk_scan": {"mma_sync": UNDER_INITCHECK}}
    for states, ranks in itertools.product((64, 128, 256), (None, 4)):
        args = make(1, 200 // (ranks or 1), 3, 64, states, ranks=ranks)
        for mma_sync in (UNDER_INITCHECK and not ranks, True):
            plan = {"mma_sync": mma_sync, "head_tiles_per_block": 2, "splits": 2}
            yield ssm_cuda.mamba3_scan, args | {"return_final_state": True}, {"chunk_scan": plan}
    args = make(1, 70, 3, 8, 8, state_rows=3) | {"cu_seqlens": torch.tensor([0, 9, 9, 70])}
    yield ssm_cuda.mamba3_scan, args | {"return_final_state": True}, seen
    yield ssm_cuda.mamba3_update, _testing.for_pool(args)
    for states, ranks in itertools.product((5, 128), (None, 2, 4, 8)):
        step = _testing.mamba3_update_arguments(2, 2, 24, states, ranks=ranks, state_dtype=dtype)
        yield ssm_cuda.mamba3_update, step


def few_rows(dtype):
    """The operator is private, and tests/nn/test_few_rows.py checks it."""
    for rows in (1, 2, 3):
        x, weight = (
            torch.ones(*shape, dtype=dtype, device="cuda") for shape in ((rows, 1, 8), (4, 8))
        )
        yield ops._linear(x, weight, None)


def layers(dtype):
    for channel_last, width in itertools.product((False, True), (3, 4, 6)):
        make = partial(
            _testing.causal_conv1d_arguments, width=width, channel_last=channel_last, dtype=dtype
        )
        args = make(2, 24, 136) | {"return_final_state": True}
        packed = args | {"seq_idx": seq_idx_of(136, [50], "cpu").repeat(2, 1)}
        for each, choice in itertools.product((args, packed), CONV_KERNELS.values()):
            yield ssm_cuda.causal_conv1d, each, {"causal_conv1d": {"thread_tiles": choice}}
        yield ssm_cuda.causal_conv1d, make(2, 24, 16)
        yield ssm_cuda.causal_conv1d_update, _testing.for_pool(make(2, 24, 1))
    for length, filter_dtype, dim in itertools.product((1, 2), (dtype, torch.float32), (24, 9)):
        args = _testing.causal_conv1d_arguments(2, dim, length, channel_last=True, dtype=dtype)
        args |= {name: args[name].to(filter_dtype) for name in ("weight", "bias")}
        for routing in ({}, {"dst_indices": torch.arange(2)}):
            yield ssm_cuda.causal_conv1d_update, _testing.for_pool(args, dtype) | routing
    many_rows = _testing.causal_conv1d_arguments(140, 8, 16, channel_last=True, dtype=dtype)
    yield ssm_cuda.causal_conv1d, many_rows, {"causal_conv1d": {"thread_tiles": -1}}
    for width in (35, 1024):
        yield ssm_cuda.rms_norm, _testing.rms_norm_arguments(5, width, dtype=dtype)


def linear_models(dtype):
    for kind in (dtype, torch.complex64):
        yield ssm_cuda.linear_scan, _testing.linear_scan_arguments(2, 600, 40, dtype=kind)
    for kind in ("bilinear", "zoh", "dirac"):
        yield ssm_cuda.s5_scan, _testing.s5_arguments(2, 300, 8, modes=40, discretization=kind)
    yield ssm_cuda.s5_update, _testing.for_pool(_testing.s5_arguments(2, 8, modes=40))
    for hidden, kind in ((35, "zoh"), (64, "zoh"), (35, "euler")):
        make = partial(_testing.gamma_arguments, hidden=hidden, discretization=kind)
        yield ssm_cuda.gamma_scan, make(2, 100, 8)
        yield ssm_cuda.gamma_update, _testing.for_pool(make(2, 8))


def hybrids(dtype):
    normal = partial(Draw(0).normal, dtype=dtype)
    for width in (9, 49, 4096, 4097, 70_000, 600_001):
        yield hybrid.softmax, {"x": normal(2, width)}
    yield hybrid.softmax, {"x": normal(40, 2).T}
    for width in (64, 70):
        yield hybrid.silu_and_mul, {"input": normal(3, width)}
        yield hybrid.dropout, {"x": normal(3, width), "seed": 1, "p": 0.5}
        q, k, table = normal(1, 2, 5, width), normal(1, 1, 5, width), normal(1, 5, width)
        yield hybrid.apply_rope_base, {"q": q, "k": k, "cos": table, "sin": table}
        parts = {"attn_splitk_out": normal(1, 2, 3, width), "attn_out": normal(1, 2, width)}
        lse = normal(1, 2, 3, dtype=torch.float32)
        yield hybrid.splitk_reduce, parts | {"lse_splitk_out": lse, "S_kv": 0}
        cache = normal(1, 2, 300, width)
        yield hybrid.fmha_decode, {"q": normal(1, 4, 1, width), "k": cache, "v": cache}
        latent = {"q": normal(1, 4, width), "kv": normal(1, 300, width)}
        yield hybrid.mla_decoding, latent | {"qpe": normal(1, 4, 16), "kpe": normal(1, 300, 16)}


GROUPS = (
    selective_scans,
    chunk_scans,
    chunk_scan_parts,
    steps,
    mamba2_steps,
    mamba3,
    layers,
    linear_models,
    hybrids,
)
# The linear models have the same kernels for every type.
GROUPS_AND_TYPES = [
    (group, dtype)
    for group in GROUPS
    for dtype in ([torch.float32] if group is linear_models else TYPES)
]


def calls(group, dtype, device):
    """Each call is given while its plan, if it has one, is being forced."""
    for function, args, *plans in group(dtype):
        with _testing.force_plans(**(plans[0] if plans else {})):
            yield _call(function, args, device)


def parts_of_context_parallelism(device):
    """They have no reference of their own, and no gradients."""
    for states in (3, 16):
        args = _testing.selective_scan_arguments(2, 40, 70, states, device=device)
        state, dt_sums = ops._selective_scan_summary(
            **args, dt_limit=None, seq_idx=None, cu_seqlens=None, reverse=False
        )
        restarts = torch.zeros(1, 2, dtype=torch.bool, device=device)
        yield ops._pass_state(state[None], dt_sums[None], args["A"], restarts, state, False)


def launched_kernels():
    on_gpu = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=on_gpu, acc_events=True) as trace:
        for group, dtype in GROUPS_AND_TYPES:
            for call in calls(group, dtype, "cuda"):
                run(call)
        list(parts_of_context_parallelism("cuda"))
        for dtype in TYPES:
            list(few_rows(dtype))
        torch.cuda.synchronize()
    return {event.name for event in trace.events()}
