"""Self-attention, with mamba_ssm's arguments and parameter names.

A padded row's tokens are first moved to its start. There causal attention needs no mask, and the
cache of a row holds the same as if the row had been alone.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core.checkpointing import is_checkpointed
from .._core.checks import Checker
from .._core.formulas import sequence_numbers
from .._ops.causal_conv1d import causal_conv1d
from ._cache import InferenceParams, at_least_float32, narrowed, refuse_onnx_export
from ._conv_mixer import depthwise
from ._convolution import is_depthwise
from ._initialization import reset_children
from ._mlp import gated, round_up
from ._plain import call_linear

_MLP_MULTIPLE = 256
_check = Checker("MHA", "the input")


class _CacheRows:
    """The rows of a layer's cache that a call uses, after they have been checked.

    The call's tokens go at `start`, which is a number or `(rows, 1)`. No row then has more than
    `end` tokens.
    """

    def __init__(self, states: Any, params: InferenceParams, x: Tensor) -> None:
        kv_cache, conv_state = states
        first, count, length = params.batch_size_offset, x.shape[0], x.shape[1]
        slots, capacity = kv_cache.shape[:2]
        if not 0 <= first <= slots - count:
            raise _check.invalid(f"{count} rows from {first} do not fit in a cache of {slots}")
        rows = slice(first, first + count)
        self.kv = kv_cache[rows]
        self.conv = None if conv_state is None else conv_state[rows]
        self.is_new = params.seqlen_offset == 0
        self.start: Any = params.seqlen_offset
        self.end = self.start + length
        if params.lengths_per_sample is not None and not self.is_new:
            self.start = params.lengths_per_sample[rows, None]
            _check.on_device_of(x, "lengths_per_sample", self.start)
            _check.shape("lengths_per_sample", self.start[:, 0], "(rows,)", count)
            # Reading a GPU's lengths would synchronise, and a captured graph serves any length.
            can_read = x.is_cpu and not torch.compiler.is_compiling()
            self.end = max(self.start[:, 0].tolist(), default=0) + length if can_read else capacity
        if self.end > capacity:
            raise _check.invalid(f"{self.end} tokens do not fit in a max_seqlen of {capacity}")

    def clear(self) -> None:
        """A mask would not hide a NaN that an earlier sequence has left."""
        self.kv.zero_()
        if self.conv is not None:
            self.conv.zero_()

    def append(self, kv: Tensor, positions: Tensor) -> Tensor:
        """Stores new keys and values, and returns all of them. Only the new ones get gradients."""
        where = torch.arange(kv.shape[0], device=kv.device)[:, None], positions
        self.kv.index_put_(where, kv.detach().to(self.kv.dtype))
        if self.is_new:
            return kv
        stored = self.kv[:, : self.end].to(kv.dtype)
        return stored.index_put(where, kv) if kv.requires_grad else stored


class MHA(nn.Module):
    """Multi-head self-attention on `scaled_dot_product_attention`.

    Args:
        embed_dim: The width of the input and the output.
        num_heads: The number of query heads.
        num_heads_kv: The number of key and value heads, a divisor of `num_heads`. Default: as many.
        head_dim: The width of a head. Default: `embed_dim / num_heads`.
        mlp_dim: The width of the values and the gate together of a gated MLP beside the attention.
            It is rounded up to a multiple of 256.
        qkv_proj_bias, out_proj_bias: Whether `in_proj` has a bias, and whether `out_proj` does.
        softmax_scale: The factor of the scores. Default: `1 / sqrt(head_dim)`.
        causal: Whether a token sees no later ones. A language model needs this.
        layer_idx: The key of this layer's cache in `inference_params`.
        d_conv: If positive, the width of a causal convolution of the queries, keys and values.
        rotary_emb_dim: How many of a head's first features get the rotary position embedding.
        rotary_emb_base: The base of its wavelengths.
        rotary_emb_interleaved: Whether it rotates neighbouring features together, and not the two
            halves.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        num_heads_kv: int | None = None,
        head_dim: int | None = None,
        mlp_dim: int = 0,
        qkv_proj_bias: bool = True,
        out_proj_bias: bool = True,
        softmax_scale: float | None = None,
        causal: bool = False,
        layer_idx: int | None = None,
        d_conv: int = 0,
        rotary_emb_dim: int = 0,
        rotary_emb_base: float = 10000.0,
        rotary_emb_interleaved: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        kv_heads = num_heads if num_heads_kv is None else num_heads_kv
        if min(num_heads, kv_heads) < 1 or num_heads % kv_heads != 0:
            got = f"got {kv_heads} and {num_heads}"
            raise _check.invalid(f"num_heads_kv must be positive and divide num_heads, {got}")
        if head_dim is None and embed_dim % num_heads != 0:
            raise _check.invalid(f"num_heads must divide embed_dim {embed_dim}, got {num_heads}")
        head_dim = embed_dim // num_heads if head_dim is None else head_dim
        if min(embed_dim, head_dim) < 1 or min(mlp_dim, d_conv) < 0:
            raise _check.invalid(
                "embed_dim and head_dim must be positive, and mlp_dim and d_conv at least 0, got "
                f"{embed_dim}, {head_dim}, {mlp_dim} and {d_conv}"
            )
        if not 0 <= rotary_emb_dim <= head_dim or rotary_emb_dim % 2 != 0:
            expected = f"even and from 0 to the head_dim of {head_dim}"
            raise _check.invalid(f"rotary_emb_dim must be {expected}, got {rotary_emb_dim}")
        self.embed_dim, self.head_dim = embed_dim, head_dim
        self.num_heads, self.num_heads_kv = num_heads, kv_heads
        self.mlp_dim, self.d_conv = round_up(mlp_dim, _MLP_MULTIPLE), d_conv
        self.softmax_scale, self.causal, self.layer_idx = softmax_scale, causal, layer_idx
        self.rotary_emb_dim = rotary_emb_dim
        self.rotary_emb_base = rotary_emb_base
        self.rotary_emb_interleaved = rotary_emb_interleaved

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self._qkv_dim = (num_heads + 2 * kv_heads) * head_dim
        self.in_proj = nn.Linear(embed_dim, self._qkv_dim + self.mlp_dim, qkv_proj_bias, **factory)
        if d_conv > 0:
            self.conv1d = depthwise(self._qkv_dim, d_conv, True, factory)
        mixed = num_heads * head_dim + self.mlp_dim // 2
        self.out_proj = nn.Linear(mixed, embed_dim, out_proj_bias, **factory)

    def reset_parameters(self) -> None:
        """Draws every parameter again, with the values that a new layer gets from the same seed."""
        reset_children(self)

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **unused: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Returns a zeroed `(kv_cache, conv_state)`, by default of the weights' type.

        `kv_cache` is `(batch_size, max_seqlen, 2, num_heads_kv, head_dim)`. Without a convolution,
        `conv_state` is None.
        """
        weight = next(self.parameters())
        return self._new_cache(batch_size, max_seqlen, weight.new_empty(0, dtype=dtype))

    def forward(
        self,
        x: Tensor,
        inference_params: InferenceParams | None = None,
        *,
        attention_mask: Tensor | None = None,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> Tensor:
        """Maps `(batch, length, embed_dim)` to the same shape.

        Args:
            inference_params: The layer continues from its cache there, which holds `seqlen_offset`
                tokens of each row, or as many as `lengths_per_sample` says if that is set.
            attention_mask: `(batch, length)`, zero at padding, where the output is zero too.
                Padding is not cached, so with a cache the caller adds each row's number of tokens
                to `lengths_per_sample` after the call.
            seq_idx, cu_seqlens: They mark packed sequences, as for `ssm_cuda.selective_scan`.
                Packing excludes a cache and a mask.
        """
        if x.dim() != 3 or x.shape[2] != self.embed_dim:
            expected = f"(batch, length, {self.embed_dim})"
            raise _check.invalid(f"the input must have shape {expected}, got {tuple(x.shape)}")
        if seq_idx is not None or cu_seqlens is not None:
            if inference_params is not None or attention_mask is not None:
                raise _check.invalid("packed sequences exclude inference_params and attention_mask")
            return self._mix(x, None, labels=_labels(x, seq_idx, cu_seqlens))
        if attention_mask is None:
            return self._mix(x, inference_params)
        _check.tensors(x, None, attention_mask=attention_mask)
        _check.shape("attention_mask", attention_mask, "(batch, length)", *x.shape[:2])
        if inference_params is not None and inference_params.lengths_per_sample is None:
            raise _check.invalid(
                "with an attention_mask, inference_params needs lengths_per_sample. Start it at "
                "zero, and add attention_mask.sum(1) to it after each call."
            )
        is_padding = (attention_mask == 0)[..., None]
        order = is_padding.to(torch.uint8).argsort(dim=1, stable=True).expand_as(x)
        x = x.masked_fill(is_padding, 0).gather(1, order)
        y = self._mix(x, inference_params, counts=(~is_padding).sum(1))
        return torch.zeros_like(y).scatter(1, order, y).masked_fill(is_padding, 0)

    def _mix(
        self,
        x: Tensor,
        params: InferenceParams | None,
        counts: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> Tensor:
        """Padding follows each row's first `counts` `(batch, 1)` tokens, or `labels` pack them."""
        qkv, for_mlp = call_linear(self.in_proj, x).split_with_sizes(
            [self._qkv_dim, self.mlp_dim], -1
        )
        cache = None if params is None else self._open_cache(params, qkv)
        if self.d_conv > 0:
            qkv = self._convolve(qkv, cache, counts, labels)
        heads = self.num_heads, self.num_heads_kv, self.num_heads_kv
        q, k, v = qkv.unflatten(2, (sum(heads), self.head_dim)).split_with_sizes(heads, 2)
        # Scores depend only on differences of positions, so packed sequences need no restart.
        start: Any = 0 if cache is None else cache.start
        positions = start + torch.arange(x.shape[1], device=x.device)[None]
        if self.rotary_emb_dim > 0:
            q, k = self._rotate(q, k, positions)
        if cache is not None:
            k, v = cache.append(torch.stack([k, v], 2), positions).unbind(2)

        keys = torch.arange(k.shape[1], device=x.device)
        visible = None if labels is None else labels[:, :, None] == labels[:, None, :]
        continues = cache is not None and not cache.is_new
        sees_all = x.shape[1] == 1 and not isinstance(start, Tensor)
        if self.causal and (visible is not None or (continues and not sees_all)):
            is_earlier = keys <= positions[..., None]
            visible = is_earlier if visible is None else visible & is_earlier
        elif not self.causal and (counts is not None or isinstance(start, Tensor)):
            ends: Any = start + (x.shape[1] if counts is None else counts)
            visible = keys < ends.clamp(min=1)[..., None]
        y = self._attend(q, k, v, visible, self.causal and visible is None and not continues)
        if self.mlp_dim > 0:
            y = torch.cat([y, gated(for_mlp)], -1)
        return call_linear(self.out_proj, y)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, is_causal: bool
    ) -> Tensor:
        """The inputs are `(batch, tokens, heads, head_dim)`, and `visible` has no axis of heads."""
        k, v = k.transpose(1, 2), v.transpose(1, 2)
        group = self.num_heads // self.num_heads_kv
        options: dict[str, Any] = {"scale": self.softmax_scale}
        if visible is not None:
            options["attn_mask"] = visible[:, None]
        if q.shape[1] == 1:
            # In a step the heads of a group act as its queries, so the cache is not repeated.
            q = q[:, 0].unflatten(1, (self.num_heads_kv, group))
            return F.scaled_dot_product_attention(q, k, v, **options).flatten(1)[:, None]
        if group > 1:  # With enable_gqa, float32 and masks would get a GPU's slowest kernel.
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        y = F.scaled_dot_product_attention(q.transpose(1, 2), k, v, is_causal=is_causal, **options)
        return y.transpose(1, 2).flatten(2)

    def _rotate(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Interleaved features come back as two halves, in q and k alike, which no score shows."""
        from ..hybrid._rope import rotate_first  # That package is imported only when it is used.

        width, interleaved = self.rotary_emb_dim, bool(self.rotary_emb_interleaved)
        steps = torch.arange(0, width, 2, dtype=at_least_float32(q.dtype), device=q.device)
        angles = positions[..., None] * (1 / self.rotary_emb_base ** (steps / width))
        if not interleaved:
            angles = angles.repeat(1, 1, 2)
        q, k = q.transpose(1, 2), k.transpose(1, 2)
        q, k = rotate_first(width, q, k, angles.cos(), angles.sin(), interleaved)
        return q.transpose(1, 2), k.transpose(1, 2)

    def _convolve(
        self, qkv: Tensor, cache: _CacheRows | None, counts: Tensor | None, labels: Tensor | None
    ) -> Tensor:
        x, length, conv1d = qkv.mT, qkv.shape[1], self.conv1d
        if cache is not None and cache.conv is not None:
            x = torch.cat([cache.conv.to(x.dtype), x], 2)
            last = torch.arange(self.d_conv, device=x.device)[None]
            last = last + (length if counts is None else counts)
            cache.conv.copy_(x.detach().gather(2, last[:, None].expand_as(cache.conv)))
        if is_depthwise(conv1d):
            weight, bias = narrowed(conv1d.weight, x), narrowed(conv1d.bias, x)
            y = causal_conv1d(x, weight.squeeze(1), bias, seq_idx=labels)
        elif labels is None:
            y = conv1d(x)
        else:
            raise _check.invalid("packed sequences need a conv1d without hooks or adapters")
        return y[..., x.shape[2] - length : x.shape[2]].mT.contiguous()

    def _new_cache(self, slots: int, capacity: int, like: Tensor) -> tuple[Tensor, Tensor | None]:
        kv_cache = like.new_zeros(slots, capacity, 2, self.num_heads_kv, self.head_dim)
        return kv_cache, like.new_zeros(slots, self._qkv_dim, self.d_conv) if self.d_conv else None

    def _open_cache(self, params: InferenceParams, qkv: Tensor) -> _CacheRows:
        """Makes every check before it changes anything."""
        if self.layer_idx is None:
            raise _check.invalid("a layer needs a layer_idx to find its cache in inference_params")
        refuse_onnx_export(_check)
        if is_checkpointed():
            raise RuntimeError("MHA: activation checkpointing cannot replay a call with a cache")
        states = params.key_value_memory_dict.get(self.layer_idx)
        if states is None:
            slots = max(params.batch_size_offset + qkv.shape[0], params.max_batch_size)
            states = self._new_cache(slots, params.max_seqlen, qkv)
        kv_cache, conv_state = states
        _check.floating(qkv, kv_cache=kv_cache, conv_state=conv_state)
        axes, sizes = "(slots, max_seqlen, 2, heads, head_dim)", (self.num_heads_kv, self.head_dim)
        _check.shape("kv_cache", kv_cache, axes, *kv_cache.shape[:2], 2, *sizes)
        if self.d_conv > 0:
            _check.required(conv_state=conv_state)
            sizes = self._qkv_dim, self.d_conv
            _check.shape("conv_state", conv_state, "(slots, dim, d_conv)", len(kv_cache), *sizes)
        cache = _CacheRows(states, params, qkv)
        params.key_value_memory_dict[self.layer_idx] = states
        if cache.is_new:
            cache.clear()
        return cache


def _labels(x: Tensor, seq_idx: Tensor | None, cu_seqlens: Tensor | None) -> Tensor:
    """Numbers the packed sequences of each row. Unlike in `seq_idx`, no number comes back."""
    if seq_idx is not None:
        _check.rows(x, seq_idx=seq_idx)
        return (seq_idx.diff(prepend=seq_idx[:, :1]) != 0).cumsum(1)
    assert cu_seqlens is not None
    _check.rows(x, cu_seqlens=cu_seqlens)
    return sequence_numbers(cu_seqlens, x.shape[1])[None]
