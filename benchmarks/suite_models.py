"""Whole models of the 130M size, with random weights: a training stack, and transformers' own."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import peers
import torch
from harness import BOTH, FORWARD, OURS, Case, Trial
from torch import Tensor, nn

import ssm_cuda.compat
import ssm_cuda.nn
from ssm_cuda import _testing

WIDTH, LAYERS, VOCABULARY = 768, 24, 50280
BATCH, LENGTH, CHECKED_LENGTH = 8, 2048, 160
PROMPT_LENGTH = 512  # The stock Mamba-2 code builds tensors of 3 MB a token.
_PEER_MODULES = {"Mamba": "modules.mamba_simple", "Mamba2": "modules.mamba2"}

Errors = dict[str, tuple[float, float]]


def _errors(results: dict[str, Tensor], exact: dict[str, Tensor]) -> Errors:
    """Each layer adds an independent error."""
    return {
        k: (_testing.relative_error(v, exact[k]), _testing.bound(k, v) * math.sqrt(LAYERS))
        for k, v in results.items()
    }


def _train(stack: nn.ModuleList, x: Tensor, incoming: Tensor) -> dict[str, Tensor]:
    y = x = x.detach().requires_grad_()
    for layer in stack:
        y = y + layer(y)
    gradients = torch.autograd.grad(y, [x, *stack.parameters()], incoming)
    return {"y": y.detach(), "dx": gradients[0]}


def _training_trials(layer: str) -> Iterator[Trial]:
    place: dict[str, Any] = {"device": "cuda", "dtype": torch.bfloat16}
    torch.manual_seed(0)
    inputs = torch.randn(2, BATCH, LENGTH, WIDTH, **place)
    short = inputs[:, :1, :CHECKED_LENGTH]

    def stack_from(module: Any) -> nn.ModuleList:
        return nn.ModuleList(getattr(module, layer)(WIDTH, **place) for _ in range(LAYERS))

    ours = stack_from(ssm_cuda.nn)
    exact = _train(copy.deepcopy(ours).double(), *short.double())

    def trial(name: str, stack: nn.ModuleList) -> Trial:
        stack.load_state_dict(ours.state_dict())
        call = functools.partial(_train, stack, *inputs)
        call()  # The peer's autotuner keeps what is best for the first shape that it sees.
        return Trial(name, BOTH, call, lambda: _errors(_train(stack, *short), exact))

    yield trial(OURS, ours)
    # Without the convolution's package, mamba_ssm has no fused path.
    if peers.causal_conv1d() and (module := peers.mamba_ssm(_PEER_MODULES[layer])):
        yield trial("mamba_ssm", stack_from(module))


def _language_model(module: Any, layer: str) -> Any:
    heads = {"num_heads": 24, "n_groups": 1} if layer == "Mamba2" else {}
    config = getattr(module, f"{layer}Config")(
        vocab_size=VOCABULARY, hidden_size=WIDTH, num_hidden_layers=LAYERS, **heads
    )
    torch.manual_seed(0)
    return getattr(module, f"{layer}ForCausalLM")(config).eval().requires_grad_(False)


def _prefill(model: Any, text: Tensor) -> Callable[[], Tensor]:
    return lambda: model(text, use_cache=True, logits_to_keep=1).logits


def _decode(model: Any, text: Tensor) -> Callable[[], Tensor]:
    cache = model(text[:, :16], use_cache=True).cache_params
    return lambda: model(text[:, 16:17], cache_params=cache, use_cache=True).logits


def _transformers_trials(layer: str, start: Callable[..., Callable[[], Tensor]]) -> Iterator[Trial]:
    if not (module := peers.transformers(layer.lower())):
        return
    model, text = _language_model(module, layer), torch.randint(VOCABULARY, (1, PROMPT_LENGTH))
    exact = start(copy.deepcopy(model).double(), text)()

    def error() -> float:
        return _testing.relative_error(start(model, text)(), exact)

    # Random weights amplify rounding from layer to layer. The stock code shows by how much.
    bound = 2 * error()

    for name in (OURS, "transformers"):
        with ssm_cuda.compat.patch_transformers() if name == OURS else contextlib.nullcontext():
            yield Trial(name, FORWARD, start(model, text), lambda: {"y": (error(), bound)})


def cases() -> Iterator[Case]:
    for number, layer in enumerate(("Mamba", "Mamba2"), 1):
        words = f"{LAYERS} {layer} layers of width {WIDTH}"
        yield Case(
            f"train-mamba{number}", "cuda", f"{words}, bfloat16, batch {BATCH}, length {LENGTH}",
            None, functools.partial(_training_trials, layer), {BOTH: 1.4},
        )  # fmt: skip
        for name, start, work, target in (
            ("prefill", _prefill, f"{PROMPT_LENGTH} tokens", 2.5),
            ("decode", _decode, "one token", 1.3),
        ):
            yield Case(
                f"{name}-cpu-mamba{number}", "cpu", f"transformers, {words}, float32, {work}", None,
                functools.partial(_transformers_trials, layer, start), {FORWARD: target},
            )  # fmt: skip
