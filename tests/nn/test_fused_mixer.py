"""The operators that run all of a Mamba layer after its input projection."""

import contextlib
import copy
import functools

import pytest
import torch
from support import LAYOUTS, each_dtype, poisoned_allocations, seq_idx_of
from support.children import wrapper
from support.layers import (
    BIMAMBAS,
    MAMBAS,
    WIDTH,
    assert_near,
    exact_of_module,
    in_parts,
    make,
    of_module,
    operators_run,
    tokens,
    with_gradients,
)

FUSED = [name for name in MAMBAS if "mlp" not in name]
each_fused = pytest.mark.parametrize("name", FUSED)
each_scan = pytest.mark.parametrize("name", ["mamba", "bimamba", "mamba2"])
each_model = pytest.mark.parametrize("name", ["mamba", "mamba2"])
NO_PACKING = {"seq_idx": None, "cu_seqlens": None}


@pytest.mark.sanitize
@pytest.mark.parametrize("name", [*FUSED, *BIMAMBAS])
@each_dtype
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_results_of_the_parts(name, dtype, layout, device):
    layer = make(name, device).to(dtype)
    projected = layer.in_proj(tokens(2, 72, device).to(dtype)).detach()
    projected = LAYOUTS[layout](projected).requires_grad_()
    leaves = {key: p for key, p in layer.named_parameters() if not key.startswith("in_proj")}
    leaves["projected"] = projected

    def fused():
        y, is_output = layer._fused_mix(projected, None, None, layer.out_proj)
        assert is_output
        return y

    def parts():
        return layer.out_proj(layer._mix_directions(projected, None, NO_PACKING, None)[0])

    with poisoned_allocations():
        results = with_gradients(fused, **leaves)
    assert_near(results, with_gradients(parts, **leaves), dtype)


def fused_and_exact(layer, projected, has_output=True, seq_idx=None):
    """The operator's results and gradients, and those of its plain form in float64."""

    def results(layer, projected, call):
        projected = projected.detach().requires_grad_()
        skipped = ("in_proj",) if has_output else ("in_proj", "out_proj")
        leaves = {k: p for k, p in layer.named_parameters() if not k.startswith(skipped)}
        output = (layer.out_proj.weight, layer.out_proj.bias) if has_output else (None, None)
        args = projected, layer._fused_parameters(), *output, seq_idx, None
        return with_gradients(lambda: call(*args), projected=projected, **leaves)

    def plain(projected, parameters, *others):
        return fused._scan._plain(projected, *parameters, *others)

    fused = layer._fused_scan
    with poisoned_allocations():
        found = results(layer, projected, fused.train)
    return found, results(copy.deepcopy(layer).double(), projected.double(), plain)


def assert_near_exact(found, exact, dtype):
    """A 16-bit layer rounds several times, so its output has the bound of a gradient."""
    if dtype != torch.float32:
        found, exact = ({str(k): v for k, v in each.items()} for each in (found, exact))
    assert_near(found, exact, dtype)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("states", [1, 3, 16, 24, 40])
@pytest.mark.parametrize("name", ["mamba", "bimamba"])
@pytest.mark.parametrize("form", ["plain", "time-contiguous", "packed", "no output"])
def test_mamba_with_and_without_its_checkpoints(dtype, states, name, form, each_plan):
    """More than 16 states, or 32 in float32, are too many to keep the checkpoints of."""
    layer = make(name, each_plan, d_state=states).to(dtype)
    projected = layer.in_proj(tokens(2, 104, each_plan).to(dtype))
    projected = LAYOUTS["swapped" if form == "time-contiguous" else "contiguous"](projected)
    seq_idx = seq_idx_of(104, [5, 32, 70], each_plan).expand(2, -1) if form == "packed" else None
    assert_near_exact(*fused_and_exact(layer, projected, form != "no output", seq_idx), dtype)


@pytest.mark.sanitize
@pytest.mark.parametrize("name", ["mamba2", "mamba2-groups", "mamba2-no-norm"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("has_output", [False, True])
def test_mamba2_with_and_without_its_output_projection(name, dtype, has_output, device):
    layer = make(name, device).to(dtype)
    projected = layer.in_proj(tokens(2, 70, device).to(dtype))
    assert_near_exact(*fused_and_exact(layer, projected, has_output), dtype)


@pytest.mark.sanitize
@pytest.mark.parametrize("name", ["mamba2", "mamba2-groups"])
@pytest.mark.parametrize(("dim", "headdim"), [(12, 3), (1024, 64), (16640, 64)])
def test_the_norm_writes_its_result_again_at_any_width(name, dim, headdim, device):
    """On a GPU these take scalars, a whole block, and two or three fragments of a row."""
    layer = make(name, device, expand=dim / WIDTH, headdim=headdim)
    assert_near(*fused_and_exact(layer, layer.in_proj(tokens(1, 3, device))))


@pytest.mark.parametrize("name", ["mamba", "bimamba", "mamba2", "mamba2-no-norm"])
@pytest.mark.parametrize("has_output", [False, True])
@each_dtype
def test_the_saved_tensors_have_the_shapes_that_a_compiler_expects(name, has_output, dtype):
    layer = make(name, d_state=24).to(dtype)
    parameters = [p.detach() if torch.is_tensor(p) else p for p in layer._fused_parameters()]
    projected = layer.in_proj(tokens(2, 33).to(dtype)).detach()
    args = projected, *parameters, layer.out_proj.weight.detach() if has_output else None
    forward = getattr(torch.ops.ssm_cuda, f"_{name.partition('-')[0]}_mixer_forward").default
    assert torch.library.opcheck(forward, args, test_utils="test_faketensor")


@each_model
def test_a_wrapped_output_projection_follows_the_operator(name):
    layer, x = make(name), tokens(2, 9)
    wrapper(layer, "out_proj")
    assert_near(of_module(layer, x), exact_of_module(layer, x))
    assert f"_{name}_mixer_backward" in operators_run(lambda: of_module(layer, x))


@pytest.mark.sanitize
@each_fused
@pytest.mark.parametrize("slots", ["none", "read", "each token"])
@torch.no_grad()
def test_a_step_gives_the_results_of_the_parts(name, slots, device):
    indices = {
        "none": {},
        "read": {"state_indices": [5, -1]},
        "each token": {"state_indices": [5, 0], "dst_indices": [[1, 2, 3], [-1, 4, 0]]},
    }[slots]
    indices = {key: torch.tensor(value, device=device) for key, value in indices.items()}
    fused, parts = make(name, device), in_parts(name, device)
    x = tokens(2, 3 if "dst_indices" in indices else 1, device)
    pools = [torch.randn_like(pool) for pool in fused.allocate_inference_cache(6, 0)]
    copies = [pool.clone() for pool in pools]
    expected = dict(enumerate(parts.step(x, *copies, **indices)))
    assert_near(dict(enumerate(fused.step(x, *pools, **indices))), expected)
    (ran,) = operators_run(lambda: fused.step(x, *pools, **indices)) - {"_linear"}
    assert ran.endswith("_mixer_step") and all(pool._version == 2 for pool in pools)


@each_model
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda layer: setattr(layer.D, "data", layer.D[:3]), "D must have shape"),
        (lambda layer: layer.A_log.untyped_storage().resize_(0), "A_log must have memory"),
    ],
)
@torch.no_grad()
def test_a_refused_step_leaves_both_states(name, fault, message, device):
    layer = make(name, device)
    states = [state.fill_(1) for state in layer.allocate_inference_cache(2, 0)]
    fault(layer)
    with pytest.raises(ValueError, match=message):
        layer.step(tokens(2, 1, device), *states)
    assert all((state == 1).all() for state in states)


@pytest.mark.sanitize
@each_scan
@pytest.mark.parametrize("resize", [lambda t: t[:-1], lambda t: t[..., :1], lambda t: t[None]])
def test_the_operators_survive_any_one_wrong_shape(name, resize, device):
    layer, ops = make(name, device), torch.ops.ssm_cuda
    parameters = [p.detach() if torch.is_tensor(p) else p for p in layer._fused_parameters()]
    with torch.no_grad():
        projected = layer.in_proj(tokens(2, 5, device))
    args = [projected, *parameters, layer.out_proj.weight.detach(), None, None, None]
    out, *saved = getattr(ops, f"_{name}_mixer_forward")(*args)
    calls = {"forward": args, "backward": [*args, *saved, out, -1]}
    if name not in BIMAMBAS:
        calls["step"] = [*layer.allocate_inference_cache(2, 0), projected, *parameters]
    for suffix, valid in calls.items():
        operator, refused = getattr(ops, f"_{name}_mixer_{suffix}"), 0
        operator(*valid)
        for i in [i for i, value in enumerate(valid) if torch.is_tensor(value)]:
            refused += 1
            with contextlib.suppress(ValueError, RuntimeError):
                operator(*valid[:i], resize(valid[i]), *valid[i + 1 :])
                refused -= 1
        assert refused >= 5


@each_model
@pytest.mark.parametrize("kind", [torch.nn.Linear, torch.nn.Conv1d])
def test_a_forward_that_was_replaced_on_its_class_takes_effect(name, kind, monkeypatch):
    layer, hooked, x = make(name), make(name), tokens(2, 4)
    for module in hooked.modules():
        if type(module) is kind:
            module.register_forward_hook(lambda module, args, y: 2 * y)

    def results(layer):
        with torch.no_grad():
            step = layer.step(x[:, :1], *layer.allocate_inference_cache(2, 0))[0]
            plain = layer(x)
        return dict(enumerate([step, plain, layer(x)]))

    expected, forward = results(hooked), kind.forward
    monkeypatch.setattr(kind, "forward", functools.wraps(forward)(lambda *a: 2 * forward(*a)))
    assert_near(results(layer), expected)


@torch.no_grad()
def test_a_step_follows_the_type_that_a_hooked_projection_gives():
    layer, x = make("mamba2"), tokens(2, 1)
    expected = layer(x)
    layer.in_proj.register_forward_hook(lambda module, args, y: y.double())
    layer.out_proj.register_forward_pre_hook(lambda module, args: args[0].float())
    assert_near(layer.step(x, *layer.allocate_inference_cache(2, 0))[0], expected)


@each_scan
def test_a_gradient_too_large_to_copy_is_out_of_memory(name):
    layer = make(name)
    out_weight = torch.zeros(1, layer.d_inner).expand(2**45, -1)
    parameters = [p.detach() if torch.is_tensor(p) else p for p in layer._fused_parameters()]
    args = [layer.in_proj(tokens(2, 3)).detach(), *parameters]
    forward, backward = (
        getattr(torch.ops.ssm_cuda, f"_{name}_mixer_{each}") for each in ("forward", "backward")
    )
    _, *saved = forward(*args, out_weight[:1])
    grad_out = torch.zeros(()).expand(2, 3, len(out_weight))
    with pytest.raises(RuntimeError, match="CPU out of memory"):
        backward(*args, out_weight, None, None, None, *saved, grad_out, 1)
