"""Random arguments for each operator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Arguments = dict[str, Any]

ACTIVATIONS = ("x", "dt", "B", "C", "z")
MAMBA3_ACTIVATIONS = (*ACTIVATIONS, "A", "trap", "rate")
# The pool that takes the place of each initial state, in the order of Mamba-3's states.
POOL_OF = {
    "initial_phase": "phase_state",
    "initial_state": "state",
    "initial_B": "B_state",
    "initial_x": "x_state",
}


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


def deferred_update_arguments(
    batch: int, *state_shape: int, entries: int = 16, slots: int | None = None, **options: Any
) -> Arguments:
    """Plain steps at every position of full rings. The options are `state_update_arguments`'."""
    args = state_update_arguments(batch, *state_shape, slots=slots, **options)
    state, x = args.pop("state"), args["x"]
    generator, normal = _random(x.device, options.get("seed", 0) + 1)
    (slots, heads, head_dim, states), groups = state.shape, args["B"].shape[-2]
    ring = {
        "ring_x": normal(slots, heads, entries, head_dim, dtype=x.dtype),
        "ring_B": normal(slots, groups, entries, states, dtype=x.dtype),
        "ring_dt": torch.rand(slots, heads, entries, generator=generator, device=x.device) / 20,
    }
    last = entries - (x.shape[1] if x.dim() == 4 else 1)
    positions = (last - 7 * torch.arange(batch, device=x.device)) % (last + 1)
    return {"state": state} | ring | args | {"positions": positions.int()}


def fold_ring_arguments(batch: int, *state_shape: int, **options: Any) -> Arguments:
    args = deferred_update_arguments(batch, *state_shape, **options)
    count = args["positions"] + 1
    kept = {name: args[name] for name in ("state", "ring_x", "ring_B", "ring_dt", "A")}
    return kept | {"count": count, "start": count // 3}


def mamba2_step_arguments(
    batch: int, *state_shape: int, width: int = 4, kept: int | None = None, **options: Any
) -> Arguments:
    """The other options are those of `state_update_arguments`."""
    args = state_update_arguments(batch, *state_shape, **options)
    x = torch.cat([args[name].flatten(-2) for name in "xBC"], -1)
    channels, z = x.shape[-1], args["z"].flatten(-2)
    _, normal = _random(x.device, options.get("seed", 0) + 1)
    window = normal(len(args["state"]), width if kept is None else kept, channels, dtype=x.dtype)
    others = {name: value for name, value in args.items() if name not in "BC"}
    return {"conv_state": window.mT} | others | {
        "x": x,
        "z": z,
        "conv_weight": normal(channels, width) / width**0.5,
        "conv_bias": normal(channels),
        "norm_weight": normal(z.shape[-1]),
    }  # fmt: skip


def mamba3_scan_arguments(
    batch: int,
    length: int,
    heads: int,
    head_dim: int = 64,
    states: int = 128,
    groups: int = 1,
    *,
    ranks: int | None = None,
    pairs: int | None = None,
    pairing: str | None = None,
    own_rates: bool = False,
    each_rank: bool = False,
    A_form: str = "heavy_tail",
    **options: Any,
) -> Arguments:
    """Every floating argument, for MIMO if there are `ranks`. dt is near 0.02, and A near -1.

    By default half of the states turn, and they pair as in the model. With `own_rates` each head
    has its rates, and with `each_rank` there is no y_weight. The other options are those of
    `chunk_scan_arguments`.
    """
    args = chunk_scan_arguments(batch, length, heads, head_dim, states, groups, **options)
    dtype, rows = args["x"].dtype, len(args["initial_state"])
    generator, normal = _random(args["x"].device, options.get("seed", 0) + 1)
    R, K = () if ranks is None else (ranks,), states // 4 if pairs is None else pairs
    A = normal(batch, length, heads)
    if A_form in ("direct", "log_decay"):
        A = -A.exp() * (0.02 if A_form == "log_decay" else 1)
    turns = torch.rand(rows, heads, K, generator=generator, device=A.device)
    args |= {
        "A": A.to(dtype),
        "B": normal(batch, length, *R, groups, states, dtype=dtype),
        "C": normal(batch, length, *R, groups, states, dtype=dtype),
        "trap": normal(batch, length, heads, dtype=dtype),
        "rate": normal(batch, length, *[heads] * own_rates, K, dtype=dtype),
        "A_form": A_form,
        "B_bias": 0.5 * normal(heads, *R, states),
        "C_bias": 0.5 * normal(heads, *R, states),
        "pairing": pairing or ("halves" if R and states % 2 == 0 else "adjacent"),
        "initial_phase": 2 * torch.pi * turns,
        "initial_B": normal(rows, *R, heads, states),
        "initial_x": normal(rows, heads, head_dim),
    }
    weights = ("x_weight", "z_weight", "y_weight")[: 3 - each_rank] if R else ()
    return args | {name: normal(heads, *R, head_dim) for name in weights}


def mamba3_update_arguments(
    batch: int,
    *sizes: int,
    tokens: int | None = None,
    slots: int | None = None,
    state_dtype: torch.dtype = torch.float32,
    **options: Any,
) -> Arguments:
    """The sizes are H, P, N and G. Without `tokens`, the activations have no axis of time."""
    length = 1 if tokens is None else tokens
    args = mamba3_scan_arguments(batch, length, *sizes, state_rows=slots, **options)
    if tokens is None:
        args |= {name: args[name][:, 0] for name in MAMBA3_ACTIVATIONS}
    return for_pool(args, state_dtype)


def for_pool(arguments: Arguments, state_dtype: torch.dtype = torch.float32) -> Arguments:
    """The arguments of an operator's in-place form. Phases and complex states keep their types."""
    pools = {pool: arguments[name] for name, pool in POOL_OF.items() if name in arguments}
    for name, pool in pools.items():
        if name != "phase_state" and not pool.is_complex():
            pools[name] = pool.to(state_dtype)
    return pools | {name: v for name, v in arguments.items() if name not in POOL_OF}


def input_of(arguments: Arguments) -> Tensor:
    """The argument that the output is shaped like."""
    return next(arguments[name] for name in "xub" if name in arguments)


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


def linear_scan_arguments(
    batch: int,
    length: int,
    dim: int,
    *,
    fixed: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    seed: int = 0,
) -> Arguments:
    """|a| is in 0.8..1. With `fixed` it is (dim,)."""
    generator, _ = _random(device, seed)
    wide = dtype if dtype.is_complex else torch.float32

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=wide)

    shape = (dim,) if fixed else (batch, length, dim)
    a = 1 - 0.2 * torch.rand(shape, generator=generator, device=device) ** 3
    return {
        "a": (a * normal(*shape).sgn() if dtype.is_complex else a).to(dtype),
        "b": normal(batch, length, dim).to(dtype),
        "initial_state": normal(batch, dim),
    }


def s5_arguments(
    *shape: int,
    modes: int,
    discretization: str = "zoh",
    fixed: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    seed: int = 0,
) -> Arguments:
    """`shape` is that of x. dt is in 0.001..0.1, and with `fixed` it is (P,)."""
    generator, normal = _random(device, seed)
    features = shape[-1]

    def uniform(*sizes: int) -> Tensor:
        return torch.rand(sizes, generator=generator, device=device)

    def complex_normal(*sizes: int) -> Tensor:
        return torch.view_as_complex(normal(*sizes, 2) / max(2 * sizes[-1], 1) ** 0.5).clone()

    return {
        "x": normal(*shape, dtype=dtype),
        "dt": 0.1 ** (1 + 2 * uniform(*(() if fixed else shape[:-1]), modes)),
        "A": torch.complex(-0.2 - uniform(modes), 200 * uniform(modes) ** 3),
        "B": complex_normal(modes, features),
        "C": complex_normal(features, modes),
        "D": 0.1 * normal(features),
        "discretization": discretization,
        "initial_state": complex_normal(shape[0], modes),
    }


def gamma_arguments(
    *shape: int,
    hidden: int,
    discretization: str = "euler",
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    seed: int = 0,
) -> Arguments:
    """`shape` is that of u. A is dense, and its eigenvalues lie within about 0.9 of -1."""
    _, normal = _random(device, seed)
    features = shape[-1]

    def matrix(rows: int, columns: int) -> Tensor:
        return normal(rows, columns) / max(columns, 1) ** 0.5

    return {
        "u": normal(*shape, dtype=dtype),
        "A": 0.9 * matrix(hidden, hidden).tanh() - torch.eye(hidden, device=device),
        "B": matrix(hidden, features),
        "C": matrix(features, hidden),
        "dt": torch.full((), 0.1, device=device),
        "D": 0.1 * normal(features),
        "discretization": discretization,
        "initial_state": normal(shape[0], hidden),
    }
