"""Rewrites the tables and plots of the docs from the files in docs/results.

A page marks a generated part with `<!-- results: NAME -->` and `<!-- end -->`, where NAME is a
key of PARTS.
"""

import argparse
import fnmatch
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from report import Comparison, compare, markdown, time_text
from results import BOTH, FORWARD, Row, Run

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "docs" / "results"
GENERATED = re.compile(r"(<!-- results: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)

# A selection maps the name of a results file to patterns of cases, and each pattern to its label.
Selection = dict[str, dict[str, str]]

SELECTIVE: Selection = {
    "selective_scan-cuda": {
        "scan-130m": "Mamba 130M",
        "scan-2.8b": "Mamba 2.8B",
        "scan-2.8b-channel-last": "Mamba 2.8B",
        "scan-2.8b-float32": "Mamba 2.8B",
        "scan-prefill": "One prompt",
        "scan-long": "A long sequence",
        "scan-vision": "Vision Mamba",
        "scan-vmamba-1": "VMamba",
    }
}
CHUNK: Selection = {
    "chunk_scan-cuda": {
        "ssd-130m": "Mamba-2 130M",
        "ssd-2.7b": "Mamba-2 2.7B",
        "ssd-2.7b-gated": "Mamba-2 2.7B",
        "ssd-2.7b-packed": "Mamba-2 2.7B",
        "ssd-2.7b-float16": "Mamba-2 2.7B",
        "ssd-2.7b-float32": "Mamba-2 2.7B",
        "ssd-2.7b-portable": "Mamba-2 2.7B",
        "ssd-groups": "Eight groups",
        "ssd-short": "One short prompt",
        "ssd-long": "A long sequence",
    }
}
MEMORY_BOUND: Selection = {
    "state_update-cuda": {"step-mamba1-*": "Mamba step", "step-mamba2-*": "Mamba-2 step"},
    "causal_conv1d-cuda": {"*": "Convolution"},
    "rms_norm-cuda": {"*": "RMS norm"},
}
TRAINING: Selection = {
    "models-cuda": {"train-mamba1": "Mamba 130M", "train-mamba2": "Mamba-2 130M"}
}
TRAINING_STEPS: Selection = {
    "training-cuda": {
        "train-vim-*": "Vim",
        "train-vmamba-*": "VMamba",
        "train-packed-mamba2-*": "Mamba-2 130M",
        "train-nemotron-h-*": "Nemotron-H 8B",
    }
}
MAMBA3: Selection = {
    "mamba3-cuda": {"mamba3-scan-*": "Scan", "mamba3-layer": "Layer", "mamba3-step-*": "Step"}
}
ON_CPU: Selection = {
    "selective_scan-cpu": {"scan-cpu": "Selective scan", "scan-cpu-channel-last": "Selective scan"},
    "chunk_scan-cpu": {"ssd-cpu": "Chunk scan"},
}
MAMBA3_CPU_SCANS: Selection = {"mamba3-cpu": {"mamba3-cpu-scan-*": "Scan"}}
MAMBA3_CPU_STEPS: Selection = {"mamba3-cpu": {"mamba3-cpu-step-*": "Step"}}
LINEAR: Selection = {
    "linear_scan-cuda": {"*": "`linear_scan`"},
    "s5-cuda": {"s5-scan": "`s5_scan`", "s5-step-*": "`s5_update`"},
    "gamma-cuda": {"*": "`gamma_scan`"},
}
TRANSFORMERS: Selection = {"models-cpu": {"decode-*": ""}}
DECODING: Selection = {
    "decoding-cpu": {"decode-model-*": "", "decode-layers-mamba2-*": ""},
}
SERVING: Selection = {
    "serving-cuda": {
        "serve-prefill-*": "Prefill",
        "serve-step-*": "Step",
        "serve-drafts-*": "Step",
        "serve-deferred-*": "Step",
        "serve-conv-*": "Convolution",
    }
}
LAYER_STEPS: Selection = {"generation-cuda": {"graph-*": ""}}
GENERATE: Selection = {"generation-cuda": {"generate-*": ""}}
PATCHED_GENERATE: Selection = {"transformers-cuda": {"*": ""}}
HOST_CALLS: Selection = {"host-cuda": {"host-*-scan": "", "host-mamba*": ""}}
HOST_TRAINING: Selection = {"host-cuda": {"host-train-*": ""}}
CONTEXT: Selection = {"context-cuda": {"*": ""}}
HYBRID: Selection = {
    "hybrid-cuda": {
        "hybrid-silu-and-mul": "`silu_and_mul`",
        "hybrid-swiglu": "`get_swiglu()`",
        "hybrid-rope": "`apply_rope_base`",
        "hybrid-softmax-*": "`softmax`",
        "hybrid-dropout": "`dropout`",
        "hybrid-splitk-reduce": "`splitk_reduce`",
        "hybrid-fmha-decode": "`fmha_decode`",
        "hybrid-mla-decoding": "`mla_decoding`",
    }
}
HEADLINES: Selection = {
    "selective_scan-cuda": {"scan-2.8b": "Selective scan of Mamba 2.8B, bfloat16"},
    "chunk_scan-cuda": {
        "ssd-2.7b": "Chunk scan of Mamba-2 2.7B, bfloat16",
        "ssd-2.7b-float32": "Chunk scan of Mamba-2 2.7B, float32",
    },
    "mamba3-cuda": {"mamba3-scan-siso": "Mamba-3's SISO scan, bfloat16"},
    "models-cuda": {
        "train-mamba1": "The 24 layers of Mamba 130M, bfloat16",
        "train-mamba2": "The 24 layers of Mamba-2 130M, bfloat16",
    },
    "selective_scan-cpu": {"scan-cpu": "Selective scan of Mamba 130M, float32"},
    "chunk_scan-cpu": {"ssd-cpu": "Chunk scan of Mamba-2 130M, float32"},
}
PLOTS = {"selective_scan-cuda.png": SELECTIVE, "chunk_scan-cuda.png": CHUNK}


@dataclass
class Entry:
    """A selected case, with its comparison in each direction that it has."""

    label: str
    on_gpu: bool
    passes: dict[str, Comparison]

    @property
    def fullest(self) -> Comparison:
        """The pass that has the most results, and that needs the most memory."""
        return self.passes.get(BOTH) or self.passes[FORWARD]

    @property
    def baseline(self) -> str:
        """The names of the fastest baselines, without their settings."""
        fastest = [c.baselines[0].implementation for c in self.passes.values() if c.baselines]
        return ", ".join(dict.fromkeys(name.partition(" (")[0] for name in fastest))


def load(name: str) -> Run:
    return Run.load(RESULTS / f"{name}.json")


def entries(selection: Selection) -> Iterator[Entry]:
    for name, labels in selection.items():
        rows = load(name).rows
        passes = {direction: compare(rows, direction) for direction in (FORWARD, BOTH)}
        for pattern, label in labels.items():
            cases = fnmatch.filter(dict.fromkeys(row.case for row in rows), pattern)
            if not cases:
                raise SystemExit(f"{name}.json has no case {pattern}. Run its whole suite.")
            for case in cases:
                own = {direction: each[case] for direction, each in passes.items() if case in each}
                yield Entry(label, name.endswith("-cuda"), own)


def _distinct(texts: Iterator[str | None]) -> list[str]:
    return list(dict.fromkeys(filter(None, texts)))


def setup(*selections: Selection) -> str:
    """Names the hardware and the versions, which the selected files must share."""
    runs = [load(name) for selection in selections for name in selection]
    if len(hardware := _distinct(run.hardware for run in runs)) > 1:
        raise SystemExit(f"one page would mix results from {' and '.join(hardware)}")
    names = {row.implementation.split()[0] for run in runs for row in run.rows} | {"torch"}
    names |= {"llama_cpp_python"} if "ggml" in names else set()
    versions = _distinct(f"{k} {v}" for run in runs for k, v in run.versions.items() if k in names)
    sentence = (
        f"These figures are from one {hardware[0]}, with these versions: {', '.join(versions)}."
    )
    return " ".join([sentence, *_distinct(run.note for run in runs)])


def _times(c: Comparison | None, unit_us: float) -> str:
    if c is None:
        return ""
    times = " / ".join(time_text(row.time_us / unit_us) for row in c.pair)
    return f"{times} (**{c.ratio_text()}**)" if c.baselines else times


def _worst_errors(entry: Entry) -> str:
    """It compares the same results of both: the forward pass's, if the baseline has no other."""
    compared = [c for c in entry.passes.values() if c.baselines] or [entry.fullest]
    return compared[-1].beside("worst_error", ".1e")


COLUMNS: dict[str, Callable[[Entry], str]] = {
    "baseline": lambda entry: entry.baseline,
    "error": _worst_errors,
    "peak MiB": lambda entry: entry.fullest.beside("peak_mib", ".0f"),
    "of roofline": lambda entry: ", ".join(c.roofline_text() for c in entry.passes.values()),
    "wall time, µs": lambda entry: entry.fullest.beside("wall_us", ".0f"),
    "KiB sent": lambda entry: ", ".join(
        f"{(c.ours.sent_bytes or 0) / 1024:.0f}" for c in entry.passes.values()
    ),
}


def table(selection: Selection, *columns: str, unit: str = "µs") -> str:
    chosen, unit_us = list(entries(selection)), {"µs": 1, "ms": 1e3}[unit]
    lines = [
        {"case": entry.label, "input": entry.fullest.ours.description}
        | {f"{d}, {unit}": _times(entry.passes.get(d), unit_us) for d in (FORWARD, BOTH)}
        | {name: COLUMNS[name](entry) for name in columns}
        for entry in chosen
    ]
    return markdown(lines, aligned=False)


def headlines() -> str:
    chosen = list(entries(HEADLINES))
    lines = [
        {"workload": e.label, "device": "GPU" if e.on_gpu else "CPU", "against": e.baseline}
        | {d: e.passes[d].ratio_text() if d in e.passes else "" for d in (FORWARD, BOTH)}
        for e in chosen
    ]
    gpu, cpu = (load(f"chunk_scan-{device}").hardware for device in ("cuda", "cpu"))
    text = f"The GPU is an {gpu}. The CPU is two cores of an {cpu}."
    return f"{markdown(lines, aligned=False)}\n\n{text}"


def host_cost() -> str:
    between = "The next table has the kernel time and the wall time of a layer's training step."
    return "\n\n".join([_with_setup(HOST_CALLS), between, table(HOST_TRAINING, "wall time, µs")])


def head_and_state_sizes() -> str:
    rows = load("chunk_scan_sizes-cuda").rows
    passes = [compare(rows, direction) for direction in (FORWARD, BOTH)]
    lines: dict[str, dict[str, str]] = {}
    for case in passes[0]:
        head_dim, states = case.removeprefix("ssd-size-").split("x")
        line = lines.setdefault(head_dim, {"P": head_dim})
        line[f"N = {states}"] = ", ".join(each[case].ratio_text() for each in passes)
    return markdown(list(lines.values()), aligned=False)


def chunk_scan_errors() -> str:
    comparisons = compare(load("chunk_scan-cuda").rows + load("chunk_scan_sizes-cuda").rows, BOTH)
    recorded = {case: c for case, c in comparisons.items() if c.baselines and c.pair[1].errors}

    def line(row: Row) -> dict[str, str]:
        settings = row.description.partition("G = 1, ")[2]
        errors = {f"`{name}`": f"{error:.1e}" for name, error in row.errors.items()}
        return {"type": settings, "scan": row.implementation.split()[0]} | errors

    def median_ratio(name: str) -> float:
        pairs = [c.pair for c in recorded.values()]
        return statistics.median(ours.errors[name] / theirs.errors[name] for ours, theirs in pairs)

    shown = ["ssd-2.7b", *fnmatch.filter(comparisons, "ssd-2.7b-float*")]
    lines = [line(row) for case in shown for row in comparisons[case].pair if row.errors]
    ratios = ", ".join(f"{median_ratio(k):.1f} for `{k}`" for k in ("dA", "ddt", "ddt_bias"))
    worst = max(c.ours.errors["dA"] for c in recorded.values())
    summary = (
        f"Over the benchmark's {len(recorded)} cases, the median ratio of our error to mamba_ssm's "
        f"is {ratios}. Our largest error in `dA` is {worst:.1e}."
    )
    return f"{markdown(lines, aligned=False)}\n\n{summary}"


def _with_setup(selection: Selection, *columns: str, unit: str = "µs") -> str:
    return f"{setup(selection)}\n\n{table(selection, *columns, unit=unit)}"


PARTS: dict[str, Callable[[], str]] = {
    "headlines": headlines,
    "gpu": lambda: setup(SELECTIVE, CHUNK, MAMBA3, MEMORY_BOUND, TRAINING, TRAINING_STEPS),
    "training": lambda: table(TRAINING, "peak MiB", "error"),
    "training-steps": lambda: table(TRAINING_STEPS, "peak MiB", unit="ms"),
    "mamba3": lambda: table(MAMBA3, "peak MiB", "error"),
    "selective-scan": lambda: table(SELECTIVE, "peak MiB", "error"),
    "chunk-scan": lambda: table(CHUNK, "peak MiB", "error"),
    "memory-bound": lambda: _with_setup(MEMORY_BOUND, "of roofline", "error"),
    "host": host_cost,
    "cpu": lambda: _with_setup(ON_CPU, "error", unit="ms"),
    "mamba3-cpu-scans": lambda: _with_setup(MAMBA3_CPU_SCANS, "error", unit="ms"),
    "mamba3-cpu-steps": lambda: table(MAMBA3_CPU_STEPS, "error"),
    "sizes": lambda: f"{setup({'chunk_scan_sizes-cuda': {}})}\n\n{head_and_state_sizes()}",
    "chunk-scan-errors": chunk_scan_errors,
    "linear-models": lambda: _with_setup(LINEAR, "baseline", "of roofline", "error"),
    "transformers": lambda: _with_setup(TRANSFORMERS, "error", unit="ms"),
    "decoding": lambda: _with_setup(DECODING, "error", unit="ms"),
    "serving": lambda: _with_setup(SERVING, "error"),
    "layer-steps": lambda: table(LAYER_STEPS, "error"),
    "generate": lambda: _with_setup(GENERATE),
    "patched-generate": lambda: _with_setup(PATCHED_GENERATE, "error", unit="ms"),
    "context": lambda: _with_setup(CONTEXT, "KiB sent"),
    "hybrid": lambda: _with_setup(HYBRID, "baseline", "of roofline", "error"),
}


def pages() -> list[Path]:
    return [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def updated(text: str) -> str:
    return GENERATED.sub(lambda found: f"{found[1]}\n{PARTS[found[2]]()}\n\n{found[3]}", text)


def plot(chosen: Sequence[Entry], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 1 + 0.45 * len(chosen)), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    labels = [f"{entry.label}\n{entry.fullest.ours.description}" for entry in chosen]
    for axes, direction in zip(panels, (FORWARD, BOTH), strict=True):
        ratios = [entry.passes[direction].ratio or 0 for entry in chosen]
        bars = axes.barh(labels, ratios, color="#9cc3e6")
        axes.bar_label(bars, fmt="%.2fx", padding=4, bbox={"color": "white", "pad": 1})
        axes.axvline(1, color="0.4", linewidth=0.8, zorder=0)
        axes.set(title=direction, xlabel=f"speed-up over {chosen[0].baseline}")
        axes.tick_params("y", labelsize=8)
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=100)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for page in pages():
        page.write_text(updated(page.read_text("utf-8")), "utf-8")
    for name, selection in PLOTS.items():
        plot(list(entries(selection)), RESULTS / name)


if __name__ == "__main__":
    main()
