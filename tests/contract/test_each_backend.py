"""Every operator on the reference backend, in float64, and on a backend of the user's."""

import pytest
import torch
from support.registry import each_sample

import ssm_cuda
from ssm_cuda._testing import bound, in_float64, named_error, relative_error


@each_sample()
def test_samples_are_right(sample, device):
    sample.operator.assert_right(sample.arguments(device))


@each_sample()
def test_reference_backend(sample, device):
    with ssm_cuda.use_backend("reference"):
        sample.operator.assert_right(sample.arguments(device))


@each_sample(where=lambda operator: operator.is_hybrid)
def test_reference_backend_is_close_in_every_element(sample):
    args = sample.arguments("cpu")
    expected, incoming = sample.run(args)
    with ssm_cuda.use_backend("reference"):
        results, _ = sample.run(args, incoming)
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)


@each_sample()
def test_float64_goes_to_the_reference(sample):
    args = sample.arguments("cpu")
    narrow, incoming = sample.run(args)
    wide, _ = sample.run(in_float64(args), incoming)
    for name, result in narrow.items():
        assert wide[name].dtype.to_real() == torch.float64 or name == "lse", name
        is_gradient = name[1:] in args and name not in sample.outputs
        assert named_error(name, result, wide[name]) < bound(name if is_gradient else "y", result)
    first = next(iter(narrow))
    assert relative_error(narrow[first], wide[first]) > 0


@each_sample()
@pytest.mark.usefixtures("own_registry")
def test_registered_backend(sample):
    operator, args, calls = sample.operator, sample.arguments("cpu"), []

    def mine(*args, **keywords):
        calls.append(args)
        return operator.reference(*args, **keywords)

    ssm_cuda.register_backend("mine", {operator.registered_name: mine})
    with ssm_cuda.use_backend("mine"):
        results, _ = sample.run(args, wanted=())
    assert len(calls) == 1
    with ssm_cuda.use_backend("native" if operator.is_hybrid else "reference"):
        torch.testing.assert_close(results, sample.run(args, wanted=())[0])
