"""What Mamba-3's layer has of its own. The other files here test it along with the other layers."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.layers import (
    MAMBA3S,
    SMALL2,
    WIDTH,
    assert_near,
    exact_of_module,
    make,
    of_module,
    tokens,
)
from support.transforms import calls_of, flops_of
from torch.utils._python_dispatch import TorchDispatchMode

from ssm_cuda import nn

each_variant = pytest.mark.parametrize("name", MAMBA3S)
both_variants = pytest.mark.parametrize("name", ["mamba3", "mamba3-mimo"])
OPTIONS = [
    *[(name, {}) for name in MAMBA3S],
    ("mamba3", {"is_outproj_norm": True, "ngroups": 2, "A_activation": "softplus"}),
    ("mamba3", {"d_state": 6, "headdim": 4, "ngroups": 8, "expand": 2, "A_floor": 1.2}),
    ("mamba3-mimo", {"mimo_rank": 1, "A_activation": "softplus", "rope_fraction": 1.0}),
    ("mamba3-mimo", {"mimo_rank": 8, "expand": 1}),
]


@pytest.mark.parametrize(("name", "options"), OPTIONS, ids=str)
def test_outputs_gradients_and_steps(name, options, device):
    layer, x = make(name, device, **options), tokens(2, 70, device)
    exact = exact_of_module(layer, x)
    assert_near(of_module(layer, x), exact)
    with torch.no_grad():
        states = layer.allocate_inference_cache(2, 0)
        pieces = [layer.step(piece, *states)[0] for piece in x.split([1, 67, 1, 1], 1)]
    assert_near(torch.cat(pieces, 1), exact[0])


def test_parameters_are_those_of_checkpoints():
    """Their order is that of mamba_ssm's, by which a saved optimizer knows them."""
    wide, narrow = torch.float32, torch.bfloat16
    layer = nn.Mamba3(2048, is_mimo=True, is_outproj_norm=True, device="meta", dtype=narrow)
    assert [(k, tuple(v.shape), v.dtype) for k, v in layer.state_dict().items()] == [
        ("dt_bias", (64,), wide), ("B_bias", (64, 4, 128), wide), ("C_bias", (64, 4, 128), wide),
        ("mimo_x", (64, 4, 64), wide), ("mimo_z", (64, 4, 64), wide), ("mimo_o", (64, 4, 64), wide),
        ("D", (64,), wide), ("in_proj.weight", (9440, 2048), narrow),
        ("B_norm.weight", (128,), narrow), ("C_norm.weight", (128,), narrow),
        ("norm.weight", (4096,), narrow), ("out_proj.weight", (2048, 4096), narrow),
    ]  # fmt: skip
    siso = nn.Mamba3(2048, device="meta")
    assert (siso.in_proj.out_features, siso.B_bias.shape) == (8672, (64, 1, 128))
    assert not any(name.startswith(("mimo", "norm")) for name in siso.state_dict())


def test_initial_values_are_drawn_in_the_order_of_mamba_ssm():
    torch.manual_seed(0)
    layer = nn.Mamba3(WIDTH, **SMALL2, is_mimo=True, dt_min=0.01, dt_max=0.2, dt_init_floor=0.05)
    torch.manual_seed(0)
    assert torch.equal(layer.in_proj.weight, torch.nn.Linear(WIDTH, 142, False).weight)
    assert_near(F.softplus(layer.dt_bias), (0.01 * 20 ** torch.rand(4)).clamp(min=0.05))
    assert torch.equal(layer.out_proj.weight, torch.nn.Linear(32, WIDTH, False).weight)
    for name, parameter in layer.named_parameters(recurse=False):
        assert (
            name == "dt_bias" or (parameter == (0.25 if name in ("mimo_x", "mimo_o") else 1)).all()
        )
        assert hasattr(parameter, "_no_weight_decay") == (name in ("dt_bias", "D"))


@pytest.mark.every_case
@pytest.mark.parametrize("dtype", [None, torch.float16, torch.float32])
def test_the_cache_keeps_the_phase_and_the_state_in_float32(dtype):
    cache = nn.Mamba3(64).bfloat16().allocate_inference_cache(3, 10, "meta", dtype)
    assert [tuple(s.shape) for s in cache] == [
        (3, 2, 32),
        (3, 2, 64, 128),
        (3, 1, 2, 128),
        (3, 2, 64),
    ]
    assert [s.dtype for s in cache] == [torch.float32] * 2 + [dtype or torch.bfloat16] * 2
    assert all(state.is_meta for state in cache)


@both_variants
@torch.no_grad()
def test_small_steps_add_up_in_the_phase_of_a_bfloat16_layer(name, device):
    """In 16 bits, a phase of 5 would lose each of these steps."""
    layer, x = make(name, device, dt_min=1e-3, dt_max=1e-3), tokens(1, 1, device).expand(-1, 40, -1)
    layer, x = layer.bfloat16(), x.bfloat16()
    states = layer.allocate_inference_cache(1, 0)
    given = [states[0].fill_(5).clone(), None, None, None]
    for token in x.split(1, 1):
        layer.step(token, *states)
    *_, dt, _, _, rate = layer.in_proj(x)[0, 0].float().split(layer._parts)
    expected = 40 * math.pi * rate.tanh() * F.softplus(dt + layer.dt_bias)[:, None]
    assert_near(states[0][0] - 5, expected, torch.bfloat16)
    final = layer(x, initial_state=given, return_final_state=True)[1]
    assert_near(final[0][0] - 5, expected, torch.bfloat16)


@each_variant
@torch.no_grad()
def test_a_step_without_an_axis_of_time(name):
    layer, x = make(name), tokens(2, 3)
    states = layer.allocate_inference_cache(2, 0)
    assert_near(torch.stack([layer.step(u, *states)[0] for u in x.unbind(1)], 1), layer(x))


@both_variants
@torch.no_grad()
def test_rows_move_between_slots_of_all_four_pools(name, device):
    layer, x = make(name, device), tokens(3, 6, device)
    pools = [pool.fill_(0.5) for pool in layer.allocate_inference_cache(5, 0)]
    slots, targets = torch.tensor([[3, -1, 0], [1, -1, 4]], device=device)
    fresh = torch.zeros(3, dtype=torch.bool, device=device)
    layer.step(x[:, :5], *pools, state_indices=slots, has_initial_state=fresh)
    y = layer.step(x[:, 5:], *pools, state_indices=slots, dst_indices=targets)[0]
    assert_near(y[::2], layer(x)[::2, 5:])
    for where, length in ((slots, 5), (targets, 6)):
        expected = layer(x[::2, :length], return_final_state=True)[1]
        assert_near(dict(enumerate(pool[where[::2]] for pool in pools)), dict(enumerate(expected)))
    assert all((pool[2] == 0.5).all() for pool in pools)


class Copies(TorchDispatchMode):
    """Lists torch's operators that make a tensor with at least so many values, other than views."""

    def __init__(self, size):
        super().__init__()
        self.size, self.names = size, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), function.overloadpacket.__name__
        is_new = function.namespace == "aten" and not function.is_view and "view" not in name
        if is_new and torch.is_tensor(result) and result.numel() >= self.size:
            self.names.append(name)
        return result


@both_variants
def test_training_copies_only_to_join_the_gradients_of_the_projection(name):
    layer, x = make(name), tokens(3, 40).requires_grad_()
    grad_y = torch.ones_like(x)
    with Copies(3 * 40) as copies:
        torch.autograd.grad(layer(x), [x, *layer.parameters()], grad_y)
    assert [name for name in copies.names if name != "mm"] == ["cat"]


@both_variants
@torch.no_grad()
def test_a_step_is_five_kernels(name):
    layer, x = make(name), tokens(2, 1)
    states = layer.allocate_inference_cache(2, 0)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        layer.step(x, *states)
    called = [event.name for event in trace.events() if event.cpu_parent is None]
    views = {f"aten::{view}" for view in ("split_with_sizes", "unflatten", "squeeze", "flatten")}
    kernels = [each.removeprefix("ssm_cuda::") for each in called if each not in views]
    assert kernels == ["_linear", "rms_norm", "rms_norm", "mamba3_update", "_linear"]


@both_variants
def test_flops_by_hand(name):
    layer, x = make(name), tokens(2, 9).requires_grad_()
    projections = WIDTH * (layer.in_proj.out_features + 32)
    per_token = 2 * (projections + (1 + 2 * layer.mimo_rank) * 32 * 8)
    assert flops_of(lambda: layer(x).sum().backward()) == 3 * 18 * per_token
    with torch.no_grad():
        assert flops_of(lambda: layer(x)) == 18 * per_token
        cache = layer.allocate_inference_cache(2, 0)
        assert flops_of(lambda: layer.step(x[:, :1], *cache)) == 2 * per_token


@both_variants
def test_the_kernels_serve_torch_func(name):
    layer = make(name).requires_grad_(False)
    of_input = torch.func.vmap(torch.func.grad(lambda x: layer(x[None]).sum()))
    calls = calls_of(lambda: of_input(tokens(3, 9)))
    assert calls["_mamba3_scan_backward"] == 1


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"expand": 0}, "d_model and expand must be positive"),
        ({"headdim": 48}, "headdim must divide the scan's 128"),
        ({"ngroups": 3}, "ngroups must divide the 2 heads"),
        ({"rope_fraction": 0.25}, "rope_fraction must be 0.5 or 1"),
        ({"d_state": 3}, "d_state must be at least 4"),
        ({"d_state": 9, "is_mimo": True}, "d_state must be even"),
        ({"mimo_rank": 9, "is_mimo": True}, "mimo_rank must be from 1 to 8"),
        ({"A_floor": -1}, "A_floor must not be negative"),
        ({"A_activation": "direct"}, 'A_activation must be "heavy_tail" or "softplus"'),
        ({"process_group": object()}, "process_group must be None"),
        ({"context_group": object()}, "context_group must be None"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(ValueError, match=f"^Mamba3: {words}"):
        nn.Mamba3(64, **options)


def test_unknown_options_get_a_warning():
    with pytest.warns(UserWarning, match=r"Mamba3 ignores d_conv, A_activaton$") as caught:
        nn.Mamba3(64, d_conv=4, A_activaton="softplus", process_group=None, n_layer=3, dropout=0.1)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("grad", [False, True])
def test_refusals_leave_the_cache(grad):
    layer, x = make("mamba3", rope_fraction=1, headdim=4).requires_grad_(grad), tokens(2, 3)
    states = [state.fill_(1) for state in layer.allocate_inference_cache(4, 0)]
    phase, state, k, v = states
    slots = torch.tensor([[0, 1, -1], [2, 3, -1]])

    def assert_refused(words, *given, **keywords):
        with pytest.raises((TypeError, ValueError), match=f"^Mamba3: {words}"):
            layer.step(x, *given, **keywords)
        assert all((each == 1).all() for each in states)

    assert_refused("angle_state must be float32 or float64", phase.bfloat16(), state, k, v)
    assert_refused("v_state must have the 4 slots of angle_state", phase, state, k, v[:3])
    assert_refused("the states must be four tensors", phase, state, k, phase)
    assert_refused("only the last token's states", *states, dst_indices=slots)
    assert_refused(
        "only the last token", *states, checkpoint_offsets=slots, checkpoint_indices=slots
    )
    if not grad:
        assert_refused("state_indices", *states, state_indices=torch.tensor([0, 4]))
    with pytest.raises(ValueError, match=r"^Mamba3: the cache must have 4 states, got 2"):
        layer(x, inference_params=nn.InferenceParams(0, 2, key_value_memory_dict={0: states[:2]}))
    with pytest.raises(TypeError, match=r"^Mamba3: pass the cache's type as dtype="):
        layer.allocate_inference_cache(2, 0, torch.float16)
    layer.context_group = object()
    assert_refused("context_group must be None", *states)
    with pytest.raises(ValueError, match=r"^Mamba3: context_group must be None"):
        layer(x)
