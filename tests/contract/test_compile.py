"""Every operator under opcheck, torch.compile and torch.export."""

import io

import pytest
import torch
from support import assert_same_bits
from support.registry import (
    WRITTEN,
    each_sample,
    each_sample_and_entry_point,
    floats_in,
    has_kernels,
    samples_of,
    tensors_in,
)
from support.transforms import dynamic_shapes

from ssm_cuda._testing import relative_error

pytestmark = pytest.mark.filterwarnings(
    "ignore:Torchinductor does not support code generation for complex"
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def assert_passes_opcheck(sample, args):
    operator = sample.operator
    report = torch.library.opcheck(operator.overload(args), (), operator.operator_arguments(args))
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.one_for_each_operator
@each_sample(where=has_kernels)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_opcheck(sample, requires_grad, device):
    args = sample.arguments(device)
    for value in floats_in(args).values():
        value.requires_grad_(requires_grad and not sample.operator.writes)
    assert_passes_opcheck(sample, args)


@each_sample("writing_overloads")
def test_opcheck_of_the_overloads_that_write(sample, device):
    assert_passes_opcheck(sample, sample.arguments(device))


def skip_if_dynamo_refuses(sample, entry_point):
    out = sample.arguments("cpu").get("out") if entry_point == "operator" else None
    if out is not None and not out.is_contiguous() and torch.__version__ < "2.13":
        pytest.skip("this Dynamo takes only a contiguous `out` in a call of torch.ops")


def assert_one_graph_for_all_sizes(sample, entry_point, backend, device):
    skip_if_dynamo_refuses(sample, entry_point)
    operator = sample.operator
    eager = operator.entry_point(entry_point)
    compiled = operator.entry_point(
        entry_point, torch.compile(backend=backend, fullgraph=True, dynamic=True)
    )
    for index, sizes in enumerate(operator.sizes):
        args = sample.arguments(device, **sizes)
        expected, incoming = sample.run(args, call=eager)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            results, _ = sample.run(args, incoming, compiled)
        if operator.compiles_exactly:
            assert_same_bits(results, expected)
        elif operator.is_hybrid:
            torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)
        else:
            assert all(relative_error(results[name], v) < 1e-6 for name, v in expected.items())
        for name in args.keys() & set(WRITTEN) - set(operator.only_read):
            assert results[name]._version > args[name].clone()._version


@pytest.mark.costly(10)
@each_sample_and_entry_point()
def test_one_graph_for_all_sizes(sample, entry_point, device):
    assert_one_graph_for_all_sizes(sample, entry_point, "aot_eager", device)


@pytest.mark.costly(4)
@pytest.mark.parametrize("sample", [each for each in samples_of() if each.inductor], ids=str)
@pytest.mark.parametrize("entry_point", ["function", "operator"])
def test_one_inductor_graph_for_all_sizes(sample, entry_point, device):
    assert_one_graph_for_all_sizes(sample, entry_point, "inductor", device)


def our_operators(program):
    return {str(node.target) for node in program.graph.nodes if "ssm_cuda" in str(node.target)}


@pytest.mark.one_for_each_operator
@each_sample_and_entry_point(has_kernels)
@pytest.mark.parametrize("strict", [False, True])
def test_export(sample, entry_point, strict, device):
    """The graph has the public operator alone, and after saving it serves other sizes."""
    if strict:
        skip_if_dynamo_refuses(sample, entry_point)
    operator = sample.operator
    call = operator.entry_point(entry_point)
    traced = sample.arguments(device, **operator.sizes[0])
    args = sample.arguments(device, **operator.sizes[2 if operator.exports_any_size else 0])
    options = {name: value for name, value in args.items() if not torch.is_tensor(value)}

    class Model(torch.nn.Module):
        def forward(self, tensors):
            return call(**tensors, **options)

    shapes = dynamic_shapes(tensors_in(traced), tensors_in(args))
    program = torch.export.export(
        Model(), (tensors_in(traced),), dynamic_shapes=shapes, strict=strict
    )
    saved = io.BytesIO()
    torch.export.save(program, saved)
    saved.seek(0)
    loaded = torch.export.load(saved)
    assert our_operators(loaded) == {str(operator.overload(args))}
    if not operator.writes:
        assert our_operators(program.run_decompositions()) == our_operators(loaded)
    module = loaded.module()
    expected, incoming = sample.run(args, call=call)
    assert_same_bits(sample.run(args, incoming, lambda **a: module(tensors_in(a)))[0], expected)
