"""Times operators over lengths and batches, in each layout and type, and lists the cliffs.

It checks no results: tests/random_calls does that.
"""

import argparse
import contextlib
import dataclasses
import fnmatch
import functools
import itertools
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cliffs
import peers
import suite_chunk_scan
import suite_selective_scan
import timing
import torch
from harness import BOTH, FORWARD
from torch import Tensor

import ssm_cuda
from ssm_cuda import _testing
from ssm_cuda._testing import Arguments

LENGTHS = [length + odd for length in (8, 64, 512, 4096, 2**15, 2**18, 2**20) for odd in (0, 1)]
BATCHES = [1, 2, 3, 8, 17, 64, 129, 512]
BATCH_LENGTH = 256
WIDTHS = {"cuda": 1024, "cpu": 128}
MOST_ELEMENTS = {"cuda": 2**30 + 2**20, "cpu": 2**27 + 2**16}  # Of x.
HEAD_DIM = 64

Function = Callable[..., Tensor]


class Subject(NamedTuple):
    make: Callable[..., Arguments]  # From the batch, length, width, type and device.
    time_axis: int  # Of the activations.
    activations: tuple[str, ...]
    peers: Callable[[str], list[Function]] = lambda device: []


def _conv_peers(device: str) -> list[Function]:
    module = peers.causal_conv1d() if device == "cuda" else None
    return [module.causal_conv1d_fn] if module else []


SUBJECTS = {
    "selective_scan": Subject(
        lambda b, n, w, **place: _testing.selective_scan_arguments(b, w, n, **place),
        -1,
        _testing.ACTIVATIONS,
        lambda device: [f for _, f in suite_selective_scan.peer_scans(device) if device == "cuda"],
    ),
    "chunk_scan": Subject(
        lambda b, n, w, **place: (
            _testing.chunk_scan_arguments(b, n, w // HEAD_DIM, HEAD_DIM, **place) | {"z": None}
        ),
        1,
        ("x", "dt", "B", "C"),
        lambda device: [f for _, f in suite_chunk_scan.gpu_peers()] if device == "cuda" else [],
    ),
    "causal_conv1d": Subject(
        lambda b, n, w, **place: _testing.causal_conv1d_arguments(b, w, n, **place),
        -1,
        ("x",),
        _conv_peers,
    ),
    "linear_scan": Subject(_testing.linear_scan_arguments, 1, ("a", "b")),
    "s5_scan": Subject(functools.partial(_testing.s5_arguments, modes=64), 1, ("x", "dt")),
    "gamma_scan": Subject(functools.partial(_testing.gamma_arguments, hidden=64), 1, ("u",)),
}
# The place of time among the axes in memory.
LAYOUTS = {"channel-last": 1, "time-contiguous": -1}


def _calls(function: Function, args: Arguments) -> dict[str, timing.Call]:
    leaves = {k: v.detach().requires_grad_() for k, v in args.items() if torch.is_tensor(v)}
    dy = _testing.input_of(args).clone()  # Sharing memory with the input would spare reads.
    return {
        FORWARD: lambda: function(**args),
        BOTH: lambda: torch.autograd.grad(function(**args | leaves), list(leaves.values()), dy),
    }


def _time(call: timing.Call, device: str) -> float:
    if device == "cpu":
        return timing.least_time(call, 0.1)
    call()
    return timing.kernel_time(call, repeats=3)


def _peer_time(call: timing.Call, device: str) -> float | None:
    try:
        return _time(call, device)
    except (RuntimeError, AssertionError) as error:
        print(f"the peer refuses: {error!s:.100}", file=sys.stderr)
        return None


def _measure(
    name: str, dtype: str, sizes: tuple[int, int], options: argparse.Namespace
) -> Iterator[cliffs.Point]:
    subject, device = SUBJECTS[name], options.device
    args = subject.make(*sizes, options.width, dtype=getattr(torch, dtype), device=device)
    args = {k: v for k, v in args.items() if k != "initial_state" and v is not None}
    others = [] if options.no_peers else subject.peers(device)
    precision: Any = contextlib.nullcontext
    if name == "chunk_scan" and others:
        precision = suite_chunk_scan.equal_precision
    for layout, place in LAYOUTS.items():
        for key in subject.activations:
            in_order = args[key].movedim(subject.time_axis, place).contiguous()
            args[key] = in_order.movedim(place, subject.time_axis)
        for direction, call in _calls(getattr(ssm_cuda, name), args).items():
            with precision(getattr(torch, dtype)):
                times = [_peer_time(_calls(peer, args)[direction], device) for peer in others]
            yield cliffs.Point(
                name, direction, dtype, layout, *sizes, _time(call, device),
                timing.peak_mib(call) if device == "cuda" else None,
                min(filter(None, times), default=None),
            )  # fmt: skip


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", default=["*"], help=", ".join(SUBJECTS))
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cuda", "cpu"], default=default_device)
    types = ["bfloat16", "float16", "float32"]
    parser.add_argument("--types", nargs="+", choices=types, default=types)
    parser.add_argument("--lengths", nargs="*", type=int, default=LENGTHS, help="at batch 1")
    parser.add_argument(
        "--batches", nargs="*", type=int, default=BATCHES, help=f"at length {BATCH_LENGTH}"
    )
    parser.add_argument("--width", type=int, help=f"channels, a multiple of 64. Default: {WIDTHS}")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--output", type=Path, help="a file for every point, as a line of JSON")
    options = parser.parse_args()
    options.width = options.width or WIDTHS[options.device]
    if options.width < 0 or options.width % HEAD_DIM != 0:
        parser.error(f"--width must be a multiple of {HEAD_DIM}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU")
    options.operators = [
        name for name in SUBJECTS if any(fnmatch.fnmatch(name, p) for p in options.operators)
    ]
    if not options.operators:
        parser.error(f"the operators are {', '.join(SUBJECTS)}")
    return options


def main() -> None:
    options = parse_arguments()
    sizes = [(1, n) for n in options.lengths] + [(b, BATCH_LENGTH) for b in options.batches]
    fitting = [s for s in sizes if s[0] * s[1] * options.width <= MOST_ELEMENTS[options.device]]
    if skipped := [size for size in sizes if size not in fitting]:
        print(f"too large at this --width: {skipped}", file=sys.stderr)
    with options.output.open("w") if options.output else contextlib.nullcontext() as output:
        for name in options.operators:
            points = []
            for dtype, size in itertools.product(options.types, fitting):
                for point in _measure(name, dtype, size, options):
                    points.append(point)
                    if output:
                        print(json.dumps(dataclasses.asdict(point)), file=output, flush=True)
            print(f"\n{name}, in ns for each step of each row\n\n{cliffs.table(points)}\n")
            print("\n".join(cliffs.find(points)) or "No cliffs.", flush=True)


if __name__ == "__main__":
    main()
