"""Checks of the slots that an in-place operator's rows read and write.

`a` is an operator's arguments as a named tuple.
"""

from typing import Any

import torch
from torch.compiler import is_compiling

from ._checks import INTEGERS, Checker


def check_slots(check: Checker, a: Any, rows: int, tokens: int | None = None) -> None:
    has_initial_state = getattr(a, "has_initial_state", None)
    check.integer("pad_index", a.pad_index)
    check.writable("state", a.state)
    if a.state_indices is None and a.state.shape[0] < rows:
        raise check.invalid(
            f"without state_indices, state must have a slot for each of the {rows} rows, "
            f"got {a.state.shape[0]}"
        )
    check.tensors(a.x, INTEGERS, state_indices=a.state_indices, dst_indices=a.dst_indices)
    check.tensors(a.x, (torch.bool,), has_initial_state=has_initial_state)
    axes = "(batch,)" if getattr(a, "cu_seqlens", None) is None else "(sequences,)"
    check.shape("state_indices", a.state_indices, axes, rows)
    if a.dst_indices is not None and a.dst_indices.dim() == 2 and tokens is not None:
        check.shape("dst_indices", a.dst_indices, "(batch, tokens)", rows, tokens)
    else:
        check.shape("dst_indices", a.dst_indices, axes, rows)
    check.shape("has_initial_state", has_initial_state, axes, rows)


def check_routes(check: Checker, a: Any) -> None:
    """Reads the indices, where that needs neither a synchronisation nor a graph break."""
    given = a.dst_indices if a.state_indices is None else a.state_indices
    if given is None or not given.is_cpu or is_compiling():
        return
    slots = len(a.state)
    sources = range(len(given)) if a.state_indices is None else a.state_indices.tolist()
    targets = sources if a.dst_indices is None else a.dst_indices.tolist()
    uses = []
    writers: dict[int, int] = {}
    for row, (source, target) in enumerate(zip(sources, targets, strict=True)):
        if a.state_indices is not None and source == a.pad_index:
            continue
        written = target if isinstance(target, list) else [target]
        written = [slot for slot in written if slot != a.pad_index]
        for name, slot in [("state_indices", source), *(("dst_indices", s) for s in written)]:
            if not 0 <= slot < slots:
                raise check.invalid(
                    f"{name} must be pad_index or among the {slots} slots of state, "
                    f"got {slot} in row {row}"
                )
            uses.append((row, slot))
        writers |= dict.fromkeys(written, row)
    for row, slot in uses:
        if writers.get(slot, row) != row:
            raise check.invalid(
                "a slot that one row writes must be no other's, but "
                f"row {writers[slot]} writes slot {slot} and row {row} uses it"
            )
