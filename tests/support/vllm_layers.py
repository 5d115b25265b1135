"""vLLM's real layers outside its engine, and what they should compute."""

import contextlib
import dataclasses
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from support import vllm_setup  # noqa: F401

# isort: split
from vllm import config, forward_context
from vllm.distributed import parallel_state
from vllm.model_executor.layers.mamba import mamba_mixer2, mamba_utils, short_conv
from vllm.utils.torch_utils import set_default_torch_dtype

HIDDEN, HEADS = 32, 4


@dataclasses.dataclass(frozen=True)
class Settings:
    """`ring` turns replay on, and `block` is the prefix cache's number of tokens."""

    kind: str = "mamba2"
    dtype: torch.dtype = torch.float32
    state_dtype: str = "auto"
    layout: str = "SD"
    width: int = 4
    groups: int = 2
    head_dim: int = 16
    states: int = 16
    activation: str = "silu"
    ranks: int = 1
    drafts: int = 0
    ring: int | None = None
    block: int = 0
    pads_pages: bool = True


def _engine_config(settings):
    engine = config.VllmConfig(device_config=config.DeviceConfig("cpu"))
    engine.cache_config.mamba_ssm_cache_dtype = settings.state_dtype
    engine.compilation_config.custom_ops = ["none"]
    if settings.ring:
        engine.cache_config.use_replayssm = True
        engine.cache_config.replayssm_buffer_len = settings.ring
    if settings.drafts:
        engine.speculative_config = SimpleNamespace(num_speculative_tokens=settings.drafts)
    return engine


def _new_layer(settings, engine, prefix):
    model = SimpleNamespace(dtype=settings.dtype, get_mamba_chunk_size=lambda: 16)
    common = {"model_config": model, "cache_config": engine.cache_config, "prefix": prefix}
    if settings.kind == "short_conv":
        sizes = SimpleNamespace(conv_L_cache=settings.width, conv_bias=settings.ranks == 1)
        return short_conv.ShortConv(sizes, HIDDEN, 0, **common)
    return mamba_mixer2.MambaMixer2(
        HIDDEN, settings.states, settings.width, HEADS * settings.head_dim, True, False,
        settings.groups, HEADS, settings.head_dim, activation=settings.activation, **common,
    )  # fmt: skip


def _randomize(layer):
    """The decays are slow, so that an error in a state shows many tokens later."""
    for name, parameter in layer.named_parameters():
        if name == "A":
            parameter.data.uniform_(-0.5, -0.02)
        elif name == "dt_bias":
            parameter.data.uniform_(-2, 0)
        else:
            parameter.data.normal_(0, parameter.shape[-1] ** -0.5 if parameter.dim() > 1 else 0.5)


def build_layers(settings, device, count, monkeypatch):
    """Builds the layers of one cache group as a model does. Every rank is a copy of this one."""
    ranks = SimpleNamespace(
        world_size=settings.ranks, rank_in_group=0, all_reduce=lambda x: x * settings.ranks
    )
    monkeypatch.setattr(parallel_state, "_TP", ranks)
    monkeypatch.setattr(mamba_utils, "get_conv_state_layout", lambda: settings.layout)
    engine = _engine_config(settings)
    torch.manual_seed(0)
    with (
        config.set_current_vllm_config(engine),
        set_default_torch_dtype(settings.dtype),
        torch.device(device),
    ):
        layers = [_new_layer(settings, engine, f"layers.{index}") for index in range(count)]
        for index, layer in enumerate(layers):
            _randomize(layer)
            layer._plans_replayssm_decode = index == 0
    return layers


@contextlib.contextmanager
def in_step(layer, metadata):
    by_layer = None if metadata is None else {layer.prefix: metadata}
    context = forward_context.ForwardContext({layer.prefix: layer}, by_layer, {})
    with forward_context.override_forward_context(context), torch.inference_mode():
        yield


def call(layer, hidden, metadata):
    """Calls the layer as a model does."""
    with in_step(layer, metadata):
        if isinstance(layer, mamba_mixer2.MambaMixer2):
            return layer(hidden)
        output = torch.empty_like(hidden)
        layer(hidden, output)
        return output


def exact_outputs(layer, hidden, ranks):
    """The layer over a request's whole sequence, in float64, from its weights alone.

    The scan's inputs are rounded as the layer stores them. The norm magnifies that rounding at a
    token whose terms cancel, whichever kernels run.
    """
    weights = {name: each.data.cpu().double() for name, each in layer.named_parameters()}

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def convolution(name, x):
        taps = weights[f"{name}.weight"][:, 0]
        padded = torch.cat([x.new_zeros(taps.shape[1] - 1, x.shape[1]), x])
        return (padded.unfold(0, taps.shape[1], 1) * taps).sum(-1) + weights.get(f"{name}.bias", 0)

    projected = linear("in_proj", hidden.cpu().double()).to(hidden.dtype).double()
    if isinstance(layer, short_conv.ShortConv):
        B, C, x = projected.chunk(3, 1)
        return ranks * linear("out_proj", C * convolution("conv", B * x))

    heads, length = HEADS // ranks, len(hidden)
    dim = heads * layer.head_dim
    z, xBC, dt = projected.tensor_split([dim, -heads], 1)
    xBC = F.silu(convolution("conv1d", xBC)).to(hidden.dtype).double()
    x = xBC[:, :dim].view(length, heads, layer.head_dim)
    B, C = xBC[:, dim:].view(length, 2, -1, layer.ssm_state_size).unbind(1)
    groups = B.shape[1]
    scores = torch.einsum("tgn,sgn->tsg", C, B).repeat_interleave(heads // groups, 2)
    dt = F.softplus(dt + weights["dt_bias"])
    decay = (dt * weights["A"]).cumsum(0)
    is_future = torch.ones(length, length, dtype=torch.bool).triu(1)[..., None]
    scores = scores * (decay[:, None] - decay).masked_fill(is_future, -torch.inf).exp() * dt
    y = torch.einsum("tsh,shp->thp", scores, x) + weights["D"][:, None] * x
    y = (y.flatten(1) * F.silu(z)).view(length, groups, -1)
    y = y * (y.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
    return ranks * linear("out_proj", y.flatten(1) * weights["norm.weight"])
