"""Processes that are forked from a server, which has imported torch and ssm_cuda once for all."""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from support import ROOT, run_python

_SECONDS = 300
_ADDED_BY_PYTEST = [ROOT / name for name in ("tests", "examples", "benchmarks", "docs")]

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["pytest", "ssm_cuda"])


def process_context():
    """A forked process may be unable to use a GPU."""
    return multiprocessing.get_context("spawn") if torch.cuda.is_available() else _FORKS


def freeze_heap():
    """Keeps the garbage collector from the objects that exist now, which last to the end."""
    gc.freeze()
    if not torch.cuda.is_available():  # Garbage could hold too much of a GPU's memory.
        gc.set_threshold(20_000)


def _run_as_main(arguments, cwd, environment, outputs):
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    freeze_heap()
    sys.path[:] = [p for p in sys.path if not any(map(Path(p).is_relative_to, _ADDED_BY_PYTEST))]
    if arguments[0] == "-c":
        sys.argv[:] = ["-c", *arguments[2:]]
        sys.path.insert(0, "")
        exec(arguments[1], {"__name__": "__main__"})
    else:
        sys.argv[:] = arguments
        sys.path.insert(0, str(Path(arguments[0]).parent))
        runpy.run_path(arguments[0], run_name="__main__")


def run_forked(*arguments, cwd=None, **environment):
    """`run_python` for a script or for `-c`, where it does not matter how ssm_cuda is imported."""
    if torch.cuda.is_available() and environment.get("CUDA_VISIBLE_DEVICES") != "":
        return run_python(*arguments, cwd=cwd, **environment)
    arguments = list(map(str, arguments))
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "stdout"), Path(folder, "stderr")
        details = arguments, cwd or os.getcwd(), os.environ | environment, outputs
        process = _FORKS.Process(target=_run_as_main, args=details)
        process.start()
        try:
            process.join(_SECONDS)
        finally:
            process.kill()
            process.join()
        texts = [path.read_text() for path in outputs]
    return subprocess.CompletedProcess(arguments, process.exitcode, *texts)
