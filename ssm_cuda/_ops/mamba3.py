"""The scan of Mamba-3, and its prefill and step on pools."""

from typing import Any

from torch import Tensor

from .._core.batching import Axes
from .._core.checks import Checker
from .._core.flops import MultiplyAdds
from .._core.operator import Operator, scan_with_four_states
from . import shapes

A_FORMS = ("direct", "log_decay", "heavy_tail", "softplus")
PAIRINGS = ("adjacent", "halves")


def _ranks(a: Any) -> tuple[int, ...]:
    """The size of the axis of ranks, if the call has one."""
    return () if a.x_weight is None else (a.x_weight.shape[1],)


def _y(a: Any) -> Tensor:
    if a.x_weight is None or a.y_weight is not None:
        return shapes.like_x(a)
    y: Tensor = a.x.new_empty(*a.x.shape[:-2], *_ranks(a), *a.x.shape[-2:])
    return y


def _shapes(a: Any) -> tuple[Tensor, ...]:
    (heads, head_dim), states = a.x.shape[2:], a.B.shape[-1]
    sizes = (
        (heads, a.rate.shape[-1]),
        (heads, head_dim, states),
        (*_ranks(a), heads, states),
        (heads, head_dim),
    )
    return _y(a), *(shapes.final_state(a, *each) for each in sizes)


def _multiply_adds(a: Any) -> int:
    """At each step, each value of a state decays, and takes an input and is read for each rank."""
    count: int = (1 + 2 * (_ranks(a) or (1,))[0]) * a.x.numel() * a.B.shape[-1]
    return count


# Heads and groups are the channels here.
_AXES = Axes(
    {
        "x z y": "batch length channel width | batch length rank channel width",
        "dt A trap": "batch length channel",
        "B C": "batch length channel state | batch length rank channel state",
        "rate": "batch length pair | batch length channel pair",
        "D dt_bias": "channel",
        "B_bias C_bias x_weight z_weight y_weight": "channel width | channel rank width",
        "initial_phase final_phase initial_x final_x": "batch channel width",
        "initial_state final_state": "batch channel width state",
        "initial_B final_B": "batch channel state | batch rank channel state",
        "seq_idx": "batch length",
    }
)
MODES = {"A_form": A_FORMS, "pairing": (None, *PAIRINGS)}
SCAN = Operator("mamba3_scan", _shapes, MultiplyAdds(_multiply_adds), _AXES, modes=MODES)
UPDATE = Operator("mamba3_update", _y, MultiplyAdds(_multiply_adds), modes=MODES)


def _modes(operator: str, A_form: str, pairing: str | None) -> tuple[int, int]:
    check = Checker(operator)
    pairs = 0 if pairing is None else 1 + check.mode("pairing", pairing, PAIRINGS)
    return check.mode("A_form", A_form, A_FORMS), pairs


@scan_with_four_states
def mamba3_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    trap: Tensor,
    rate: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    *,
    A_form: str = "direct",
    A_floor: float = 0.0,
    B_bias: Tensor | None = None,
    C_bias: Tensor | None = None,
    x_weight: Tensor | None = None,
    z_weight: Tensor | None = None,
    y_weight: Tensor | None = None,
    pairing: str | None = None,
    initial_phase: Tensor | None = None,
    initial_state: Tensor | None = None,
    initial_B: Tensor | None = None,
    initial_x: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    return_final_state: bool = False,
) -> Tensor | tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The scan of Mamba-3. For each of H heads, with a state of P by N values and K phases::

        dt_t    = softplus(dt_t + dt_bias)                     (bias and softplus: optional)
        phase_t = (phase_(t-1) + pi * tanh(rate_t) * dt_t) mod 2 pi
        k_tr    = turn(B_tr + B_bias_r, phase_t)               (r runs over the R ranks)
        q_tr    = turn(C_tr + C_bias_r, phase_t)
        v_tr    = x_t * x_weight_r
        U_t     = sum_r outer(v_tr, k_tr)
        w_t     = sigmoid(trap_t)
        h_t     = exp(dt_t * A_t) * (h_(t-1) + (1 - w_t) * dt_t * U_(t-1)) + w_t * dt_t * U_t
        y_t     = sum_r y_weight_r * (h_t @ q_tr + D * v_tr) * silu(z_t * z_weight_r)

    `turn` takes each of the first K pairs from `(a, b)` to `(a cos - b sin, a sin + b cos)`. A SISO
    call has one rank, no axis R and none of the three weights. A MIMO call has from 1 to 8 ranks.
    Each floating tensor may have its own type and any strides, and gets a gradient.

    Args:
        x: `(batch, length, H, P)`.
        dt: `(batch, length, H)`.
        A: `(batch, length, H)`.
        B: `(batch, length, G, N)`, or `(batch, length, R, G, N)` for MIMO. Head `i` reads group
            `i // (H / G)`.
        C: Like `B`.
        trap: `(batch, length, H)`, before the sigmoid.
        rate: `(batch, length, K)` or `(batch, length, H, K)`, before the tanh. K is at most N / 2.
        D: `(H,)`.
        z: `(batch, length, H, P)`.
        dt_bias: `(H,)`.
        dt_softplus: Whether to apply the softplus.
        A_form: With "direct", `A_t` is as given. With "log_decay", the argument stands for all of
            `dt_t * A_t`. With "softplus" or "heavy_tail", `A_t` is `-max(f(A), A_floor)`, and `f`
            is the softplus, or is `1 + A` from zero up and `1 / (1 - A)` below.
        A_floor: The floor of those last two forms.
        B_bias: `(H, N)`, or `(H, R, N)` for MIMO.
        C_bias: Like `B_bias`.
        x_weight: `(H, R, P)`. MIMO needs it.
        z_weight: `(H, R, P)`. MIMO needs it if there is a `z`.
        y_weight: `(H, R, P)`. Without it, MIMO returns each rank's term and not their sum.
        pairing: Pair `i` is the states `2i` and `2i + 1` ("adjacent"), or `i` and `i + N / 2`
            ("halves"). The default is the model's: adjacent for SISO, and halves for MIMO.
        initial_phase: `(rows, H, K)`. The rows are the batch, or with `cu_seqlens` the sequences.
            Each of the four initial states is zero by default.
        initial_state: `(rows, H, P, N)`.
        initial_B: `(rows, H, N)`, or `(rows, R, H, N)` for MIMO. It is the previous token's `k`.
        initial_x: `(rows, H, P)`, the previous token's `x`.
        seq_idx: `(batch, length)` integers, as for `selective_scan`.
        cu_seqlens: `(sequences + 1,)` offsets, as for `selective_scan`.
        return_final_state: Also return the four states after the last step.

    Returns:
        `y`, with the shape, type and memory order of `x`; or `(y, phase, state, B, x)`. With each
        rank's term, `y` is `(batch, length, R, H, P)`. The states are shaped like the initial ones,
        and are float32 unless a float64 argument is given.
    """
    form, pairs = _modes("mamba3_scan", A_form, pairing)
    return SCAN(
        x, dt, A, B, C, trap, rate, D, z, dt_bias, dt_softplus, form, A_floor,
        B_bias, C_bias, x_weight, z_weight, y_weight, pairs,
        initial_phase, initial_state, initial_B, initial_x, seq_idx, cu_seqlens,
        return_final_state=return_final_state,
    )  # fmt: skip


def mamba3_update(
    phase_state: Tensor,
    state: Tensor,
    B_state: Tensor,
    x_state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    trap: Tensor,
    rate: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    *,
    A_form: str = "direct",
    A_floor: float = 0.0,
    B_bias: Tensor | None = None,
    C_bias: Tensor | None = None,
    x_weight: Tensor | None = None,
    z_weight: Tensor | None = None,
    y_weight: Tensor | None = None,
    pairing: str | None = None,
    state_indices: Tensor | None = None,
    dst_indices: Tensor | None = None,
    pad_index: int = -1,
    cu_seqlens: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Runs `mamba3_scan` from the states in four pools, and writes the final states back.

    It is both the prefill and the decoding step, and has no derivative. The arguments from `x` to
    `pairing` are those of the scan. For one token, all the activations may lack the axis of time.
    The arguments from `state_indices` on are those of `selective_scan_update`, and a row has the
    same slot in every pool.

    Args:
        phase_state: `(slots, H, K)`, in float32.
        state: `(slots, H, P, N)`. It and the next two may have any floating type and strides.
        B_state: `(slots, H, N)`, or `(slots, R, H, N)` for MIMO.
        x_state: `(slots, H, P)`.

    Returns:
        `y`, as the scan does.
    """
    form, pairs = _modes("mamba3_update", A_form, pairing)
    return UPDATE(
        phase_state, state, B_state, x_state,
        x, dt, A, B, C, trap, rate, D, z, dt_bias, dt_softplus, form, A_floor,
        B_bias, C_bias, x_weight, z_weight, y_weight, pairs,
        state_indices, dst_indices, pad_index, cu_seqlens, has_initial_state, out=out,
    )  # fmt: skip
