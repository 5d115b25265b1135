"""vLLM's gated short convolution, the mixer of the LFM models."""

from typing import Any

from torch import Tensor
from typing_extensions import override
from vllm.model_executor.layers.mamba.short_conv import ShortConv

from .batch import convolve, metadata_of, real_tokens
from .fallback import obstacle_on, report


class SsmCudaShortConv(ShortConv):
    @override
    def forward_cuda(self, hidden_states: Tensor, output: Tensor) -> Any:
        return self._forward_or(super().forward_cuda, hidden_states, output)

    @override
    def forward_native(self, hidden_states: Tensor, output: Tensor) -> Any:
        return self._forward_or(super().forward_native, hidden_states, output)

    @override
    def get_cache_checkpoint_alignment(self) -> Any:
        """The engine's own code keeps no checkpoints on a CPU."""
        if obstacle_on(self.conv.weight.device):
            return super().get_cache_checkpoint_alignment()
        return 1

    def _forward_or(self, original: Any, hidden_states: Tensor, output: Tensor) -> Any:
        obstacle, metadata = obstacle_on(hidden_states.device), metadata_of(self)
        report("ShortConv", obstacle)
        if obstacle or metadata is None:
            return original(hidden_states, output)
        tokens = real_tokens(metadata)
        B, C, x = self.in_proj(hidden_states)[0][:tokens].chunk(3, dim=-1)
        # On some CPUs the engine reorders the weight for its kernel, and keeps the plain one here.
        weight = getattr(self.conv, "_cpu_unpacked_conv_weight", None)
        weight = self.conv.weight.data[:, 0] if weight is None else weight
        y = convolve(
            self.kv_cache[0], B * x, weight, self.conv.bias, None, metadata, metadata.checkpoint
        )
        output[:tokens] = self.out_proj(y.mul_(C))[0]
        return None
