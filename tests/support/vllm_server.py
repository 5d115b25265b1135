"""Plays the engine around vLLM's layers: it owns the pages, and builds each step's metadata."""

import contextlib
import dataclasses
import itertools
import math
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from support import vllm_layers, vllm_setup

# isort: split
from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointMetadata
from vllm.v1.attention.backends.mamba2_attn import (
    Mamba2AttentionMetadata,
    Mamba2AttentionMetadataBuilder,
)
from vllm.v1.attention.backends.short_conv_attn import ShortConvAttentionMetadata
from vllm.v1.attention.backends.utils import compute_causal_conv1d_metadata

SLOTS = 96
CHUNK = 16
# These bound the largest error of a step, relative to the largest output. In 16 bits the layer
# rounds each of its stages.
BOUNDS = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclasses.dataclass(eq=False)
class Request:
    slots: list[int]
    inputs: torch.Tensor
    accepted: int = 1


class Prefill(NamedTuple):
    request: Request
    tokens: int
    checkpoint: int = 0


class Decode(NamedTuple):
    request: Request
    tokens: int = 1
    accepted: int = 1


def _offsets(rows):
    return [0, *itertools.accumulate(row.tokens for row in rows)]


@contextlib.contextmanager
def as_original(layer):
    """The same weights and pages, with the engine's own code."""
    ours = type(layer)
    layer.__class__ = ours.__base__
    try:
        yield
    finally:
        layer.__class__ = ours


def by_engine(layer, hidden, metadata):
    """A `run` for `Server.step`."""
    with as_original(layer):
        return vllm_layers.call(layer, hidden, metadata)


def by_us(layer, hidden, metadata):
    """A `run` for `Server.step`, which fails if the layer turns to the engine's code."""
    original = type(layer).__base__
    name = "conv_ssm_forward" if hasattr(original, "conv_ssm_forward") else "forward_cuda"
    with mock.patch.object(original, name, side_effect=AssertionError("the engine's code ran")):
        return vllm_layers.call(layer, hidden, metadata)


class Server:
    """Checks each step against float64, and that it leaves all other pages alone."""

    def __init__(self, settings, device, monkeypatch):
        self.settings, self.device = settings, device
        self.is_plain_replay = bool(settings.ring and not settings.drafts)
        if self.is_plain_replay:
            self.need_triton()
        # The second layer follows the positions that the first has planned.
        count = 2 if self.is_plain_replay else 1
        self.layers = vllm_layers.build_layers(settings, device, count, monkeypatch)
        self.pages = [self._bind_pages(layer) for layer in self.layers]
        self.free = (torch.randperm(SLOTS - 1) + 1).tolist()
        types = [settings.dtype, *(pool.dtype for pool in self.layers[0].kv_cache[:2])]
        self.bound = max(BOUNDS.get(dtype, 0) for dtype in types)

    def need_triton(self):
        if self.device != vllm_setup.TRITON_DEVICE:
            pytest.skip(f"Triton's kernels run on {vllm_setup.TRITON_DEVICE} here")

    def _bind_pages(self, layer):
        """A page begins as another layer's leftovers: NaN, or -1."""
        parts = zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
        size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in parts)
        shape = (SLOTS, 1, 1, size + (64 + -size % 64 if self.settings.pads_pages else 0))
        pages = torch.full(shape, -1, dtype=torch.int8, device=self.device)
        layer.bind_kv_cache(pages[..., :size])
        return pages

    def _integers(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def admit(self, prefix=None):
        """A new request, which starts with a copy of `prefix`'s first page if that is given."""
        count = 1 if self.settings.ring else 1 + self.settings.drafts
        slots = [self.free.pop() for _ in range(count)]
        if prefix is None:
            return Request(slots, torch.empty(0, vllm_layers.HIDDEN, dtype=self.settings.dtype))
        for pages in self.pages:
            pages[slots[0]] = pages[prefix.slots[0]]
        request = Request(slots, prefix.inputs)
        self._empty_tracked_ring(request)
        return request

    def _decode_fields(self, decodes, padding):
        """The padded rows have the null slot, and with drafts no tokens."""
        width = len(decodes[0].request.slots)
        rows = len(decodes) + padding
        slots = [row.request.slots for row in decodes] + [[0] * width] * padding
        fields = {"num_decodes": rows, "state_indices_tensor_d": self._integers(slots)}
        offsets = _offsets(decodes)
        fields["num_decode_tokens"] = offsets[-1] + padding * (1 + self.settings.drafts)
        if self.settings.drafts:
            accepted = [row.request.accepted for row in decodes] + [1] * padding
            fields["query_start_loc_d"] = self._integers(offsets + offsets[-1:] * padding)
            fields["num_accepted_tokens"] = self._integers(accepted)
            fields["replayssm_state_indices_d"] = self._integers([each[0] for each in slots])
        if self.is_plain_replay:
            lengths = [len(row.request.inputs) + 1 for row in decodes] + [0] * padding
            scratch = (rows, self.settings.groups, self.settings.ring)
            fields["write_pos_d"] = self._integers([-1] * rows)
            fields["is_flush_d"] = self._integers([1] * rows, torch.int8)
            fields["bc_pre_scratch"] = torch.empty(scratch, device=self.device)
            fields["replayssm_seq_lens_d"] = self._integers(lengths)
            fields["replayssm_align_block_size"] = self.settings.block
        return fields

    def _prefill_fields(self, prefills, kept):
        offsets, computed = _offsets(prefills), [len(row.request.inputs) for row in prefills]
        # The slots are a column of the engine's table.
        table = self._integers([[row.request.slots[0], -7] for row in prefills])
        fields = {
            "num_prefills": len(prefills),
            "num_prefill_tokens": offsets[-1],
            "query_start_loc_p": self._integers(offsets),
            "state_indices_tensor_p": table[:, 0],
            "has_initial_states_p": self._integers(computed) > 0,
        }
        places = [row.checkpoint for row in prefills]
        checkpoints = None
        if any(places):
            slots = self._integers([kept.get(row.request, 0) for row in prefills])
            checkpoints = MambaPrefillCheckpointMetadata(self._integers(places), slots, places)

        # The rest serves only the engine's kernels.
        on_host = torch.tensor(offsets, dtype=torch.int32)
        tables = compute_causal_conv1d_metadata(on_host, device=torch.device(self.device))
        fields |= zip(["nums_dict", "batch_ptr", "token_chunk_offset_ptr"], tables, strict=True)
        if self.settings.kind == "short_conv":
            return fields | {"checkpoint": checkpoints}
        *chunks, ends = Mamba2AttentionMetadataBuilder._compute_chunk_metadata(
            CHUNK, len(prefills), torch.tensor(computed), on_host, places
        )
        names = ["cu_chunk_seqlen_p", "seq_idx_p", "last_chunk_indices_p"]
        fields |= zip(names, map(self._integers, chunks), strict=True)
        if checkpoints:
            fields["checkpoint_chunk_idx"] = self._integers(ends, torch.int64).clamp(min=0)
        fields |= {"prep_initial_states": any(computed), "chunk_size": CHUNK}
        return fields | {"checkpoint_meta": checkpoints}

    def metadata(self, decodes=(), prefills=(), padding=0, kept=None):
        is_mamba = self.settings.kind == "mamba2"
        kind = Mamba2AttentionMetadata if is_mamba else ShortConvAttentionMetadata
        required = [f.name for f in dataclasses.fields(kind) if f.default is dataclasses.MISSING]
        fields = dict.fromkeys(required)
        fields |= {"num_prefills": 0, "num_prefill_tokens": 0}
        fields |= {"num_decodes": 0, "num_decode_tokens": 0}
        if decodes:
            fields |= self._decode_fields(decodes, 0 if prefills else padding)
        if prefills:
            fields |= self._prefill_fields(prefills, kept)
            fields["num_prefill_tokens"] += padding
        return kind(**fields | {"num_reqs": fields["num_decodes"] + fields["num_prefills"]})

    def step(self, decodes=(), prefills=(), padding=0, run=by_us):
        """Returns the prefixes that the step's checkpoints hold.

        A batch that only decodes gets `padding` rows, as in a CUDA graph. Any batch gets tokens
        that belong to no row. `run` calls a layer.
        """
        rows = [*decodes, *prefills]
        kept = {row.request: self.free.pop() for row in prefills if row.checkpoint}
        metadata = self.metadata(decodes, prefills, padding, kept)
        offsets = _offsets(rows)
        tokens = metadata.num_decode_tokens + metadata.num_prefill_tokens + padding
        hidden = torch.randn(tokens, vllm_layers.HIDDEN).to(self.settings.dtype)
        hidden[offsets[-1] :] = torch.nan
        sequences = [
            torch.cat([row.request.inputs, hidden[start:end]])
            for row, (start, end) in zip(rows, itertools.pairwise(offsets), strict=True)
        ]
        used = {*kept.values(), *(slot for row in rows for slot in row.request.slots)}
        others = sorted(set(range(SLOTS)) - used)
        for layer, pages in zip(self.layers, self.pages, strict=True):
            before = pages[others]
            output = run(layer, hidden.to(self.device), metadata)[: offsets[-1]].cpu()
            wholes = [vllm_layers.exact_outputs(layer, s, self.settings.ranks) for s in sequences]
            exact = torch.cat([y[-row.tokens :] for row, y in zip(rows, wholes, strict=True)])
            error = (output - exact).abs().max() / exact.abs().max()
            if self.bound == BOUNDS[torch.float32] and torch.device(self.device).type == "cuda":
                # The tensor cores' float32 bound is for the norm, and not for each value.
                error = (output - exact).norm() / exact.norm()
            assert error <= self.bound, f"the error is {error}"
            assert torch.equal(pages[others], before), "another page has changed"

        prefixes = []
        for row, whole in zip(rows, sequences, strict=True):
            request, start = row.request, len(row.request.inputs)
            if isinstance(row, Decode):
                request.inputs, request.accepted = whole[: start + row.accepted], row.accepted
                self._advance_tracked_ring(row)
                continue
            request.inputs = whole
            self._empty_tracked_ring(request)
            if row.checkpoint:
                prefixes.append(Request([kept[request]], whole[: start + row.checkpoint]))
        return prefixes

    def _trackers(self, request):
        """With drafts, the engine's runner keeps each ring's start and count in the page."""
        is_tracked = self.settings.ring and self.settings.drafts
        return [layer.kv_cache[-1][request.slots[0]] for layer in self.layers if is_tracked]

    def _empty_tracked_ring(self, request):
        for tracker in self._trackers(request):
            tracker.zero_()

    def _advance_tracked_ring(self, row):
        for tracker in self._trackers(row.request):
            start, count = tracker.tolist()
            if count + row.tokens > self.settings.ring:
                start, count = (start + count) % (self.settings.ring + 1 + self.settings.drafts), 0
            tracker.copy_(self._integers([start, count + row.accepted]))
