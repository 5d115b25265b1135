"""The ways in which users change a layer's children. Each changes the layer's results."""

import warnings

import torch
from torch.nn.utils import parametrize, prune

from support.layers import by_hand, make, of_module

CHILDREN = {
    "mamba": ("in_proj", "conv1d", "x_proj", "dt_proj", "out_proj"),
    "mamba2": ("in_proj", "conv1d", "norm", "out_proj"),
    "mamba3": ("in_proj", "B_norm"),
    "mamba3-mimo-norm": ("C_norm", "norm", "out_proj"),
}


def bent(x):
    """It is not linear, and does not keep zero."""
    return 0.7 * x + 0.2 * x.cos()


def hook(layer, name):
    layer.get_submodule(name).register_forward_hook(lambda module, inputs, y: bent(y))


def pre_hook(layer, name):
    child = layer.get_submodule(name)
    child.register_forward_pre_hook(lambda module, inputs: (bent(inputs[0]), *inputs[1:]))


def backward_hook(layer, name):
    child = layer.get_submodule(name)
    child.register_full_backward_pre_hook(lambda module, grads: (3 * grads[0],))


class Wrapper(torch.nn.Module):
    """It has a parameter of its own, and none of the child's attributes."""

    def __init__(self, child):
        super().__init__()
        self.child = child
        self.gain = torch.nn.Parameter(child.weight.new_full((), 1.5))

    def forward(self, *inputs):
        return self.gain * self.child(*inputs)


def wrapper(layer, name):
    setattr(layer, name, Wrapper(layer.get_submodule(name)))


def subclass(layer, name):
    child = layer.get_submodule(name)

    class Bent(type(child)):
        def forward(self, *inputs):
            return bent(super().forward(*inputs))

    child.__class__ = Bent


def parametrization(layer, name):
    parametrize.register_parametrization(layer.get_submodule(name), "weight", torch.nn.Softsign())


def pruning(layer, name):
    """The weight that pruning has left on the module is stale, as after an optimizer's step."""
    child = prune.l1_unstructured(layer.get_submodule(name), "weight", 0.3)
    with torch.no_grad():
        child.weight_orig.mul_(1.3)


def lora(layer, name):
    import peft  # It takes seconds to import.

    rank = getattr(layer.get_submodule(name), "groups", 2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That a depthwise adapter cannot be merged.
        config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=[name])
        peft.inject_adapter_in_model(config, layer)
    generator = torch.manual_seed(3)
    with torch.no_grad():
        for key, parameter in layer.named_parameters():
            if "lora_" in key:
                parameter.copy_(0.2 * torch.randn(parameter.shape, generator=generator))


def changed(name, change, child, device="cpu", dtype=torch.float32, **options):
    layer = make(name, device, **options).to(dtype)
    if change is not None:
        change(layer, child)
    return layer


def calling_each_child(layer, x):
    return by_hand(layer, x, calls_norm=True)


def exact_results(name, change, child, x, call=calling_each_child):
    """The outputs and gradients of the plain maths in float64."""
    return of_module(changed(name, change, child, dtype=torch.float64), x.cpu().double(), call)
