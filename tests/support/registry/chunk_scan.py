"""The chunk scan, its update and its two stages."""

import torch
from torch import zeros

from ssm_cuda import _testing
from support.registry.common import (
    CHECKPOINTS,
    PACKING,
    RECURRENCE,
    RECURRENCE_OPTIONS,
    draw_scan,
    int_zeros,
    narrow_parameters,
    packed,
    register_update,
    scan_samples,
    update_sample,
    with_any_dt,
    with_out,
)
from support.registry.entries import (
    EVERY_DTYPE,
    Sample,
    bad_python_types,
    bad_types,
    bad_values,
    register,
)
from support.registry.prefills import (
    PREFILL,
    checkpoint_refusals,
    draw_scan_prefill,
    with_checkpoints,
)


def _chunk_sizes(draw, batch, length):
    groups = draw.one_of(1, 1, 2, 3)
    few = length * batch > 200
    heads, states = groups * draw.size(2 if few else 5), draw.size(70 if few else 270)
    return batch, length, heads, draw.size(max(2**13 // max(states, 64), 1)), states, groups


def draw_chunk_arguments(draw, batch, length, rows):
    sizes = _chunk_sizes(draw, batch, length)
    args = _testing.chunk_scan_arguments(*sizes, state_rows=rows, **draw.options())
    if draw.chance(0.3):
        args["D"] = draw.normal(*sizes[2:4], dtype=torch.float32)
    return with_any_dt(draw, args)


def _draw_chunk_scan(draw):
    return draw_scan(draw, draw_chunk_arguments, 400)


def _draw_chunk_scan_update(draw):
    return draw_scan_prefill(draw, draw_chunk_arguments)


def _draw_chunk_states(draw):
    batch = draw.size(3)
    args = draw_chunk_arguments(draw, batch, draw.size(300), batch)
    args = {k: v for k, v in args.items() if k not in ("C", "D", "z")}
    return draw.some_of(args, *RECURRENCE_OPTIONS) | {"chunk_size": draw.size(300, least=3)}


def _draw_chunk_readout(draw):
    sizes = _chunk_sizes(draw, draw.size(3), draw.size(300))
    args = _testing.chunk_readout_arguments(draw.size(300, least=3), *sizes, **draw.options())
    if draw.chance(0.3):
        args["D"] = draw.normal(*sizes[2:4], dtype=torch.float32)
    return draw.some_of(args, "D")


AXES = ("batch", "length", "heads", "head_dim", "states")
SCAN = Sample(
    _testing.chunk_scan_arguments,
    {"batch": 2, "length": 40, "heads": 6, "head_dim": 20, "states": 16},
)
EACH_PLAN = SCAN.using(plans="chunk_scan")
SMALL = {"length": 5, "heads": 8, "head_dim": 4, "states": 3, "groups": 2}

register(
    "chunk_scan",
    schemas=[
        f"chunk_scan({RECURRENCE}, {PACKING}, bool return_final_state=True) -> (Tensor, Tensor)"
    ],
    recipe=_draw_chunk_scan,
    outputs=("y", "final_state"),
    alone_tolerance=0,
    samples=scan_samples(SCAN, 1, {}, {}),
    layouts=[SCAN.but(length=70, heads=12, groups=2)],
    gradients=[EACH_PLAN.but(length=length, heads=3, head_dim=8, states=8) for length in (70, 200)],
    repeated=[
        EACH_PLAN.but(batch=4, length=300, heads=16, head_dim=32, states=states)
        for states in (16, 256)
    ],
    empty=EACH_PLAN.but(**dict.fromkeys(AXES, 2)).with_each(0, *AXES),
    huge=EACH_PLAN.but(batch=1, length=3, heads=3, head_dim=1, states=1).with_each(
        70_000, "batch", "heads", "head_dim", "states"
    ),
    far_apart=[SCAN.but(batch=3, heads=2, head_dim=16, states=8).using(moved=["x"])],
    refusals=bad_values(
        SCAN.but(**SMALL),
        ({"x": zeros(2, 5, 32)}, "x must have shape (batch, length, H, P), got (2, 5, 32)"),
        (
            {"dt": zeros(2, 5, 8, 4)},
            "dt must have shape (batch, length, H) = (2, 5, 8), got (2, 5, 8, 4)",
        ),
        ({"A": zeros(1)}, "A must have shape (H,) = (8,), got (1,)"),
        ({"B": zeros(2, 5, 3)}, "B must have shape (batch, length, G, N), got (2, 5, 3)"),
        (
            {"B": zeros(1, 5, 2, 3)},
            "B must have shape (batch, length, G, N) = (2, 5, 2, 3), got (1, 5, 2, 3)",
        ),
        ({"B": zeros(2, 5, 3, 3)}, "B has 3 groups, which does not divide the 8 heads of x"),
        ({"B": zeros(2, 5, 0, 3)}, "B has 0 groups"),
        ({"C": zeros(2, 5, 1, 3)}, "C must have shape (batch, length, G, N) = (2, 5, 2, 3)"),
        ({"D": zeros(4)}, "D must have shape (H,) = (8,), got (4,)"),
        ({"D": zeros(8, 1)}, "D must have shape (H, P) = (8, 4), got (8, 1)"),
        ({"D": zeros(())}, "D must have shape (H,) or (H, P), got ()"),
        ({"z": zeros(2, 5, 8, 1)}, "z must have shape (batch, length, H, P) = (2, 5, 8, 4)"),
        ({"dt_bias": zeros(8, 4)}, "dt_bias must have shape (H,) = (8,), got (8, 4)"),
        (
            {"initial_state": zeros(2, 8, 3, 4)},
            "initial_state must have shape (batch, H, P, N) = (2, 8, 4, 3)",
        ),
    ),
)

UPDATE = update_sample("chunk scan")

register_update(
    "chunk_scan_update",
    PREFILL,
    later=CHECKPOINTS,
    recipe=_draw_chunk_scan_update,
    samples=[UPDATE, with_checkpoints(UPDATE)],
    layouts=[with_out(packed("chunk scan"))],
    refusals=[
        *bad_values(
            UPDATE,
            (
                {"state": zeros(6, 48, 16)},
                "state must have shape (slots, H, P, N), got (6, 48, 16)",
            ),
            (
                {"has_initial_state": zeros(1).bool()},
                "has_initial_state must have shape (batch,) = (3,), got (1,)",
            ),
        ),
        *checkpoint_refusals(UPDATE),
        *bad_types(
            UPDATE,
            ({"has_initial_state": int_zeros(3)}, "has_initial_state must be bool, got int64"),
        ),
    ],
)


def _stage(make):
    def build(chunk_size, batch, length, heads, **options):
        return make(chunk_size, batch, length, heads, **options)

    sizes = {"batch": 2, "length": 40, "heads": 9, "head_dim": 6, "states": 5, "groups": 3}
    return Sample(build, {"chunk_size": 16} | sizes)


def _register_stage(name, stage, **attributes):
    layout = stage.but(chunk_size=40, length=70, heads=4, head_dim=16, states=8, groups=1)
    register(
        name,
        alone_tolerance=0,
        # torch compiles apart for an axis of size 1, so every length here has several chunks.
        sizes=[
            {"length": length, "chunk_size": size}
            for length, size in ((63, 16), (64, 16), (257, 24))
        ],
        exports_any_size=False,
        samples=[stage.using(inductor=True), stage.but(dtype=torch.bfloat16)],
        layouts=[layout.changed("narrow", narrow_parameters).using(dtypes=EVERY_DTYPE)],
        gradients=[stage.but(chunk_size=40, length=100, heads=3, head_dim=8, states=8, groups=1)],
        empty=stage.but(chunk_size=3, groups=1, **dict.fromkeys(AXES, 2)).with_each(0, *AXES),
        **attributes,
    )


STATES = _stage(_testing.chunk_states_arguments)
READOUT = _stage(_testing.chunk_readout_arguments)

_register_stage(
    "chunk_states",
    STATES,
    schemas=[
        "chunk_states(Tensor x, Tensor dt, Tensor A, Tensor B, SymInt chunk_size, "
        "Tensor? dt_bias=None, bool dt_softplus=False, float[]? dt_limit=None, "
        "Tensor? initial_state=None) -> (Tensor, Tensor, Tensor)"
    ],
    recipe=_draw_chunk_states,
    outputs=("states", "dA_cumsum", "final_state"),
    layouts_follow=(),
    saves_output=True,
    refusals=[
        *bad_values(
            STATES.but(chunk_size=3, **SMALL),
            ({"chunk_size": 0}, "chunk_size must be at least 1, got 0"),
            ({"B": zeros(2, 5, 3, 3)}, "B has 3 groups"),
            ({"initial_state": zeros(2, 8, 4)}, "initial_state must have shape (batch, H, P, N)"),
        ),
        *bad_python_types(STATES, ({"chunk_size": 3.0}, "chunk_size must be an int, got float")),
    ],
)

_register_stage(
    "chunk_readout",
    READOUT,
    schemas=[
        "chunk_readout(Tensor x, Tensor states, Tensor C, Tensor dA_cumsum, Tensor? D=None) "
        "-> Tensor"
    ],
    recipe=_draw_chunk_readout,
    refusals=bad_values(
        READOUT.but(chunk_size=3, **SMALL),
        ({"C": zeros(2, 5, 3, 3)}, "C has 3 groups"),
        ({"dA_cumsum": zeros(2, 8, 6)}, "dA_cumsum must have shape (batch, H, chunks, chunk"),
        ({"dA_cumsum": zeros(2, 8, 2, 2)}, "dA_cumsum must have shape (batch, H, chunks, c"),
        ({"dA_cumsum": zeros(2, 8, 2, 0)}, "chunk_size must be at least 1, got 0"),
        ({"states": zeros(2, 1, 8, 4, 3)}, "states must have shape (batch, chunks, H, P, N)"),
    ),
)
