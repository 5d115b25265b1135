"""Every operator is right for any strides, for empty and very long axes, and for mixed types."""

import pytest
import torch
from support import LAYOUTS, in_layout
from support.plans import PLANS
from support.registry import each_sample, each_sample_and_plan, floats_in, samples_of, tensors_in

LAYOUT_CASES = [
    (sample, plan, dtype)
    for sample in samples_of("layouts")
    for plan in PLANS[sample.plans]
    for dtype in sample.dtypes
]


def moved(args, incoming, layout, which):
    """`which` is one of a sample's `moved`."""
    names = which.split()
    if which in ("all", "inputs"):
        names = [name for name, value in tensors_in(args).items() if value.dtype != torch.bool]
    if which in ("all", "gradients"):
        incoming = in_layout(incoming, layout)
    return in_layout(args, layout, names), incoming


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("sample", "plan", "dtype"), LAYOUT_CASES, ids=str, indirect=["plan"])
def test_layouts(sample, plan, dtype, layout):
    """An output also has the type and the memory order of its input."""
    operator = sample.operator
    for which in sample.moved:
        args = sample.arguments_for(plan, dtype=dtype)
        args, incoming = moved(args, sample.run(args)[1], layout, which)
        operator.assert_right(args, incoming)
        results = sample.run(args, wanted=())[0]
        for output, name in zip(sample.outputs, operator.layouts_follow, strict=False):
            y = results[output]
            like = torch.empty_like(args[name][..., : y.shape[-1]])
            assert y.dtype == like.dtype
            assert y.stride() == like.stride() or y.numel() == 0 or "out" in args


@pytest.mark.sanitize
@each_sample_and_plan("empty")
def test_empty_axes(sample, plan):
    sample.operator.assert_right(sample.arguments_for(plan))


@pytest.mark.costly(16)
@each_sample_and_plan("huge")
def test_axes_beyond_65535(sample, plan):
    sample.operator.assert_right(sample.arguments_for(plan))


@each_sample_and_plan("far_apart")
def test_offsets_beyond_32_bits(sample, plan):
    """Only the pages that are touched take memory on the CPU."""
    args = sample.arguments_for(plan, dtype=torch.bfloat16)
    memory = torch.empty(2**31 + 2**16, dtype=torch.bfloat16, device=plan.device)
    starts = iter(range(0, 2**16, 2**13))

    def far_apart(tensor):
        assert tensor.dtype == memory.dtype and len(tensor) == 3
        strides = 2**30, *tensor.stride()[1:]
        return memory.as_strided(tensor.shape, strides, next(starts)).copy_(tensor)

    incoming = {name: far_apart(g) for name, g in sample.run(args)[1].items() if name == "y"}
    (names,) = sample.moved
    args |= {name: far_apart(args[name]) for name in names.split()}
    sample.operator.assert_right(args, incoming)


def real_names(args):
    return [name for name, value in floats_in(args).items() if not value.is_complex()]


@each_sample("mixed_types")
def test_each_argument_has_its_own_type(sample, device):
    for name in real_names(sample.arguments(device)):
        args = sample.arguments(device, dtype=torch.bfloat16)
        args[name] = args[name].half()
        results = sample.run(args)[0]
        if not sample.operator.writes:
            assert results[f"d{name}"].dtype == torch.float16
        if "final_state" in results and sample.operator.name != "causal_conv1d":
            assert results["final_state"].dtype.to_real() == torch.float32
        sample.operator.assert_right(args)


@each_sample("mixed_types")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_only_the_input_is_float32(sample, dtype, device):
    args = sample.arguments(device)
    others = set(real_names(args)) - {sample.operator.input}
    sample.operator.assert_right(args | {name: args[name].to(dtype) for name in others})
