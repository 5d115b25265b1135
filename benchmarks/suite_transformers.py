"""Times `generate` of transformers' models with random weights, patched and as they come."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

import baselines
import torch
from harness import Case, Errors, Trial
from results import FORWARD, OURS
from suite_models import LAYERS, VOCABULARY, WIDTH
from torch import Tensor

import ssm_cuda.compat
from ssm_cuda import _testing

PROMPT_LENGTH, NEW_TOKENS, CHECKED_TOKENS = 16, 32, 4
FAMILIES: dict[str, dict[str, Any]] = {
    "Mamba": {"initializer_range": 0.02},  # Its default is five times that of the hybrids.
    "Mamba2": {"num_heads": 24, "n_groups": 1},
    # It has the proportions of Bamba 9B.
    "Bamba": {
        "mamba_n_heads": 24,
        "mamba_d_head": 64,
        "mamba_d_state": 128,
        "attn_layer_indices": [7, 14, 21],
        "num_attention_heads": 12,
        "num_key_value_heads": 3,
        "intermediate_size": 2688,
    },
}


def language_model(module: Any, family: str, device: str) -> Any:
    config = getattr(module, f"{family}Config")(
        vocab_size=VOCABULARY, hidden_size=WIDTH, num_hidden_layers=LAYERS, **FAMILIES[family]
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = getattr(module, f"{family}ForCausalLM")(config).eval().requires_grad_(False)
    # At their full size, random mixers would amplify bfloat16's rounding from layer to layer.
    for name, parameter in model.named_parameters():
        if name.endswith("out_proj.weight"):
            parameter /= LAYERS
    return model.bfloat16()


def generate(model: Any, prompt: Tensor, count: int, **options: Any) -> Any:
    return model.generate(
        prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False, **options
    )


def _trials(family: str, device: str) -> Iterator[Trial]:
    if not (module := baselines.transformers(family.lower())):
        return
    model = language_model(module, family, device)
    prompt = torch.randint(3, VOCABULARY, (1, PROMPT_LENGTH), device=device)
    exact = copy.deepcopy(model).double()

    def error() -> float:
        """Rounding may change a token, so the exact model reads the tokens that were chosen."""
        result = generate(
            model, prompt, CHECKED_TOKENS, output_logits=True, return_dict_in_generate=True
        )
        logits = exact(result.sequences[:, :-1], use_cache=False).logits[:, -CHECKED_TOKENS:]
        return _testing.relative_error(torch.stack(result.logits, 1), logits)

    bound = 2 * error()

    def errors() -> Errors:
        return {"y": (error(), bound)}

    for name in (OURS, "transformers"):
        with ssm_cuda.compat.patch_transformers() if name == OURS else contextlib.nullcontext():
            call = functools.partial(generate, model, prompt, NEW_TOKENS)
            yield Trial(name, FORWARD, call, errors, repeats=NEW_TOKENS)


def cases() -> Iterator[Case]:
    for family in FAMILIES:
        yield Case(
            f"generate-transformers-{family.lower()}",
            "cuda",
            f"transformers, {LAYERS} {family} layers of width {WIDTH}, bfloat16",
            functools.partial(_trials, family, "cuda"),
            by_wall=True,
        )
