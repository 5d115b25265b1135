"""Times decoding on a GPU: a layer's step inside a CUDA graph, and `generate` for each token."""

import copy
import functools
from collections.abc import Iterator

import suite_models
import torch
from harness import Case, Errors, Trial
from results import FORWARD, OURS
from torch import Tensor

from ssm_cuda.nn import MambaConfig, MambaLMHeadModel
from ssm_cuda.nn._rings import RING_ENTRIES, DeferringParams

# Each has the layer, the width and the number of layers.
MODELS = {
    "Mamba 130M": ("Mamba1", 768, 24),
    "Mamba-2 130M": ("Mamba2", 768, 24),
    "Mamba-2 2.7B": ("Mamba2", 2560, 64),
}
GRAPH_WEIGHT_BYTES = 2**28  # The layers of a graph have about so many, and no cache holds them.
PROMPT_LENGTH, NEW_TOKENS, CHECKED_TOKENS = 100, 500, 4


def _model(name: str, layers: int | None = None) -> MambaLMHeadModel:
    layer, width, all_layers = MODELS[name]
    config = MambaConfig(
        d_model=width,
        n_layer=layers or all_layers,
        vocab_size=suite_models.VOCABULARY,
        ssm_cfg={"layer": layer},
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        return MambaLMHeadModel(config, dtype=torch.bfloat16).requires_grad_(False)


@torch.no_grad()
def _layer_trials(name: str, batch: int) -> Iterator[Trial]:
    """The layers have the cache that `generate` gives them, and all get the same input."""
    width = MODELS[name][1]
    model = _model(name, GRAPH_WEIGHT_BYTES // (12 * width**2))
    layers = [block.mixer for block in model.backbone.layers]
    states = model.allocate_inference_cache(batch, 0)
    params = DeferringParams(0, batch, seqlen_offset=1, key_value_memory_dict=states)
    x = torch.randn(batch, 1, width, device="cuda", dtype=torch.bfloat16)

    def step() -> Tensor:
        outputs = [layer(x, inference_params=params) for layer in layers]
        params.advance_rings()
        return outputs[0]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = step()

    def replays() -> None:
        for _ in range(RING_ENTRIES):
            graph.replay()

    def errors() -> Errors:
        replays()
        exact = copy.deepcopy(layers[0]).double()(x.double().expand(-1, 1 + RING_ENTRIES, -1))
        return suite_models.accumulated_errors(
            {"y": y}, {"y": exact[:, -1:]}, suite_models.ROUNDINGS_IN_A_LAYER
        )

    yield Trial(OURS, FORWARD, replays, errors, repeats=RING_ENTRIES * len(layers))


def _generate_trials(name: str, batch: int, top_k: int) -> Iterator[Trial]:
    model = _model(name)
    prompt = torch.randint(suite_models.VOCABULARY, (batch, PROMPT_LENGTH), device="cuda")

    def errors() -> Errors:
        result = model.generate(
            prompt[:, :4], 4 + CHECKED_TOKENS, return_dict_in_generate=True, output_scores=True
        )
        logits = copy.deepcopy(model).double()(result.sequences[:1, :-1]).logits[:, 3:]
        stages = suite_models.ROUNDINGS_IN_A_LAYER * model.config.n_layer
        found = torch.stack(result.scores, 1)[:1]
        return suite_models.accumulated_errors({"y": found}, {"y": logits}, stages)

    def generate() -> Tensor:
        return model.generate(prompt, PROMPT_LENGTH + NEW_TOKENS, top_k, top_p=0.9)

    yield Trial(OURS, FORWARD, generate, errors, repeats=NEW_TOKENS)


def _short(name: str) -> str:
    return name.lower().replace("-", "").replace(" ", "-")


def cases() -> Iterator[Case]:
    for name, batches in zip(MODELS, [(1,), (1, 8), (1, 16, 64, 256)], strict=True):
        for batch in batches:
            description = f"a layer of {name}, batch {batch}"
            trials = functools.partial(_layer_trials, name, batch)
            yield Case(f"graph-{_short(name)}-{batch}", "cuda", description, trials, by_wall=True)
    runs = [*((name, 1, 1) for name in MODELS), ("Mamba-2 130M", 1, 50), ("Mamba-2 130M", 64, 1)]
    for name, batch, top_k in runs:
        yield Case(
            f"generate-{_short(name)}-{batch}-top{top_k}",
            "cuda",
            f"{name}, batch {batch}, " + ("greedy" if top_k == 1 else f"top_k={top_k}, top_p=0.9"),
            functools.partial(_generate_trials, name, batch, top_k),
            by_wall=True,
        )
