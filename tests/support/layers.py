"""The Mamba layers' maths, stated step by step, and comparisons of modules."""

import copy

import torch
import torch.nn.functional as F

from ssm_cuda import _testing, nn

SMALL2 = {"d_state": 8, "headdim": 8}
MAMBAS = {
    "mamba": (nn.Mamba, {}),
    "mamba-options": (nn.Mamba, {"d_state": 5, "d_conv": 2, "bias": True, "conv_bias": False}),
    "mamba2": (nn.Mamba2, SMALL2),
    "mamba2-groups": (nn.Mamba2, SMALL2 | {"ngroups": 2, "norm_before_gate": True, "bias": True}),
    "mamba2-no-norm": (nn.Mamba2, SMALL2 | {"rmsnorm": False, "D_has_hdim": True, "d_conv": 1}),
    "mamba2-mlp": (nn.Mamba2, SMALL2 | {"d_ssm": 16, "dt_limit": (0.3, 0.6)}),
}
MAMBA3S = {
    "mamba3": (nn.Mamba3, SMALL2),
    "mamba3-mimo": (nn.Mamba3, SMALL2 | {"is_mimo": True, "ngroups": 2, "A_floor": 0.7}),
    "mamba3-mimo-norm": (
        nn.Mamba3,
        SMALL2 | {"is_mimo": True, "mimo_rank": 3, "is_outproj_norm": True, "rope_fraction": 1},
    ),
}
MIXERS = MAMBAS | MAMBA3S
# These are the usual form of each model.
MAIN_MIXERS = ["mamba", "mamba2", "mamba3", "mamba3-mimo"]
MAIN_LAYERS = [*MAIN_MIXERS, "s5", "gamma"]
LAYERS = MIXERS | {
    "s5": (nn.S5, {"d_state": 6, "discretization": "zoh"}),
    "gamma": (nn.Gamma, {"d_state": 6, "discretization": "bilinear", "learn_A": True}),
}
# These have no step.
BIMAMBAS = {
    "bimamba": (nn.BiMamba, {}),
    "bimamba-options": (nn.BiMamba, MAMBAS["mamba-options"][1] | {"if_divide_out": True}),
}
WIDTH = 16


def make(name, device="cpu", **options):
    """With steps so long that the state matters, and no two parameters alike."""
    torch.manual_seed(0)
    kind, own = (LAYERS | BIMAMBAS)[name]
    steps = {} if kind is nn.Gamma else {"dt_min": 0.05, "dt_max": 0.8}
    layer = kind(WIDTH, **own | steps | options, layer_idx=0)
    with torch.no_grad():
        for key, parameter in layer.named_parameters():
            parameter += 0.15 * torch.randn_like(parameter) - 2 * key.endswith("_log")
    return layer.to(device)


def in_parts(name, device, **options):
    switch = "use_mem_eff_path" if name.startswith("mamba2") else "use_fast_path"
    return make(name, device, **options, **{switch: False})


def tokens(batch, length, device="cpu", seed=1):
    return torch.randn(batch, length, WIDTH, generator=torch.manual_seed(seed)).to(device)


def convolve(x, weight, bias):
    padded = F.pad(x.mT, (weight.shape[-1] - 1, 0))
    return F.silu(F.conv1d(padded, weight.view(len(weight), 1, -1), bias, groups=len(weight))).mT


def recur(x, dt, A, B, C):
    """x and dt are (batch, length, dim), and A, B and C broadcast to (batch, length, dim, N)."""
    h, ys = 0, []
    B, C = (each.expand(*x.shape, A.shape[-1]) for each in (B, C))
    for t in range(x.shape[1]):
        h = (dt[:, t, :, None] * A).exp() * h + (dt * x)[:, t, :, None] * B[:, t]
        ys.append((h * C[:, t]).sum(-1))
    return torch.stack(ys, 1), h


def normalise(x, groups=1, eps=1e-5):
    x = x.unflatten(-1, (groups, -1))
    return (x / (x.square().mean(-1, keepdim=True) + eps).sqrt()).flatten(-2)


def _called_convolution(m, x):
    return F.silu(m.conv1d(x.mT)[..., : x.shape[1]]).mT


def _mamba_by_hand(m, u):
    x, z = m.in_proj(u).chunk(2, -1)
    x = _called_convolution(m, x)
    low, B, C = m.x_proj(x).split([m.dt_rank, m.d_state, m.d_state], -1)
    y, _ = recur(x, F.softplus(m.dt_proj(low)), -m.A_log.exp(), B[:, :, None], C[:, :, None])
    return m.out_proj((y + m.D * x) * F.silu(z))


def _mamba2_by_hand(m, u, calls_norm):
    dim, mlp, states = m.d_ssm, m.d_inner - m.d_ssm, m.ngroups * m.d_state
    z0, x0, z, xBC, dt = m.in_proj(u).split([mlp, mlp, dim, dim + 2 * states, m.nheads], -1)
    x, B, C = _called_convolution(m, xBC).split([dim, states, states], -1)
    B, C = (t.unflatten(2, (m.ngroups, -1)).repeat_interleave(dim // m.ngroups, 2) for t in (B, C))
    dt = F.softplus(dt + m.dt_bias).clamp(*m.dt_limit).repeat_interleave(m.headdim, 2)
    A = -m.A_log.exp().repeat_interleave(m.headdim)[:, None].expand(-1, m.d_state)
    y = recur(x, dt, A, B, C)[0] + m.D.repeat_interleave(dim // len(m.D)) * x
    if not m.rmsnorm:
        y = y * F.silu(z)
    elif calls_norm:
        y = m.norm(y, z)
    elif m.norm_before_gate:
        y = normalise(y, m.ngroups) * m.norm.weight * F.silu(z)
    else:
        y = normalise(y * F.silu(z), m.ngroups) * m.norm.weight
    return m.out_proj(torch.cat([F.silu(z0) * x0, y], -1))


def _turned(values, angles, by_halves):
    """Each pair is a complex number, and those past the angles keep their direction."""
    axis = -2 if by_halves else -1
    pairs = torch.complex(*values.unflatten(-1, (2, -1) if by_halves else (-1, 2)).unbind(axis))
    pairs = pairs * torch.exp(1j * F.pad(angles, (0, pairs.shape[-1] - angles.shape[-1])))
    return torch.stack([pairs.real, pairs.imag], axis).flatten(-2)


def _mamba3_by_hand(m, u, calls_norm):
    """The axes after the time are the head, the rank, and the channel or the state."""
    H, R, G, dim, projected = m.nheads, m.mimo_rank, m.num_bc_heads, m.d_inner, m.in_proj(u)
    sizes = [dim, dim, R * G * m.d_state, R * G * m.d_state, H, H, H, m.num_rope_angles]
    z, x, B, C, dt, A, trap, rate = projected.split(sizes, -1)
    dt, trap = F.softplus(dt + m.dt_bias), trap.sigmoid()
    speed = F.softplus(A) if m.A_activation == "softplus" else A.relu() + 1 / (1 + (-A).relu())
    decay = (-dt * speed.clamp(min=m.A_floor)).exp()
    rate = rate.to(torch.promote_types(rate.dtype, torch.float32))
    angles = (torch.pi * rate.tanh()[:, :, None] * dt[..., None]).cumsum(1)[..., None, :]

    def key(values, norm, bias):
        values = values.unflatten(2, (R, G, -1))
        values = norm(values) if calls_norm else normalise(values) * norm.weight
        values = values.transpose(2, 3).repeat_interleave(H // G, 2) + bias
        return _turned(values.to(angles.dtype), angles, m.is_mimo)

    k, q = key(B, m.B_norm, m.B_bias), key(C, m.C_norm, m.C_bias)
    Wx, Wz, Wo = (m.mimo_x, m.mimo_z, m.mimo_o) if m.is_mimo else (1, 1, 1)
    v, z = x.unflatten(2, (H, 1, -1)) * Wx, z.unflatten(2, (H, 1, -1)) * Wz
    k, q, h, earlier, ys = k.to(v.dtype), q.to(v.dtype), 0, 0, []
    for t in range(u.shape[1]):
        a, step, share = (each[:, t, :, None, None] for each in (decay, dt, trap))
        now = v[:, t].mT @ k[:, t]
        h, earlier = a * h + step * (share * now + (1 - share) * a * earlier), now
        ys.append(q[:, t] @ h.mT)
    y = torch.stack(ys, 1) + m.D[:, None, None] * v
    if not m.is_outproj_norm:
        y = y * F.silu(z)
    elif calls_norm:
        y = m.norm(y.transpose(2, 3).flatten(3), z.transpose(2, 3).flatten(3))
        y = y.unflatten(3, (H, -1)).transpose(2, 3)
    else:
        y = normalise(y) * m.norm.weight.view(H, 1, -1) * F.silu(z)
    return m.out_proj((y * Wo).sum(3).flatten(2).to(projected.dtype))


def by_hand(layer, u, calls_norm=False):
    if isinstance(layer, nn.Mamba3):
        return _mamba3_by_hand(layer, u, calls_norm)
    if isinstance(layer, nn.Mamba):
        return _mamba_by_hand(layer, u)
    return _mamba2_by_hand(layer, u, calls_norm)


def with_gradients(function, **leaves):
    """The results of function(), and the gradients of a fixed random sum of them."""
    results = function()
    results = dict(enumerate(results if isinstance(results, tuple) else [results]))
    generator = torch.manual_seed(2)
    loss = sum(
        (
            y * torch.randn(y.shape, dtype=torch.complex64, generator=generator).to(y.device)
        ).real.sum()
        for y in results.values()
    )
    gradients = torch.autograd.grad(loss, list(leaves.values()))
    return {k: y.detach() for k, y in results.items()} | dict(zip(leaves, gradients, strict=True))


def of_module(layer, x, call=None):
    x = x.detach().requires_grad_()
    learnt = {name: p for name, p in layer.named_parameters() if p.requires_grad}
    return with_gradients(lambda: call(layer, x) if call else layer(x), x=x, **learnt)


def exact_of_module(layer, x, call=by_hand):
    return of_module(copy.deepcopy(layer).cpu().double(), x.cpu().double(), call)


def assert_near(results, expected, dtype=torch.float32):
    """Integer keys are outputs, and the others gradients."""
    if torch.is_tensor(results):
        results, expected = {0: results}, {0: expected}
    assert results.keys() == expected.keys()
    bounds = _testing.BOUNDS[dtype]
    errors = {
        name: _testing.relative_error(result.detach().cpu(), expected[name].detach().cpu())
        for name, result in results.items()
    }
    beyond = {k: e for k, e in errors.items() if not e <= bounds[isinstance(k, str)]}
    assert not beyond, beyond


def operators_run(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        call()
    names = {event.name.partition("::") for event in trace.events()}
    return {name for space, _, name in names if space == "ssm_cuda"}
