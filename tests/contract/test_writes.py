"""What holds for every public operator that writes an argument."""

import contextlib

import pytest
import torch
from support import public_overloads
from support.registry import (
    OPERATORS,
    each_sample,
    floats_in,
    is_an_update,
    samples_of,
)
from support.updates import make
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import ssm_cuda
from ssm_cuda import _testing, hybrid

UPDATES = {
    "state_update": "mamba2 step",
    "selective_scan_update": "selective scan",
    "chunk_scan_update": "chunk scan",
    "causal_conv1d_update": "conv",
}


each_overload = each_sample("writing_overloads")
each_update = each_sample(where=is_an_update)


def call_of(sample, device):
    """The overload, its arguments, and the names of those that it writes."""
    args = sample.operator.operator_arguments(sample.arguments(device))
    overload = sample.operator.overload(args)
    return overload, args, [each.name for each in overload._schema.arguments if each.is_write]


def test_no_operator_is_left_out():
    listed = {call_of(sample, "cpu")[0] for sample in samples_of("writing_overloads")}
    assert {overload for overload in public_overloads() if overload._schema.is_mutable} == listed


@each_update
def test_function_bumps_the_version(sample, device):
    args = sample.arguments(device)
    loss = (torch.ones((), device=device, requires_grad=True) * args["state"]).real.sum()
    sample.operator.function(**args)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each_update
def test_lazy_clone_keeps_its_values(sample):
    args = sample.arguments("cpu")
    before, lazy = args["state"].clone(), args["state"]._lazy_clone()
    sample.operator.function(**args)
    assert torch.equal(lazy, before) and not torch.equal(args["state"], before)


@each_update
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_state_from_inference_mode(sample, backend):
    update, args = sample.operator.first_result, sample.arguments("cpu")
    with torch.inference_mode():
        pools = {name: args[name].clone() for name in args.keys() & _testing.POOLS}
    with ssm_cuda.use_backend(backend):
        assert torch.equal(update(args | pools).clone(), update(args))
    assert all(torch.equal(pool, args[name]) for name, pool in pools.items())


@each_overload
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_autograd_sees_the_write(sample, mode, device):
    operator, args, written = call_of(sample, device)
    weight = torch.ones((), device=device, requires_grad=True)
    losses = {k: (weight * v).abs().sum() for k, v in args.items() if torch.is_tensor(v)}
    with mode():
        operator(**args)
    for key in written:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            losses.pop(key).backward()
    for loss in losses.values():
        loss.backward()


@each_overload
def test_tangents_and_written_leaves_are_refused_before_any_write(sample, device):
    operator, args, written = call_of(sample, device)
    before = {key: args[key].clone() for key in written}
    tensors = floats_in(args)
    for key, tensor in tensors.items():
        message = f"no derivative, but {key} requires a gradient"
        if key in before:
            with pytest.raises(RuntimeError, match=message):
                operator(**args | {key: tensor.detach().requires_grad_()})
        with forward_ad.dual_level(), pytest.raises(RuntimeError, match=message):
            operator(**args | {key: forward_ad.make_dual(tensor, torch.ones_like(tensor))})
    assert all(torch.equal(args[key], before[key]) for key in before)
    with torch.no_grad():
        operator(**args | {key: value.detach().requires_grad_() for key, value in tensors.items()})
    assert not any(torch.equal(args[key], before[key]) for key in before)


@each_overload
def test_a_gradient_that_reaches_the_result_raises(sample, device):
    operator, args, written = call_of(sample, device)

    def result_of(changes):
        given = args | {key: args[key].clone() for key in written} | changes
        y = operator(**given)
        return given[written[-1]] if y is None else y

    expected = result_of({})
    for key in floats_in(args).keys() - written:
        y = result_of({key: args[key].detach().requires_grad_()})
        assert torch.equal(y, expected)
        with pytest.raises(RuntimeError, match="works in place and has no derivative"):
            y.sum().backward()


def with_rows_overlapping(tensor):
    """Each row starts one element after the one before."""
    return tensor.clone().as_strided(tensor.shape, (1, *tensor.stride()[1:]))


@pytest.mark.parametrize("kind", UPDATES.values())
@pytest.mark.parametrize("is_compiled", [False, True])
def test_reference_refuses_results_that_overlap(device, kind, is_compiled):
    update, args = make(kind, device)
    torch.compiler.reset()
    update = torch.compile(update, backend="aot_eager", fullgraph=True) if is_compiled else update
    refusal = RuntimeError if is_compiled else ValueError
    x, state = args["x"], args["state"]
    changes = [{"state": with_rows_overlapping(state)}]
    if kind != "conv":
        shared = torch.zeros(x.numel() + state.numel() - 1, device=device)
        both = {"state": shared[: state.numel()].view(state.shape)}
        both["out"] = shared[-x.numel() :].view(x.shape)
        changes += [both, {"out": with_rows_overlapping(x.contiguous())}]
    for changed in changes:
        before = (args | changed)["state"].clone()
        message = "must not (overlap|share memory)"
        with ssm_cuda.use_backend("reference"), pytest.raises(refusal, match=message):
            update(**args | changed)
        assert torch.equal((args | changed)["state"], before)


@pytest.mark.parametrize("kind", [kind for kind in UPDATES.values() if kind != "conv"])
@pytest.mark.parametrize("layout", ["in place", "shifted", "interleaved"])
def test_reference_takes_other_shared_memory(device, kind, layout):
    update, args = make(kind, device)
    x, state = args["x"], args["state"]
    shared = torch.zeros(x.numel() + state.numel(), 2, device=device)

    def place(tensor, start, column):
        return shared[start : start + tensor.numel(), column].view(tensor.shape).copy_(tensor)

    moved = {
        "in place": lambda: dict.fromkeys(["x", "out"], x.clone()),
        "shifted": lambda: {"out": place(x, 1, 0), "x": place(x, 0, 0)},
        "interleaved": lambda: {"out": place(x, 0, 0), "state": place(state, 0, 1)},
    }[layout]()
    moved.setdefault("state", state.clone())
    with ssm_cuda.use_backend("reference"):
        update(**args | moved)
        torch.testing.assert_close([moved["out"], moved["state"]], [update(**args), state])


def test_only_a_true_overlap_is_refused(device):
    """With strides 2 and 3 the axes do not nest, yet three rows of two have distinct places."""
    x, buffer = torch.randn(4, 6, device=device), torch.zeros(20, device=device)
    with ssm_cuda.use_backend("reference"):
        out = hybrid.silu_and_mul(x[:3, :4], buffer.as_strided((3, 2), (2, 3)))
        assert torch.equal(out, hybrid.silu_and_mul(x[:3, :4]))
        with pytest.raises(ValueError, match="its elements must not overlap"):
            hybrid.silu_and_mul(x, buffer.as_strided((4, 3), (2, 3)))


def test_python_operators_refuse_a_state_that_overlaps_itself(device):
    torch.compiler.reset()
    for name, wrap in (
        ("gamma_update", lambda f: f),
        ("s5_update", torch.compile(backend="aot_eager")),
    ):
        operator = OPERATORS[name].entry_point("operator", wrap)
        args = OPERATORS[name].samples[0].arguments(device)
        with pytest.raises((ValueError, RuntimeError), match="its elements must not overlap"):
            operator(**args | {"state": with_rows_overlapping(args["state"])})


@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.parametrize("entry_point", ["native", "reference", "operator", "compiled"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_does_not_advance_a_state_twice(name, entry_point, reentrant):
    update, args = make(UPDATES[name], "cpu")
    if entry_point == "operator":
        update = OPERATORS[name].entry_point("operator")
    elif entry_point == "compiled":
        update = torch.compile(update, fullgraph=True)
        with torch.no_grad():
            update(**args)

    def region(scale):
        with torch.no_grad():
            y = update(**args)
        return (scale * y).sum()

    with ssm_cuda.use_backend("reference" if entry_point == "reference" else "native"):
        loss = checkpoint(region, torch.ones((), requires_grad=True), use_reentrant=reentrant)
        advanced = args["state"].clone()
        with pytest.raises(RuntimeError, match=f"{name}: activation checkpointing is running it"):
            loss.backward()
    assert torch.equal(args["state"], advanced)
