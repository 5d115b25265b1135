"""Bad input gets the same words from every entry point, and changes nothing."""

import pytest
import torch
from support import error_of
from support.refusals import ENTRY_POINTS, assert_refused
from support.registry import (
    OPERATORS,
    WRITTEN,
    each_sample,
    has_kernels,
    is_an_update,
    tensors_in,
)
from torch.autograd import forward_ad

import ssm_cuda

REFUSALS = [
    pytest.param(refusal, entry_point, id=f"{operator.name}-{index}-{entry_point}")
    for operator in OPERATORS.values()
    for index, refusal in enumerate(operator.refusals)
    for entry_point in ENTRY_POINTS[: None if refusal.reaches_the_operator else 2]
]


@pytest.mark.every_case
@pytest.mark.parametrize(("refusal", "entry_point"), REFUSALS)
def test_bad_input(refusal, entry_point, device):
    operator = refusal.sample.operator
    moved = {name: value.to(device) for name, value in tensors_in(refusal.changes).items()}
    args = refusal.sample.arguments(device) | refusal.changes | moved
    error = error_of(entry_point, refusal.error)
    assert_refused(operator, entry_point, args, error, refusal.pattern)


@each_sample(where=is_an_update)
@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_expanded_state(sample, entry_point):
    args = sample.arguments("cpu")
    args["state"] = args["state"][:1].expand_as(args["state"])
    message = "state is written, so it must not be expanded, got stride 0 on axis 0"
    assert_refused(sample.operator, entry_point, args, error_of(entry_point), message)


@each_sample(where=is_an_update)
@pytest.mark.parametrize("entry_point", ENTRY_POINTS[:3])
def test_state_that_is_a_lazy_conjugate_or_negation(sample, entry_point):
    args = sample.arguments("cpu")
    state = args["state"]
    message = "state is written, so it must not be a lazy"
    for lazy in [torch._neg_view(state), *([state.conj()] if state.is_complex() else [])]:
        changed = args | {"state": lazy}
        assert_refused(sample.operator, entry_point, changed, error_of(entry_point), message)


@each_sample(where=is_an_update)
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_update_refuses_when_a_gradient_is_required(sample, backend, device):
    operator, args = sample.operator, sample.arguments(device)
    for name in args.keys() & {"state", operator.input, "B"}:
        tracked = args | {name: args[name].clone().requires_grad_()}
        message = f".* but {name} requires a gradient"
        assert_refused(operator, backend, tracked, RuntimeError, message)
        with torch.no_grad(), ssm_cuda.use_backend(backend):
            assert not operator.first_result(tracked).requires_grad


@each_sample(where=is_an_update)
def test_update_refuses_a_tangent(sample):
    operator, args = sample.operator, sample.arguments("cpu")
    x = args[operator.input]
    with forward_ad.dual_level():
        assert operator.first_result(args).isfinite().all()
        with pytest.raises(RuntimeError, match="has no derivative"):
            operator.function(**args | {operator.input: forward_ad.make_dual(x, x)})


@each_sample("mixed_types", lambda operator: not operator.is_hybrid)
@pytest.mark.parametrize("entry_point", ["native", "operator"])
def test_tensor_on_another_device(sample, entry_point, cuda):
    args = sample.arguments(cuda)
    name = next(name for name in ("C", "B", "weight", "b", "A") if name in args)
    args[name] = args[name].cpu()
    assert_refused(sample.operator, entry_point, args, error_of(entry_point), f"{name} must be on ")


@pytest.mark.parametrize(
    "name",
    [
        "selective_scan",
        "chunk_scan",
        "causal_conv1d",
        "selective_scan_update",
        "chunk_scan_update",
        "mamba3_scan",
    ],
)
def test_out_of_memory(name, device):
    """A pool stays as it was, and the next call works."""
    sample = OPERATORS[name].mixed_types[0]
    args, longer = (sample.arguments(device, length=length) for length in (1, 2))
    args.pop("seq_idx", None)

    def endless(name):
        pairs = zip(args[name].shape, longer[name].shape, strict=True)
        return args[name].expand([size if size == other else 2**45 for size, other in pairs])

    before = {name: args[name].clone() for name in WRITTEN if name in args}
    with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
        sample.operator.function(**args | {name: endless(name) for name in tensors_in(args)})
    assert all(torch.equal(args[name], value) for name, value in before.items())
    assert sample.operator.function(**args).isfinite().all()


@each_sample("mixed_types", has_kernels)
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_nested_tensor(sample):
    operator, args = sample.operator, sample.arguments("cpu")
    name = next(iter(args)) if operator.is_hybrid else operator.input
    with pytest.raises(TypeError, match=f"{name} must be a dense tensor, got nested"):
        operator.function(**args | {name: torch.nested.nested_tensor(list(args[name]))})
