"""The stand-ins for the compiled modules, against autograd through the reference in float64."""

import pytest
import torch
import torch.nn.functional as F
from support.layers import assert_near, operators_run

import ssm_cuda
from ssm_cuda import _testing
from ssm_cuda.compat import causal_conv1d, mamba_ssm
from ssm_cuda.compat._compiled import causal_conv1d_cuda as conv
from ssm_cuda.compat._compiled import selective_scan_cuda as scan
from ssm_cuda.compat._compiled import selective_scan_cuda_oflex as oflex


def wide(tensor):
    return tensor.detach().cpu().to(torch.complex128 if tensor.is_complex() else torch.float64)


def exact(function, inputs, *incoming):
    """The function's results under their positions, and its gradients under the inputs' names."""
    leaves = {name: wide(t).requires_grad_() for name, t in inputs.items() if t is not None}
    results = function(*[leaves.get(name) for name in inputs])
    grads = torch.autograd.grad(results[: len(incoming)], leaves.values(), [*map(wide, incoming)])
    return dict(enumerate(results)) | dict(zip(leaves, grads, strict=True))


def given(named):
    return {name: value for name, value in named.items() if value is not None}


def noise(like):
    return torch.randn(like.shape, generator=torch.manual_seed(3)).to(like)


def scan_inputs(device, length=70, dtype=torch.float32):
    a = _testing.selective_scan_arguments(2, 8, length, 4, 2, dtype=dtype, device=device)
    return {name: a[name] for name in ("x", "dt", "A", "B", "C", "D", "z", "dt_bias")}


SCAN_FORMS = {
    "all": lambda a: {},
    "fewest": lambda a: {"D": None, "z": None, "dt_bias": None},
    "constant B": lambda a: {"B": noise(a["A"])},
    "complex": lambda a: {
        "A": torch.complex(a["A"], noise(a["A"])),
        "B": a["B"].repeat(1, 1, 1, 2),
        "C": a["C"].repeat(1, 1, 1, 2),
    },
}


@pytest.mark.every_case
@pytest.mark.parametrize("form", SCAN_FORMS)
@pytest.mark.parametrize("route", ["training", "frozen", "copied x", "no x", "reference"])
def test_selective_scan_cuda(form, route, device):
    a = scan_inputs(device)
    a |= SCAN_FORMS[form](a)
    a["A"].requires_grad_(route != "frozen")
    dout, has_z = noise(a["x"]), a["z"] is not None
    dz = torch.empty(2, 16, 70, device=device)[:, 8:] if has_z else None
    with ssm_cuda.use_backend("reference" if route == "reference" else "native"):
        out, x, *gated = scan.fwd(*a.values(), True)
        saved = {"copied x": x.clone(), "no x": None}.get(route, x)
        found = scan.bwd(*a.values(), dout, saved, out, dz, True, has_z)

    def function(u, delta, A, B, C, D, z, bias):
        y, state = mamba_ssm.selective_scan_ref(u, delta, A, B, C, D, None, bias, True, True)
        return y * F.silu(z) if has_z else y, y, state

    names = ["x", "dt", "A", "B", "C", "D", "dt_bias"] + ["z"] * has_z
    results = dict(enumerate([gated[0] if has_z else out, out, x[:, :, -1, 1::2]]))
    assert_near(results | given(dict(zip(names, found, strict=False))), exact(function, a, dout))
    assert len(found) == 7 + 2 * has_z and len(gated) == has_z
    assert not any(t.requires_grad for t in (out, x, *gated, *found) if t is not None)
    if has_z:
        assert found[7] is dz and torch.equal(found[8], gated[0])


def test_x_has_the_shape_of_the_originals_and_no_wrong_number(device):
    x = scan.fwd(*scan_inputs(device, 2049).values(), True)[1]
    assert x.shape == (2, 8, 2, 8)
    assert x[:, :, -1, 1::2].isfinite().all() and x.isfinite().sum() == 2 * 8 * 4


class Scan(torch.autograd.Function):
    """A caller like those in the forks."""

    @staticmethod
    def forward(ctx, *inputs):
        out, x, gated = scan.fwd(*inputs, True)
        ctx.save_for_backward(*inputs, x, out)
        return gated

    @staticmethod
    def backward(ctx, dout):
        *inputs, x, out = ctx.saved_tensors
        *first, dbias, dz = scan.bwd(*inputs, dout, x, out, None, True, False)
        return *first, dz, dbias


def test_the_backward_pass_does_not_scan_again(device):
    y = Scan.apply(*[t.requires_grad_() for t in scan_inputs(device).values()])
    assert set(operators_run(y.sum().backward)) == {"_selective_scan_backward"}


class UngatedScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *inputs):
        out, x = scan.fwd(*inputs[:6], None, inputs[6], True)
        ctx.save_for_backward(*inputs, x)
        return out

    @staticmethod
    def backward(ctx, dout):
        *inputs, bias, x = ctx.saved_tensors
        return tuple(scan.bwd(*inputs, None, bias, dout, x, None, None, True, False))


class VisionScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *inputs):
        out, x = oflex.fwd(*inputs, True, 1, True)
        ctx.save_for_backward(*inputs, x)
        return out

    @staticmethod
    def backward(ctx, dout):
        *inputs, x = ctx.saved_tensors
        return tuple(oflex.bwd(*inputs, dout, x, True, 1))


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        seq_idx = x.new_zeros(x.shape[::2], dtype=torch.int32)
        ctx.save_for_backward(x, weight, bias, seq_idx)
        return conv.causal_conv1d_fwd(x, weight, bias, seq_idx, None, None, True)

    @staticmethod
    def backward(ctx, dout):
        *inputs, seq_idx = ctx.saved_tensors
        grads = conv.causal_conv1d_bwd(*inputs, dout, seq_idx, None, None, None, False, True)
        return tuple(grads[:3])


CALLERS = {
    Scan: "x dt A B C D z dt_bias",
    UngatedScan: "x dt A B C D dt_bias",
    VisionScan: "x dt A B C D dt_bias",
    Convolution: "x A D",
}


@pytest.mark.every_case
@pytest.mark.parametrize("caller", CALLERS, ids=lambda caller: caller.__name__)
def test_a_caller_compiles(caller, device):
    a = scan_inputs(device)
    inputs = [a[name].requires_grad_() for name in CALLERS[caller].split()]
    compiled = torch.compile(lambda *a: caller.apply(*a), backend="aot_eager", fullgraph=True)
    found, expected = (
        torch.autograd.grad(f(*inputs).square().sum(), inputs) for f in (compiled, caller.apply)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.every_case
@pytest.mark.parametrize("rows", [8, 2])
@pytest.mark.parametrize("out_float", [(), (False,), (True,)], ids=["core", "oflex", "float"])
def test_the_scans_of_vmamba(rows, out_float, device):
    a = scan_inputs(device, dtype=torch.bfloat16)
    del a["z"]
    a |= {"dt": a["dt"][:, :rows], "dt_bias": a["dt_bias"][:rows], "A": a["A"].requires_grad_()}
    out, x = oflex.fwd(*a.values(), True, 1, *out_float)
    dout = noise(out)
    found = dict(zip(a, oflex.bwd(*a.values(), dout, x, True, 1), strict=True))

    def function(u, delta, A, B, C, D, bias):
        row = torch.arange(8) // (8 // rows)
        return [mamba_ssm.selective_scan_ref(u, delta[:, row], A, B, C, D, None, bias[row], True)]

    expected = exact(function, a, dout)
    assert out.dtype == (torch.float32 if any(out_float) else torch.bfloat16)
    assert all(found[name].dtype == a[name].dtype for name in a)
    assert_near(out, expected.pop(0), out.dtype)
    assert_near(found, expected, torch.bfloat16)


def test_bad_scans_are_refused():
    a = scan_inputs("cpu")
    a["A"].requires_grad_()
    with pytest.raises(ValueError, match="z must have the shape"):
        scan.fwd(*(a | {"z": a["z"][:, :1]}).values(), True)
    with pytest.raises(ValueError, match="D must have shape"):
        scan.fwd(*(a | {"D": a["D"][1:]}).values(), True)
    with pytest.raises(ValueError, match="needs the out"):
        scan.bwd(*a.values(), a["x"], None, None, None, True, True)


def conv_inputs(device):
    a = _testing.causal_conv1d_arguments(2, 8, 21, channel_last=True, device=device)
    return {name: a[name] for name in ("x", "weight", "bias", "initial_state")}


@pytest.mark.every_case
@pytest.mark.parametrize("release", ["1.0", "1.1", "1.4", "1.7"])
@pytest.mark.parametrize("extra", ["nothing", "seq_idx", "states"])
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_each_form_of_the_convolution(release, extra, backend, device):
    a = conv_inputs(device)
    has_states = extra == "states" and release >= "1.4"
    a |= {} if has_states else {"initial_state": None}
    a |= {"bias": None} if extra == "nothing" else {}
    x, weight, bias, state = a.values()
    seq_idx = None
    if extra == "seq_idx" and release != "1.0":
        seq_idx = torch.tensor([[0] * 9 + [1] * 8 + [-1] * 4] * 2, device=device).int()
    silu, dout, dx = extra != "nothing", noise(x), torch.empty_like(x)
    final, dfinal = (torch.empty_like(state), noise(state)) if has_states else (None, None)
    first = x, weight, bias
    with ssm_cuda.use_backend(backend):
        if release == "1.0":
            out = conv.causal_conv1d_fwd(*first, silu)
            found = [*conv.causal_conv1d_bwd(*first, dout, dx, silu), None]
        elif release == "1.1":
            out = conv.causal_conv1d_fwd(*first, seq_idx, silu)
            found = [*conv.causal_conv1d_bwd(*first, dout, seq_idx, dx, silu), None]
        elif release == "1.4":
            out = conv.causal_conv1d_fwd(*first, seq_idx, state, final, silu)
            rest = seq_idx, state, dfinal, dx, has_states, silu
            found = conv.causal_conv1d_bwd(*first, dout, *rest)
        else:
            out = torch.empty_like(x)
            found = [dx, *(t if t is None else torch.zeros_like(t) for t in (weight, bias, state))]
            conv.causal_conv1d_fwd(*first, seq_idx, state, out, final, silu)
            conv.causal_conv1d_bwd(*first, dout, seq_idx, state, dfinal, *found, silu)

    def function(*leaves):
        options = {"activation": "silu" if silu else None, "return_final_states": True}
        packing = None if seq_idx is None else seq_idx.cpu()
        return causal_conv1d.causal_conv1d_ref(*leaves, seq_idx=packing, **options)[
            : 1 + has_states
        ]

    results = given({0: out, 1: final} | dict(zip(a, found, strict=True)))
    assert_near(results, exact(function, a, *[dout, dfinal][: 1 + has_states]))
    assert found[0] is dx


@pytest.mark.every_case
@pytest.mark.parametrize("count", [5, 6, 7, 8])
def test_each_form_of_the_update(count, device):
    x, weight, bias, state = conv_inputs(device).values()
    x, expected_state = x[:, :, 0] if count == 5 else x[:, :, :2], state.clone()
    options = torch.tensor([[2, 1], [1, 0]], device=device).int().unbind()[: count - 5]
    expected = causal_conv1d.causal_conv1d_update_ref(
        x, expected_state, weight, bias, "silu", *options
    )
    weight.requires_grad_()
    if count == 8:
        out = torch.empty_like(x)
        conv.causal_conv1d_update(x, state, weight, bias, out, True, *options)
    else:
        out = conv.causal_conv1d_update(x, state, weight, bias, True, *options)
    assert_near(out, expected)
    assert torch.equal(state, expected_state) and not out.requires_grad


def test_the_convolution_runs_inside_an_operator():
    """Copies of causal_conv1d 1.5.1 and later call it from a `custom_op`, where autograd is off."""
    x, weight, bias, _ = conv_inputs("cpu").values()

    @torch.library.custom_op("compat_test::dx", mutates_args=())
    def gradient(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return conv.causal_conv1d_bwd(x, weight, bias, x, None, True)[0]

    expected = conv.causal_conv1d_bwd(x, weight, bias, x, None, True)[0]
    assert torch.equal(gradient(x, weight.requires_grad_()), expected)


def test_bad_convolutions_are_refused():
    x, weight, bias, state = conv_inputs("cpu").values()
    before = state.clone()
    with pytest.raises(TypeError, match=r"causal_conv1d_fwd: ssm_cuda.*\[4, 5, 7, 8\], got 6"):
        conv.causal_conv1d_fwd(x, weight, bias, None, None, True)
    with pytest.raises(ValueError, match="out must have the shape of x"):
        conv.causal_conv1d_update(x, state, weight, bias, x[:1], True, None, None)
    assert torch.equal(state, before)


def test_the_activation_may_stand_where_early_releases_had_it():
    x, weight, bias, _ = conv_inputs("cpu").values()
    expected = ssm_cuda.causal_conv1d(x, weight, bias, "silu")
    for rest in ["silu"], [None, "swish"]:
        assert torch.equal(causal_conv1d.causal_conv1d_fn(x, weight, bias, *rest), expected)
