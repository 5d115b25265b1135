"""Times training steps: a layer's work outside its matrix products, and models end to end."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import baselines
import torch
import torch.nn.functional as F
from harness import Case, Errors, Trial, dtype_name
from results import BOTH, OURS
from suite_chunk_scan import packed_labels
from suite_models import (
    CHECKED_LENGTH,
    LAYERS,
    ROUNDINGS_IN_A_LAYER,
    VOCABULARY,
    WIDTH,
    accumulated_errors,
    training_case,
)
from torch import Tensor, nn
from vision_models import VimStack, VMambaBlock

import ssm_cuda.compat
import ssm_cuda.nn
from ssm_cuda._testing import Results


class _PackedLanguageModel(nn.Module):
    """Maps tokens to the loss of each next token."""

    def __init__(self, width: int, layers: int, vocabulary: int) -> None:
        super().__init__()
        config = ssm_cuda.nn.MambaConfig(width, 0, layers, vocabulary, {"layer": "Mamba2"})
        self.model = ssm_cuda.nn.MambaLMHeadModel(config)

    def forward(self, text: Tensor, seq_idx: Tensor) -> Tensor:
        logits = self.model(text, seq_idx=seq_idx).logits
        return F.cross_entropy(logits.flatten(0, 1), text.roll(-1, 1).flatten(), reduction="none")


class _NemotronLayer(nn.Module):
    """transformers' backbone with one Mamba-2 layer, in the proportions of Nemotron-H 8B."""

    def __init__(self, width: int) -> None:
        super().__init__()
        module: Any = baselines.transformers("nemotron_h")
        config = module.NemotronHConfig(
            vocab_size=8, hidden_size=width, layers_block_type=["mamba"],
            mamba_num_heads=width // 32, mamba_head_dim=64, n_groups=max(width // 512, 1),
        )  # fmt: skip
        self.model = module.NemotronHModel(config)
        self.model.get_input_embeddings().requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.model(inputs_embeds=x, use_cache=False).last_hidden_state
        return y


class Workload(NamedTuple):
    description: str
    model: Callable[[], nn.Module]
    inputs: Callable[[], list[Tensor]]  # The first two axes of each are the batch and a length.
    layers: int
    is_of_transformers: bool = False


def _vim(width: int, layers: int, batch: int, length: int) -> Workload:
    return Workload(
        f"{layers} BiMamba blocks of width {width}, batch {batch}, length {length}",
        lambda: VimStack(width, layers),
        lambda: [torch.randn(batch, length, width)],
        layers,
    )


def _vmamba(width: int, batch: int, side: int) -> Workload:
    return Workload(
        f"one VMamba block of width {width}, batch {batch}, {side} x {side} patches",
        lambda: VMambaBlock(width),
        lambda: [torch.randn(batch, side, side, width)],
        layers=1,
    )


def _packed_mamba2(width: int, layers: int, vocabulary: int, batch: int, length: int) -> Workload:
    return Workload(
        f"a language model of {layers} Mamba2 layers of width {width}, batch {batch}, "
        f"length {length}, packed",
        lambda: _PackedLanguageModel(width, layers, vocabulary),
        lambda: [torch.randint(vocabulary, (batch, length)), packed_labels(batch, length)],
        layers,
    )


def _nemotron_h(width: int, batch: int, length: int) -> Workload:
    return Workload(
        f"one patched Nemotron-H layer of width {width}, batch {batch}, length {length}",
        lambda: _NemotronLayer(width),
        lambda: [torch.randn(batch, length, width)],
        layers=1,
        is_of_transformers=True,
    )


# Each has a size for a GPU, and a small one for the CPU.
WORKLOADS = {
    "vim": {"cuda": _vim(192, 24, 128, 197), "cpu": _vim(192, 2, 2, 197)},
    "vmamba": {"cuda": _vmamba(96, 128, 56), "cpu": _vmamba(96, 2, 14)},
    "packed-mamba2": {
        "cuda": _packed_mamba2(WIDTH, LAYERS, VOCABULARY, 8, 2048),
        "cpu": _packed_mamba2(64, 2, 256, 1, 2048),
    },
    "nemotron-h": {"cuda": _nemotron_h(4096, 1, 8192), "cpu": _nemotron_h(128, 1, 512)},
}


def step(model: nn.Module, inputs: list[Tensor], dtype: torch.dtype) -> Callable[[], Results]:
    """A call of both passes, under autocast if `dtype` is bfloat16.

    It computes every gradient, and returns that of the input, or else of the embeddings.
    """
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    leaves = [each for each in (*inputs, *model.parameters()) if each.requires_grad]
    device = inputs[0].device

    @functools.cache
    def output_gradient(shape: torch.Size, own_dtype: torch.dtype) -> Tensor:
        values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        return values.to(device, own_dtype)

    def call() -> Results:
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            y = model(*inputs)
        gradients = torch.autograd.grad(y, leaves, output_gradient(y.shape, y.dtype))
        return {"y": y.detach(), "dx": gradients[0]}

    return call


def _trials(workload: Workload, device: str, dtype: torch.dtype) -> Iterator[Trial]:
    if workload.is_of_transformers and not baselines.transformers("nemotron_h"):
        return
    torch.manual_seed(0)
    model = workload.model().to(device).train()
    inputs = [x.to(device) for x in workload.inputs()]
    short = [x[:1, :CHECKED_LENGTH] for x in inputs]
    wide = [x.double() if x.is_floating_point() else x for x in short]
    patch = ssm_cuda.compat.patch_transformers
    with patch() if workload.is_of_transformers else contextlib.nullcontext():
        exact = step(copy.deepcopy(model).double(), wide, torch.float64)()

        def errors() -> Errors:
            with torch.backends.cudnn.flags(enabled=False):  # It would round float32 to TF32.
                results = step(model, short, dtype)()
            # Under autocast a result may be float32, but it has the error of the narrower type.
            results = {name: result.to(dtype) for name, result in results.items()}
            return accumulated_errors(results, exact, max(workload.layers, ROUNDINGS_IN_A_LAYER))

        call = step(model, inputs, dtype)
        call()  # The first call draws the output's gradient.
        yield Trial(OURS, BOTH, call, errors)


def _outside_products(layer: str, width: int, shape: tuple[int, int], device: str) -> Case:
    name = f"train{'-cpu' * (device == 'cpu')}-mixing-{layer.lower()}-{width}"
    case = training_case(name, layer, width, shape, layers=1, device=device)
    description = f"{case.description}, without its matrix products"
    return dataclasses.replace(case, description=description, without_products=True)


def cases() -> Iterator[Case]:
    yield _outside_products("Mamba", WIDTH, (8, 2048), "cuda")
    yield _outside_products("Mamba2", WIDTH, (8, 2048), "cuda")
    yield _outside_products("Mamba2", 2560, (4, 4096), "cuda")
    for layer in ("Mamba", "Mamba2"):
        yield _outside_products(layer, 256, (1, 1024), "cpu")
    for name, sizes in WORKLOADS.items():
        for device, workload in sizes.items():
            for dtype in (torch.float32, torch.bfloat16):
                precision = dtype_name(dtype) + " autocast" * (dtype == torch.bfloat16)
                yield Case(
                    f"train{'-cpu' * (device == 'cpu')}-{name}-{dtype_name(dtype)}",
                    device,
                    f"{workload.description}, {precision}",
                    functools.partial(_trials, workload, device, dtype),
                    by_wall=True,
                )
