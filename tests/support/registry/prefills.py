"""What the entries of both scans' prefills share."""

import torch

from support.registry.common import (
    PACKED_SLOTS,
    RECURRENCE,
    draw_pooled,
    draw_prefill,
    int_zeros,
)
from support.registry.entries import bad_types, bad_values

PREFILL = f"{RECURRENCE}, {PACKED_SLOTS}"


def draw_scan_prefill(draw, make):
    return draw_pooled(draw, draw_prefill(draw, make, draw.size(300), has_checkpoints=True))


def with_checkpoints(sample):
    """The first row keeps a checkpoint after its first token, in the last slot."""

    def checkpoints(args):
        first = (torch.arange(len(args["x"]), device=args["x"].device) == 0).long()
        return {"checkpoint_offsets": first, "checkpoint_indices": first * (len(args["state"]) - 1)}

    return sample.changed("checkpoints", checkpoints)


def checkpoint_refusals(sample):
    good = {"checkpoint_offsets": int_zeros(3), "checkpoint_indices": int_zeros(3)}
    both = "pass both checkpoint_offsets and checkpoint_indices, or neither"
    shape = "{} must have shape (batch,) = (3,), got (2,)"
    dtype = "{} must be int32 or int64, got float32"
    return [
        *bad_values(sample, *(({name: good[name]}, both) for name in good)),
        *bad_values(sample, *((good | {name: int_zeros(2)}, shape.format(name)) for name in good)),
        *bad_types(sample, *((good | {name: torch.zeros(3)}, dtype.format(name)) for name in good)),
    ]
