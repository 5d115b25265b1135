"""The layers: their maths, parameters, packing and caches."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.layers import (
    LAYERS,
    MAIN_MIXERS,
    MAMBAS,
    MIXERS,
    WIDTH,
    assert_near,
    by_hand,
    exact_of_module,
    make,
    of_module,
    operators_run,
    tokens,
)

import ssm_cuda
from ssm_cuda import nn

each_mamba = pytest.mark.parametrize("name", MAMBAS)
each_mixer = pytest.mark.parametrize("name", MIXERS)
each_layer = pytest.mark.parametrize("name", LAYERS)
main_mixers = pytest.mark.parametrize("name", MAIN_MIXERS)


def saving_memory(name, saves):
    return {"use_mem_eff_path" if name.startswith("mamba2") else "use_fast_path": saves}


@each_mamba
@pytest.mark.parametrize("saves", [True, False])
def test_outputs_and_gradients(name, saves, device):
    layer, x = make(name, device, **saving_memory(name, saves)), tokens(2, 70, device)
    assert_near(of_module(layer, x), exact_of_module(layer, x))


@main_mixers
@pytest.mark.parametrize("autocast", [True, False])
def test_bfloat16(name, autocast, device):
    """Several operators round in turn, so the yardstick is the error of the plain maths."""
    layer, x = make(name, device).bfloat16(), tokens(2, 70, device).bfloat16()
    exact = exact_of_module(layer, x)
    plain = of_module(layer, x, by_hand)
    if autocast:
        layer, x = layer.float(), x.float()

    def call(layer, x):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            return layer(x)

    results = of_module(layer, x, call)
    assert results[0].dtype == torch.bfloat16
    backward = "mixer_backward" if name in MAMBAS else "scan_backward"
    assert any(backward in op for op in operators_run(lambda: of_module(layer, x, call)))
    for key, result in results.items():
        errors = [
            (each.cpu() - exact[key]).norm() / exact[key].norm() for each in (result, plain[key])
        ]
        assert errors[0] < max(2 * errors[1], 2e-2), key


@main_mixers
def test_float64_and_the_reference_backend(name):
    layer, x = make(name), tokens(2, 9)
    exact = exact_of_module(layer, x)
    with ssm_cuda.use_backend("reference"):
        assert_near(of_module(layer, x), exact)
        assert operators_run(lambda: of_module(layer, x)) == set()
    torch.testing.assert_close(of_module(layer.double(), x.double()), exact, rtol=1e-10, atol=1e-10)


@main_mixers
def test_each_parameter_can_learn_alone(name):
    layer, x = make(name, **{"bias": True} if name in MAMBAS else {}), tokens(2, 9)
    exact = exact_of_module(layer, x)
    for key, parameter in layer.requires_grad_(False).named_parameters():
        parameter.requires_grad_()
        results = of_module(layer, x)
        assert_near(results, {k: exact[k] for k in (0, "x", key)})
        parameter.requires_grad_(False)


@each_layer
@pytest.mark.parametrize("shape", [(0, 5), (2, 0), (1, 1)])
def test_least_inputs(name, shape):
    layer, x = make(name), tokens(*shape)
    results = of_module(layer, x)
    assert results[0].shape == x.shape and all(t.isfinite().all() for t in results.values())


@each_mixer
@pytest.mark.parametrize("forms", [["seq_idx"], ["cu_seqlens"], ["seq_idx", "cu_seqlens"]])
def test_packed_sequences_are_apart(name, forms, device):
    layer, x, lengths = make(name, device), tokens(1, 40, device), [2, 0, 33, 5]
    packing = {
        "seq_idx": torch.arange(4).repeat_interleave(torch.tensor(lengths))[None],
        "cu_seqlens": torch.tensor([0, 2, 2, 35, 40]),
    }
    packing = {form: packing[form].to(device) for form in forms}

    def apart(layer, x):
        return torch.cat([by_hand(layer, piece) for piece in x.split([2, 33, 5], 1)], 1)

    results = of_module(layer, x, lambda layer, x: layer(x, **packing))
    assert_near(results, exact_of_module(layer, x, apart))


@each_layer
@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.enable_grad, torch.inference_mode])
def test_cache_continues_with_any_number_of_tokens(name, grad_mode, device):
    layer, x = make(name, device), tokens(2, 90, device)
    params, whole = nn.InferenceParams(90, 2), layer(x)
    for lengths in ([1, 2, 70, 0, 1, 16], [89, 1]):
        params.reset(90, 2)
        pieces = []
        for piece in x.split(lengths, 1):
            with grad_mode():
                pieces.append(layer(piece, inference_params=params))
            params.seqlen_offset += piece.shape[1]
        assert_near(torch.cat(pieces, 1), whole)


@each_layer
@pytest.mark.parametrize("grad", [True, False])
def test_steps(name, grad, device):
    layer, x = make(name, device), tokens(2, 12, device)
    states, pieces = layer.allocate_inference_cache(2, 12), []
    for piece in x.split([1, 1, 9, 1], 1):
        with torch.set_grad_enabled(grad):
            y, *returned = layer.step(piece, *states)
        assert all(a is b and not a.requires_grad for a, b in zip(returned, states, strict=True))
        pieces.append(y)
    assert_near(torch.cat(pieces, 1), layer(x))


@each_layer
def test_a_cached_piece_has_the_gradient_of_its_own_tokens(name):
    layer, x = make(name).requires_grad_(False), tokens(2, 12)
    states = layer.allocate_inference_cache(2, 12)
    layer.step(x[:, :7], *states)
    results = of_module(layer, x[:, 7:], lambda layer, piece: layer.step(piece, *states)[0])
    whole = of_module(layer, x[:, 7:], lambda f, piece: f(torch.cat([x[:, :7], piece], 1))[:, 7:])
    assert_near(results, whole)


@main_mixers
@pytest.mark.parametrize("grad", [True, False])
def test_packed_prefill_fills_a_row_for_each_sequence(name, grad, device):
    layer, x = make(name, device), tokens(1, 12, device)
    params, following = nn.InferenceParams(20, 2), tokens(2, 1, device, seed=3)
    with torch.set_grad_enabled(grad):
        layer(x, inference_params=params, cu_seqlens=torch.tensor([0, 2, 12], device=device))
        y, first_state, *_ = layer.step(following, *params.key_value_memory_dict[0])
    for row, piece in enumerate(x.split([2, 10], 1)):
        text = torch.cat([piece, following[row, None]], 1)
        assert_near(y[row], layer(text)[0, -1:])
        if name in MAMBAS:
            raw = layer.in_proj(F.pad(text, (0, 0, 4, 0)))[0, -4:].T
            assert_near(first_state[row], raw[:32] if name == "mamba" else raw[32:-4])


@main_mixers
@torch.no_grad()
def test_packed_prefill_may_have_padding_after_the_last_offset(name, device):
    layer, x = make(name, device), tokens(1, 16, device)
    offsets = torch.tensor([0, 2, 12], device=device)
    seq_idx = torch.tensor([[0] * 2 + [1] * 10 + [2] * 4], device=device)
    padded, exact = nn.InferenceParams(20, 2), nn.InferenceParams(20, 2)
    y = layer(x, inference_params=padded, cu_seqlens=offsets, seq_idx=seq_idx)
    assert_near(y[:, :12], layer(x[:, :12], inference_params=exact, cu_seqlens=offsets))
    for state, expected in zip(*(p.key_value_memory_dict[0] for p in (padded, exact)), strict=True):
        assert_near(state, expected)


@main_mixers
@torch.no_grad()
def test_both_forms_of_packing_must_agree_with_a_cache(name, device):
    layer, x, params = make(name, device), tokens(1, 6, device), nn.InferenceParams(6, 2)
    packing = {
        "seq_idx": torch.tensor([[0, 0, 0, 1, 1, 1]], device=device),
        "cu_seqlens": torch.tensor([0, 2, 6], device=device),
    }
    if x.is_cpu:
        with pytest.raises(ValueError, match="must mark the same boundaries"):
            layer(x, inference_params=params, **packing)
    else:
        assert layer(x, inference_params=params, **packing).isnan().all()


@main_mixers
@torch.no_grad()
def test_cache_follows_the_last_sequence_of_seq_idx(name):
    layer, x, params = make(name), tokens(1, 9), nn.InferenceParams(20, 1)
    layer(x[:, :8], inference_params=params, seq_idx=torch.tensor([[0] * 6 + [1] * 2]))
    params.seqlen_offset = 8
    assert_near(layer(x[:, 8:], inference_params=params), layer(x[:, 6:])[:, -1:])


@each_layer
@torch.no_grad()
def test_batch_size_offset_chooses_the_rows(name):
    layer, x, params = make(name), tokens(3, 6), nn.InferenceParams(6, 3)
    for params.batch_size_offset, rows in ((1, x[1:, :5]), (0, x[:1, :5])):
        layer(rows, inference_params=params)
    params.seqlen_offset = 5
    assert_near(layer(x[:, 5:], inference_params=params), layer(x)[:, 5:])


def test_cache_keeps_the_scan_in_float32():
    layer = nn.Mamba2(64, dtype=torch.bfloat16)
    conv_state, ssm_state = layer.allocate_inference_cache(3, 10)
    assert (conv_state.shape, conv_state.dtype) == ((3, 384, 4), torch.bfloat16)
    assert (ssm_state.shape, ssm_state.dtype) == ((3, 2, 64, 128), torch.float32)
    assert {s.dtype for s in layer.allocate_inference_cache(3, 10, torch.half)} == {torch.half}


def test_mamba2_takes_a_flat_batch():
    layer, x = make("mamba2"), tokens(3, 5)
    assert torch.equal(layer(x.flatten(0, 1), seqlen=5), layer(x).flatten(0, 1))


def test_parameters_are_those_of_checkpoints():
    def shapes(layer):
        return {name: tuple(value.shape) for name, value in layer.state_dict().items()}

    assert shapes(nn.Mamba(768, device="meta")) == {
        "A_log": (1536, 16), "D": (1536,), "in_proj.weight": (3072, 768),
        "conv1d.weight": (1536, 1, 4), "conv1d.bias": (1536,), "x_proj.weight": (80, 1536),
        "dt_proj.weight": (1536, 48), "dt_proj.bias": (1536,), "out_proj.weight": (768, 1536),
    }  # fmt: skip
    assert shapes(nn.Mamba2(768, device="meta")) == {
        "dt_bias": (24,), "A_log": (24,), "D": (24,), "in_proj.weight": (3352, 768),
        "conv1d.weight": (1792, 1, 4), "conv1d.bias": (1792,), "norm.weight": (1536,),
        "out_proj.weight": (768, 1536),
    }  # fmt: skip
    assert shapes(nn.S5(8, 3, device="meta")) == {
        "log_dt": (3,), "log_damping": (3,), "frequency": (3,), "B": (3, 8, 2), "C": (8, 3, 2),
        "D": (8,),
    }  # fmt: skip
    assert shapes(nn.Gamma(8, 3, device="meta")) == {
        "log_dt": (), "A": (3, 3), "B": (3, 8), "C": (8, 3), "D": (8,),
    }  # fmt: skip


def test_initial_values():
    one = nn.Mamba(256, dt_min=0.01, dt_max=0.2, dt_init="constant", dt_scale=2)
    two = nn.Mamba2(256, headdim=2, dt_min=1e-6, dt_init_floor=0.01, A_init_range=(2, 3))
    for dt, high in ((F.softplus(one.dt_proj.bias), 0.2), (F.softplus(two.dt_bias), 0.1)):
        assert 0.0099 < dt.min() < 0.011 and 0.8 * high < dt.max() < 1.01 * high
    assert (one.dt_proj.weight == 0.5).all() and (one.D == 1).all()
    assert_near(one.A_log.exp(), torch.arange(1.0, 17).expand(512, -1))
    assert two.A_log.exp().min() >= 2 and two.A_log.exp().max() <= 3
    assert one.dt_proj.bias._no_reinit
    assert all(p._no_weight_decay for p in (one.A_log, one.D, two.A_log, two.D, two.dt_bias))


def test_s5_starts_at_the_eigenvalues_of_hippo():
    n = torch.arange(8.0, dtype=torch.float64)
    legs = -torch.outer((2 * n + 1).sqrt(), (2 * n + 1).sqrt()).tril(-1) - (n + 1).diag()
    values = torch.linalg.eigvals(legs + torch.outer((n + 0.5).sqrt(), (n + 0.5).sqrt()))
    layer = nn.S5(2, 4)
    assert_near(layer.frequency, values.imag.sort().values[4:])
    assert_near(-layer.log_damping.exp(), values.real[:4])


def test_s5_with_gaps(device):
    layer, x = make("s5", device), tokens(2, 9, device)
    gaps = torch.rand(2, 9)

    def loop(m, x):
        A = torch.complex(-m.log_damping.exp(), m.frequency)
        B, C, h, ys = torch.view_as_complex(m.B), torch.view_as_complex(m.C), 0, []
        for gap, x_t in zip(gaps.unbind(1), x.unbind(1), strict=True):
            decay = (gap[:, None] * m.log_dt.exp() * A).exp()
            h = decay * h + (decay - 1) / A * (x_t.to(B.dtype) @ B.T)
            ys.append(2 * (h @ C.T).real + m.D * x_t)
        return torch.stack(ys, 1)

    exact, own = exact_of_module(layer, x, loop), gaps.to(device)
    assert_near(of_module(layer, x, lambda m, x: m(x, gaps=own)), exact)
    with torch.no_grad():
        (state,) = layer.allocate_inference_cache(2, 9)
        steps = [layer.step(x[:, t, None], state, gaps=own[:, t, None])[0] for t in range(9)]
    assert_near(torch.cat(steps, 1), exact[0])


def test_gamma_maths(device):
    layer, x = make("gamma", device, discretization="euler"), tokens(2, 9, device)

    def loop(m, x):
        h, ys = x.new_zeros(2, 6), []
        for x_t in x.unbind(1):
            h = h + m.log_dt.exp() * (h @ m.A.T + x_t @ m.B.T)
            ys.append(h @ m.C.T + m.D * x_t)
        return torch.stack(ys, 1)

    assert_near(of_module(layer, x), exact_of_module(layer, x, loop))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: nn.Mamba(8, dt_init="normal"), ValueError, "Mamba: dt_init must be"),
        (lambda: nn.Mamba(8, dt_rank="full"), ValueError, "dt_rank must be"),
        (lambda: nn.Mamba(8, d_conv=0), ValueError, "must be positive"),
        (lambda: nn.Mamba(8, bimamba=True), TypeError, "bimamba"),
        (lambda: nn.Mamba2(64, process_group=object()), TypeError, "process_group"),
        (lambda: nn.Mamba2(48), ValueError, "headdim must divide the scan's 96"),
        (lambda: nn.Mamba2(64, ngroups=3), ValueError, "ngroups must divide the 2 heads"),
        (lambda: nn.Mamba2(64, d_ssm=192), ValueError, "d_ssm must be"),
        (lambda: nn.Mamba2(64, A_init_range=(0, 1)), ValueError, "A_init_range"),
        (lambda: nn.S5(8, discretization="euler"), ValueError, "S5: discretization must be"),
        (lambda: nn.Gamma(8, dt=math.nan), ValueError, "dt must be positive"),
        (lambda: make("mamba")(torch.ones(3, WIDTH)), ValueError, "must have shape"),
        (lambda: make("s5")(tokens(2, 3), gaps=torch.ones(3)), ValueError, "gaps must have shape"),
        (lambda: nn.Mamba(WIDTH)(tokens(1, 2), nn.InferenceParams(2, 1)), ValueError, "layer_idx"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_more_rows_than_the_cache_has():
    layer, params = make("mamba"), nn.InferenceParams(9, 1)
    layer(tokens(1, 3), params)
    with pytest.raises(ValueError, match="2 rows from 0 do not fit in a cache of 1"):
        layer(tokens(2, 3), params)
