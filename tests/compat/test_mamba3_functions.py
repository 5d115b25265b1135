"""mamba_ssm's functions for Mamba-3, called as its module and fla's call them."""

import pytest
import torch
import torch.nn.functional as F
from support.layers import MAMBA3S, assert_near, make, of_module, tokens, with_gradients

from ssm_cuda.compat import mamba_ssm

each_variant = pytest.mark.parametrize("name", MAMBA3S)
BY_RANK = "Q", "K", "Q_bias", "K_bias"


def arguments_of(m, u):
    """What mamba_ssm's module makes from its input, by the functions' names for them."""
    z, x, B, C, dt, A, trap, rate = m.in_proj(u).split(m._parts, -1)
    dt, A = F.softplus(dt + m.dt_bias), -(A.relu() + 1 / (1 + (-A).relu())).clamp(min=m.A_floor)
    by_group, by_head = (m.mimo_rank, m.num_bc_heads, -1), (m.nheads, -1)
    a = {
        "Q": m.C_norm(C.unflatten(2, by_group)), "K": m.B_norm(B.unflatten(2, by_group)),
        "V": x.unflatten(2, by_head), "Z": z.unflatten(2, by_head),
        "ADT": (A * dt).mT, "DT": dt.mT, "Trap": trap.mT, "Q_bias": m.C_bias, "K_bias": m.B_bias,
        "Angles": rate[:, :, None].expand(-1, -1, m.nheads, -1), "D": m.D,
    }  # fmt: skip
    if not m.is_mimo:
        return a | {name: a[name].squeeze(2 if name in "QK" else 1) for name in BY_RANK}
    return a | {
        "MIMO_V": m.mimo_x, "MIMO_Z": m.mimo_z, "MIMO_Out": m.mimo_o, "chunk_size": 16,
        "rotary_dim_divisor": m.rotary_dim_divisor, "dtype": x.dtype,
        "fuse_pregate_headwise_rms_norm": m.is_outproj_norm,
        "outproj_norm_weight": m.norm.weight.view(by_head) if m.is_outproj_norm else None,
    }  # fmt: skip


def by_functions(m, u, **options):
    if m.is_mimo:
        y, *states = mamba_ssm.mamba3_mimo(**arguments_of(m, u), return_state=True, **options)
    else:
        a = arguments_of(m, u)
        y, *states = mamba_ssm.mamba3_siso_combined(**a, return_final_states=True, **options)
        states[2] = states[2][:, None]
    assert y.is_contiguous()
    return m.out_proj(y.flatten(2)), *states


@each_variant
@pytest.mark.parametrize("offsets", [None, [0, 2, 2, 20]])
def test_the_scans_give_the_layers_results(name, offsets, device):
    layer, x = make(name, device), tokens(1 if offsets else 2, 20, device)
    packing = {"cu_seqlens": offsets and torch.tensor(offsets, dtype=torch.int32, device=device)}

    def expected(layer, x):
        y, states = layer(x, **packing, return_final_state=True)
        return y, *states

    found = of_module(layer, x, lambda layer, x: by_functions(layer, x, **packing))
    assert_near(found, of_module(layer, x, expected))


def test_mimo_gives_each_rank_and_ignores_a_gates_weight_without_a_gate():
    a = arguments_of(make("mamba3-mimo"), tokens(2, 5))
    terms = mamba_ssm.mamba3_mimo(**a | {"Z": None, "MIMO_Out": None})
    gates = F.silu(a["Z"][:, :, None] * a["MIMO_Z"].transpose(0, 1))
    expected = (terms * gates * a["MIMO_Out"].transpose(0, 1)).sum(2)
    assert_near(mamba_ssm.mamba3_mimo(**a), expected)


@each_variant
def test_the_types_of_the_results(name):
    """fla keeps these states as its cache."""
    y, *states = by_functions(make(name).bfloat16(), tokens(2, 5).bfloat16())
    k = torch.float32 if name == "mamba3" else torch.bfloat16
    assert [s.dtype for s in (y, *states)] == [y.dtype, *[torch.float32] * 2, k, torch.bfloat16]


def test_siso_continues_from_its_states_with_their_gradients(device):
    layer, x = make("mamba3", device), tokens(2, 9, device).requires_grad_()

    def in_pieces():
        states = by_functions(layer, x[:, :5])[1:]
        states = [*states[:2], states[2][:, 0], states[3]]
        a = arguments_of(layer, x[:, 5:8])
        _, *states = mamba_ssm.mamba3_siso_combined(
            **a, Input_States=states, return_final_states=True
        )
        a = arguments_of(layer, x[:, 8:])
        a |= {name: a[name][:, 0] for name in ("Q", "K", "V", "Z", "Angles")}
        a |= {name: a[name][..., 0] for name in ("ADT", "DT", "Trap")}
        before = [state.clone() for state in states]
        y, after = mamba_ssm.mamba3_siso_step(**a, Input_States=states)
        assert all(map(torch.equal, states, before))
        return layer.out_proj(y.flatten(1)), after[1]

    def whole():
        y, states = layer(x, return_final_state=True)
        return y[:, -1], states[1]

    assert_near(with_gradients(in_pieces, x=x), with_gradients(whole, x=x))


def decode(m, u, phase, state, k_state, v_state, **options):
    """One token by the two functions for decoding: y, and the other three states after it."""
    a, ones = arguments_of(m, u), u.new_ones(m.nheads, 1, m.headdim)
    q, k = (
        a[name].reshape(len(u), m.mimo_rank, -1, m.d_state).repeat_interleave(
            m.nheads // m.num_bc_heads, 2
        )
        for name in "QK"
    )  # fmt: skip
    dt, x = a["DT"][..., 0], a["V"][:, 0]
    q, k, phase = mamba_ssm.apply_rotary_qk_inference_fwd(
        q=q, k=k, angle_state=phase, angle_proj=a["Angles"][:, 0], dt=dt,
        bias_q=m.C_bias.transpose(0, 1), bias_k=m.B_bias.transpose(0, 1),
        rotate_pairwise=not m.is_mimo,
    )  # fmt: skip
    Wx, Wz, Wo = (a.get(f"MIMO_{name}", ones).transpose(0, 1) for name in ("V", "Z", "Out"))
    keywords = {"outproj": Wo, "out": torch.empty_like(x), "z": a["Z"][:, 0], "zproj": Wz} | options
    A, trap = a["ADT"][..., 0] / dt, a["Trap"][..., 0].sigmoid()
    mamba_ssm.mamba3_step_fn(state, k_state, v_state, A, k, q, m.D, x, dt, trap, Wx, **keywords)
    return keywords["out"], phase, k, x


@pytest.mark.parametrize("name", ["mamba3", "mamba3-mimo"])
@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("trap", [0.0, 200.0, -200.0])
@torch.no_grad()
def test_decoding(name, in_place, trap, device):
    """A large `trap` makes its sigmoid exactly 0 or 1."""
    layer, x = make(name, device), tokens(2, 6, device)
    layer.in_proj.bias = torch.nn.Parameter(x.new_zeros(layer.in_proj.out_features))
    layer.in_proj.bias.split(layer._parts)[6].fill_(trap)
    states = layer(x[:, :5], return_final_state=True)[1]
    before, after = [state.clone() for state in states], torch.empty_like(states[1])
    y, phase, k, v = decode(layer, x[:, 5:], *states, state_out=None if in_place else after)
    assert [*map(torch.equal, states, before)] == [True, not in_place, True, True]
    after = states[1] if in_place else after
    found = layer.out_proj(y.flatten(1)), phase % (2 * torch.pi), after, k, v
    assert_near(dict(enumerate(found)), dict(enumerate(layer.step(x[:, 5], *before))))


def test_decoding_gives_each_rank_and_has_no_derivative():
    layer, x = make("mamba3-mimo"), tokens(2, 1)
    options = {"outproj": None, "z": None, "zproj": None, "out": torch.empty(2, 4, 4, 8)}
    terms = decode(layer, x, *layer.allocate_inference_cache(2, 0), **options)[0]
    a = arguments_of(layer, x) | {"Z": None, "MIMO_Out": None}
    assert_near(terms, mamba_ssm.mamba3_mimo(**a)[:, 0])
    with pytest.raises(RuntimeError, match="mamba3_step_fn: it works in place"):
        terms.sum().backward()


def test_turning_in_place_and_backwards():
    """The rate gives a quarter turn, and the phase is not wrapped."""
    q, k = torch.tensor([[1.0, 0, 2, 3], [0, 1, 2, 3]]).view(2, 1, 1, 1, 4)
    phase, rate = torch.tensor([2 * torch.pi, torch.tensor(0.5).atanh()]).view(2, 1, 1, 1)
    results = mamba_ssm.apply_rotary_qk_inference_fwd(
        q, k, phase, rate, torch.ones(1, 1), inplace=True, conjugate=True
    )
    assert all(a is b for a, b in zip(results, (q, k, phase), strict=True))
    assert_near(torch.cat([q, k]).view(2, 4), torch.tensor([[0.0, -1, 2, 3], [1, 0, 2, 3]]))
    assert phase.item() == pytest.approx(2.5 * torch.pi)


def test_bad_arguments():
    siso, mimo = (arguments_of(make(name), tokens(2, 5)) for name in ("mamba3", "mamba3-mimo-norm"))
    scan, mimo_scan = mamba_ssm.mamba3_siso_combined, mamba_ssm.mamba3_mimo
    for function, arguments, words in [
        (scan, siso | {"DT": siso["DT"].mT}, r"DT must have shape \(batch, H, length"),
        (scan, siso | {"Input_States": [None] * 3}, "Input_States must have four"),
        (mimo_scan, mimo | {"rotary_dim_divisor": 4}, "rotary_dim_divisor must be"),
        (mimo_scan, mimo | {"Z": None}, "fuse_pregate_headwise_rms_norm needs Z"),
        (mimo_scan, mimo | {"MIMO_Z": mimo["MIMO_Z"][:, :1]}, "MIMO_Z must have shape"),
    ]:
        with pytest.raises(ValueError, match=f"^{function.__name__}: {words}"):
            function(**arguments)
    layer = make("mamba3")
    states = [state.fill_(1) for state in layer.allocate_inference_cache(2, 0)]
    for options in ({"out": torch.empty(2, 4, 7)}, {"state_out": states[1][:1].clone()}):
        with pytest.raises(ValueError, match="out must have shape"):
            decode(layer, tokens(2, 1), *states, **options)
        assert all((state == 1).all() for state in states)
