"""Valid calls with an argument or two spoiled. Each raises or returns, and the process lives."""

import contextlib
import os
import warnings

import pytest
import torch
from support import OPERATOR_ERRORS
from support.outcomes import Recorder, run, snapshot, stray_writes
from support.recipes import WITH_KERNELS, WITH_RECIPES, random_call
from support.registry import OPERATORS
from torch.utils._pytree import tree_leaves

import ssm_cuda
import ssm_cuda.hybrid
from ssm_cuda import _testing
from ssm_cuda._cli import selfcheck

TRIES = 8  # For each valid call.
INTEGERS = [-1, 0, 1, 2, 3, 7, 2**45, 2**62, 2**63 - 1, -(2**63)]
ODD_TYPES = [
    torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64, torch.float8_e4m3fn,
    torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128,
]  # fmt: skip
STRANGERS = [None, "a", 1.5, 3, 2**70, [], (1.0,), (2.0, 1.0), torch.nan, torch.int8, object()]


def _resized(draw, tensor):
    shape = list(tensor.shape) or [1]
    axis = draw.randrange(len(shape))
    shape[axis] = draw.one_of(0, 1, shape[axis] + 1, max(shape[axis] - 1, 0), 2 * shape[axis])
    return tensor.new_zeros(shape)


def _with_wild_values(draw, tensor):
    values = tensor.clone(memory_format=torch.contiguous_format)
    if tensor.numel() > 0 and tensor.dtype in (torch.int32, torch.int64):
        limits = torch.iinfo(tensor.dtype)
        wild = draw.one_of(-2, -1, 0, 1, 1000, limits.min, limits.max, limits.max // 64)
        values.view(-1)[draw.randrange(tensor.numel())] = wild
    elif tensor.is_floating_point():
        values.fill_(draw.one_of(torch.nan, torch.inf, -torch.inf, torch.finfo(tensor.dtype).max))
    return values


def _without_memory(tensor):
    """As sharding and offloading leave a parameter between its uses."""
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


TENSOR_FAULTS = [
    _resized,
    _resized,
    _with_wild_values,
    _with_wild_values,
    lambda draw, t: t.to(draw.choice(ODD_TYPES)),
    lambda draw, t: t.new_zeros(t.shape[1:]),
    lambda draw, t: t.new_zeros(()),
    lambda draw, t: t.unsqueeze(draw.randint(0, t.dim())),
    lambda draw, t: t[(None,) * draw.one_of(3, 9)],
    lambda draw, t: t.permute(draw.sample(range(t.dim()), t.dim())),
    lambda draw, t: t.new_zeros(()).expand(t.shape),
    lambda draw, t: t.new_zeros((), dtype=torch.float32).expand(2**45, *t.shape[1:][-1:]),
    lambda draw, t: t.to(draw.one_of("meta", "cpu")),
    lambda draw, t: t.new_zeros(t.shape).to_sparse(),
    lambda draw, t: t if t.dtype == torch.bool else torch._neg_view(t),
    lambda draw, t: _without_memory(t),
    lambda draw, t: draw.choice(STRANGERS),
]


def _spoiled_value(draw, value):
    if torch.is_tensor(value):
        return draw.choice(TENSOR_FAULTS)(draw, value)
    if isinstance(value, int) and draw.chance(0.7):
        return draw.choice(INTEGERS)
    return draw.choice([*STRANGERS, torch.ones(2), -1.0, torch.inf])


def spoiled(call):
    args, draw = dict(snapshot(call).args), call.draw
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in draw.sample(list(args), min(draw.one_of(1, 1, 2), len(args))):
            args[name] = _spoiled_value(draw, args[name])
    return call._replace(args=args)


def _is_readable(value):
    dense = torch.is_tensor(value) and value.layout == torch.strided and not value.is_meta
    return dense and not value.is_neg() and value.untyped_storage().nbytes() > 0


def _is_out_of_memory(error):
    """The second is how torch says it without its caching allocator, as under a sanitizer."""
    return isinstance(error, torch.OutOfMemoryError) or (
        "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ
        and str(error).startswith("CUDA error: out of memory")
    )


@pytest.mark.sanitize
@pytest.mark.parametrize("operator", WITH_RECIPES)
def test_function_says_what_is_wrong_and_changes_nothing(operator, device, seeds):
    reports, refused = [], 0
    for seed in seeds:
        valid = random_call(operator, seed, device)
        for call in (spoiled(valid) for _ in range(TRIES)):
            readable = call._replace(args={k: v for k, v in call.args.items() if _is_readable(v)})
            before = snapshot(readable)
            try:
                call.function(**call.args)
            except Exception as error:
                refused += 1
                clear = isinstance(error, ValueError | TypeError) and ": " in str(error)[:24]
                if not (clear or _is_out_of_memory(error)):
                    reports.append(f"seed {seed}: {error!r:.300}{call}")
                if changed := stray_writes(readable, before):
                    reports.append(f"seed {seed}: {changed} changed before {error!r:.300}{call}")
    if reports:
        pytest.fail("\n".join(reports), pytrace=False)
    assert refused >= len(seeds)


each_with_kernels = pytest.mark.parametrize("operator", WITH_KERNELS)


def operator_calls(operator, seed, device):
    valid = random_call(operator, seed, device)
    with Recorder(valid.draw) as recorder:
        run(valid)
    return recorder.calls


@pytest.mark.sanitize
@each_with_kernels
@pytest.mark.filterwarnings("ignore")
def test_torch_ops_survive(operator, device, seeds):
    refused = 0
    for seed in seeds:
        calls = operator_calls(operator, seed, device)
        for call in (spoiled(call) for call in calls for _ in range(TRIES)):
            refused += 1
            with contextlib.suppress(Exception):
                call.function(*call.args.values())
                refused -= 1
    if device == "cuda":
        torch.cuda.synchronize()  # A fault in a kernel shows here.
    assert refused >= len(seeds)


def tensor_arguments(operator, device):
    """Each call of some of our operators, with the schema of each tensor that it must have."""
    for call in (call for seed in range(8) for call in operator_calls(operator, seed, device)):
        for argument in call.function._schema.arguments:
            if isinstance(argument.type, torch.TensorType):
                yield call, argument


@each_with_kernels
def test_torch_ops_refuse_none_for_a_tensor(operator, device):
    """torch lets it through, as an undefined tensor."""
    in_python = ("_s5_scan_backward", "_gamma_scan_backward")  # They read only what they need.
    for call, argument in tensor_arguments(operator, device):
        if call.function.overloadpacket.__name__ not in in_python:
            # The last is torch's, if no tensor is left to choose a device by.
            with pytest.raises((*OPERATOR_ERRORS, TypeError), match=r" must |no tensor arguments"):
                call.function(*(call.args | {argument.name: None}).values())


@pytest.mark.parametrize(
    "operator",
    [
        name
        for name in WITH_RECIPES
        if "update" in name or name in ("silu_and_mul", "splitk_reduce")
    ],
)
def test_torch_ops_write_no_lazy_tensor(operator, device):
    written = [(c, a.name) for c, a in tensor_arguments(operator, device) if a.is_write]
    for call, name in written:
        with pytest.raises(ValueError, match=f"{name} is written, so it must not be a lazy"):
            call.function(*(call.args | {name: torch._neg_view(call.args[name])}).values())
    assert written


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("operator", WITH_RECIPES)
def test_a_freed_tensor_is_refused(operator, backend, device):
    for function, args, _ in (random_call(operator, seed, device) for seed in range(8)):
        for name in [name for name, v in args.items() if torch.is_tensor(v) and v.numel() > 0]:
            with ssm_cuda.use_backend(backend), pytest.raises(ValueError, match="must have memory"):
                function(**args | {name: _without_memory(args[name])})


DIFFERENTIABLE = [
    entry for entry in selfcheck._OPERATORS if not OPERATORS[entry[0].__name__].writes
]


@pytest.mark.parametrize("entry", DIFFERENTIABLE, ids=lambda entry: entry[0].__name__)
def test_a_tensor_freed_before_the_backward_pass_is_named(entry, device):
    function, _, calls = entry
    args = next(iter(calls(torch.float32, device).values()))
    name = next(name for name in ("C", "B", "weight", "a") if name in args)
    leaf = args[name].clone().requires_grad_()
    x = _testing.input_of(args).requires_grad_()
    y = tree_leaves(function(**args | {name: leaf}))[0]
    leaf.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"{name} must have memory"):
        torch.autograd.grad(y.sum(), x)


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_an_integer_of_any_size_serves_as_a_float(backend):
    q = torch.ones(1, 1, 2, 4)
    with ssm_cuda.use_backend(backend):
        torch.testing.assert_close(ssm_cuda.hybrid.fmha(q, q, q, 2**70), q)
        torch.testing.assert_close(ssm_cuda.rms_norm(q, None, eps=2**70) * 2.0**35, q)


def test_a_missing_state_is_named_beside_a_lazy_input():
    args = _testing.for_pool(_testing.s5_arguments(1, 4, modes=4))
    with pytest.raises(TypeError, match="s5_update: state must be a tensor"):
        ssm_cuda.s5_update(**args | {"state": None, "B": args["B"].conj()})


def test_an_index_beyond_64_bits_is_named():
    with pytest.raises(ValueError, match="state_update: pad_index must fit in 64 bits"):
        ssm_cuda.state_update(**_testing.state_update_arguments(1, 2, 3), pad_index=2**63)


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_out_of_memory_has_its_type_in_either_backend(backend):
    args = _testing.chunk_states_arguments(2**45, 1, 3, 1, 2, 2)
    with ssm_cuda.use_backend(backend), pytest.raises(torch.OutOfMemoryError):
        ssm_cuda.chunk_states(**args)
