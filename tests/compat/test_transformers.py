"""The patch itself, the kernels that patched models run on, and their gradients."""

import importlib
import pickle
from functools import partial

import pytest
import torch
from support.layers import assert_near, operators_run
from support.transformers_models import (
    CONFIGS,
    MAMBA1,
    MAMBA2,
    alone,
    backward_operators_of,
    build,
    continued,
    folder_of,
    generated,
    installed,
    logits_of,
    mask_of,
    needs_plain_stock,
    text_of,
    transformers,
    with_gradients,
)
from torch.nn.modules.module import register_module_forward_hook

from ssm_cuda import _testing
from ssm_cuda.compat import patch_transformers
from ssm_cuda.compat._transformers import convolution

pytestmark = [needs_plain_stock, pytest.mark.usefixtures("without_tf32")]
each_family = pytest.mark.parametrize("family", [*MAMBA1, *MAMBA2, "lfm2"])


def scans_of(family):
    return {"selective_scan"} if family in MAMBA1 else {"chunk_scan"} if family in MAMBA2 else set()


def modeling_file(family):
    folder = folder_of(family)
    return importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")


@each_family
def test_logits_and_gradients(family, device):
    model, text = build(family, device).train(), text_of(2, 21, device)

    def trained():
        return with_gradients(model, logits_of(model, text, use_cache=False))

    stock = trained()
    with patch_transformers():
        assert_near(trained(), stock)
        ran = operators_run(trained)
    assert backward_operators_of(family) <= ran


@pytest.mark.parametrize("family", ["mamba", "mamba2", "nemotron_h"])
@pytest.mark.parametrize("child", ["in_proj", "conv1d", "out_proj"])
def test_a_hook_takes_effect_in_training(family, child):
    model, expected, text = build(family).train(), build(family).train(), text_of(2, 9)
    for name, module in model.named_modules():
        if name.endswith(f"mixer.{child}"):
            module.register_forward_hook(lambda module, inputs, y: 2 * y)
            for parameter in module.parameters():
                parameter.detach().div_(2)
    with patch_transformers():
        logits = logits_of(model, text, use_cache=False)
        ran = operators_run(lambda: logits.sum().backward())
    assert_near(logits, logits_of(expected, text, use_cache=False))
    assert (backward_operators_of(family) <= ran) == (child != "conv1d")


@pytest.mark.parametrize("family", ["mamba", "mamba2", "falcon_h1-norm", "nemotron_h"])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("row", ["111111000", "001111111", "001111100", "110011111"])
def test_padded_rows_train_as_in_parts(family, has_bias, row, device):
    """A mixer tries the fused operator only in training mode. The padding's logits count too."""
    model, text = build(family, device), text_of(2, 9, device)
    mask = mask_of("111111111", row, device=device)
    for name, module in model.named_modules():
        if name.endswith(".in_proj"):
            bias = torch.randn(module.out_features, device=device)
            module.bias = torch.nn.Parameter(bias) if has_bias else None

    def trained():
        return with_gradients(model, logits_of(model, text, attention_mask=mask, use_cache=False))

    with patch_transformers():
        in_parts = trained()
        model.train()
        assert_near(trained(), in_parts)
        is_fused = backward_operators_of(family) <= operators_run(trained)
    assert is_fused == (not has_bias and "0" not in row.strip("0"))


@pytest.mark.costly(2)
@pytest.mark.parametrize("family", ["mamba", "mamba2", "falcon_h1-norm", "nemotron_h"])
def test_training_compiles_as_one_graph(family):
    model, text = build(family).train(), text_of(2, 9)

    def trained(call):
        return with_gradients(model, logits_of(call, text, use_cache=False))

    stock = trained(model)
    with patch_transformers():
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        assert_near(trained(compiled), stock)
        assert backward_operators_of(family) <= operators_run(lambda: trained(compiled))


@pytest.mark.parametrize("family", ["mamba", "nemotron_h"])
def test_training_under_autocast(family):
    model, text = build(family).train(), text_of(2, 21)

    def trained():
        with torch.autocast("cpu", torch.bfloat16):
            return with_gradients(model, logits_of(model, text, use_cache=False).float())

    def worst(results):
        return max(
            _testing.relative_error(v.detach(), exact[k].detach()) for k, v in results.items()
        )

    exact = with_gradients(model, logits_of(model, text, use_cache=False))
    stock = worst(trained())
    with patch_transformers():
        assert worst(trained()) < 2 * stock
        assert backward_operators_of(family) <= operators_run(trained)


@pytest.mark.costly(5)
@each_family
def test_generation_runs_on_the_kernels(family, device):
    model, scans = build(family, device), scans_of(family)
    with patch_transformers():
        ran = operators_run(lambda: generated(model, text_of(2, 5, device)))
    assert scans | {"causal_conv1d"} <= ran
    if not ran & {"_mamba_mixer_step", "_mamba2_mixer_step"}:
        assert "causal_conv1d_update" in ran
        assert ("state_update" in ran) == bool(scans)
    assert ("_linear" in ran) == bool(scans)


@each_family
@torch.no_grad()
def test_only_a_few_tokens_run_on_our_linear_kernel(family):
    model, text = build(family), text_of(2, 9)
    stock = model(text).logits
    with patch_transformers():
        assert_near(model(text[:, :2]).logits, stock[:, :2])
        assert ("_linear" in operators_run(lambda: model(text[:, :2]))) == bool(scans_of(family))
        assert "_linear" not in operators_run(lambda: model(text))


@pytest.mark.parametrize("length", [2, 9])
def test_the_projections_still_train(length):
    mixer, x = build("mamba").backbone.layers[0].mixer, torch.randn(1, length, 32)
    stock = torch.autograd.grad(mixer(x).sum(), mixer.in_proj.weight)[0]
    with patch_transformers():
        assert_near(torch.autograd.grad(mixer(x).sum(), mixer.in_proj.weight)[0], stock)


@torch.no_grad()
def test_a_step_runs_hooks_and_leaves_the_modules_alone():
    mixer, x, seen = build("mamba").backbone.layers[0].mixer, torch.randn(1, 1, 32), []
    mixer.in_proj.register_forward_hook(lambda module, inputs, y: seen.append(module) or 2 * y)
    stock = mixer(x)
    with patch_transformers():
        assert_near(mixer(x), stock)
    assert seen == [mixer.in_proj] * 2 and type(mixer.out_proj) is torch.nn.Linear
    with patch_transformers(), register_module_forward_hook(lambda module, *_: seen.append(module)):
        mixer(x)
    assert mixer.out_proj in seen


@torch.no_grad()
def test_a_step_takes_replaced_weights():
    mixer, x = build("mamba").backbone.layers[0].mixer, torch.randn(1, 1, 32)
    mixer.out_proj.weight = torch.nn.Parameter(mixer.out_proj.weight[:5])
    mixer.out_proj.bias = None
    stock = mixer(x)
    with patch_transformers():
        assert_near(mixer(x), stock)


@pytest.mark.parametrize("family", [*MAMBA1, *MAMBA2])
@torch.no_grad()
def test_the_comparison_would_notice_a_scan_that_forgets(family):
    model, text = build(family), text_of(2, 21)
    logits = model(text).logits
    for name, parameter in model.named_parameters():
        parameter += 10 * name.endswith("A_log")
    assert _testing.relative_error(model(text).logits, logits) > 0.01


@pytest.mark.parametrize("family", ["mamba", "zamba", "mamba2", "falcon_h1"])
@pytest.mark.parametrize("rows", [None, ("111111111111", "001110011011")], ids=["full", "padded"])
def test_gradients_reach_through_a_cache(family, rows, device):
    model, text = build(family, device), text_of(2, 12, device)
    mask = None if rows is None else mask_of(*rows, device=device)
    kept = torch.ones_like(text).bool() if mask is None else mask.bool()
    rows = [row[flags] for row, flags in zip(text, kept, strict=True)]
    expected = with_gradients(model, alone(model, rows))
    with patch_transformers():
        logits = continued(model, text, [4, 1, 4, 1, 2], mask)
    assert_near(with_gradients(model, logits[kept]), expected)


def test_compiled_gradients_use_the_states_before_the_call(device):
    torch.compiler.reset()
    model, x = build("mamba2", device), torch.randn(1, 7, 32, device=device)
    mixer, results = model.backbone.layers[0].mixer, []
    with patch_transformers():
        for call in (mixer, torch.compile(mixer, fullgraph=True)):
            cache = transformers.DynamicCache(config=model.config)
            with torch.no_grad():
                mixer(x[:, :4], cache)
            results.append(with_gradients(mixer, call(x[:, 4:], cache)))
            with torch.no_grad():
                results[-1][1] = mixer(x[:, :2], cache)
    assert_near(results[1], results[0])


@pytest.mark.parametrize("family", ["mamba", "bamba"])
def test_a_cache_is_refused_where_checkpointing_would_lose_it(family):
    model, text = build(family).train(), text_of(1, 4)
    model.gradient_checkpointing_enable()
    with patch_transformers():
        with pytest.raises(ValueError, match="would skip the cache"):
            continued(model, text, [2, 2])
        with torch.no_grad():
            try:
                assert_near(continued(model, text, [2, 2]), logits_of(model, text))
            except ValueError as error:  # Some versions checkpoint without gradients too.
                assert "would skip the cache" in str(error)


@pytest.mark.parametrize("family", ["mamba", "jamba", "mamba2", "falcon_h1-norm", "lfm2"])
def test_gradients_under_torch_func(family, device):
    model, text = build(family, device), text_of(2, 7, device)

    def loss(parameters):
        return torch.func.functional_call(model, parameters, text).logits.square().mean()

    parameters = {name: p.detach() for name, p in model.named_parameters()}
    stock = torch.func.grad(loss)(parameters)
    with patch_transformers():
        assert_near(torch.func.grad(loss)(parameters), stock)


@pytest.mark.parametrize("family", ["mamba", "mamba2"])
def test_gradients_of_each_example_and_tangents(family):
    model = build(family)
    rows = torch.randn(3, 1, 3, 32, generator=torch.manual_seed(1))
    masks = mask_of("111", "111", "110")[:, None]

    def loss(row, mask=None):
        logits = model(inputs_embeds=row, attention_mask=mask, use_cache=False).logits
        return logits[:, :2].square().mean()

    def derivatives(*masks):
        with torch.no_grad():
            tangent = torch.func.jvp(loss, (rows[0],), (rows[1],))[1]
        return {"rows": torch.func.vmap(torch.func.grad(loss))(rows, *masks), "tangent": tangent}

    stock = derivatives()
    with patch_transformers():
        assert_near(derivatives(masks), stock)


@pytest.mark.parametrize("family", ["mamba", "mamba2"])
@torch.no_grad()
def test_bfloat16_is_no_worse_than_stock(family, device):
    model, text = build(family, device).bfloat16(), text_of(2, 21, device)
    stock = model(text).logits
    with patch_transformers():
        ours = model(text).logits
        mask = mask_of("1" * 21, "0001110" * 2 + "1" * 7, device=device)
        assert generated(model, text, attention_mask=mask)[1].isfinite().all()
    exact = model.float()(text).logits
    assert ours.dtype == stock.dtype
    assert _testing.relative_error(ours, exact) < 1.5 * _testing.relative_error(stock, exact)


def test_dilated_convolution():
    x, weight = torch.randn(1, 2, 9), torch.randn(2, 3)
    expected = torch.conv1d(x, weight[:, None], padding=4, dilation=2, groups=2)[..., :9]
    assert_near(convolution.causal_conv1d_fn(x, weight, dilation=2), expected)


def test_patches_are_undone_in_any_order():
    model, text = build("mamba2"), text_of(2, 21)
    before = dict(vars(type(model))), dict(vars(modeling_file("mamba2")))
    first, second = patch_transformers(), patch_transformers()
    first.undo()
    first.undo()
    assert operators_run(lambda: model(text)) == {"causal_conv1d", "chunk_scan", "rms_norm"}
    second.undo()
    with pytest.raises(KeyError), patch_transformers():
        raise KeyError
    assert operators_run(lambda: model(text)) == set()
    assert (dict(vars(type(model))), dict(vars(modeling_file("mamba2")))) == before


def test_an_argument_that_is_given_twice_is_refused():
    text = text_of(1, 3)
    with patch_transformers(), pytest.raises(TypeError, match="multiple values"):
        build("mamba")(text, input_ids=text)


def test_each_family_is_found():
    files = [modeling_file(family) for family in installed(*CONFIGS, "liquid_codec")]
    x, weight = torch.randn(1, 2, 9), torch.randn(2, 3)
    with patch_transformers():
        for file in files:
            assert operators_run(partial(file.causal_conv1d_fn, x, weight)) == {"causal_conv1d"}


@pytest.mark.parametrize("family", ["mamba2", "qwen3_next"])
@torch.no_grad()
def test_a_pickled_model_opens_with_and_without_the_patch(family):
    model, text = build(family), text_of(1, 5)
    expected, before = model(text).logits, pickle.dumps(model)
    with patch_transformers():
        during = pickle.dumps(pickle.loads(before))
        assert_near(pickle.loads(during)(text).logits, expected)
    assert b"ssm_cuda" not in during
    assert torch.equal(pickle.loads(during)(text).logits, expected)


def test_other_models_are_not_imported(monkeypatch):
    asked, import_module = [], importlib.import_module
    monkeypatch.setattr(
        importlib,
        "import_module",
        lambda name, *rest: asked.append(name) or import_module(name, *rest),
    )
    patch_transformers().undo()
    assert "transformers.models.mamba.modeling_mamba" in asked
    assert "transformers.models.bert.modeling_bert" not in asked


def test_a_later_version_is_patched(monkeypatch):
    model = build("mamba")
    monkeypatch.setattr("transformers.__version__", "5.99.0.dev0")
    with patch_transformers():
        assert "_selective_scan_forward" in operators_run(lambda: model(text_of(1, 3)))


@pytest.mark.parametrize(
    "stock",
    [
        lambda hidden_states, weight, bias=None, activation=None, dilation=1, stride=1, **rest: 0,
        lambda hidden_states, weight, activation=None, bias=None: 0,
        lambda hidden_states, weight, bias=None, activation="silu": 0,
    ],
    ids=["new", "moved", "default"],
)
def test_other_parameters_are_refused(stock, monkeypatch):
    mamba, lfm2, text = build("mamba"), build("lfm2"), text_of(1, 3)
    monkeypatch.setattr(modeling_file("lfm2"), "causal_conv1d_fn", stock)
    with patch_transformers():
        assert "_selective_scan_forward" in operators_run(lambda: mamba(text))
        with pytest.raises(RuntimeError, match=r"modeling_lfm2\.causal_conv1d_fn takes hidden_"):
            lfm2(text)
    monkeypatch.setattr(modeling_file("zamba2"), "causal_conv1d_fn", stock)
    with pytest.raises(RuntimeError, match=r"does not fit transformers 5.*modeling_zamba2"):
        patch_transformers()
    assert operators_run(lambda: mamba(text)) == set()


def test_a_version_without_the_hooks_is_refused(monkeypatch):
    for family in {folder_of(family) for family in MAMBA1}:
        monkeypatch.delattr(modeling_file(family), "mamba_selective_scan")
    with pytest.raises(RuntimeError, match="no model has mamba_selective_scan"):
        patch_transformers()


def test_a_norm_with_a_new_option_stays_as_it_is(monkeypatch):
    norm = modeling_file("mamba").MambaRMSNorm
    stock = norm.forward
    monkeypatch.setattr(norm, "__init__", lambda self, hidden_size, eps, offset=1: None)
    with patch_transformers():
        assert norm.forward is stock
