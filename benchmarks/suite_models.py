"""Times whole models with random weights: a stack of layers in training, and transformers' own."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import baselines
import torch
from harness import Case, Errors, Trial, dtype_for, dtype_name, errors_of
from results import BOTH, FORWARD, OURS
from torch import Tensor, nn

import ssm_cuda.compat
import ssm_cuda.nn
from ssm_cuda import _testing
from ssm_cuda._testing import Results

WIDTH, LAYERS, VOCABULARY = 768, 24, 50280
CHECKED_LENGTH = 160
# A 16-bit layer rounds after its convolution, its scan, its norm and each of its projections.
ROUNDINGS_IN_A_LAYER = 5
PROMPT_LENGTH = 512  # The stock Mamba-2 code builds tensors of 3 MB a token.
_BASELINE_MODULES = {"Mamba": "modules.mamba_simple", "Mamba2": "modules.mamba2"}


class _Stack(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        for layer in self:
            x = x + layer(x)
        return x


def accumulated_errors(results: Results, exact: Results, stages: int) -> Errors:
    """Each stage adds an independent error, so the bound grows with the root of their number."""
    return errors_of(results, exact, lambda k, v: _testing.bound(k, v) * math.sqrt(stages))


def training_step(model: nn.Module, x: Tensor, grad_y: Tensor) -> Callable[[], Results]:
    """A call that computes the gradients of the input and of every parameter."""
    leaves = [x.detach().requires_grad_(), *model.parameters()]

    def call() -> Results:
        y = model(leaves[0])
        return {"y": y.detach(), "dx": torch.autograd.grad(y, leaves, grad_y)[0]}

    return call


def _training_trials(
    layer: str, width: int, shape: tuple[int, int], layers: int, device: str
) -> Iterator[Trial]:
    factory: dict[str, Any] = {"device": device, "dtype": dtype_for(device)}
    torch.manual_seed(0)
    inputs = torch.randn(2, *shape, width, **factory)  # These are x and the output gradient.
    short = inputs[:, :1, :CHECKED_LENGTH]

    def model_from(module: Any) -> nn.Module:
        stack = _Stack(getattr(module, layer)(width, **factory) for _ in range(layers))
        return stack if layers > 1 else stack[0]

    ours = model_from(ssm_cuda.nn)
    exact = training_step(copy.deepcopy(ours).double(), *short.double())()

    def trial(name: str, model: nn.Module) -> Trial:
        model.load_state_dict(ours.state_dict())
        call, check = training_step(model, *inputs), training_step(model, *short)
        call()  # The baseline's autotuner keeps what is best for the first shape that it sees.
        stages = max(layers, ROUNDINGS_IN_A_LAYER)
        return Trial(name, BOTH, call, lambda: accumulated_errors(check(), exact, stages))

    yield trial(OURS, ours)
    # Without the convolution's package, mamba_ssm has no fused path.
    has_fused_path = device == "cuda" and baselines.causal_conv1d()
    if has_fused_path and (module := baselines.mamba_ssm(_BASELINE_MODULES[layer])):
        yield trial("mamba_ssm", model_from(module))


def training_case(
    name: str, layer: str, width: int, shape: tuple[int, int], layers: int, device: str = "cuda"
) -> Case:
    """`shape` is the batch and the length."""
    model = f"{layers} {layer} layers" if layers > 1 else f"one {layer} layer"
    dtype = dtype_name(dtype_for(device))
    description = f"{model} of width {width}, {dtype}, batch {shape[0]}, length {shape[1]}"
    trials = functools.partial(_training_trials, layer, width, shape, layers, device)
    return Case(name, device, description, trials)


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
    if not (module := baselines.transformers(layer.lower())):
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
        yield training_case(f"train-mamba{number}", layer, WIDTH, (8, 2048), LAYERS)
        model = f"transformers, {LAYERS} {layer} layers of width {WIDTH}, float32"
        for name, start, work in (
            ("prefill", _prefill, f"{PROMPT_LENGTH} tokens"),
            ("decode", _decode, "one token"),
        ):
            trials = functools.partial(_transformers_trials, layer, start)
            yield Case(f"{name}-cpu-mamba{number}", "cpu", f"{model}, {work}", trials)
