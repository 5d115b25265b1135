"""Checks and times ssm_cuda's operators beside each peer that is installed."""

import argparse
import dataclasses
import fnmatch
import importlib.util
import json
import platform
import sys
from pathlib import Path

import harness
import peers
import report
import suite_chunk_scan
import suite_context
import suite_hybrid
import suite_layers
import suite_linear_models
import suite_models
import suite_selective_scan
import suite_state_update
import timing
import torch

import ssm_cuda

SUITES = {
    "selective_scan": suite_selective_scan.cases,
    "chunk_scan": suite_chunk_scan.cases,
    "state_update": suite_state_update.cases,
    "causal_conv1d": suite_layers.conv_cases,
    "rms_norm": suite_layers.norm_cases,
    "linear_scan": suite_linear_models.linear_cases,
    "s5": suite_linear_models.s5_cases,
    "gamma": suite_linear_models.gamma_cases,
    "hybrid": suite_hybrid.cases,
    "context": suite_context.cases,
    "models": suite_models.cases,
}


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["*"], help="names or patterns, like 'scan-*'")
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cuda", "cpu"], default=default_device)
    parser.add_argument("--seconds", type=float, help="for each wall time (GPU 0.1, CPU 2)")
    parser.add_argument("--output", type=Path, help="a folder for OPERATOR-DEVICE.json and .png")
    parser.add_argument("--list", action="store_true", help="name the cases, and run none")
    options = parser.parse_args()
    if options.device == "cuda" and not options.list and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU")
    return options


def save(rows: list[harness.Row], device: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    name = f"{rows[0].operator}-{device}"
    results = {
        "hardware": hardware(device),
        "copy_gb_per_s": round(timing.copy_bytes_per_us(device) / 1e3, 1),
        "versions": {"ssm_cuda": ssm_cuda.__version__, "torch": torch.__version__}
        | peers.versions(),
        "rows": [
            {
                k: float(f"{v:.6g}") if isinstance(v, float) else v
                for k, v in fields.items()
                if v is not None
            }
            for fields in map(dataclasses.asdict, rows)
        ],
    }
    (folder / f"{name}.json").write_text(json.dumps(results, indent=1) + "\n")
    if importlib.util.find_spec("matplotlib") is None:
        print("no plot: matplotlib is not installed", file=sys.stderr)
    else:
        report.plot(rows, f"{rows[0].operator} on {hardware(device)}", folder / f"{name}.png")


def main() -> None:
    options = parse_arguments()
    seconds = options.seconds or (0.1 if options.device == "cuda" else 2.0)
    chosen = {
        operator: cases
        for operator, suite in SUITES.items()
        if (
            cases := [
                case
                for case in suite()
                if case.device == options.device
                and any(fnmatch.fnmatch(case.name, pattern) for pattern in options.cases)
            ]
        )
    }
    if not chosen:
        raise SystemExit(f"no {options.device} case matches {' '.join(options.cases)}; try --list")
    for operator, cases in chosen.items():
        rows: list[harness.Row] = []
        for case in cases:
            if options.list:
                print(f"{case.name}: {case.description}")
                continue
            for row in harness.measure(operator, case, seconds):
                rows.append(row)
                what = f"{row.case}, {row.direction}, {row.implementation}"
                print(f"{what}: {row.time_us:.0f} µs", file=sys.stderr, flush=True)
        if rows:
            print(f"\n{operator} on {hardware(options.device)}\n\n{report.tables(rows)}")
            if options.output:
                save(rows, options.device, options.output)


if __name__ == "__main__":
    main()
