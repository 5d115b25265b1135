"""vLLM's Triton kernels on the arguments of our serving operators, as its Mamba-2 layer calls them.

Each function returns a call that gives `y`, or None if vLLM is not installed.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import baselines
import torch
from torch import Tensor

from ssm_cuda._testing import Arguments

Call = Callable[[], Tensor] | None
CHUNK_SIZE = 128  # Nemotron-H's config has this.


def _kernels(name: str) -> Any:
    return baselines.vllm(f"model_executor.layers.mamba.ops.{name}")


def _returning(y: Tensor, function: Callable[..., object], **arguments: Any) -> Call:
    def call() -> Tensor:
        function(**arguments, out=y)
        return y

    return call


def _per_channel(a: Arguments) -> Arguments:
    """A step takes a head's values as views with stride 0."""
    if a["state"].dim() == 3:
        return {name: a[name] for name in ("x", "dt", "A", "B", "C", "D", "dt_bias")}
    head_dim = a["x"].shape[-1]
    views = {k: a[k][..., None].expand(*a[k].shape, head_dim) for k in ("dt", "D", "dt_bias")}
    views["A"] = a["A"][:, None, None].expand(a["state"].shape[1:])
    return {name: a[name] for name in "xBC"} | views


def prefill(a: Arguments) -> Call:
    if not (module := _kernels("ssd_combined")):
        return None
    offsets, slots, resumes = a["cu_seqlens"], a["state_indices"], a["has_initial_state"]
    chunks = torch.arange(0, a["x"].shape[1] + 1, CHUNK_SIZE).to(offsets)
    arguments = {name: a[name][0] for name in ("x", "dt", "B", "C")} | {
        **{name: a[name] for name in ("A", "D", "dt_bias", "dt_softplus", "cu_seqlens")},
        "chunk_size": CHUNK_SIZE,
        "cu_chunk_seqlens": chunks,
        "last_chunk_indices": offsets[1:] // CHUNK_SIZE - 1,
        "seq_idx": torch.searchsorted(offsets, chunks[:-1], right=True, out_int32=True) - 1,
        "state_dtype": a["state"].dtype,
        "final_states_out": a["state"],
        "final_state_indices": slots,
    }
    y, any_resumes = torch.empty_like(a["x"]), bool(resumes.any())

    def call() -> Tensor:
        initial = None
        if any_resumes:
            initial = torch.where(resumes[:, None, None, None], a["state"][slots], 0)
        module.mamba_chunk_scan_combined_varlen(**arguments, initial_states=initial, out=y[0])
        return y

    return call


def step(a: Arguments) -> Call:
    if not (module := _kernels("mamba_ssm")):
        return None
    return _returning(
        torch.empty_like(a["x"]), module.selective_state_update, state=a["state"],
        **_per_channel(a), z=a.get("z"), dt_softplus=True, state_batch_indices=a["state_indices"],
        dst_state_batch_indices=a["state_indices"], num_accepted_tokens=a.get("num_accepted"),
        cu_seqlens=a.get("cu_seqlens"),
    )  # fmt: skip


def deferred_step(a: Arguments) -> Call:
    shared = {f"{name}_cache": a[f"ring_{name}"] for name in ("x", "B", "dt")} | _per_channel(a)
    shared |= {"state": a["state"], "dt_softplus": True, "state_batch_indices": a["state_indices"]}
    y, entries = torch.empty_like(a["x"]), a["ring_x"].shape[2]
    if "positions" in a:
        if not (module := _kernels("selective_state_update_replayssm_output_only")):
            return None
        return _returning(
            y, module.selective_state_update_replayssm_output_only, **shared,
            bc_pre=y.new_empty(*a["B"].shape[:2], entries, dtype=torch.float32),
            write_pos=a["positions"], is_flush=a["positions"] == entries - 1, max_cache_len=entries,
        )  # fmt: skip
    if not (module := _kernels("selective_state_update_replayssm_spec")):
        return None
    return _returning(
        y, module.selective_state_update_replayssm_spec, **shared, ring_start=a["ring_start"],
        prev_num_accepted_tokens=a["ring_count"], cu_seqlens=a["cu_seqlens"],
        max_seqlen=a["max_tokens"],
    )  # fmt: skip


def convolution(a: Arguments) -> Call:
    if not (module := _kernels("causal_conv1d")):
        return None
    shared = {name: a[name] for name in ("weight", "bias", "activation")}
    x, offsets = a["x"], a.get("cu_seqlens")
    if "has_initial_state" in a:
        utilities: Any = baselines.vllm("v1.attention.backends.utils")
        parts = utilities.compute_causal_conv1d_metadata(a["cu_seqlens"].cpu(), device=x.device)
        names = "nums_dict", "batch_ptr", "token_chunk_offset_ptr"
        metadata = SimpleNamespace(**dict(zip(names, parts, strict=True)))
        return lambda: module.causal_conv1d_fn(
            x[0], **shared, conv_states=a["state"], query_start_loc=offsets, metadata=metadata,
            cache_indices=a["state_indices"], has_initial_state=a["has_initial_state"],
        )[None]  # fmt: skip
    rows = x if offsets is None else x[0].T
    drafts = -1 if offsets is None else len(rows) // (len(offsets) - 1)
    y = torch.empty_like(x)

    def call() -> Tensor:
        module.causal_conv1d_update(
            rows, a["state"], **shared, conv_state_indices=a["state_indices"],
            num_accepted_tokens=a.get("num_accepted"), query_start_loc=offsets,
            max_query_len=drafts, out=y if offsets is None else y[0].T,
        )  # fmt: skip
        return y

    return call
