"""The parts of `mamba_ssm.utils.generation` that programs build their own decoding loops from."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...nn import InferenceParams
from ...nn._decoder import run_and_capture
from ...nn._generation import GenerationMixin, decode
from ...nn._sampling import outside_top_p, penalized, sample

__all__ = [
    "DecodingCGCache",
    "GenerationMixin",
    "InferenceParams",
    "capture_graph",
    "decode",
    "modify_logit_for_repetition_penalty",
    "modify_logits_for_min_p_filtering",
    "modify_logits_for_top_k_filtering",
    "modify_logits_for_top_p_filtering",
    "sample",
    "update_graph_cache",
]

# It takes the tokens, their positions and the number of earlier tokens, and returns the logits.
Step = Callable[[Tensor, Tensor, int], Tensor]


def modify_logits_for_min_p_filtering(logits: Tensor, min_p: float) -> None:
    """As in the original, `min_p` is a bound on the logits themselves."""
    if 0 < min_p < 1:
        logits.masked_fill_(logits < min_p, -math.inf)


def modify_logits_for_top_k_filtering(logits: Tensor, top_k: int) -> None:
    logits.masked_fill_(logits < logits.topk(top_k).values[..., -1:], -math.inf)


def modify_logits_for_top_p_filtering(logits: Tensor, top_p: float) -> None:
    if 0 < top_p < 1:
        logits.masked_fill_(outside_top_p(logits.float(), top_p), -math.inf)


def modify_logit_for_repetition_penalty(
    logits: Tensor, prev_output_tokens: Tensor, repetition_penalty: float = 1.0
) -> Tensor:
    seen = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, prev_output_tokens, True)
    return logits.copy_(penalized(logits, seen, repetition_penalty))


@dataclasses.dataclass
class DecodingCGCache:
    """A model's cache, with a step for each batch size and number of tokens."""

    max_batch_size: int = 0
    max_seqlen: int = 0
    callables: dict[tuple[int, int], Step] = dataclasses.field(default_factory=dict)
    inference_params: Any = None
    device: torch.device | None = None
    dtype: torch.dtype | None = None

    def run(self, input_ids: Tensor, position_ids: Tensor, seqlen: int) -> Tensor:
        batch, tokens = input_ids.shape
        return self.callables[batch, tokens](input_ids, position_ids, seqlen)


@torch.no_grad()
def update_graph_cache(
    model: Any,
    cache: DecodingCGCache | None,
    batch_size: int,
    seqlen_og: int,
    max_seqlen: int,
    decoding_seqlens: Sequence[int] = (1,),
    dtype: torch.dtype | None = None,
    n_warmups: int = 2,
) -> DecodingCGCache:
    """Returns a cache that has steps for these sizes. Run the prompt on its `inference_params`."""
    weight = next(model.parameters())
    place = weight.device, dtype or weight.dtype
    cache = cache or DecodingCGCache()
    is_small = batch_size > cache.max_batch_size or max_seqlen > cache.max_seqlen
    if is_small or place != (cache.device, cache.dtype):
        cache.callables.clear()
        cache.device, cache.dtype = place
        cache.max_batch_size, cache.max_seqlen = batch_size, max_seqlen
        cache.inference_params = InferenceParams(
            max_seqlen,
            batch_size,
            key_value_memory_dict=model.allocate_inference_cache(batch_size, max_seqlen, dtype),
            lengths_per_sample=weight.new_zeros(batch_size, dtype=torch.int32),
        )
    params = cache.inference_params
    for tokens in decoding_seqlens:
        if (batch_size, tokens) not in cache.callables:
            step = capture_graph(model, params, batch_size, cache.max_seqlen, tokens)
            cache.callables[batch_size, tokens] = step
    params.reset(cache.max_seqlen, cache.max_batch_size)
    return cache


def capture_graph(
    model: Any,
    inference_params: Any,
    batch_size: int,
    max_seqlen: int,
    decoding_seqlen: int = 1,
    mempool: Any = None,
    n_warmups: int = 2,
) -> Step:
    """Returns a decoding step, which on a GPU replays a CUDA graph. Capturing spoils the states."""
    weight = next(model.parameters())
    tokens, positions = weight.new_zeros(2, batch_size, decoding_seqlen, dtype=torch.int64)
    # The model gets the greatest offset, and finds the true one in `lengths_per_sample`.
    params = dataclasses.replace(inference_params, seqlen_offset=max_seqlen - decoding_seqlen)

    @torch.no_grad()
    def step() -> Tensor:
        keywords = {"position_ids": positions, "num_last_tokens": decoding_seqlen}
        # A graph must cast the weights itself, since autocast frees its copies when its block ends.
        kind = weight.device.type
        with torch.autocast(kind, enabled=torch.is_autocast_enabled(kind), cache_enabled=False):
            return model(tokens, inference_params=params, **keywords).logits

    replay: Callable[[], Tensor] = step
    if weight.is_cuda:
        params.lengths_per_sample.fill_(params.seqlen_offset)
        _, replay = run_and_capture(step, weight.device)

    def run(input_ids: Tensor, position_ids: Tensor, seqlen: int) -> Tensor:
        params.lengths_per_sample[:] = seqlen
        tokens.copy_(input_ids)
        positions.copy_(position_ids)
        return replay().clone()

    return run
