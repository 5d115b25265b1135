"""Comparison with float64."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._arguments import POOL_OF, Arguments, input_of

Results = dict[str, Tensor]


class Bounds(NamedTuple):
    output: float
    gradient: float


# Of the relative error, by the type of the result.
BOUNDS = {
    torch.float32: Bounds(2e-5, 2e-4),
    torch.float16: Bounds(1.5e-3, 5e-3),
    torch.bfloat16: Bounds(6e-3, 2e-2),
}
POOLS = (*POOL_OF.values(), "conv_state", "ring_x", "ring_B", "ring_dt")
MAMBA3_OUTPUTS = ("y", "final_phase", "final_state", "final_B", "final_x")
OUTPUTS = (*MAMBA3_OUTPUTS, "states", "dA_cumsum", "sum", *POOLS)
PHASES = ("final_phase", "phase_state")


def operand_type(arguments: Arguments) -> torch.dtype:
    """On a GPU, the chunk scan rounds the operands of its products to its activations' type.

    Mamba-3's scan does so only for bfloat16.
    """
    x = input_of(arguments)
    if "trap" in arguments and x.dtype == torch.float16:
        return torch.float32
    types = {arguments[name].dtype for name in "xBCz" if arguments.get(name) is not None}
    in_chunks = x.dim() == 4 and "weight" not in arguments
    return x.dtype if x.is_cuda and in_chunks and len(types) == 1 else torch.float32


def bound(name: str, result: Tensor, operands: torch.dtype = torch.float32) -> float:
    operands = torch.float32 if name in PHASES else operands
    bounds = max(BOUNDS[result.dtype.to_real()], BOUNDS[operands])
    return bounds.output if name in OUTPUTS else bounds.gradient


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def relative_error(result: Tensor, exact: Tensor) -> float:
    """‖result - exact‖ / ‖exact‖. It is infinite if the result has a NaN or the wrong shape."""
    if result.shape != exact.shape:
        return float("inf")
    difference = (_widened(result) - _widened(exact)).norm()
    if difference == 0:
        return 0.0
    return float((difference / _widened(exact).norm()).nan_to_num(torch.inf, torch.inf))


def on_the_circle(phase: Tensor) -> Tensor:
    return torch.exp(1j * phase.double())


def named_error(name: str, result: Tensor, exact: Tensor) -> float:
    """The relative error of the result with this name. Phases are compared on the circle."""
    if name in PHASES:
        return relative_error(on_the_circle(result), on_the_circle(exact))
    return relative_error(result, exact)


def is_floating(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def in_float64(arguments: Arguments) -> Arguments:
    exact = {name: _widened(v) if is_floating(v) else v for name, v in arguments.items()}
    exact.pop("out_dtype", None)
    return exact


def _outputs(operator: Callable[..., Any], arguments: Arguments) -> Results:
    if "chunk_size" in arguments:
        return dict(zip(("states", "dA_cumsum", "final_state"), operator(**arguments), strict=True))
    if "dA_cumsum" in arguments or "b" in arguments:
        return {"y": operator(**arguments)}
    if "weight" in arguments and "activation" not in arguments:
        results = operator(**arguments)
        return (
            dict(zip(("y", "sum"), results, strict=True))
            if isinstance(results, tuple)
            else {"y": results}
        )
    names = MAMBA3_OUTPUTS if "trap" in arguments else ("y", "final_state")
    return dict(zip(names, operator(**arguments, return_final_state=True), strict=True))


def random_incoming(outputs: Results, generator: torch.Generator) -> Results:
    return {name: torch.empty_like(v).normal_(generator=generator) for name, v in outputs.items()}


def differentiate(
    scan: Callable[..., Any], arguments: Arguments, incoming: Results | None = None
) -> tuple[Results, Results]:
    """A scan's outputs and all its gradients, and the incoming gradients, by default random."""
    leaves = {name: v.detach().requires_grad_() for name, v in arguments.items() if is_floating(v)}
    outputs = _outputs(scan, arguments | leaves)
    if incoming is None:
        generator = torch.Generator(input_of(arguments).device).manual_seed(1)
        incoming = random_incoming(outputs, generator)
    reached = [name for name in incoming if outputs[name].requires_grad]
    gradients = torch.autograd.grad(
        [outputs[name] for name in reached],
        list(leaves.values()),
        [incoming[name].to(outputs[name].dtype) for name in reached],
        materialize_grads=True,
    )
    results = {name: output.detach() for name, output in outputs.items()}
    return results | {f"d{n}": g for n, g in zip(leaves, gradients, strict=True)}, incoming


def _errors(
    results: Results, exact: Results, operands: torch.dtype
) -> dict[str, tuple[float, float]]:
    return {
        name: (named_error(name, result, exact[name]), bound(name, result, operands))
        for name, result in results.items()
    }


def errors_against_float64(
    scan: Callable[..., Any],
    reference: Callable[..., Any],
    arguments: Arguments,
    incoming: Results | None = None,
) -> dict[str, tuple[float, float]]:
    """The error and its bound for each output and gradient."""
    results, incoming = differentiate(scan, arguments, incoming)
    exact, _ = differentiate(reference, in_float64(arguments), incoming)
    return _errors(results, exact, operand_type(arguments))


def update_errors(
    update: Callable[..., Tensor], reference: Callable[..., Tensor], arguments: Arguments
) -> dict[str, tuple[float, float]]:
    """The same for the output of an in-place operator, if it has one, and for its pools."""
    wide = in_float64({name: v for name, v in arguments.items() if name != "out"})
    results, exact = (
        ({} if y is None else {"y": y}) | {name: args[name] for name in POOLS if name in args}
        for y, args in ((update(**arguments), arguments), (reference(**wide), wide))
    )
    in_chunks = update.__name__ in ("chunk_scan_update", "mamba3_update")
    operands = operand_type(arguments) if in_chunks else torch.float32
    if update.__name__ == "mamba2_step":  # It rounds the convolution's result to this type.
        operands = arguments["x"].dtype
    return _errors(results, exact, operands)
