"""Tables and the plot, from measured rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness import BOTH, FORWARD, OURS, Row


@dataclass
class Comparison:
    ours: Row
    peers: list[Row]  # Fastest first, and those that are only shown last.

    @property
    def speedup(self) -> float | None:
        return self.peers[0].time_us / self.ours.time_us if self.peers else None


def compare(rows: Sequence[Row], direction: str) -> list[Comparison]:
    rows = [row for row in rows if row.direction == direction]
    peers = sorted(
        (r for r in rows if r.implementation != OURS),
        key=lambda row: (bool(row.shown_only), row.time_us),
    )
    return [
        Comparison(row, [peer for peer in peers if peer.case == row.case])
        for row in rows
        if row.implementation == OURS
    ]


def _time(us: float) -> str:
    return f"{us:.1f}" if us < 20 else f"{us:.0f}"


def _share(row: Row) -> str:
    if row.floor_us is None or row.share_target is None:
        return ""
    share, target = row.floor_us / row.time_us, row.share_target
    return f"{share:.1%} ({target:.0%})" + " MISSED" * (share < target)


def _adds(row: Row) -> str:
    if row.adds is None or row.most_adds is None:
        return ""
    return f"{row.adds:.2f} ({row.most_adds:g})" + " MISSED" * (row.adds > row.most_adds)


def _cells(c: Comparison) -> dict[str, str]:
    def beside(field: str, form: str) -> str:
        values = [getattr(row, field) for row in (c.ours, *c.peers[:1])]
        return " / ".join(format(value, form) for value in values if value is not None)

    target = c.ours.target
    missed = target is not None and c.speedup is not None and c.speedup < target
    return {
        "case": c.ours.case,
        "floor µs": "" if c.ours.floor_us is None else _time(c.ours.floor_us),
        "ours µs": _time(c.ours.time_us),
        "peer µs": ", ".join(f"{_time(peer.time_us)} {peer.implementation}" for peer in c.peers),
        "ratio": "" if c.speedup is None else f"{c.speedup:.2f}x",
        "target": "" if target is None else f"{target:g}x" + " MISSED" * missed,
        "of floor (target)": _share(c.ours),
        "torch.adds (target)": _adds(c.ours),
        "wall µs": "" if c.ours.kernel_us is None else beside("wall_us", ".0f"),
        "MiB": beside("peak_mib", ".0f"),
        "bytes sent": beside("sent_bytes", ","),
        "error": beside("worst_error", ".1e"),
    }


def markdown(lines: Sequence[dict[str, str]]) -> str:
    columns = [name for name in lines[0] if any(line[name] for line in lines)]
    widths = [max(len(name), *(len(line[name]) for line in lines)) for name in columns]

    def render(cells: Iterable[str]) -> str:
        return "| " + " | ".join(c.ljust(w) for c, w in zip(cells, widths, strict=True)) + " |"

    body = [render(line[name] for name in columns) for line in lines]
    return "\n".join([render(columns), render("-" * width for width in widths), *body])


def tables(rows: Sequence[Row]) -> str:
    """Where a cell has two figures, they are ours and the fastest peer's."""
    return "\n\n".join(
        f"{direction.capitalize()}:\n\n{markdown([_cells(c) for c in comparisons])}"
        for direction in (FORWARD, BOTH)
        if (comparisons := compare(rows, direction))
    )


def plot(rows: Sequence[Row], title: str, path: Path) -> None:
    """The speed-up of each case that has a target and a peer."""
    from matplotlib.figure import Figure

    panels = {
        direction: shown
        for direction in (FORWARD, BOTH)
        if (shown := [c for c in compare(rows, direction) if c.peers and c.ours.target])
    }
    if not panels:
        return
    height = 1.4 + 0.36 * max(map(len, panels.values()))
    figure = Figure(figsize=(5.5 * len(panels), height), layout="constrained")
    all_axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (direction, shown) in zip(all_axes, panels.items(), strict=True):
        names = [c.ours.case for c in shown]
        bars = axes.barh(names, [c.speedup or 0 for c in shown], color="#9cc3e6")
        axes.bar_label(bars, fmt="%.1fx", padding=8)
        axes.plot([c.ours.target or 0 for c in shown], names, "k|", markersize=14)
        against = ", ".join(sorted({c.peers[0].implementation.split()[0] for c in shown}))
        axes.set(title=direction, xlabel=f"speed-up over {against} (tick: target)")
        axes.margins(x=0.15)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    figure.savefig(path, dpi=110)
