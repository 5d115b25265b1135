"""Random inputs and comparison with float64, for `ssm-cuda check`, the tests and the benchmarks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

Arguments = dict[str, Any]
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
ACTIVATIONS = ("x", "dt", "B", "C", "z")
OUTPUTS = ("y", "final_state", "states", "dA_cumsum", "sum", "state")


def operand_type(arguments: Arguments) -> torch.dtype:
    """On a GPU, the chunk scan rounds the operands of its products to its activations' type."""
    x = arguments["x"]
    types = {arguments[name].dtype for name in "xBCz" if arguments.get(name) is not None}
    in_chunks = x.dim() == 4 and "weight" not in arguments
    return x.dtype if x.is_cuda and in_chunks and len(types) == 1 else torch.float32


def bound(name: str, result: Tensor, operands: torch.dtype = torch.float32) -> float:
    bounds = max(BOUNDS[result.dtype], BOUNDS[operands])
    return bounds.output if name in OUTPUTS else bounds.gradient


def relative_error(result: Tensor, exact: Tensor) -> float:
    """‖result - exact‖ / ‖exact‖. It is infinite if the result has a NaN or the wrong shape."""
    if result.shape != exact.shape:
        return float("inf")
    difference = (result.double() - exact.double()).norm()
    if difference == 0:
        return 0.0
    return float((difference / exact.double().norm()).nan_to_num(torch.inf, torch.inf))


def _random(device: torch.device | str, seed: int) -> tuple[torch.Generator, Callable[..., Tensor]]:
    generator = torch.Generator(device).manual_seed(seed)

    def normal(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=generator, device=device).to(dtype)

    return generator, normal


def selective_scan_arguments(
    batch: int,
    dim: int,
    length: int,
    states: int = 16,
    groups: int | None = None,
    *,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    state_rows: int | None = None,
    seed: int = 0,
) -> Arguments:
    """Every floating argument, with the decays of a trained model: dt near 0.02, A in -16..-1."""
    generator, normal = _random(device, seed)
    projection = (batch, states, length) if groups is None else (batch, groups, states, length)
    return {
        "x": normal(batch, dim, length, dtype=dtype),
        "dt": normal(batch, dim, length, dtype=dtype),
        "A": -1 - 15 * torch.rand(dim, states, generator=generator, device=device),
        "B": normal(*projection, dtype=dtype),
        "C": normal(*projection, dtype=dtype),
        "D": normal(dim),
        "z": normal(batch, dim, length, dtype=dtype),
        "dt_bias": 0.5 * normal(dim) - 4,
        "dt_softplus": True,
        "initial_state": normal(batch if state_rows is None else state_rows, dim, states),
    }


def chunk_scan_arguments(
    batch: int,
    length: int,
    heads: int,
    head_dim: int = 64,
    states: int = 128,
    groups: int = 1,
    *,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    state_rows: int | None = None,
    seed: int = 0,
) -> Arguments:
    """Every floating argument, with the same decays."""
    generator, normal = _random(device, seed)
    rows = batch if state_rows is None else state_rows
    return {
        "x": normal(batch, length, heads, head_dim, dtype=dtype),
        "dt": normal(batch, length, heads, dtype=dtype),
        "A": -1 - 15 * torch.rand(heads, generator=generator, device=device),
        "B": normal(batch, length, groups, states, dtype=dtype),
        "C": normal(batch, length, groups, states, dtype=dtype),
        "D": normal(heads),
        "z": normal(batch, length, heads, head_dim, dtype=dtype),
        "dt_bias": 0.5 * normal(heads) - 4,
        "dt_softplus": True,
        "initial_state": normal(rows, heads, head_dim, states),
    }


def chunk_states_arguments(chunk_size: int, *shape: int, **options: Any) -> Arguments:
    args = chunk_scan_arguments(*shape, **options)
    return {k: v for k, v in args.items() if k not in ("C", "D", "z")} | {"chunk_size": chunk_size}


def chunk_readout_arguments(chunk_size: int, *shape: int, **options: Any) -> Arguments:
    """Some of the running sums are above zero."""
    args = chunk_scan_arguments(*shape, **options)
    batch, length, heads, head_dim = args["x"].shape
    _, normal = _random(args["x"].device, 2)
    chunks = -(-length // chunk_size)
    return {name: args[name] for name in ("x", "C", "D")} | {
        "states": normal(batch, chunks, heads, head_dim, args["C"].shape[3]),
        "dA_cumsum": normal(batch, heads, chunks, chunk_size) - 1,
    }


def state_update_arguments(
    batch: int,
    *state_shape: int,
    groups: int = 1,
    tokens: int | None = None,
    slots: int | None = None,
    state_dtype: torch.dtype = torch.float32,
    **options: Any,
) -> Arguments:
    """The state is (dim, N) for Mamba-1, and (H, P, N) for Mamba-2."""
    length, options = 1 if tokens is None else tokens, options | {"state_rows": slots}
    if len(state_shape) == 2:
        dim, states = state_shape
        args = selective_scan_arguments(batch, dim, length, states, groups, **options)
        args |= {name: args[name].movedim(-1, 1).contiguous() for name in ACTIVATIONS}
    else:
        heads, head_dim, states = state_shape
        args = chunk_scan_arguments(batch, length, heads, head_dim, states, groups, **options)
    if tokens is None:
        args |= {name: args[name][:, 0] for name in ACTIVATIONS}
    return for_pool(args, state_dtype)


def for_pool(arguments: Arguments, state_dtype: torch.dtype = torch.float32) -> Arguments:
    """The arguments of an operator's in-place form."""
    others = {name: v for name, v in arguments.items() if name != "initial_state"}
    return {"state": arguments["initial_state"].to(state_dtype)} | others


def causal_conv1d_arguments(
    batch: int,
    dim: int,
    length: int,
    width: int = 4,
    *,
    channel_last: bool = False,
    kept: int | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    state_rows: int | None = None,
    seed: int = 0,
) -> Arguments:
    _, normal = _random(device, seed)
    rows = batch if state_rows is None else state_rows
    shape = (batch, length, dim) if channel_last else (batch, dim, length)
    x = normal(*shape, dtype=dtype)
    return {
        "x": x.mT if channel_last else x,
        "weight": normal(dim, width) / width**0.5,
        "bias": normal(dim),
        "activation": "silu",
        "initial_state": normal(rows, dim, width - 1 if kept is None else kept),
    }


def rms_norm_arguments(
    *shape: int,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    seed: int = 0,
) -> Arguments:
    _, normal = _random(device, seed)
    activations = {name: normal(*shape, dtype=dtype) for name in ("x", "z", "residual")}
    return activations | {"weight": normal(shape[-1]), "bias": normal(shape[-1])}


def is_floating(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def in_float64(arguments: Arguments) -> Arguments:
    exact = {name: v.double() if is_floating(v) else v for name, v in arguments.items()}
    exact.pop("out_dtype", None)
    return exact


def _outputs(operator: Callable[..., Any], arguments: Arguments) -> Results:
    if "chunk_size" in arguments:
        return dict(zip(("states", "dA_cumsum", "final_state"), operator(**arguments), strict=True))
    if "dA_cumsum" in arguments:
        return {"y": operator(**arguments)}
    if "weight" in arguments and "activation" not in arguments:
        results = operator(**arguments)
        return (
            dict(zip(("y", "sum"), results, strict=True))
            if isinstance(results, tuple)
            else {"y": results}
        )
    y, final_state = operator(**arguments, return_final_state=True)
    return {"y": y, "final_state": final_state}


def differentiate(
    scan: Callable[..., Any], arguments: Arguments, incoming: Results | None = None
) -> tuple[Results, Results]:
    """A scan's outputs and all its gradients, and the incoming gradients, by default random."""
    leaves = {name: v.detach().requires_grad_() for name, v in arguments.items() if is_floating(v)}
    outputs = _outputs(scan, arguments | leaves)
    if incoming is None:
        generator = torch.Generator(arguments["x"].device).manual_seed(1)
        incoming = {
            name: torch.empty_like(output).normal_(generator=generator)
            for name, output in outputs.items()
        }
    reached = [name for name in incoming if outputs[name].requires_grad]
    gradients = torch.autograd.grad(
        [outputs[name] for name in reached],
        list(leaves.values()),
        [incoming[name].to(outputs[name].dtype) for name in reached],
        materialize_grads=True,
    )
    results = {name: output.detach() for name, output in outputs.items()}
    return results | {f"d{n}": g for n, g in zip(leaves, gradients, strict=True)}, incoming


def errors_against_float64(
    scan: Callable[..., Any],
    reference: Callable[..., Any],
    arguments: Arguments,
    incoming: Results | None = None,
) -> dict[str, tuple[float, float]]:
    """The error and its bound for each output and gradient."""
    results, incoming = differentiate(scan, arguments, incoming)
    exact, _ = differentiate(reference, in_float64(arguments), incoming)
    return {
        name: (relative_error(result, exact[name]), bound(name, result, operand_type(arguments)))
        for name, result in results.items()
    }


def update_errors(
    update: Callable[..., Tensor], reference: Callable[..., Tensor], arguments: Arguments
) -> dict[str, tuple[float, float]]:
    """The same for the output of an in-place operator, and for the state, which it changes."""
    wide = in_float64({name: v for name, v in arguments.items() if name != "out"})
    results = {"y": update(**arguments), "state": arguments["state"]}
    exact = {"y": reference(**wide), "state": wide["state"]}
    in_chunks = update.__name__ == "chunk_scan_update"
    operands = operand_type(arguments) if in_chunks else torch.float32
    return {
        name: (relative_error(result, exact[name]), bound(name, result, operands))
        for name, result in results.items()
    }
