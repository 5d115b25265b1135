"""vLLM's Mamba-2 layer. Its projections and its norm stay the engine's."""

import functools
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm.config.mamba import MambaBackendEnum
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.ops.ssu_dispatch import plan_replayssm_decode
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

from ..._ops.deferred_update import deferred_update
from ..._ops.scan_updates import chunk_scan_update
from ..._ops.state_update import state_update
from .batch import convolve, decode_slots, metadata_of, prefill_rows, real_tokens
from .fallback import obstacle_on, report


def _why_no_rings(shapes: list[tuple[int, ...]], max_tokens: int) -> str | None:
    """Asks the operator, with an empty batch. `shapes` are those of a slot's state and rings."""
    state, ring_x, ring_B, ring_dt = (
        torch.empty(0, *shape, dtype=torch.float32, device="cpu") for shape in shapes
    )
    x, B, dt = (ring[:, :, 0] for ring in (ring_x, ring_B, ring_dt))
    A, counters = state.new_zeros(state.shape[1]), state.new_empty(0, dtype=torch.int32)
    names = ["positions"] if max_tokens == 1 else ["ring_start", "ring_count"]
    options: dict[str, Any] = dict.fromkeys(names, counters) | {"max_tokens": max_tokens}
    try:
        deferred_update(state, ring_x, ring_B, ring_dt, x, dt, A, B, B, **options)
    except ValueError as refusal:
        return f"its replay is beyond the limits of {refusal}"
    return None


class SsmCudaMambaMixer2(MambaMixer2):
    @override
    def conv_ssm_forward(self, projected_states: Tensor, output: Tensor) -> Any:
        obstacle = self._obstacle_in_settings or obstacle_on(output.device)
        if obstacle is None and projected_states.dtype != output.dtype:
            obstacle = "its projection has another type than its input"
        report("MambaMixer2", obstacle)
        metadata = metadata_of(self)
        if obstacle or metadata is None:
            # Otherwise the run without metadata would tune kernels that are never launched.
            if obstacle is None:
                self._ssd_kernels_warmed_up = True
            return super().conv_ssm_forward(projected_states, output)

        # A row ends with x, B, C and dt. The gate may come before them.
        tokens, heads = real_tokens(metadata), self.tped_dt_size
        xBC = projected_states[:tokens, -self.tped_conv_size - heads : -heads]
        xBC = convolve(
            self.kv_cache[0], xBC, self.conv_weights.data, self.conv1d.bias,
            self.activation and "silu", metadata, metadata.checkpoint_meta,
        )  # fmt: skip
        x, B, C = self.split_hidden_states_B_C_fn(xBC)
        by_token = {
            "x": x.unflatten(1, (heads, self.head_dim)),
            "dt": projected_states[:tokens, -heads:],
            "B": B.unflatten(1, (-1, self.ssm_state_size)),
            "C": C.unflatten(1, (-1, self.ssm_state_size)),
            "out": output[:tokens].unflatten(1, (heads, self.head_dim)),
        }
        weights = {"A": self.A, "D": self.D, "dt_bias": self.dt_bias, "dt_softplus": True}
        split = metadata.num_decode_tokens
        if metadata.num_prefills:
            self._prefill(metadata, weights | {k: v[None, split:] for k, v in by_token.items()})
        if split:
            self._decode(metadata, weights | {k: v[:split] for k, v in by_token.items()})
        return None

    @functools.cached_property
    def _obstacle_in_settings(self) -> str | None:
        config = self.mamba_config
        if self.ssm_state_quantized:
            return "its states have 8 bits"
        if config.enable_stochastic_rounding:
            return "its states are rounded stochastically"
        if MambaBackendEnum.FLASHINFER in (config.backend, config.prefill_backend):
            return "FlashInfer is chosen as its backend"
        if self.activation not in (None, "silu", "swish"):
            return f"its activation is {self.activation!r}"
        if self.use_replayssm:
            return _why_no_rings(list(self.get_state_shape()[1:5]), 1 + self.num_spec)
        return None

    @property
    def _counts_ring_entries(self) -> bool:
        """Without drafts, one layer of a cache group counts for all. With them the runner does."""
        is_plain = self.use_replayssm and not self.use_replayssm_trackers
        return bool(is_plain and self._plans_replayssm_decode)

    def _prefill(self, metadata: Any, arguments: dict[str, Any]) -> None:
        rows = prefill_rows(metadata, metadata.checkpoint_meta)
        chunk_scan_update(self.kv_cache[1], **arguments, **rows)
        if self._counts_ring_entries:
            self._replayssm_ring_start.index_fill_(0, rows["state_indices"].long(), 0)

    def _decode(self, metadata: Any, arguments: dict[str, Any]) -> None:
        state, accepted = self.kv_cache[1], metadata.num_accepted_tokens
        arguments |= {"pad_index": NULL_BLOCK_ID, "cu_seqlens": metadata.query_start_loc_d}
        if self.use_replayssm:
            ring_x, ring_B, ring_dt = self.kv_cache[2:5]
            arguments |= self._ring_counters(metadata)
            slots = decode_slots(metadata)
            deferred_update(state, ring_x, ring_B, ring_dt, state_indices=slots, **arguments)
        else:
            slots = decode_slots(metadata) if accepted is None else metadata.state_indices_tensor_d
            state_update(state, state_indices=slots, num_accepted=accepted, **arguments)

    def _ring_counters(self, metadata: Any) -> dict[str, Any]:
        if self.use_replayssm_trackers:
            return {
                "ring_start": self._replayssm_ring_start,
                "ring_count": self._replayssm_prev_num_accepted,
                "max_tokens": 1 + self.num_spec,
            }
        if self._counts_ring_entries:
            plan_replayssm_decode(
                self._replayssm_ring_start, metadata.state_indices_tensor_d,
                metadata.write_pos_d, metadata.is_flush_d, self.replayssm_buffer_len,
                metadata.replayssm_seq_lens_d, metadata.replayssm_align_block_size,
            )  # fmt: skip
        rows = metadata.num_decode_tokens
        flush = metadata.is_flush_d[:rows].view(torch.bool)
        return {"positions": metadata.write_pos_d[:rows], "flush": flush}
