"""Mamba-2's step with deferred writes, its fold, and the fused step of a layer."""

import torch
from torch import zeros

from ssm_cuda import _testing
from support.draws import TYPES
from support.registry.common import RECURRENCE, SLOTS, int_zeros, with_any_dt, with_out
from support.registry.entries import Sample, bad_types, bad_values, register

SIZES = [{"batch": batch, "slots": 13} for batch in (11, 7, 9)]


def _draw_shape(draw, least=0):
    groups = draw.one_of(1, 1, 2, 3)
    shape = groups * draw.one_of(1, 2, 3, 5), draw.size(140, least), min(draw.size(256, least), 256)
    return shape, {"groups": groups, "state_dtype": draw.choice(TYPES)} | draw.options()


def _with_own_types(draw, args):
    """A ring has the types of what it holds, so the recipe mixes the types itself."""
    args, draw.mixes_types = draw.retyped(args) | {"ring_dt": args["ring_dt"]}, False
    return args | {f"ring_{n}": args[f"ring_{n}"].to(args[n].dtype) for n in "xB" if n in args}


def _packed(args, lengths, padding=0):
    """Keeps so many of each row's tokens."""
    most, device = args["x"].shape[1], args["x"].device
    kept = (torch.arange(most) < torch.tensor(lengths, dtype=torch.int64)[:, None]).to(device)

    def pack(value):
        return torch.cat([value[kept], value.new_ones(padding, *value.shape[2:])])

    offsets = torch.tensor([0, *lengths], device=device).cumsum(0)
    packed = {name: pack(args[name]) for name in _testing.ACTIVATIONS}
    return packed | {"cu_seqlens": offsets, "max_tokens": most}


def _draw_deferred(draw):
    rows, tokens = draw.size(9), draw.one_of(None, None, 1, 2, 4, 5, 8)
    most, is_speculative = tokens or 1, draw.chance()
    entries = draw.one_of(32, draw.randint(2 * most, 32), 2 * most if is_speculative else most)
    slots, indices = draw.slots(rows)
    indices.pop("dst_indices", None)
    shape, options = _draw_shape(draw)
    args = _testing.deferred_update_arguments(
        rows, *shape, entries=entries, tokens=tokens, slots=slots, **options
    )

    def counters(count, last):
        return draw.indices([draw.one_of(last, draw.randint(0, last)) for _ in range(count)])

    args["positions"] = counters(rows, entries - most)
    if is_speculative:
        del args["positions"]
        args["max_tokens"] = most
        args["ring_start"] = counters(slots, entries - 1)
        args["ring_count"] = counters(slots, entries - most)
    elif draw.chance():
        args["flush"] = draw.normal(rows) > 0
    if tokens and draw.chance():
        args |= _packed(args, [draw.randint(0, most) for _ in range(rows)], draw.one_of(0, 0, 3))
    if draw.chance(0.3):
        args["D"] = draw.normal(*shape[:2])
    if draw.chance(0.3):
        args["out"] = torch.full_like(args["x"], torch.nan)
    args = draw.some_of(with_any_dt(draw, args), "D", "z", "dt_bias")
    return _with_own_types(draw, args) | indices


def _draw_fold(draw):
    rows, entries = draw.size(9), draw.size(32, 1)
    slots, indices = draw.slots(rows)
    shape, options = _draw_shape(draw)
    entries = min(entries, 32)
    args = _testing.fold_ring_arguments(rows, *shape, entries=entries, slots=slots, **options)
    args["count"] = draw.indices([draw.randint(0, entries) for _ in range(rows)])
    args["start"] = draw.indices([draw.randrange(entries) for _ in range(rows)])
    return _with_own_types(draw, draw.some_of(args, "start")) | indices


def _draw_fused(draw):
    rows, tokens = draw.size(9), draw.one_of(None, None, None, None, 1, 3)
    slots, indices = draw.slots(rows, tokens)
    shape, options = _draw_shape(draw, least=1)
    width = draw.one_of(4, 4, 4, 1, 2, 3, 5)
    options |= {"width": width, "kept": width - draw.one_of(0, 1), "tokens": tokens}
    args = _testing.mamba2_step_arguments(rows, *shape, slots=slots, **options)
    args["norm_before_gate"] = draw.chance()
    if draw.chance(0.3):
        args["D"] = draw.normal(*shape[:2])
    optional = "conv_bias", "D", "z", "dt_bias", "norm_weight"
    return draw.some_of(with_any_dt(draw, args), *optional) | indices


def _sample(make):
    """The state has the type of the activations."""

    def build(batch=3, shape=(4, 24, 32), dtype=torch.float32, slots=6, **options):
        return make(batch, *shape, groups=2, slots=slots, dtype=dtype, state_dtype=dtype, **options)

    return Sample(build, {}, plans="kernels")


def _slots(args):
    first = args["x"] if "x" in args else args["count"]
    rows = len(args["cu_seqlens"]) - 1 if "cu_seqlens" in args else len(first)
    slots = [4, -1, 0, 1, 2, 3, *range(5, 10)][:rows]
    return {"state_indices": torch.tensor(slots, device=first.device)}


def _speculative(args):
    slots = torch.arange(len(args["state"]), device=args["x"].device)
    return {
        "positions": None,
        "max_tokens": 4,
        "ring_start": 5 * slots % 20,
        "ring_count": 16 - 3 * slots % 12,
    }


def _ragged(args):
    return _packed(args, [(3 * row + 4) % 5 for row in range(len(args["x"]))], padding=30)


def _with_an_empty_axis(sample):
    return [sample.but(batch=0), sample.but(shape=(2, 0, 8)), sample.but(shape=(2, 8, 0))]


PLAIN = _sample(_testing.deferred_update_arguments)
DRAFTS = PLAIN.but(tokens=4, entries=20).changed("speculative", _speculative)
RAGGED = DRAFTS.changed("ragged", _ragged).changed("slots", _slots)
RINGS = "Tensor(a!) state, Tensor(c!) ring_x, Tensor(d!) ring_B, Tensor(e!) ring_dt"
DEFERRED = (
    f"{RINGS}, {RECURRENCE}, Tensor? positions=None, Tensor? flush=None, Tensor? ring_start=None, "
    "Tensor? ring_count=None, Tensor? state_indices=None, int pad_index=-1, "
    "Tensor? cu_seqlens=None, int? max_tokens=None"
)

register(
    "deferred_update",
    schemas=[
        f"deferred_update({DEFERRED}) -> Tensor",
        f"deferred_update.out({DEFERRED}, Tensor(b!)? out=None) -> ()",
    ],
    recipe=_draw_deferred,
    needed=["positions", "ring_start", "ring_count", "cu_seqlens", "max_tokens"],
    samples=[PLAIN, PLAIN.changed("slots", _slots).using(inductor=True), with_out(DRAFTS), RAGGED],
    sizes=SIZES,
    long={"shape": (32, 64, 128)},
    layouts=[with_out(PLAIN), with_out(RAGGED)],
    mixed_types=[],
    empty=[*_with_an_empty_axis(PLAIN), PLAIN.but(tokens=0)],
    huge=[PLAIN.but(batch=66000, slots=66000, shape=(2, 2, 2), entries=2)],
    writing_overloads=[PLAIN, with_out(PLAIN)],
    refusals=[
        *bad_values(
            PLAIN,
            ({"state": zeros(6, 96, 32)}, "state must have shape (slots, H, P, N), got"),
            (
                {"ring_x": zeros(6, 4, 16, 8)},
                "ring_x must have shape (slots, H, L, P) = (6, 4, 16, 24), got (6, 4, 16, 8)",
            ),
            (
                {"ring_B": zeros(6, 2, 15, 32)},
                "ring_B must have shape (slots, G, L, N) = (6, 2, 16",
            ),
            ({"ring_dt": zeros(5, 4, 16)}, "ring_dt must have shape (slots, H, L) = (6, 4, 16)"),
            ({"dt": zeros(3, 4, 24)}, "dt must have shape (batch, H) = (3, 4), got (3, 4, 24)"),
            (
                {"B": zeros(3, 1, 32)},
                "B must have shape (batch, G, N) = (3, 2, 32), got (3, 1, 32)",
            ),
            ({"x": zeros(3, 9, 4, 24)}, "a row may have at most 8 tokens, got 9"),
            ({"positions": None}, "pass either positions, with or without flush, or ring_start"),
            ({"ring_start": int_zeros(6)}, "pass either positions"),
            ({"positions": int_zeros(6)}, "positions must have shape (batch,) = (3,), got (6,)"),
        ),
        *bad_values(
            DRAFTS,
            ({"ring_count": int_zeros(3)}, "ring_count must have shape (slots,) = (6,), got (3,)"),
            ({"max_tokens": None}, "ring_start and ring_count need max_tokens"),
            ({"max_tokens": 3}, "max_tokens must be at least 4, got 3"),
            ({"max_tokens": 9}, "a row may have at most 8 tokens, got 9"),
        ),
        *bad_values(
            DRAFTS.but(entries=15),
            ({"max_tokens": 8}, "a ring for rows of 8 tokens needs at least 16 entries, got 15"),
        ),
        *bad_values(RAGGED, ({"max_tokens": None}, "cu_seqlens needs max_tokens")),
        *bad_types(
            PLAIN,
            ({"ring_x": zeros(6, 4, 16, 24).half()}, "ring_x must be float32.*, got float16"),
            ({"ring_dt": zeros(6, 4, 16).half()}, "ring_dt must be float32.*, got float16"),
            ({"flush": int_zeros(3)}, "flush must be bool, got int64"),
        ),
    ],
)

FOLD = _sample(_testing.fold_ring_arguments)

register(
    "fold_ring",
    schemas=[
        "fold_ring(Tensor(a!) state, Tensor ring_x, Tensor ring_B, Tensor ring_dt, Tensor A, "
        f"Tensor count, Tensor? start=None, {SLOTS}) -> ()"
    ],
    recipe=_draw_fold,
    input="ring_x",
    only_read=["ring_x", "ring_B", "ring_dt"],
    outputs=(),
    layouts_follow=(),
    samples=[FOLD, FOLD.changed("slots", _slots).using(inductor=True)],
    sizes=SIZES,
    long={"shape": (32, 64, 128)},
    mixed_types=[],
    empty=_with_an_empty_axis(FOLD),
    writing_overloads=[FOLD],
    refusals=bad_values(
        FOLD,
        ({"count": int_zeros(3, 1)}, "count must have shape (batch,), got (3, 1)"),
        ({"start": int_zeros(6)}, "start must have shape (batch,) = (3,), got (6,)"),
    ),
)

FUSED = _sample(_testing.mamba2_step_arguments)

register(
    "mamba2_step",
    schemas=[
        "mamba2_step(Tensor(a!) conv_state, Tensor(b!) state, Tensor x, Tensor dt, Tensor A, "
        "Tensor conv_weight, Tensor? conv_bias=None, Tensor? D=None, Tensor? z=None, "
        "Tensor? dt_bias=None, bool dt_softplus=False, float[]? dt_limit=None, "
        "Tensor? norm_weight=None, float eps=1.0000000000000001e-05, bool norm_before_gate=False, "
        f"{SLOTS}) -> Tensor"
    ],
    recipe=_draw_fused,
    layouts_follow=(),
    samples=[FUSED, FUSED.changed("slots", _slots).using(inductor=True), FUSED.but(tokens=2)],
    sizes=SIZES,
    long={"shape": (32, 64, 128)},
    empty=[FUSED.but(batch=0), FUSED.but(tokens=0)],
    huge=[FUSED.but(batch=66000, slots=66000, shape=(2, 2, 2))],
    writing_overloads=[FUSED],
    refusals=bad_values(
        FUSED,
        ({"x": zeros(3, 223)}, "x must have H * P + 2 * G * N channels, with H = 4, P = 24"),
        ({"z": zeros(3, 4, 24)}, "z must have shape (batch, H * P) = (3, 96), got (3, 4, 24)"),
        ({"conv_state": zeros(6, 224, 2)}, "conv_state must have shape (slots, channels, width"),
        ({"conv_state": zeros(2, 224, 3)}, "without state_indices, state must have a slot"),
        ({"norm_weight": zeros(48)}, "norm_weight must have shape (H * P,) = (96,), got (48,)"),
        ({"eps": -1.0}, "eps must be at least 0"),
    ),
)
