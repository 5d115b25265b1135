"""The linear layer of a decoding step: its kernels, and the calls that reach it."""

import pytest
import torch
import torch.nn.functional as F
from support import LAYOUTS, OPERATOR_ERRORS, each_dtype, poisoned_allocations
from support.language_models import each_kind, tiny_model, tokens
from support.layers import assert_near, operators_run
from support.plans import on_each_instruction_set, threads
from torch.overrides import TorchFunctionMode

import ssm_cuda
from ssm_cuda._ops import few_rows
from ssm_cuda.nn import GatedMLP, Mamba, Mamba2, Mamba3

kernel = torch.ops.ssm_cuda._linear


def arguments(rows, outputs, inputs, dtype=torch.float32, length=1):
    """Each is a slice, with NaN beside it."""
    torch.manual_seed(0)
    x = torch.full((rows, length + 1, inputs + 3), torch.nan, dtype=dtype)[:, 1:, 1:-2]
    weight = torch.full((outputs, inputs + 3), torch.nan, dtype=dtype)[:, 1:-2]
    bias = torch.full((outputs, 2), torch.nan, dtype=dtype)[:, 0]
    return x.normal_(), weight.normal_(), bias.normal_()


def assert_right(x, weight, bias):
    with poisoned_allocations():
        y = kernel(x, weight, bias)
    exact = x.double() @ weight.double().T
    assert y.shape == exact.shape and y.dtype == x.dtype
    assert_near(y, exact if bias is None else exact + bias, x.dtype)


@pytest.mark.sanitize
@pytest.mark.usefixtures("each_kernel")
@on_each_instruction_set
class TestKernel:
    @each_dtype
    def test_each_number_of_rows(self, dtype):
        for rows in range(17):
            assert_right(*arguments(rows, 70, 203, dtype))

    @each_dtype
    def test_widths_around_a_vector(self, dtype):
        for outputs in (0, 1, 7, 8, 9, 16, 17, 63, 64, 65, 131):
            for inputs in (0, 1, 2, 15, 16, 17, 191, 192, 193, 385):
                assert_right(*arguments(3, outputs, inputs, dtype))

    def test_several_tokens_with_any_strides(self):
        x, weight, bias = arguments(3, 40, 50, length=5)
        for each in (x, x.transpose(0, 1), x.mT.contiguous().mT, x[:1].expand(2, -1, -1), x[:, :0]):
            assert_right(each, weight, bias)

    def test_a_model_size_with_each_kind_of_bias(self):
        x, weight, bias = arguments(4, 3352, 768)
        for each in (None, bias.contiguous(), bias.bfloat16()):
            assert_right(x, weight, each)

    def test_infinities_keep_to_their_row_and_output(self):
        x, weight, bias = arguments(2, 21, 200)
        x[1, 0, 199] = weight[20, 0] = torch.inf
        finite = torch.ones(2, 1, 21, dtype=torch.bool)
        finite[1] = finite[..., 20] = False
        assert torch.equal(kernel(x, weight, bias).isfinite(), finite)

    def test_the_bits_depend_on_neither_the_threads_nor_the_other_rows(self):
        x, weight, bias = arguments(15, 500, 403)
        alone = torch.cat([kernel(row, weight, bias) for row in x.split(1)])
        for count in (1, 2, 7):
            with threads(count):
                assert torch.equal(kernel(x, weight, bias), alone)


@pytest.mark.sanitize
@each_dtype
@pytest.mark.parametrize("is_aligned", [False, True])
def test_the_kernel_of_a_gpu(cuda, dtype, is_aligned):
    for outputs, inputs in ((0, 8), (1, 0), (7, 8), (9, 48), (80, 776), (131, 1536), (33, 9000)):
        x, weight, bias = (each.to(cuda) for each in arguments(2, outputs, inputs, dtype, length=2))
        x = x if is_aligned else LAYOUTS["no unit stride"](x)
        weight = LAYOUTS["padded" if is_aligned else "unaligned"](weight)
        for rows in (x, x[:0], x[:1], x[:, :1], x.flatten(0, 1)[:3, None]):
            assert_right(rows, weight, bias if outputs % 2 else None)
        assert torch.equal(kernel(x, weight, bias)[:1, :1], kernel(x[:1, :1], weight, bias))


def test_a_kernel_that_starts_early_sees_the_result_of_the_one_before(cuda):
    """Each product's result is the weight and the input of the next."""
    with torch.no_grad():
        x = torch.randn(4, 1, 2**16, device=cuda)
        weight = torch.randn(2048, 2**16, device=cuda) / 2**8
        exact = (x.double() @ weight.double().T)[:, 0]
        for _ in range(20):
            y = kernel(x, weight, None)
            assert_near(kernel(y, y[:, 0], None)[:, 0], exact @ exact.T, torch.float32)
            y.fill_(torch.nan)


def test_the_kernel_refuses_bad_arguments():
    x, weight, bias = arguments(9, 8, 6)
    for args in (
        (x[..., :5], weight, bias),
        (x[0], weight, bias),
        (x[:1].expand(17, -1, -1), weight, bias),
        (x, weight[0], bias),
        (x, weight, bias[:7]),
        (x.half(), weight, bias),
        (x, weight.T.contiguous().T, bias),
    ):
        with pytest.raises(OPERATOR_ERRORS, match="linear: "):
            kernel(*args)


def dense_arguments():
    return [each.contiguous() for each in arguments(2, 8, 6)]


def test_other_calls_get_the_result_of_torch():
    x, weight, bias = dense_arguments()
    assert operators_run(lambda: few_rows.linear(x, weight, bias)) == {"_linear"}
    for args in (
        (x[0], weight, bias),
        (x.repeat(9, 1, 1), weight, bias),
        (x.double(), weight.double(), None),
        (x, weight.T.contiguous().T, bias),
        (x, weight[0], None),
        (x, weight.to_sparse_csr(), None),
        (x, weight, bias[:1]),
    ):
        assert torch.equal(few_rows.linear(*args), F.linear(*args))
    with torch.autocast("cpu"):
        assert few_rows.linear(x, weight, bias).dtype == torch.bfloat16
    with ssm_cuda.use_backend("reference"):
        assert not operators_run(lambda: few_rows.linear(x, weight, bias))


def test_bad_calls_get_the_error_of_torch():
    x, weight, bias = dense_arguments()
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        few_rows.linear(x, weight[:, :5], None)
    with pytest.raises(RuntimeError, match="same dtype"):
        few_rows.linear(x, weight.half(), None)
    with pytest.raises(RuntimeError, match="same dtype"):
        few_rows.linear(x, weight, bias.half())


@pytest.mark.parametrize("kind", [RuntimeError, ValueError])
def test_a_failure_of_the_kernel_is_raised(monkeypatch, kind):
    def fail(*args):
        raise kind("ssm_cuda: unspecified launch failure")

    monkeypatch.setattr(few_rows, "_kernel", fail)
    with pytest.raises(kind, match="unspecified launch failure"):
        few_rows.linear(*dense_arguments())


def test_a_result_that_does_not_fit_in_memory_is_not_tried_again():
    x, weight, _ = dense_arguments()
    with pytest.raises(torch.OutOfMemoryError, match="linear tried to allocate"):
        few_rows.linear(x, weight[:1].expand(2**50, -1), None)


@pytest.mark.parametrize("index", range(3))
def test_each_argument_keeps_its_derivatives(index):
    args = dense_arguments()

    def of_one(linear):
        return lambda value: linear(*args[:index], value, *args[index + 1 :])

    expected = torch.autograd.functional.jacobian(of_one(F.linear), args[index])
    assert_near(torch.autograd.functional.jacobian(of_one(few_rows.linear), args[index]), expected)
    assert_near(torch.func.jacfwd(of_one(few_rows.linear))(args[index]), expected)


def test_a_mode_that_replaces_linear_layers_takes_effect():
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return 2 * result if function is F.linear else result

    args = dense_arguments()
    with Doubling():
        y = few_rows.linear(*args)
    assert torch.equal(y, 2 * F.linear(*args))


def test_a_replaced_function_or_call_takes_effect(monkeypatch):
    mlp, x, calls = GatedMLP(16).requires_grad_(False), torch.randn(2, 1, 16), []

    def counted(function):
        return lambda *args: calls.append(function) or function(*args)

    for owner, name, count in ((F, "linear", 2), (torch.nn.Module, "__call__", 3)):
        calls.clear()
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, counted(getattr(owner, name)))
            mlp(x)
        assert len(calls) == count


def torch_products(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        call()
    return sum(event.name == "aten::linear" for event in trace.events())


@each_kind
def test_generation_leaves_only_the_prompt_to_torch(kind):
    model, prompt = tiny_model(kind), tokens(2, 20)
    of_prompt = torch_products(lambda: model.generate(prompt, 21))
    assert 0 < of_prompt == torch_products(lambda: model.generate(prompt, 25))


@torch.no_grad()
def test_a_masked_step_in_parts_leaves_nothing_to_torch():
    layer, x, mask = Mamba(32, use_fast_path=False), torch.randn(2, 1, 32), torch.ones(2, 1)
    cache = layer.allocate_inference_cache(2, 0)
    assert torch_products(lambda: layer.step(x, *cache, attention_mask=mask)) == 0


@pytest.mark.parametrize("kind", [Mamba, Mamba2, Mamba3])
@each_dtype
@torch.no_grad()
def test_a_step_of_a_few_rows_has_the_bits_of_each_row_alone(kind, dtype):
    layer, x = kind(96, dtype=dtype), torch.randn(3, few_rows.MAX_ROWS[dtype], 1, 96, dtype=dtype)

    def decode(steps):
        cache = layer.allocate_inference_cache(steps.shape[1], 0)
        return torch.cat([layer.step(each, *cache)[0] for each in steps], 1)

    assert torch.equal(decode(x), torch.cat([decode(row) for row in x.split(1, 1)]))
