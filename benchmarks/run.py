"""Checks and times ssm_cuda's operators beside each baseline that is installed."""

import argparse
import fnmatch
import platform
import sys
from collections.abc import Sequence
from pathlib import Path

import baselines
import harness
import report
import suite_chunk_scan
import suite_context
import suite_conv_norm
import suite_decoding
import suite_generation
import suite_host
import suite_hybrid
import suite_linear_models
import suite_mamba3
import suite_models
import suite_selective_scan
import suite_serving
import suite_state_update
import suite_training
import suite_transformers
import timing
import torch
from results import Row, Run

import ssm_cuda

SUITES = {
    "selective_scan": suite_selective_scan.cases,
    "chunk_scan": suite_chunk_scan.cases,
    "chunk_scan_sizes": suite_chunk_scan.size_cases,
    "mamba3": suite_mamba3.cases,
    "state_update": suite_state_update.cases,
    "causal_conv1d": suite_conv_norm.conv_cases,
    "rms_norm": suite_conv_norm.norm_cases,
    "linear_scan": suite_linear_models.linear_cases,
    "s5": suite_linear_models.s5_cases,
    "gamma": suite_linear_models.gamma_cases,
    "hybrid": suite_hybrid.cases,
    "context": suite_context.cases,
    "models": suite_models.cases,
    "training": suite_training.cases,
    "decoding": suite_decoding.cases,
    "serving": suite_serving.cases,
    "generation": suite_generation.cases,
    "transformers": suite_transformers.cases,
    "host": suite_host.cases,
}


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor()


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["*"], help="names or patterns, like 'scan-*'")
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cuda", "cpu"], default=default_device)
    parser.add_argument("--seconds", type=float, help="spent on each wall time (GPU 0.1, CPU 2)")
    parser.add_argument("--output", type=Path, help="a folder for the files SUITE-DEVICE.json")
    parser.add_argument("--list", action="store_true", help="name the cases, and run none")
    options = parser.parse_args(argv)
    if options.device == "cuda" and not options.list and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU")
    return options


def save(rows: list[Row], device: str, path: Path) -> None:
    versions = {"ssm_cuda": ssm_cuda.__version__, "torch": str(torch.__version__)}
    bandwidth = round(timing.copy_bytes_per_us(device) / 1e3, 1)
    Run(hardware(device), bandwidth, versions | baselines.versions(), rows).save(path)


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_arguments(argv)
    seconds = options.seconds or (0.1 if options.device == "cuda" else 2.0)
    chosen = {
        suite: [
            case
            for case in cases()
            if case.device == options.device
            and any(fnmatch.fnmatch(case.name, pattern) for pattern in options.cases)
        ]
        for suite, cases in SUITES.items()
    }
    if not any(chosen.values()):
        raise SystemExit(f"no {options.device} case matches {' '.join(options.cases)}; try --list")
    for suite, cases in chosen.items():
        rows: list[Row] = []
        for case in cases:
            if options.list:
                print(f"{case.name}: {case.description}")
                continue
            for row in harness.measure(case, seconds):
                rows.append(row)
                what = f"{row.case}, {row.direction}, {row.implementation}"
                print(f"{what}: {row.time_us:.0f} µs", file=sys.stderr, flush=True)
        if rows:
            print(f"\n{suite} on {hardware(options.device)}\n\n{report.tables(rows)}")
            if options.output:
                save(rows, options.device, options.output / f"{suite}-{options.device}.json")


if __name__ == "__main__":
    main()
