"""The step of both Mamba models."""

import torch
from torch import zeros

from ssm_cuda import _testing
from support import updates
from support.registry.chunk_scan import draw_chunk_arguments
from support.registry.common import (
    RECURRENCE,
    SLOTS,
    draw_drafts,
    draw_pooled,
    int_zeros,
    register_update,
    update_sample,
    with_out,
)
from support.registry.entries import Sample, bad_python_types, bad_types, bad_values, floats_in
from support.registry.selective_scan import draw_selective_arguments


def _draw_speculation(draw):
    """The batch, the tokens, the size of the pool, and the arguments that route rows through it."""
    rows, most = draw.size(9), draw.one_of(1, 2, 5)
    batch, tokens, args = draw_drafts(draw, rows, most)
    if draw.chance(0.3):
        slots, slot_mapping = draw.slots(rows, most if "cu_seqlens" in args else tokens)
        del args["num_accepted"]
        return batch, tokens, slots, args | slot_mapping
    slots = rows * most + 1
    chosen = [0 if draw.chance(0.1) else slot for slot in draw.sample(range(1, slots), slots - 1)]
    args |= {"state_indices": draw.indices(chosen).view(rows, most), "pad_index": 0}
    return batch, tokens, slots, args


def _draw_state_update(draw):
    if draw.chance(0.3):
        batch, tokens, slots, slot_mapping = _draw_speculation(draw)
    else:
        batch, tokens = draw.size(9), draw.one_of(None, None, None, None, 1, 2, 5)
        slots, slot_mapping = draw.slots(batch, tokens)
    length = 1 if tokens is None else tokens
    if draw.chance():
        args = draw_selective_arguments(draw, batch, length, slots)
        args |= {name: args[name].movedim(-1, 1).contiguous() for name in _testing.ACTIVATIONS}
    else:
        args = draw_chunk_arguments(draw, batch, length, slots)
        heads = args["initial_state"].shape[1:]
        shapes = {"dt": args["x"].shape, "A": heads, "dt_bias": heads[:2]}
        for name, shape in shapes.items():
            if draw.chance(0.4):
                value = args[name][(..., *[None] * (len(shape) - args[name].dim()))].expand(shape)
                spread = 1 + draw.normal(*shape, dtype=value.dtype).tanh() / 4
                args[name] = value if draw.chance() else value * spread
    if tokens is None:
        args |= {name: args[name][:, 0] for name in _testing.ACTIVATIONS}
    elif "cu_seqlens" in slot_mapping and draw.chance(0.8):
        args |= {name: args[name][0] for name in _testing.ACTIVATIONS}
    return draw_pooled(draw, args) | slot_mapping


def _build(shape, batch=3, dtype=torch.float32, **options):
    """The state has the type of the activations."""
    return _testing.state_update_arguments(batch, *shape, dtype=dtype, state_dtype=dtype, **options)


def _into_other_slots(args):
    return {"dst_indices": torch.arange(len(args["x"]), device=args["x"].device) + 2}


def _with_an_empty_axis():
    step = Sample(_build, {"batch": 2, "tokens": 2, "slots": 4}, plans="kernels")
    step = step.changed("dst_indices", _into_other_slots)
    for shape in ((2, 2), (2, 2, 2)):
        yield from step.but(shape=shape).with_each(0, "batch", "tokens")
        for axis in range(len(shape)):
            yield step.but(shape=(*shape[:axis], 0, *shape[axis + 1 :]))


def _narrow_state(args):
    """Only the state has 16 bits."""
    others = {name: value.float() for name, value in floats_in(args).items()}
    return others | {"state": args["state"]}


def _drafts(batch=3, length=4, slots=6, **options):
    """Its rows have one token and two in turn, whatever the length."""
    args = updates.make("mamba2 decoding step", batch=2 * batch, slots=4 * batch, **options)[1]
    rows = torch.arange(batch + 1, device=args["x"].device)
    return args | {
        "state_indices": torch.stack([rows[1:] + batch, rows[1:]], 1),
        "cu_seqlens": rows * 3 // 2,
        "num_accepted": rows[1:] % 3,
    }


DRAFTS = Sample(_drafts, {}, "ragged drafts")
STEPS = [Sample(_build, {}).but(shape=shape) for shape in ((48, 16), (4, 24, 32))]
MAMBA1, MAMBA2 = update_sample("mamba1 step"), update_sample("mamba2 step")

register_update(
    "state_update",
    f"{RECURRENCE}, {SLOTS}",
    later="Tensor? cu_seqlens=None, Tensor? num_accepted=None",
    recipe=_draw_state_update,
    indexed=[DRAFTS, with_out(DRAFTS)],
    samples=[
        MAMBA2.using(inductor=True),
        MAMBA1.using(inductor=True),
        *map(update_sample, updates.DECODING),
    ],
    layouts=[
        with_out(step.but(groups=2, tokens=tokens)).using(
            plans="kernels", moved=["inputs", "x dt z D dt_bias out"]
        )
        for step in STEPS
        for tokens in (None, 2)
    ],
    empty=list(_with_an_empty_axis()),
    huge=[Sample(_build, {}).but(batch=66000, shape=(2, 2))],
    far_apart=[
        step.changed("narrow state", _narrow_state).using(moved=["state"]) for step in STEPS
    ],
    refusals=[
        *bad_values(
            MAMBA1,
            (
                {"state": zeros(6, 40)},
                "state must have shape (slots, dim, N) or (slots, H, P, N), got (6, 40)",
            ),
            ({"x": zeros(3)}, "x must have shape (batch, [tokens,] dim), got (3,)"),
            (
                {"x": zeros(3, 4, 8)},
                "x must have shape (batch, tokens, dim) = (3, 4, 40), got (3, 4, 8)",
            ),
            ({"x": zeros(3, 40)}, "dt must have shape (batch, dim) = (3, 40), got (3, 4, 40)"),
            ({"A": zeros(40)}, "A must have shape (dim, N) = (40, 16), got (40,)"),
            ({"B": zeros(3, 16)}, "B must have shape (batch, tokens, N) = (3, 4, 16), got (3, 16)"),
            (
                {"B": zeros(3, 4, 3, 16)},
                "B has 3 groups, which does not divide the 40 channels of x",
            ),
            ({"C": zeros(3, 4, 2, 16)}, "C must have shape (batch, tokens, G, N) = (3, 4, 1, 16)"),
            ({"D": zeros(1)}, "D must have shape (dim,) = (40,), got (1,)"),
            ({"z": zeros(3, 1, 40)}, "z must have the shape of x, (3, 4, 40), got (3, 1, 40)"),
            ({"dt_limit": (1.0, 0.0)}, "dt_limit must be (min, max) with min <= max, got (1, 0)"),
        ),
        *bad_values(
            MAMBA2,
            (
                {"dt": zeros(3, 4, 1)},
                "dt must have shape (batch, tokens, H) = (3, 4, 2), got (3, 4, 1)",
            ),
            ({"A": zeros(2, 24)}, "A must have shape (H,) = (2,), got (2, 24)"),
            ({"B": zeros(3, 4, 0, 16)}, "B has 0 groups"),
            ({"dt_bias": zeros(2, 1)}, "dt_bias must have shape (H, P) = (2, 24), got (2, 1)"),
            (
                {"state": zeros(2, 2, 24, 16)},
                "without state_indices, state must have a slot for each of the 3 rows, got 2",
            ),
            (
                {"state_indices": int_zeros(2)},
                "state_indices must have shape (batch,) = (3,), got (2,)",
            ),
            (
                {"dst_indices": int_zeros(3, 2)},
                "dst_indices must have shape (batch, tokens) = (3, 4), got (3, 2)",
            ),
            (
                {"out": zeros(3, 4, 48)},
                "out must have the shape of x, (3, 4, 2, 24), got (3, 4, 48)",
            ),
        ),
        *bad_values(
            DRAFTS,
            ({"dt": zeros(5, 2)}, "dt must have shape (tokens, H) = (6, 2), got (5, 2)"),
            ({"num_accepted": int_zeros(2)}, "num_accepted must have shape (sequences,) = (3,)"),
            ({"state_indices": int_zeros(3)}, "state_indices must have shape (rows, 1 + drafts)"),
            ({"dst_indices": int_zeros(3)}, "num_accepted needs state_indices, and cannot go with"),
        ),
        *bad_types(
            MAMBA1,
            ({"state": int_zeros(6, 40, 16)}, "state must be float32, .*, got int64"),
            ({"state_indices": zeros(3)}, "state_indices must be int32 or int64, got float32"),
        ),
        *bad_types(
            MAMBA2,
            ({"out": zeros(3, 4, 2, 24).half()}, "out must be float32, got float16"),
        ),
        *bad_python_types(
            MAMBA1,
            ({"dt_softplus": 0.5}, "dt_softplus must be"),
            ({"dt_limit": range(2)}, "dt_limit must be"),
        ),
    ],
)
