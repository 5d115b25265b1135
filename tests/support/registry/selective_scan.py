"""The selective scan and its update."""

import torch
from torch import zeros

from ssm_cuda import _testing
from support import swap_inner_axes
from support.draws import TYPES
from support.registry.common import (
    CHECKPOINTS,
    PACKING,
    RECURRENCE,
    draw_scan,
    int_zeros,
    packed,
    register_update,
    scan_samples,
    update_sample,
    with_any_dt,
    with_out,
)
from support.registry.entries import Sample, bad_python_types, bad_types, bad_values, register
from support.registry.prefills import (
    PREFILL,
    checkpoint_refusals,
    draw_scan_prefill,
    with_checkpoints,
)


def draw_selective_arguments(draw, batch, length, rows):
    groups = draw.one_of(None, None, 1, 2, 3)
    states = draw.one_of(1, 4, 16, 16, draw.size(40), draw.size(40), draw.size(270))
    sizes = batch, (groups or 1) * draw.size(70 if states < 50 else 9), length, states, groups
    args = _testing.selective_scan_arguments(*sizes, state_rows=rows, **draw.options())
    channel_last = draw.one_of((), _testing.ACTIVATIONS, ("x", "z", "B", "C"))
    return with_any_dt(draw, args | {name: swap_inner_axes(args[name]) for name in channel_last})


def _draw_selective_scan(draw):
    args = draw_scan(draw, draw_selective_arguments, 600) | {"reverse": draw.chance(0.3)}
    return args | {"out_dtype": draw.choice(TYPES) if draw.chance(0.2) else None}


def _draw_selective_scan_update(draw):
    return draw_scan_prefill(draw, draw_selective_arguments)


def ints(*values):
    return torch.tensor(values)


SCAN = Sample(
    _testing.selective_scan_arguments, {"batch": 2, "dim": 24, "length": 40, "states": 16}
)
EACH_PLAN = SCAN.using(plans="selective_scan")
SMALL = SCAN.but(dim=8, length=5, states=3)

register(
    "selective_scan",
    schemas=[
        f"selective_scan({RECURRENCE}, {PACKING}, bool reverse=False, "
        "ScalarType? out_dtype=None) -> (Tensor, Tensor)"
    ],
    recipe=_draw_selective_scan,
    outputs=("y", "final_state"),
    samples=scan_samples(SCAN, 2, {"reverse": True}, {"out_dtype": torch.float32}),
    layouts=[SCAN.but(dim=48, length=length, groups=2) for length in (72, 67)],
    gradients=[
        *(SCAN.but(dim=40, length=72, states=states) for states in (16, 20)),
        EACH_PLAN.but(dim=8, length=70),
    ],
    mixed_types=[SCAN.but(dim=64, length=64)],
    repeated=[EACH_PLAN.but(batch=4, dim=512, length=300)],
    any_threads=[SCAN.but(dim=200, length=100)],
    empty=[
        *EACH_PLAN.but(dim=4, length=5, states=3).with_each(0, "batch", "dim", "length", "states"),
        EACH_PLAN.but(batch=0, dim=0, length=0, states=0),
        EACH_PLAN.but(dim=4, length=0, states=20),
    ],
    huge=[
        *SCAN.but(batch=1, dim=1, length=2, states=1).with_each(70_000, "batch", "dim", "states"),
        SCAN.but(batch=1, dim=70_000, length=2, states=1, groups=70_000),
    ],
    far_apart=[
        SCAN.but(batch=3, dim=64, length=length).using(moved=["x dt z B C"]) for length in (64, 67)
    ],
    refusals=[
        *bad_values(
            SMALL,
            ({"x": zeros(2, 8)}, "x must have shape (batch, dim, length), got (2, 8)"),
            (
                {"dt": zeros(2, 8, 1)},
                "dt must have shape (batch, dim, length) = (2, 8, 5), got (2, 8, 1)",
            ),
            ({"A": zeros(8)}, "A must have shape (dim, N), got (8,)"),
            ({"A": zeros(1, 3)}, "A must have shape (dim, N) = (8, 3), got (1, 3)"),
            (
                {"B": zeros(2, 5, 3)},
                "B must have shape (batch, N, length) = (2, 3, 5), got (2, 5, 3)",
            ),
            (
                {"B": zeros(8, 3)},
                "B must have shape (batch, N, length) or (batch, G, N, length), got",
            ),
            (
                {"C": zeros(1, 1, 3, 5)},
                "C must have shape (batch, G, N, length) = (2, 1, 3, 5), got",
            ),
            ({"B": zeros(2, 3, 3, 5)}, "B has 3 groups, which does not divide the 8 channels of x"),
            ({"B": zeros(2, 0, 3, 5)}, "B has 0 groups"),
            ({"C": zeros(2, 2, 3, 5)}, "C must have the 1 groups of B, got 2"),
            ({"D": zeros(())}, "D must have shape (dim,) = (8,), got ()"),
            ({"z": zeros(*[1] * 7)}, "z must have shape (batch, dim, length) = (2, 8, 5), got"),
            ({"dt_bias": zeros(8, 1)}, "dt_bias must have shape (dim,) = (8,), got (8, 1)"),
            (
                {"initial_state": zeros(1, 8, 3)},
                "initial_state must have shape (batch, dim, N) = (2, 8, 3)",
            ),
            (
                {"dt_limit": (0.5, 0.25)},
                "dt_limit must be (min, max) with min <= max, got (0.5, 0.25)",
            ),
            (
                {"dt_limit": (0.0, torch.nan)},
                "dt_limit must be (min, max) with min <= max, got (0, nan)",
            ),
            ({"dt_limit": (0.5,)}, "dt_limit must be (min, max), got 1 values"),
            (
                {"seq_idx": ints(0, 0, 0, 0, 0)},
                "seq_idx must have shape (batch, length) = (2, 5), got (5,)",
            ),
            ({"cu_seqlens": ints(0, 5)}, "cu_seqlens needs batch 1, got batch 2"),
            (
                {"cu_seqlens": ints([0, 5])},
                "cu_seqlens must have shape (sequences + 1,), got (1, 2)",
            ),
            (
                {"cu_seqlens": ints().long()},
                "cu_seqlens must have shape (sequences + 1,), got (0,)",
            ),
            (
                {"cu_seqlens": ints(0, 5), "seq_idx": zeros(2, 5, dtype=torch.int32)},
                "pass seq_idx or cu_seqlens, not both",
            ),
        ),
        *bad_types(
            SMALL,
            ({"x": zeros(2, 8, 5, dtype=torch.int32)}, "x must be float32, .*, got int32"),
            ({"A": zeros(8, 3, dtype=torch.complex64)}, "A must be float32, "),
            (
                {"initial_state": zeros(2, 8, 3, dtype=torch.bool)},
                "initial_state must be float32, ",
            ),
            ({"seq_idx": zeros(2, 5)}, "seq_idx must be int32 or int64, got float32"),
            ({"cu_seqlens": zeros(2)}, "cu_seqlens must be int32 or int64, got float32"),
            ({"out_dtype": torch.int64}, "out_dtype must be float32, .*, got int64"),
        ),
        *bad_python_types(
            SMALL,
            ({"x": None}, "x must be a tensor, got NoneType"),
            ({"D": 1.0}, "D must be a tensor or None, got float"),
            ({"cu_seqlens": [0, 5]}, "cu_seqlens must be a tensor or None, got list"),
            ({"dt_limit": 0.1}, "dt_limit must be two numbers"),
            ({"reverse": "no"}, "reverse must be a bool, got str"),
            ({"dt_softplus": zeros(8)}, "dt_softplus must be a bool, got Tensor"),
            ({"out_dtype": "float32"}, "out_dtype must be float32, .*, got 'float32'"),
            ({"A": zeros(8, 3).to_sparse()}, "A must be a dense tensor, got sparse_coo"),
        ),
    ],
)

UPDATE = update_sample("selective scan")

register_update(
    "selective_scan_update",
    PREFILL,
    later=CHECKPOINTS,
    recipe=_draw_selective_scan_update,
    samples=[UPDATE, with_checkpoints(UPDATE)],
    layouts=[with_out(packed("selective scan"))],
    refusals=checkpoint_refusals(UPDATE)
    + bad_values(
        UPDATE,
        (
            {"state": zeros(6, 40, 8)},
            "state must have shape (slots, dim, N) = (6, 40, 16), got (6, 40, 8)",
        ),
        (
            {"dst_indices": int_zeros(3, 4)},
            "dst_indices must have shape (batch,) = (3,), got (3, 4)",
        ),
        ({"D": zeros(4)}, "D must have shape (dim,) = (40,), got (4,)"),
    ),
)
