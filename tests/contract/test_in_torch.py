"""Every operator inside the rest of PyTorch: schemas, modes, checkpointing and autocast."""

import contextlib
import inspect

import pytest
import torch
from support import assert_same_bits, public_overloads
from support.registry import (
    OPERATORS,
    WRITTEN,
    each_sample,
    each_sample_and_entry_point,
    floats_in,
    has_kernels,
    has_own_derivative,
    tensors_in,
)
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import ssm_cuda


def full_name(schema):
    return schema.name, schema.overload_name


def extends(schema, old):
    """Whether it is `old`, with at most some further arguments that have defaults."""
    (arguments, results), (old_arguments, old_results) = (
        str(each).split(") -> ") for each in (schema, old)
    )
    added = schema.arguments[len(old.arguments) :]
    is_kept = f"{arguments},".startswith(f"{old_arguments},") and results == old_results
    has_defaults = all(argument.has_default_value() for argument in added)
    return is_kept and has_defaults and schema.is_backward_compatible_with(old)


def test_the_registry_has_every_public_schema():
    texts = {text for operator in OPERATORS.values() for text in operator.schemas}
    texts.add("gamma_matrix(SymInt hidden) -> Tensor")  # It takes no tensor, so it has no entry.
    released = [torch._C.parse_schema(f"ssm_cuda::{text}") for text in texts]
    schemas = {full_name(op._schema): op._schema for op in public_overloads()}
    assert sorted(schemas) == sorted(map(full_name, released))
    assert [str(old) for old in released if not extends(schemas[full_name(old)], old)] == []


@pytest.mark.parametrize(
    ("text", "is_allowed"),
    [
        ("f(Tensor(a!) x, int n=1, bool added=False) -> Tensor", True),
        ("f(Tensor(a!) x, int n=1, *, bool added) -> Tensor", False),
        ("f(Tensor(a!) x, bool added=False, int n=1) -> Tensor", False),
        ("f(Tensor(a!) x, int n=2) -> Tensor", False),
        ("f(Tensor(a!) x, SymInt n=1) -> Tensor", False),
        ("f(Tensor(a!) y, int n=1) -> Tensor", False),
        ("f(Tensor x, int n=1) -> Tensor", False),
        ("f(Tensor(a!) x) -> Tensor", False),
        ("f(Tensor(a!) x, int n=1) -> (Tensor, Tensor)", False),
    ],
)
def test_the_only_change_allowed_is_a_last_argument_with_a_default(text, is_allowed):
    old = torch._C.parse_schema("f(Tensor(a!) x, int n=1) -> Tensor")
    assert extends(torch._C.parse_schema(text), old) == is_allowed


def test_the_registry_has_every_operator_that_a_backend_can_replace():
    hybrid = {f"hybrid_{name}" for name in ssm_cuda.hybrid.reference.__all__}
    registered = {operator.registered_name for operator in OPERATORS.values()}
    assert registered == {*ssm_cuda.reference.__all__, *hybrid}


@each_sample(where=has_kernels)
def test_operator_gives_the_results_of_the_function(sample, device):
    args = sample.arguments(device)
    expected, incoming = sample.run(args)
    call = sample.operator.entry_point("operator")
    assert_same_bits(sample.run(args, incoming, call)[0], expected)


@each_sample(where=has_kernels)
def test_operator_has_the_defaults_of_the_function(sample):
    operator = sample.operator
    parameters = inspect.signature(operator.function).parameters

    def required():
        args = sample.arguments("cpu")
        return {
            k: args[k]
            for k, p in parameters.items()
            if k in args and (p.default is p.empty or k in operator.needed)
        }

    y = operator.first_result(required(), operator.entry_point("operator"))
    expected = operator.first_result(required())
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)


@each_sample(where=has_kernels)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("autocast", [False, True])
def test_without_gradients(sample, mode, autocast, device):
    operator, args = sample.operator, sample.arguments(device)
    if not operator.writes:
        for value in floats_in(args).values():
            value.requires_grad_()

    def output(copied):
        copies = {name: args[name].clone() for name in args.keys() & set(copied)}
        return operator.first_result(args | copies)

    expected = output(WRITTEN)
    assert expected.requires_grad != operator.writes
    with mode(), torch.autocast(device, torch.bfloat16, enabled=autocast):
        # The second call gets only tensors that were made in this mode.
        for y in (output(WRITTEN), output(tensors_in(args))):
            assert torch.equal(y, expected) and not y.requires_grad


@each_sample_and_entry_point(has_kernels)
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_autocast_changes_nothing(sample, entry_point, backend, device):
    args, call = sample.arguments(device), sample.operator.entry_point(entry_point)
    autocast = torch.autocast(device, torch.bfloat16)
    with ssm_cuda.use_backend(backend):
        expected, incoming = sample.run(args, call=call)
        assert_same_bits(sample.run(args, incoming, autocast(call))[0], expected)
        # The other references have matrix products, whose backward passes torch would autocast.
        if backend == "native" or sample.operator.name in ("selective_scan", "chunk_scan"):
            assert_same_bits(autocast(sample.run)(args, incoming, call)[0], expected)


@each_sample_and_entry_point(has_own_derivative)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("autocast", ["never", "forward", "both passes"])
def test_activation_checkpointing(sample, entry_point, reentrant, autocast, device):
    args, call = sample.arguments(device), sample.operator.entry_point(entry_point)
    expected, incoming = sample.run(args, call=call)
    leaves = {name: value.requires_grad_() for name, value in floats_in(args).items()}

    def region(*values):
        outputs = tree_leaves(call(**args | dict(zip(leaves, values, strict=True))))
        return tuple(outputs[: len(sample.outputs)])

    with torch.autocast(device, torch.float16, enabled=autocast != "never"):
        outputs = checkpoint(region, *leaves.values(), use_reentrant=reentrant)
    with torch.autocast(device, torch.bfloat16, enabled=autocast == "both passes"):
        torch.autograd.backward(outputs, list(incoming.values()))
    results = dict(zip(sample.outputs, outputs, strict=True))
    assert_same_bits(results | {f"d{name}": leaf.grad for name, leaf in leaves.items()}, expected)


@each_sample(where=has_kernels)
def test_lazily_negated_inputs(sample, device):
    args = sample.arguments(device)
    expected = sample.run(args, wanted=())[0]
    for name in floats_in(args).keys() - set(WRITTEN):
        lazy = torch._neg_view(-args[name])
        assert lazy.is_neg()
        assert_same_bits(sample.run(args | {name: lazy}, wanted=())[0], expected)


@each_sample()
@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_tensors_without_values(sample, kind):
    args = sample.arguments("cpu")
    expected = sample.run(args, wanted=())[0]
    mode = FakeTensorMode() if kind == "fake" else contextlib.nullcontext()
    convert = mode.from_tensor if kind == "fake" else lambda value: value.to("meta")
    args |= {name: convert(value) for name, value in tensors_in(args).items()}
    with mode:
        results = sample.run(args, wanted=())[0]
    for name, result in results.items():
        assert result.untyped_storage().device.type == "meta"
        assert (result.shape, result.dtype) == (expected[name].shape, expected[name].dtype)
