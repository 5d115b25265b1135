"""The language model, with mamba_ssm's arguments, parameter names and initialisation."""

import inspect
import os
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from typing_extensions import Self

from .._core.checks import Checker
from .._core.dtypes import INTEGERS
from ._attention import MHA
from ._block import Block
from ._cache import InferenceParams
from ._checkpoint_writer import write_checkpoint
from ._checkpoints import Checkpoint, load_weights
from ._config import MambaConfig, check_config
from ._generation import GenerationMixin
from ._initialization import keep_initialization, reset_children
from ._mamba import Mamba
from ._mamba2 import Mamba2
from ._mamba3 import Mamba3
from ._mlp import GatedMLP, round_up
from ._model_initialization import Initializer, LikeEmbedding, SkipDraws
from ._plain import call_linear
from ._residual_norm import ResidualRMSNorm, add_and_norm

_SSM_LAYERS: dict[str, type[nn.Module]] = {"Mamba1": Mamba, "Mamba2": Mamba2, "Mamba3": Mamba3}


def _norm_class(rms_norm: bool, eps: float, factory: dict[str, Any]) -> Callable[..., nn.Module]:
    return partial(ResidualRMSNorm if rms_norm else nn.LayerNorm, eps=eps, **factory)


def create_block(
    d_model: int,
    d_intermediate: int,
    ssm_cfg: Mapping[str, Any] | None = None,
    attn_layer_idx: Collection[int] | None = None,
    attn_cfg: Mapping[str, Any] | None = None,
    norm_epsilon: float = 1e-5,
    rms_norm: bool = False,
    residual_in_fp32: bool = False,
    fused_add_norm: bool = False,
    layer_idx: int | None = None,
    device: Any = None,
    dtype: torch.dtype | None = None,
) -> Block:
    """Builds block number `layer_idx` of a model. `MambaConfig` describes the arguments."""
    factory = {"device": device, "dtype": dtype}
    mixer: type[nn.Module]
    if attn_layer_idx is not None and layer_idx in attn_layer_idx:
        mixer, options = MHA, dict(attn_cfg or {})
    else:
        options = dict(ssm_cfg or {})
        name = options.pop("layer", "Mamba1")
        if name not in _SSM_LAYERS:
            raise ValueError(f'ssm_cfg: layer must be "Mamba1", "Mamba2" or "Mamba3", got {name!r}')
        mixer = _SSM_LAYERS[name]
    mlp: Callable[..., nn.Module] = nn.Identity
    if d_intermediate != 0:
        mlp = partial(GatedMLP, hidden_features=d_intermediate, **factory)
    block = Block(
        d_model,
        mixer_cls=partial(mixer, layer_idx=layer_idx, **options, **factory),
        mlp_cls=mlp,
        norm_cls=_norm_class(rms_norm, norm_epsilon, factory),
        fused_add_norm=fused_add_norm,
        residual_in_fp32=residual_in_fp32,
    )
    block.layer_idx = layer_idx  # type: ignore[assignment]
    return block


class MixerModel(nn.Module):
    """An embedding, a stack of blocks and a last norm: a language model without its output layer.

    `MambaConfig` and `MambaLMHeadModel` describe the arguments. `norm_epsilon` is the norms' `eps`.
    """

    def __init__(
        self,
        d_model: int,
        n_layer: int,
        d_intermediate: int,
        vocab_size: int,
        ssm_cfg: Mapping[str, Any] | None = None,
        attn_layer_idx: Collection[int] | None = None,
        attn_cfg: Mapping[str, Any] | None = None,
        norm_epsilon: float = 1e-5,
        rms_norm: bool = False,
        initializer_cfg: Mapping[str, Any] | None = None,
        fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.fused_add_norm = fused_add_norm
        self.residual_in_fp32 = residual_in_fp32
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.embedding = nn.Embedding(vocab_size, d_model, **factory)
        new_block = partial(
            create_block, d_model, d_intermediate, ssm_cfg, attn_layer_idx, attn_cfg, norm_epsilon,
            rms_norm, residual_in_fp32, fused_add_norm, **factory,
        )  # fmt: skip
        self.layers: Any = nn.ModuleList(new_block(layer_idx=index) for index in range(n_layer))
        self.norm_f = _norm_class(rms_norm, norm_epsilon, factory)(d_model)
        self._initializer = Initializer.of(
            initializer_cfg, n_layer=n_layer, n_residuals_per_layer=2 if d_intermediate else 1
        )
        self._initializer.apply_to(self)

    def reset_parameters(self) -> None:
        """Draws every parameter again, with the values that a new model gets from the same seed."""
        reset_children(self)
        self._initializer.apply_to(self)

    def forward(
        self,
        input_ids: Tensor,
        inference_params: InferenceParams | None = None,
        **mixer_kwargs: Any,
    ) -> Tensor:
        """Maps `(batch, length)` tokens to `(batch, length, d_model)`."""
        x, residual = self.embedding(input_ids), None
        for layer in self.layers:
            x, residual = layer(x, residual, inference_params=inference_params, **mixer_kwargs)
        return add_and_norm(self.norm_f, x, residual, self.fused_add_norm, False)[0]

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> dict[int, Any]:
        """Returns each layer's cache by its index, as `key_value_memory_dict` holds them."""
        return {
            index: layer.allocate_inference_cache(batch_size, max_seqlen, dtype=dtype, **kwargs)
            for index, layer in enumerate(self.layers)
        }


class CausalLMOutput(NamedTuple):
    logits: Tensor


def _last_tokens(x: Tensor, count: int, attention_mask: Tensor | None) -> Tensor:
    if attention_mask is None:
        return x[:, -count:]
    padding_first = (attention_mask != 0).to(torch.uint8).argsort(dim=1, stable=True)
    return x.take_along_dim(padding_first[:, -count:, None], 1)


def _tie_again(model: "MambaLMHeadModel", incompatible_keys: Any) -> None:
    """Loading with `assign=True` makes two parameters of one tensor.

    A subclass may have wrapped, replaced or removed either module.
    """
    parameters = dict(model.named_parameters())
    head, embedding = parameters.get("lm_head.weight"), parameters.get("backbone.embedding.weight")
    if type(head) is not nn.Parameter or type(embedding) is not nn.Parameter or head.is_meta:
        return
    if head.device == embedding.device and head.is_set_to(embedding):
        model.tie_weights()


class MambaLMHeadModel(nn.Module, GenerationMixin):
    """A language model of Mamba layers, and optionally of attention and MLP layers.

    It has a `MixerModel` as its `backbone`, and a linear `lm_head`.

    Args:
        config: A `MambaConfig`.
        initializer_cfg: It may have `initializer_range`, the standard deviation of the initial
            embeddings (0.02), and `rescale_prenorm_residual`, which scales each layer's initial
            output by `1 / sqrt(n_layer)` (true).
    """

    def __init__(
        self,
        config: MambaConfig,
        initializer_cfg: Mapping[str, Any] | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_config(config)
        self.config = config
        vocab_size = round_up(config.vocab_size, config.pad_vocab_size_multiple)
        self.backbone = MixerModel(
            d_model=config.d_model,
            n_layer=config.n_layer,
            d_intermediate=config.d_intermediate,
            vocab_size=vocab_size,
            ssm_cfg=config.ssm_cfg,
            attn_layer_idx=config.attn_layer_idx,
            attn_cfg=config.attn_cfg,
            rms_norm=config.rms_norm,
            initializer_cfg=initializer_cfg,
            fused_add_norm=config.fused_add_norm,
            residual_in_fp32=config.residual_in_fp32,
            device=device,
            dtype=dtype,
        )
        self.lm_head = nn.Linear(config.d_model, vocab_size, False, device, dtype)
        self._initializer = Initializer.of(initializer_cfg, n_layer=config.n_layer)
        self._initialize()
        self.register_load_state_dict_post_hook(_tie_again)

    def _initialize(self) -> None:
        """mamba_ssm initialises the backbone a second time, so a seed's weights depend on that."""
        self._initializer.apply_to(self)
        self.tie_weights()
        if self.config.tie_embeddings and type(self.lm_head) is nn.Linear:
            keep_initialization(self.lm_head, LikeEmbedding(self._initializer.initializer_range))

    def reset_parameters(self) -> None:
        """Draws every parameter again, with the values that a new model gets from the same seed."""
        vars(self.lm_head).pop("reset_parameters", None)  # A tied one would draw twice.
        reset_children(self)
        self._initialize()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keeps the tie when a move makes new parameters, as `to_empty` from meta does."""
        first_names: dict[int, str] = {}
        named = self.named_parameters(remove_duplicate=False)
        sources = {name: first_names.setdefault(id(parameter), name) for name, parameter in named}
        super()._apply(fn, recurse)
        for name, source in sources.items():
            if name != source:
                path, _, attribute = name.rpartition(".")
                setattr(self.get_submodule(path), attribute, self.get_parameter(source))
        return self

    def tie_weights(self) -> None:
        """Makes the output layer share the embedding's weight, if the config says so."""
        if self.config.tie_embeddings:
            self.lm_head.weight = self.backbone.embedding.weight

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        inference_params: InferenceParams | None = None,
        num_last_tokens: int = 0,
        **mixer_kwargs: Any,
    ) -> CausalLMOutput:
        """Returns a named tuple with the `logits` `(batch, length, padded vocabulary)`.

        Args:
            input_ids: `(batch, length)` tokens.
            position_ids: It is not used.
            inference_params: The cache to continue from and to update.
            num_last_tokens: If positive, only so many of the last tokens get logits. Padding after
                them does not count.
            mixer_kwargs: They go to every mixer: `attention_mask`, `seq_idx` or `cu_seqlens`.
        """
        check = Checker(type(self).__name__)
        check.required(input_ids=input_ids)
        check.dtype("input_ids", input_ids.dtype, INTEGERS)
        check.rank("input_ids", input_ids, "(batch, length)", 2)
        x = self.backbone(input_ids, inference_params=inference_params, **mixer_kwargs)
        if num_last_tokens > 0:
            x = _last_tokens(x, num_last_tokens, mixer_kwargs.get("attention_mask"))
        return CausalLMOutput(call_linear(self.lm_head, x))

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> dict[int, Any]:
        """Returns the backbone's cache."""
        return self.backbone.allocate_inference_cache(batch_size, max_seqlen, dtype=dtype, **kwargs)

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name: str | os.PathLike[str],
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        revision: str | None = None,
        **kwargs: Any,
    ) -> Self:
        """Loads a checkpoint from a folder, or else from the Hugging Face Hub.

        Args:
            pretrained_model_name: It has config.json, and pytorch_model.bin or model.safetensors.
            device, dtype: Those of the model, whatever the file has.
            revision: A branch, tag or commit on the Hub.
            kwargs: They go to the constructor.

        Raises:
            OSError: A file is missing, or cannot be read.
            ValueError: A file is damaged, or the weights do not match the configuration.
        """
        checkpoint = Checkpoint(pretrained_model_name, revision)
        config = checkpoint.read_mamba_config()
        # A mistake in the call must not be blamed on the file.
        inspect.signature(cls).bind(config, device=device, dtype=dtype, **kwargs)
        torch.empty(0, device=device, dtype=dtype)
        try:
            with SkipDraws():
                model = cls(config, device=device, dtype=dtype, **kwargs)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{checkpoint.config_file} describes no model: {error}") from error
        load_weights(model, *checkpoint.read_weights())
        return model

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """Writes config.json and pytorch_model.bin, which mamba_ssm also loads.

        It makes the folder if need be. If it fails, a checkpoint that was there stays whole.
        """
        write_checkpoint(Path(save_directory).expanduser(), self.config, self.state_dict())
