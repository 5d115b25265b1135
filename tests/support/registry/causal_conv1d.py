"""The convolution and its update."""

import functools

import torch
from torch import zeros

from ssm_cuda import _testing
from support import seq_idx_of, updates
from support.registry.common import (
    CHECKPOINTS,
    PACKED_SLOTS,
    PACKING,
    draw_drafts,
    draw_pooled,
    draw_prefill,
    draw_scan,
    int_zeros,
    packed,
    register_update,
    update_sample,
)
from support.registry.entries import (
    Sample,
    bad_python_types,
    bad_types,
    bad_values,
    register,
)


def _conv_arguments(draw, batch, length, rows, spare=0):
    width = draw.one_of(1, 2, 3, 4, 4, 4, 5, 11)
    args = _testing.causal_conv1d_arguments(
        batch, draw.size(270), length, width, channel_last=draw.chance(), kept=width - 1 + spare,
        state_rows=rows, **draw.options(),
    )  # fmt: skip
    return draw.some_of(args, "bias", "activation")


def _draw_causal_conv1d(draw):
    return draw_scan(draw, _conv_arguments, 1100) | {"reverse": draw.chance(0.3)}


def _draw_sliding_window(draw):
    rows, drafts = draw.size(9), draw.one_of(0, 1, 3, 7)
    batch, length, args = draw_drafts(draw, rows, 1 + drafts)
    slots, slot_mapping = draw.slots(rows)
    slot_mapping.pop("dst_indices", None)
    if draw.chance(0.2):
        args["has_initial_state"] = draw.normal(rows) > 0
    return _conv_arguments(draw, batch, length, slots, drafts) | args | slot_mapping


def _draw_causal_conv1d_update(draw):
    if draw.chance(0.25):
        return draw_pooled(draw, _draw_sliding_window(draw))
    make = functools.partial(_conv_arguments, spare=draw.one_of(0, 0, 1, 4))
    length = draw.one_of(1, draw.size(6), draw.size(300))
    args = draw_prefill(draw, make, length, slot_per_token=length < 9, has_checkpoints=True)
    per_token = "dst_indices" in args and args["dst_indices"].dim() == 2
    if length == 1 and "cu_seqlens" not in args and not per_token and draw.chance(0.7):
        args["x"] = args["x"][..., 0]
    return draw_pooled(draw, args)


def _numbered(args):
    numbers = {None: 0, "silu": 1}
    name = args.get("activation", "absent")
    return args | {"activation": numbers[name]} if name in numbers else args


def _packed_in_reverse(args):
    x = args["x"]
    return {"seq_idx": seq_idx_of(x.shape[2], [3], x.device).repeat(2, 1), "reverse": True}


ARGUMENTS = "Tensor x, Tensor weight, Tensor? bias=None, int activation=0"
CONV = Sample(_testing.causal_conv1d_arguments, {"batch": 2, "dim": 24, "length": 40})
EACH_PLAN = CONV.using(plans="causal_conv1d")
BOTH_ORDERS = [EACH_PLAN, EACH_PLAN.but(channel_last=True)]

register(
    "causal_conv1d",
    schemas=[f"causal_conv1d({ARGUMENTS}, {PACKING}, bool reverse=False) -> (Tensor, Tensor)"],
    recipe=_draw_causal_conv1d,
    outputs=("y", "final_state"),
    operator_arguments=_numbered,
    float32_gradient_bound=2e-5,
    samples=[
        CONV.using(inductor=True),
        CONV.but(channel_last=True, dtype=torch.bfloat16).changed("packed", _packed_in_reverse),
        CONV.changed("bare", lambda args: dict.fromkeys(["bias", "activation", "initial_state"])),
    ],
    layouts=[EACH_PLAN.using(moved=["inputs", "gradients"])],
    gradients=[conv.but(dim=16) for conv in BOTH_ORDERS],
    repeated=[conv.but(batch=4, dim=512, length=300) for conv in BOTH_ORDERS],
    empty=[
        sample
        for conv in BOTH_ORDERS
        for width in (4, 6)
        for sample in conv.but(dim=8, length=8, width=width).with_each(0, "batch", "dim", "length")
    ],
    huge=[
        conv.but(batch=batch, dim=dim, length=length)
        for conv in BOTH_ORDERS
        for batch, dim, length in [(66000, 2, 3), (1, 66000, 3), (1, 2, 66000)]
    ],
    far_apart=[conv.but(batch=3, dim=16, length=64).using(moved=["x"]) for conv in BOTH_ORDERS],
    refusals=[
        *bad_values(
            CONV,
            ({"x": zeros(2, 24)}, "x must have shape (batch, dim, length), got (2, 24)"),
            ({"weight": zeros(24, 1, 4)}, "weight must have shape (dim, width), got (24, 1, 4)"),
            ({"weight": zeros(1, 4)}, "weight must have shape (dim, width) = (24, 4), got (1, 4)"),
            ({"weight": zeros(24, 0)}, "weight must have a width of at least 1, got 0"),
            ({"bias": zeros(1)}, "bias must have shape (dim,) = (24,), got (1,)"),
            ({"activation": 2}, "activation must be "),
            (
                {"initial_state": zeros(2, 24, 4)},
                "initial_state must have shape (batch, dim, width - 1) = (2, 24, 3), "
                "got (2, 24, 4)",
            ),
            ({"cu_seqlens": torch.tensor([0, 40])}, "cu_seqlens needs batch 1, got batch 2"),
        ),
        *bad_python_types(
            CONV,
            ({"weight": None}, "weight must be a tensor, got NoneType"),
            ({"bias": zeros(24).int()}, "bias must be float32, .*, got int32"),
        ),
    ],
)

UPDATE = update_sample("conv")


def _window(batch=3, length=4, slots=6, **options):
    """Its rows have two tokens, whatever the length."""
    args = updates.make("conv", batch=batch, slots=slots, length=2, kept=4, **options)[1]
    return args | {"num_accepted": torch.arange(batch, device=args["x"].device) % 3}


def _checkpoint_of_one_row(args):
    rows = torch.arange(len(args["x"]), device=args["x"].device)
    last = torch.full_like(rows, len(args["state"]) - 1)
    return {"checkpoint_offsets": (rows == 1) * 2, "checkpoint_indices": last}


WINDOW = Sample(_window, {}, "sliding window")
CHECKPOINT = UPDATE.changed("checkpoint", _checkpoint_of_one_row)

register_update(
    "causal_conv1d_update",
    f"{ARGUMENTS}, {PACKED_SLOTS}, {CHECKPOINTS}, Tensor? num_accepted=None",
    recipe=_draw_causal_conv1d_update,
    operator_arguments=_numbered,
    samples=[UPDATE.using(inductor=True), update_sample("wide conv")],
    indexed=[WINDOW, CHECKPOINT],
    layouts=[packed("conv"), packed("wide conv"), WINDOW, CHECKPOINT],
    refusals=[
        *bad_values(
            UPDATE,
            ({"x": zeros(3)}, "x must have shape (batch, dim) or (batch, dim, length), got (3,)"),
            (
                {"state": zeros(6, 40, 2)},
                "state must have shape (slots, dim, width - 1 or more) = (6, 40, 3), "
                "got (6, 40, 2)",
            ),
            (
                {"x": zeros(3, 40), "dst_indices": int_zeros(3, 1)},
                "dst_indices must have shape (batch,) = (3,), got (3, 1)",
            ),
            ({"cu_seqlens": int_zeros(2)}, "cu_seqlens needs batch 1, got batch 3"),
            ({"out": zeros(3, 40)}, "out must have the shape of x, (3, 40, 4), got (3, 40)"),
            (
                {"checkpoint_offsets": int_zeros(3)},
                "pass both checkpoint_offsets and checkpoint_indices, or neither",
            ),
        ),
        *bad_values(
            WINDOW,
            (
                {"num_accepted": int_zeros(2)},
                "num_accepted must have shape (batch,) = (3,), got (2,)",
            ),
            (
                {"dst_indices": torch.arange(3)},
                "num_accepted cannot go with dst_indices or checkpoints",
            ),
            (
                {"x": zeros(3, 40, 3)},
                "with num_accepted, a row's number of tokens must be from 0 to 2 for a window of 4 "
                "entries and width 4, got 3",
            ),
        ),
        *bad_types(
            UPDATE,
            ({"dst_indices": zeros(3).bool()}, "dst_indices must be int32 or int64, got bool"),
        ),
    ],
)
