"""A layer's error names what its caller passed, and nothing of the operators inside it."""

from functools import partial

import pytest
import torch
from support.layers import MAMBA3S, WIDTH, in_parts, make, tokens

from ssm_cuda import nn

BUILDERS = {
    "mamba": lambda: make("mamba"),
    "mamba in parts": lambda: in_parts("mamba", "cpu"),
    "mamba2": lambda: make("mamba2"),
    "mamba2 in parts": lambda: in_parts("mamba2", "cpu"),
    **{name: partial(make, name) for name in MAMBA3S},
    "bimamba": lambda: nn.BiMamba(WIDTH),
    "s5": lambda: make("s5"),
    "gamma": lambda: make("gamma"),
}
MAMBAS = [name for name in BUILDERS if "mamba" in name]
in_both_modes = pytest.mark.parametrize("trains", [False, True])
pytestmark = pytest.mark.every_case


def assert_refused(layer, trains, words, *args, **keywords):
    with (
        torch.set_grad_enabled(trains),
        pytest.raises((TypeError, ValueError), match=f"^{type(layer).__name__}: {words}"),
    ):
        layer(*args, **keywords)


@pytest.mark.parametrize("name", BUILDERS)
@in_both_modes
def test_a_bad_input(name, trains):
    layer, x = BUILDERS[name](), tokens(2, 5)
    for bad in (None, x.numpy(), x[0], x[..., 1:], x.long()):
        assert_refused(layer, trains, "the input must", bad)


@pytest.mark.parametrize("name", MAMBAS)
@in_both_modes
def test_bad_keywords(name, trains):
    layer, x = BUILDERS[name](), tokens(1, 5)
    labels = torch.zeros(1, 5, dtype=torch.int32)
    for keyword, values in {
        "seq_idx": [labels[:, :4], labels.float(), labels.tolist(), labels.to("meta")],
        "cu_seqlens": [torch.tensor([1, 5]), torch.tensor([0, 6]), torch.tensor([0.0, 5]), [0, 5]],
        "attention_mask": [labels[:, :4], labels[0], labels.tolist(), labels.to("meta")],
    }.items():
        for value in values:
            assert_refused(layer, trains, f"{keyword} must", x, **{keyword: value})
    assert_refused(layer, trains, "the input and .* must have one type", x.half())


@pytest.mark.parametrize("name", BUILDERS)
@in_both_modes
def test_a_parameter_of_another_shape(name, trains):
    for key, _ in BUILDERS[name]().named_parameters():
        layer = BUILDERS[name]()
        parameter = layer.get_parameter(key)
        if parameter.dim() > 0:
            parameter.data = torch.cat([parameter.data, parameter.data[:1]])
            try:
                assert_refused(layer, trains, f"{key} must have shape", tokens(2, 5))
            except pytest.fail.Exception:
                assert key == "out_proj.weight"  # That is only a wider output.
