"""Runs a call and its backward pass, and compares what they gave with float64."""

import functools
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ssm_cuda
from ssm_cuda import _testing
from support import poisoned_allocations
from support.recipes import Call

# Inputs whose signs say nothing about how large a result usually is.
SIGNED = {"x", "u", "b", "v", "kv", "q", "input", "initial_state", "state", "states", "B", "C"}
SIGNED |= {"k", "kpe", "residual", "weight", "attn_splitk_out"}
SIGNED |= {"initial_B", "initial_x", "B_state", "x_state", "y_weight"}
SIGN_DRAWS = 8
OF_PHASES = (("d", "rate"), ("d", "initial_phase"))


class Backward(NamedTuple):
    """The inputs that want a gradient, and the gradients that come in, by the output's place."""

    wanted: list
    incoming: dict


def _outputs(call):
    results = call.function(**call.args)
    outputs = {} if results is None else dict(enumerate(tree_leaves(results)))
    return outputs | {name: call.args[name] for name in call.written}


def _random_backward(call, wanted, outputs):
    draw = call.draw
    reached = [place for place, output in outputs.items() if output.requires_grad]
    if reached and draw.chance(0.3):
        reached = [draw.choice(reached)]

    def gradient(output):
        values = torch.randn(output.shape, dtype=output.dtype, generator=draw.generator)
        return draw.placed(values, output.device)

    return Backward(wanted, {place: gradient(outputs[place]) for place in reached})


def run(call, backward=None):
    """Outputs by their place, written arguments by their name, and gradients as ("d", name)."""
    if backward is not None:
        wanted = backward.wanted
    else:
        share = 0 if call.written else call.draw.one_of(0, 0.4, 1, 1, 1)
        floats = [name for name, value in call.args.items() if _testing.is_floating(value)]
        wanted = [name for name in floats if call.draw.chance(share)]
    leaves = {name: call.args[name].detach().requires_grad_() for name in wanted}
    outputs = _outputs(call._replace(args=call.args | leaves))
    backward = backward or _random_backward(call, wanted, outputs)
    results = {place: output.detach() for place, output in outputs.items()}
    reached = [place for place in backward.incoming if outputs[place].requires_grad]
    if reached:
        gradients = torch.autograd.grad(
            [outputs[place] for place in reached],
            list(leaves.values()),
            [backward.incoming[place].to(outputs[place].dtype) for place in reached],
            materialize_grads=True,
        )
    else:
        gradients = [torch.zeros_like(leaf) for leaf in leaves.values()]
    return results | {("d", name): g for name, g in zip(wanted, gradients, strict=True)}, backward


def _wide(value):
    if not torch.is_tensor(value):
        return value
    dtype = torch.complex128 if value.is_complex() else torch.float64
    dtype = dtype if _testing.is_floating(value) else value.dtype
    return value.to("cpu", dtype, memory_format=torch.contiguous_format, copy=True)


def _exact(call, backward, flip_signs=False):
    def flipped(tensor):
        if not flip_signs or tensor is None:
            return tensor
        return tensor * call.draw.normal(*tensor.shape, dtype=torch.float64).sign()

    args = {k: flipped(_wide(v)) if k in SIGNED else _wide(v) for k, v in call.args.items()}
    args.pop("out_dtype", None)
    incoming = {place: flipped(_wide(g)) for place, g in backward.incoming.items()}
    with ssm_cuda.use_backend("reference"):
        return run(call._replace(args=args), Backward(backward.wanted, incoming))[0]


def _operand_type(call):
    """The narrowest type that the operator may round to on the way, as the docs give it."""
    name = call.function.__name__
    if name.startswith(("chunk", "mamba3")):
        return _testing.operand_type(call.args)
    if name == "mamba2_step":
        return call.args["x"].dtype
    if name.startswith(("fmha", "mla", "matmul", "softmax")):
        types = [v.dtype for v in call.args.values() if _testing.is_floating(v)]
        return max(types, key=_testing.BOUNDS.get)
    return torch.float32


def _norm(tensor):
    return float(tensor[tensor.isfinite()].norm())


def _distance(result, exact):
    """A value beyond the type's range is rightly infinite, and a float32 denormal rightly zero."""
    most = torch.finfo(result.dtype).max
    result, exact = (
        (torch.view_as_real(v) if v.is_complex() else v).clamp(-most, most)
        for v in (_wide(result), _wide(exact))
    )
    flushed = (result == 0) & (exact.abs() < torch.finfo(torch.float32).tiny)
    return float((result - exact)[~flushed].norm().nan_to_num(torch.inf, torch.inf))


def _memory(tensor):
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _with_own_memory(tensor):
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return tensor.new_empty(0).set_(_memory(tensor).clone().untyped_storage(), *place)


def snapshot(call):
    """The call with copies of its tensors, and of all the memory around them."""
    args = {k: _with_own_memory(v) if torch.is_tensor(v) else v for k, v in call.args.items()}
    return Call(call.function, args, call.draw)


class Recorder(TorchDispatchMode):
    """Keeps the calls that reach our operators, the backward ones too."""

    def __init__(self, draw):
        super().__init__()
        self.draw, self.calls = draw, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "ssm_cuda":
            schema = operator._schema.arguments
            values = [v.detach() if torch.is_tensor(v) else v for v in args]
            values += [argument.default_value for argument in schema[len(args) :]]
            named = {argument.name: v for argument, v in zip(schema, values, strict=True)}
            self.calls.append(snapshot(Call(operator, named, self.draw)))
        return operator(*args, **kwargs or {})


def stray_writes(call, before, allowed=()):
    """The arguments in or beside which memory has changed. Those `allowed` may change inside."""
    names = []
    for name, tensor in call.args.items():
        if torch.is_tensor(tensor):
            expected = before.args[name]
            if name in allowed:
                expected = _with_own_memory(expected).copy_(tensor)
            if not torch.equal(_memory(tensor), _memory(expected)):
                names.append(name)
    return names


def _is_phase(call, key):
    return key == "phase_state" or (key == 1 and call.function.__name__ == "mamba3_scan")


def _with_a_state(call):
    """Turning all of Mamba-3's phases alike changes no output unless a state comes in. So their
    gradient may be zero as a sum of terms that cancel, and its usual size is that with a state."""
    args = call.args
    if "initial_state" in args:
        return call
    rows = len(args["cu_seqlens"]) - 1 if "cu_seqlens" in args else len(args["x"])
    state = call.draw.normal(rows, *args["x"].shape[2:], args["B"].shape[-1])
    return call._replace(args=args | {"initial_state": state / 30})


def faults_of(call):
    """What is wrong with a call's results, in words.

    Small random calls often have results that cancel by chance, such as a sum for a single head.
    Where one is smaller than it usually is with random signs, the bound applies to the usual size.
    """
    before = snapshot(call)
    with poisoned_allocations():
        results, backward = run(call)
    faults = [f"{name} was overwritten" for name in stray_writes(call, before, call.written)]
    exact = _exact(before, backward)

    @functools.cache
    def with_random_signs(needs_state):
        like = _with_a_state(before) if needs_state else before
        return [_exact(like, backward, True) for _ in range(SIGN_DRAWS)]

    for key, result in results.items():
        if result.shape != exact[key].shape:
            faults.append(f"{key} has shape {tuple(result.shape)}")
            continue
        is_gradient = isinstance(key, tuple)
        if is_gradient and result.dtype != call.args[key[1]].dtype:
            faults.append(f"{key} has type {result.dtype}")
        if _is_phase(call, key):
            error = _testing.named_error("final_phase", result.cpu(), exact[key])
            if error > _testing.bound("final_phase", result):
                faults.append(f"{key} is off by {error:.1e} on the circle")
            continue
        bounds = max(_testing.BOUNDS[result.dtype.to_real()], _testing.BOUNDS[_operand_type(call)])
        error, size = _distance(result, exact[key]), _norm(exact[key])
        # Values below a type's normal range have fewer digits.
        limits = torch.finfo(result.dtype)
        error -= limits.tiny * limits.eps * result.numel() ** 0.5
        if error > bounds[is_gradient] * size:
            others = with_random_signs(key in OF_PHASES)
            usual = (sum(_norm(other[key]) ** 2 for other in others) / SIGN_DRAWS) ** 0.5
            if error > bounds[is_gradient] * usual:
                faults.append(f"{key} is off by {error:.1e} of {size:.1e}, usually {usual:.1e}")
    return faults
