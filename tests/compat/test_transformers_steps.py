"""The decoding steps that run as one fused operator, and those that must not."""

import importlib

import pytest
import torch
from support.layers import assert_near, operators_run
from support.transformers_models import (
    MAMBA1,
    MAMBA2,
    build,
    cache_name,
    continued,
    logits_of,
    needs_plain_stock,
    text_of,
    transformers,
)

from ssm_cuda import _testing
from ssm_cuda.compat import patch_transformers

pytestmark = [needs_plain_stock, pytest.mark.usefixtures("without_tf32")]
FUSED = ["mamba", *MAMBA2]
STEPS = {"_mamba_mixer_step", "_mamba2_mixer_step"}
PIECES = [3, 1, 1, 2, 1]


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def with_silu(family, device="cpu"):
    model = build(family, device)
    for mixer in mixers_of(model):
        mixer.activation = "silu"
    return model


def mixers_of(model):
    return [module for module in model.modules() if hasattr(module, "A_log")]


def is_fused(model, text, expected, cache=None):
    """Checks the logits of a run in pieces too."""
    logits = []
    ran = operators_run(lambda: logits.append(continued(model, text, PIECES, cache=cache)))
    assert_near(logits[0], expected)
    assert bool(ran & STEPS) != ("state_update" in ran)
    return bool(ran & STEPS)


@pytest.mark.every_case
@pytest.mark.parametrize("family", FUSED)
def test_a_fused_step_gives_the_logits_of_a_full_pass(family, device):
    model, text = with_silu(family, device), text_of(2, 8, device)
    expected = logits_of(model, text)
    with patch_transformers():
        assert is_fused(model, text, expected)


@pytest.mark.parametrize("family", ["mamba", "mamba2", "falcon_h1-norm"])
def test_a_fused_step_leaves_the_cache_as_the_mixer_would(family):
    model, text, held = build(family), text_of(2, 8), []
    for has_gradients in (False, True):
        cache = transformers.DynamicCache(config=model.config)
        with patch_transformers(), torch.set_grad_enabled(has_gradients):
            continued(model, text, PIECES, cache=cache)
        layer = cache.layers[0]
        count = torch.as_tensor(getattr(layer, "cumulative_length_linear", 8)).float()
        held.append(dict(enumerate([layer.conv_states[0], layer.recurrent_states[0], count])))
    assert_near(*held)


@pytest.mark.parametrize(
    "family, name, stays_fused",
    [
        *((family, f"{end}_proj", True) for family in ("mamba", "mamba2") for end in ("in", "out")),
        *(("mamba", name, False) for name in ("conv1d", "x_proj", "dt_proj")),
        *(("mamba2", name, False) for name in ("conv1d", "norm")),
    ],
)
def test_a_hook_runs_once_in_each_call(family, name, stays_fused):
    model, text, calls = build(family), text_of(2, 8), []
    for mixer in mixers_of(model):
        getattr(mixer, name).register_forward_hook(lambda *args: calls.append(0) or args[2] / 2)
    with patch_transformers():
        assert is_fused(model, text, logits_of(model, text)) == stays_fused
    assert len(calls) == 2 * (1 + len(PIECES))


def test_a_norm_that_another_library_has_replaced_is_called():
    model, text = build("mamba2"), text_of(2, 8)
    kind = type(mixers_of(model)[0].norm)
    with patch_transformers(), pytest.MonkeyPatch.context() as library:
        ours = kind.forward
        library.setattr(kind, "forward", lambda *args: ours(*args).tanh())
        assert not is_fused(model, text, logits_of(model, text))


def test_a_norm_with_other_groups_than_the_scan():
    model, text = build("zamba2"), text_of(2, 8)
    for mixer in mixers_of(model):
        mixer.norm.group_size //= 2
    expected = logits_of(model, text)
    with patch_transformers():
        assert is_fused(model, text, expected)


def test_another_library_s_cache_is_not_bypassed():
    class Cache(transformers.DynamicCache):
        pass

    model, text = build("mamba2"), text_of(2, 8)
    with patch_transformers():
        assert not is_fused(model, text, logits_of(model, text), Cache(config=model.config))


def test_a_mixer_with_a_new_option_keeps_its_own_step(monkeypatch):
    file = importlib.import_module("transformers.models.mamba2.modeling_mamba2")
    model, text, stock = build("mamba2"), text_of(2, 8), file.Mamba2Mixer.forward

    def forward(self, hidden_states, cache_params=None, attention_mask=None, cache=None, **rest):
        return self.scale * stock(self, hidden_states, cache or cache_params, attention_mask)

    monkeypatch.setattr(file.Mamba2Mixer, "forward", forward)
    monkeypatch.setattr(file.Mamba2Mixer, "scale", 2, raising=False)
    monkeypatch.setattr(file.Mamba2Mixer, "scan", lambda _: file.mamba2_chunk_scan, raising=False)
    expected = logits_of(model, text)
    with patch_transformers():
        assert not is_fused(model, text, expected)


@pytest.mark.parametrize("family", ["mamba", "mamba2"])
def test_a_cache_with_too_few_rows_is_refused(family, device):
    model = build(family, device)
    with patch_transformers():
        keywords = {cache_name(model): transformers.DynamicCache(config=model.config)}
        model(text_of(2, 3, device), **keywords)
        with pytest.raises(ValueError, match="state"):
            model(text_of(3, 1, device), **keywords)


@pytest.mark.costly(6)
@pytest.mark.parametrize("family", [*MAMBA1, *MAMBA2])
@pytest.mark.parametrize("way", ["cast", "autocast"])
def test_steps_in_bfloat16_are_no_worse_than_the_stock_full_pass(family, way, device):
    model, text = with_silu(family, device).bfloat16().float(), text_of(8, 12, device)
    exact = logits_of(model, text)
    model.to(torch.bfloat16 if way == "cast" else torch.float32)
    with torch.autocast(device, torch.bfloat16, enabled=way == "autocast"):
        stock = logits_of(model, text)
        with patch_transformers():
            ours = continued(model, text, [4] + [1] * 8)
    assert ours.dtype == stock.dtype
    assert _testing.relative_error(ours, exact) < 1.5 * _testing.relative_error(stock, exact)


@pytest.mark.parametrize("family", [*MAMBA1, *MAMBA2])
def test_the_norms_keep_their_types(family):
    norms = {type(m): m for m in build(family).modules() if type(m).__name__.endswith("RMSNorm")}
    types = (torch.float32, torch.bfloat16)
    cases = [(norm, own, given) for norm in norms.values() for own in types for given in types]

    def results():
        return [n.to(own)(torch.ones(n.weight.shape, dtype=given)).dtype for n, own, given in cases]

    stock = results()
    with patch_transformers():
        assert results() == stock
        for norm in norms.values():
            assert operators_run(lambda norm=norm: norm(norm.weight)) == {"rms_norm"}
