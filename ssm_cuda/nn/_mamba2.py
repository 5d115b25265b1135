"""The layer of Mamba-2, with mamba_ssm's arguments and parameter names."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..distributed._collectives import linear_of_whole, summed_output, whole_input
from ._cache import InferenceParams, Output, Source, narrowed, takes_steps
from ._cache_modes import CacheMode
from ._conv_mixer import ConvMixer, depthwise
from ._convolution import is_depthwise
from ._initialization import DtRange, empty_parameter, fill, keep_initialization, reset
from ._mixer import NO_GROUP, Mixer
from ._norm import RMSNorm
from ._plain import attributes, is_plain, weight_and_bias
from ._recurrences import ChunkRecurrence
from ._rings import DeferringParams
from ._tensor_parallel import ProcessGroupOf, TensorParallel, own_draws


def clamp_of(dt_limit: Sequence[float]) -> Sequence[float] | None:
    """None for a limit that no softplus passes."""
    return None if dt_limit[0] <= 0 and dt_limit[1] == math.inf else dt_limit


def mix_in_parts(
    projected: Tensor,
    sizes: Sequence[int],
    groups: int,
    convolve: Callable[[Tensor], Tensor],
    scan: Callable[..., Tensor],
    norm: Callable[[Tensor, Tensor], Tensor] | None,
) -> Tensor:
    """Mamba-2 between its two projections.

    Args:
        sizes: The widths of the parts of `projected`: a gated MLP's inputs, z, xBC and dt.
        scan: It takes x, dt, B, C, and z unless there is a norm.
    """
    for_mlp, z, xBC, dt = projected.split_with_sizes(sizes, -1)
    _, dim, channels, heads = sizes
    states = (channels - dim) // (2 * groups)
    x, B, C = convolve(xBC).split_with_sizes([dim, groups * states, groups * states], -1)
    B, C = B.unflatten(2, (groups, states)), C.unflatten(2, (groups, states))
    x = x.unflatten(2, (heads, dim // heads))
    y = scan(x, dt, B, C, z.unflatten(2, x.shape[2:]) if norm is None else None).flatten(2)
    y = y if norm is None else norm(y, z)
    if for_mlp.shape[2] == 0:
        return y
    gate, values = for_mlp.chunk(2, -1)
    return torch.cat([F.silu(gate) * values, y], -1)


@dataclass(frozen=True)
class _UniformWeight:
    """Draws a module's weight between `-bound` and `bound`."""

    bound: float

    def __call__(self, module: nn.Conv1d) -> None:
        nn.init.uniform_(module.weight, -self.bound, self.bound)


class Mamba2(ConvMixer):
    """The layer of Mamba-2. Arguments that are not listed are those of `Mamba`.

    Args:
        conv_init: If given, the convolution's weights start uniform within plus or minus this.
        headdim: The number of channels in a head.
        d_ssm: How many channels go through the scan. The rest form a gated MLP. Default: all.
        ngroups: The groups of `B` and `C`, and of the norm.
        A_init_range: The range from which the initial `-A` is drawn uniformly.
        D_has_hdim: Whether `D` has a value for each channel, and not for each head.
        rmsnorm: Whether a norm follows the scan.
        norm_before_gate: As in `ssm_cuda.rms_norm`.
        dt_limit: `(min, max)` of `dt`.
        chunk_size: It does not affect the result, and the kernels choose their own.
        use_mem_eff_path: Like `use_fast_path` of `Mamba`.
        process_group: For tensor parallelism. Its ranks divide the groups and their heads, and
            `d_inner`, `d_ssm`, `ngroups`, `nheads` and the states become the rank's share.
        sequence_parallel: With a `process_group`, whether the ranks also divide the first axis of
            the input and the output equally. Otherwise each has the whole of both.
    """

    _recurrence = ChunkRecurrence()
    # A layer that 0.1.0 pickled has none of these of its own.
    _dt_range = DtRange()
    _A_init_range: Sequence[float] = (1, 16)
    _parallel: TensorParallel | None = None
    process_group = ProcessGroupOf()

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        d_conv: int = 4,
        conv_init: float | None = None,
        expand: float = 2,
        headdim: int = 64,
        d_ssm: int | None = None,
        ngroups: int = 1,
        A_init_range: Sequence[float] = (1, 16),
        D_has_hdim: bool = False,
        rmsnorm: bool = True,
        norm_before_gate: bool = False,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        dt_limit: Sequence[float] = (0.0, math.inf),
        bias: bool = False,
        conv_bias: bool = True,
        chunk_size: int = 256,
        use_mem_eff_path: bool = True,
        layer_idx: int | None = None,
        process_group: Any = None,
        sequence_parallel: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        context_group: Any = NO_GROUP,
    ) -> None:
        super().__init__(d_model, d_state, d_conv, expand, layer_idx)
        self.context_group = context_group
        dim = self.d_inner if d_ssm is None else d_ssm
        if not 0 < dim <= self.d_inner:
            raise self._invalid(f"d_ssm must be from 1 to {self.d_inner}, got {dim}")
        if headdim < 1 or dim % headdim != 0:
            raise self._invalid(f"headdim must divide the scan's {dim} channels, got {headdim}")
        heads = dim // headdim
        if ngroups < 1 or heads % ngroups != 0:
            raise self._invalid(f"ngroups must divide the {heads} heads, got {ngroups}")
        if not 0 < A_init_range[0] <= A_init_range[1]:
            raise self._invalid(f"A_init_range must be positive and rise, got {A_init_range}")
        self.sequence_parallel, self.world_size, self.local_rank = sequence_parallel, 1, 0
        if process_group is not None:
            self._parallel = TensorParallel(self._checker(), process_group, sequence_parallel)
            self.world_size, self.local_rank = self._parallel.size, self._parallel.rank
            sizes = ngroups, self.d_inner, dim, heads
            if any(size % self.world_size != 0 for size in sizes):
                raise self._invalid(
                    f"the {self.world_size} ranks of process_group must divide ngroups and expand "
                    f"* d_model, got {ngroups} and {self.d_inner}"
                )
            ngroups, self.d_inner, dim, heads = (size // self.world_size for size in sizes)
        self.d_ssm, self.nheads, self.headdim, self.ngroups = dim, heads, headdim, ngroups
        self.D_has_hdim, self.rmsnorm, self.norm_before_gate = D_has_hdim, rmsnorm, norm_before_gate
        self.conv_init, self.dt_limit, self.chunk_size = conv_init, dt_limit, chunk_size
        self.use_mem_eff_path = use_mem_eff_path
        self._dt_range, self._A_init_range = DtRange(dt_min, dt_max, dt_init_floor), A_init_range

        self._parts = [2 * (self.d_inner - dim), dim, dim + 2 * ngroups * d_state, heads]
        with own_draws(self._parallel, device):
            self._make_parameters(bias, conv_bias, device, dtype)

    def _make_parameters(
        self, bias: bool, conv_bias: bool, device: Any, dtype: torch.dtype | None
    ) -> None:
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        dim, heads = self.d_ssm, self.nheads
        self.in_proj = nn.Linear(self.d_model, sum(self._parts), bias, **factory)
        self.conv1d = depthwise(self._conv_channels(), self.d_conv, conv_bias, factory)
        if self.conv_init is not None:
            _UniformWeight(self.conv_init)(self.conv1d)
            keep_initialization(self.conv1d, _UniformWeight(self.conv_init))
        self.dt_bias = empty_parameter(heads, **factory)
        self.A_log = empty_parameter(heads, device=device, dtype=dtype or torch.float32)
        self.D = empty_parameter(dim if self.D_has_hdim else heads, device=device)
        self._reset_scan()
        if self.rmsnorm:
            self.norm = RMSNorm(dim, 1e-5, dim // self.ngroups, self.norm_before_gate, **factory)
        # The ranks' outputs are summed, so only one of them adds the bias.
        has_bias = bias and self.local_rank == 0
        self.out_proj = nn.Linear(self.d_inner, self.d_model, has_bias, **factory)
        if self._parallel is not None:
            for child in (self.in_proj, self.conv1d, self.out_proj):
                keep_initialization(child, parallel=self._parallel)

    def reset_parameters(self) -> None:
        """Draws every parameter again, with the values that a new layer gets from the same seed."""
        if self.conv_init is not None and type(self.conv1d) is nn.Conv1d:
            # It may have been replaced, or pickled by 0.1.0.
            keep_initialization(self.conv1d, _UniformWeight(self.conv_init))
        with own_draws(self._parallel, self.A_log.device):
            for name, child in self.named_children():
                reset(child)
                if name == "conv1d":  # The scan's draws come next in the constructor.
                    self._reset_scan()

    def _reset_scan(self) -> None:
        self._dt_range.draw_bias(self.dt_bias, "_no_weight_decay")
        minus_A = torch.empty(self.nheads, dtype=torch.float32, device=self.A_log.device)
        fill(self.A_log, minus_A.uniform_(*self._A_init_range).log(), "_no_weight_decay")
        fill(self.D, torch.ones(self.D.shape, device=self.D.device), "_no_weight_decay")

    @takes_steps
    def forward(
        self,
        u: Tensor,
        seqlen: int | None = None,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        inference_params: InferenceParams | None = None,
        *,
        attention_mask: Tensor | None = None,
        initial_state: Sequence[Tensor | None] | None = None,
        return_final_state: bool = False,
    ) -> Output:
        """Maps `(batch, length, d_model)` to the same shape, with the arguments of `Mamba.forward`.

        With `seqlen`, `u` and the result are `(batch * seqlen, d_model)`. The other arguments keep
        their shapes.
        """
        if initial_state is None and return_final_state is False:
            return self._run(u, inference_params, seq_idx, cu_seqlens, attention_mask, seqlen)
        others = seq_idx, cu_seqlens, attention_mask, seqlen
        return self._run_from(u, inference_params, initial_state, return_final_state, *others)

    def _compute(
        self,
        x: Tensor,
        source: Source,
        seq_idx: Tensor | None,
        cu_seqlens: Tensor | None,
        attention_mask: Tensor | None,
        seqlen: int | None,
    ) -> Tensor:
        parallel = self._parallel
        if seqlen is None and parallel is None:
            return Mixer._compute(self, x, source, seq_idx, cu_seqlens, attention_mask, None)
        shape = self._batch_and_length(x, seqlen)
        if parallel is not None and attention_mask is None and is_plain(self.in_proj, nn.Linear):
            ranks = parallel.group, parallel.sequence_parallel
            projected = linear_of_whole(x, *weight_and_bias(self.in_proj), *ranks)
            projected = projected.view(*shape, projected.shape[-1])
            y, is_output = self._mix(projected, source, seq_idx, cu_seqlens, self.out_proj)
            y = y if is_output else self.out_proj(y)
        else:
            if parallel is not None:
                x = whole_input(x, parallel.group, parallel.sequence_parallel)
            x = x if seqlen is None else x.unflatten(0, shape)
            y = Mixer._compute(self, x, source, seq_idx, cu_seqlens, attention_mask, None)
        y = y if seqlen is None else y.flatten(0, 1)
        if parallel is None:
            return y
        return summed_output(y, parallel.group, parallel.sequence_parallel)

    def _batch_and_length(self, x: Tensor, seqlen: int | None) -> tuple[int, int]:
        """Those of the whole input, if ranks divide it."""
        check = self._checker()
        check.required(**{check.x_name: x})
        rows = x.shape[0] if x.dim() > 0 else 0
        rows = rows if self._parallel is None else self._parallel.whole_rows(rows)
        if seqlen is None:
            self._check_input(x)
            return rows, x.shape[1]
        check.integer("seqlen", seqlen)
        if x.dim() != 2 or x.shape[1] != self.d_model or seqlen < 1 or rows % seqlen != 0:
            shared = "" if x.dim() == 0 or rows == x.shape[0] else " on each rank"
            raise self._invalid(
                f"with seqlen = {seqlen}, the input must have shape (batch * seqlen, "
                f"{self.d_model}), got {tuple(x.shape)}{shared}"
            )
        return rows // seqlen, seqlen

    def _parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        channels, heads = self._conv_channels(), self.nheads
        shapes = self._projection_shapes(sum(self._parts)) | {
            "conv1d.weight": (channels, 1, self.d_conv),
            "conv1d.bias": (channels,),
            "dt_bias": (heads,),
            "A_log": (heads,),
            "D": (self.d_ssm if self.D_has_hdim else heads,),
        }
        return shapes | {"norm.weight": (self.d_ssm,)} if self.rmsnorm else shapes

    def _state_sizes(self) -> tuple[int, ...]:
        return self.nheads, self.headdim, self.d_state

    def _ring(self, params: DeferringParams, state: Tensor, x: Tensor) -> Sequence[Tensor] | None:
        return params.ring_for(self.layer_idx, state, x, self.ngroups)

    def _conv_channels(self) -> int:
        return self._parts[2]

    def _fused_norm(self) -> tuple[Any, ...] | None:
        """The weight, eps and norm_before_gate, if the fused operator's norm is this layer's."""
        if not self.rmsnorm:
            return None, 0.0, False
        (norm,) = attributes(self, "norm")
        if not is_plain(norm, RMSNorm):
            return None
        weight, bias = weight_and_bias(norm)
        size = self.d_ssm if norm.group_size is None else norm.group_size
        is_same = weight is not None and bias is None and size * self.ngroups == self.d_ssm
        return (weight, norm.eps, norm.norm_before_gate) if is_same else None

    def _fused_parameters(self) -> tuple[Any, ...] | None:
        conv1d, *scan = attributes(self, "conv1d", "A_log", "D", "dt_bias")
        may_fuse = self.use_mem_eff_path and self.d_ssm == self.d_inner and is_depthwise(conv1d)
        norm = self._fused_norm() if may_fuse else None
        if norm is None:
            return None
        convolution = weight_and_bias(conv1d)
        return *convolution, None, *scan, clamp_of(self.dt_limit), self.ngroups, *norm

    def _mix_in_parts(self, projected: Tensor, mode: CacheMode) -> Tensor:
        dt_limit = clamp_of(self.dt_limit)
        if dt_limit is not None:  # The scan would refuse it after the convolution's state changed.
            self._checker().dt_limit(dt_limit)
        A, dt_bias = self._A(projected), narrowed(self.dt_bias, projected)
        D = narrowed(self.D, projected)
        D = D.view(self.nheads, self.headdim) if self.D_has_hdim else D

        def convolve(xBC: Tensor) -> Tensor:
            return self._convolve(self.conv1d, xBC, mode)

        def scan(x: Tensor, dt: Tensor, B: Tensor, C: Tensor, z: Tensor | None) -> Tensor:
            inputs = x, dt, A, B, C, D, z, dt_bias, True
            return mode.scan(self._recurrence, *inputs, dt_limit=dt_limit)

        norm = self.norm if self.rmsnorm else None
        return mix_in_parts(projected, self._parts, self.ngroups, convolve, scan, norm)
