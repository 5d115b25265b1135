"""What the entries of the scans, the convolution and their updates share."""

import torch
from torch import zeros

from ssm_cuda import _testing
from support import seq_idx_of, swap_inner_axes, updates
from support.draws import TYPES
from support.registry.entries import Sample, bad_python_types, floats_in, register

RECURRENCE_OPTIONS = ("D", "z", "dt_bias", "initial_state")

# These are parts of schemas.
RECURRENCE = (
    "Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor? D=None, Tensor? z=None, "
    "Tensor? dt_bias=None, bool dt_softplus=False, float[]? dt_limit=None"
)
PACKING = "Tensor? initial_state=None, Tensor? seq_idx=None, Tensor? cu_seqlens=None"
SLOTS = "Tensor? state_indices=None, Tensor? dst_indices=None, int pad_index=-1"
PACKED_SLOTS = f"{SLOTS}, Tensor? cu_seqlens=None, Tensor? has_initial_state=None"
CHECKPOINTS = "Tensor? checkpoint_offsets=None, Tensor? checkpoint_indices=None"


def with_any_dt(draw, args):
    """Decays from slow to fast, with each step of dt's transform on or off."""
    args["A"] = args["A"] * draw.one_of(1, 1, 1, 1e-3, 10, 0, -1e-3)
    if draw.chance(0.3):
        args["dt_limit"] = draw.one_of((0.011, 0.051), (0.0, 0.033), (0.021, torch.inf))
    if draw.chance(0.3):
        args |= {"dt_softplus": False, "dt": (args["dt"] / 30).abs() + 0.001}
        args["dt_bias"] = args["dt_bias"].exp()
    return args


def draw_scan(draw, make, longest):
    length = draw.size(longest)
    batch, rows, packing = draw.packing(draw.size(3), length)
    args = draw.some_of(make(draw, batch, length, rows), *RECURRENCE_OPTIONS)
    return args | packing | {"return_final_state": draw.chance(0.7)}


def draw_pooled(draw, args):
    args = _testing.for_pool(args, draw.one_of(torch.float32, draw.dtype, draw.choice(TYPES)))
    if draw.chance(0.3):
        args["out"] = torch.full_like(args["x"], torch.nan)
    return draw.some_of(args, *RECURRENCE_OPTIONS)


def draw_prefill(draw, make, length, slot_per_token=False, has_checkpoints=False):
    batch, rows, args = draw.packing(draw.size(4), length, ["cu_seqlens"])
    slots, slot_mapping = draw.slots(rows, length if slot_per_token and not args else None)
    if draw.chance():
        args["has_initial_state"] = draw.normal(rows) > 0
    args |= slot_mapping
    if has_checkpoints:
        slots, checkpoints = draw.checkpoints(slots, args, rows, length)
        args |= checkpoints
    return make(draw, batch, length, slots) | args


def draw_drafts(draw, rows, most):
    """The batch, the length and the arguments of rows with up to `most` tokens each."""
    args = {"num_accepted": draw.indices([draw.randint(0, most) for _ in range(rows)])}
    if draw.chance(0.4):
        return rows, draw.randint(1, most), args
    offsets = torch.tensor([0, *(draw.randint(0, most) for _ in range(rows))]).cumsum(0)
    length = int(offsets[-1]) + draw.one_of(0, 0, 1, 11)
    return 1, length, args | {"cu_seqlens": draw.indices(offsets)}


def int_zeros(*shape):
    return zeros(shape, dtype=torch.int64)


def narrow_parameters(args):
    return {name: value.to(args["x"].dtype) for name, value in floats_in(args).items()}


def scan_samples(scan, time_axis, reversed_options, mixed_options):
    """The usual calls of a Mamba scan. The options are those that only one of the scans has."""

    def bare(args):
        return dict.fromkeys(RECURRENCE_OPTIONS) | {"dt": args["dt"].abs(), "dt_softplus": False}

    def mixed(args):
        swapped = {name: swap_inner_axes(args[name]) for name in ("x", "z", "B")}
        return swapped | {"dt_limit": (0.01, 0.1)} | mixed_options

    def with_seq_idx(args):
        x = args["x"]
        seq_idx = seq_idx_of(x.shape[time_axis], [9], x.device).repeat(2, 1)
        return {"seq_idx": seq_idx} | reversed_options

    def with_cu_seqlens(args):
        x = args["x"]
        return {"cu_seqlens": torch.tensor([0, 1, 1, x.shape[time_axis]], device=x.device)}

    def two_types(args):
        return {name: args[name].bfloat16() for name in ("x", "B")}

    labelled = scan.but(groups=3).changed("seq_idx", with_seq_idx)
    return [
        labelled,
        labelled.changed("in two types", two_types),
        scan.changed("bare", bare),
        scan.but(dtype=torch.bfloat16).changed("mixed", mixed).using(inductor=True),
        scan.but(batch=1, state_rows=3).changed("cu_seqlens", with_cu_seqlens),
    ]


def update_sample(kind):
    """A call of one of `support.updates.KINDS`, with batch 3, 6 slots and 4 tokens."""
    return Sample(lambda **options: updates.make(kind, **options)[1], {}, kind)


def packed(kind):
    def build(dtype=torch.float32, **options):
        return updates.packed(kind, dtype=dtype, state_dtype=dtype, **options)[1]

    return Sample(build, {}, f"packed {kind}", dtypes=[torch.bfloat16])


def with_out(sample):
    return sample.changed("out", lambda args: {"out": torch.zeros_like(args["x"])})


def _with_slots(sample):
    def slots(args):
        x = args["x"]
        return {
            "state_indices": torch.tensor(
                [4, -1, 0, 1, 2, 3, *range(5, 10)][: len(x)], device=x.device
            )
        }

    return sample.changed("slots", slots)


def register_update(
    name, arguments, samples, refusals, later="", indexed=(), empty=(), **attributes
):
    """`arguments` is the part of the schema after the state, and `later` the part that follows
    `out` in its overload. Each sample also gets slots. Those in `indexed` have their own."""
    first, last = f"(Tensor(a!) state, {arguments}", f", {later})" if later else ")"
    schemas = [
        f"{name}{first}{last} -> Tensor",
        f"{name}.out{first}, Tensor(b!)? out=None{last} -> ()",
    ]
    plain = samples[0]
    for sample in samples:
        refusals = refusals + bad_python_types(
            sample,
            ({"x": None}, "x must be a tensor, got NoneType"),
            ({"state_indices": [0, 1, 2]}, "state_indices must be a tensor or None, got list"),
            ({"pad_index": "none"}, "pad_index must be an int, got str"),
            ({"pad_index": torch.tensor(0)}, "pad_index must be an int, got Tensor"),
        )
    with_slots = [_with_slots(sample) for sample in samples]
    register(
        name,
        schemas=schemas,
        samples=[
            *(sample.using(inductor=False) for sample in samples),
            *with_slots,
            with_out(with_slots[0]),
            *indexed,
        ],
        sizes=[
            {"batch": batch, "slots": 13, "length": length}
            for batch, length in ((11, 63), (7, 64), (3, 257))
        ],
        long={"length": 20},
        empty=[*plain.with_each(0, "batch", "length"), *empty],
        writing_overloads=[plain, with_out(plain)],
        refusals=refusals,
        **attributes,
    )
