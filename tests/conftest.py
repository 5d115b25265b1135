import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings
from support import Placement, sampling
from support.plans import PLANS, Plan, device_fixture, force_chunk_plan, forced
from support.processes import freeze_heap
from support.ranks import Processes
from torch._inductor import config as inductor_config

from ssm_cuda._core import backends, library

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def fresh_compile_cache(tmp_path_factory, worker_id):
    """Every run compiles its graphs, and leaves nothing in the user's cache. Workers share one."""
    own = tmp_path_factory.getbasetemp()
    folder = (own if worker_id == "master" else own.parent) / "inductor"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder))
        yield


@pytest.fixture(scope="session", autouse=True)
def usual_chunk_plan():
    with force_chunk_plan():
        yield


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """What a file has imported or cached would slow each later search of all the objects."""
    yield
    if not torch.cuda.is_available():
        gc.collect()
        freeze_heap()


@pytest.fixture(autouse=True)
def spare_gpu_memory():
    """Processes that run tests side by side would each keep the memory of their largest."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


def pytest_addoption(parser):
    parser.addoption(
        "--full",
        action="store_true",
        help="run every combination of each test's parameters, and not only a covering sample",
    )
    parser.addoption(
        "--random-calls", type=int, help="how many for each operator: 8, or 25 with --full"
    )
    parser.addoption(
        "--first-seed", type=int, default=0, help="of those calls, and of the covering sample"
    )


def pytest_configure(config):
    sampling.is_full_run = config.getoption("--full")
    # Inductor's pool of compilers would import torch again in each of its processes.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    if not sampling.is_full_run:
        # Inductor would try out each instruction set, and then compile its headers for vectors.
        os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
        inductor_config.cpp.vec_isa_ok, inductor_config.cpp.simdlen = True, 1
    if config.getoption("numprocesses"):
        # The workers inherit these. They share the cores, so an idle thread must not spin.
        os.environ.setdefault("OMP_NUM_THREADS", "2")
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """It makes millions of objects, and almost no garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        freeze_heap()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # Triton would report the frozen objects as leaks when the process ends.


def _needs_gpu(item):
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    devices = [value.device if isinstance(value, Plan) else value for value in values]
    names = [*item.fixturenames, *(name.split("-")[0] for name in devices if isinstance(name, str))]
    return "cuda" in names


def pytest_itemcollected(item):
    """Marks the tests that take the fixture `cuda`, or that have a GPU as a parameter."""
    if _needs_gpu(item):
        item.add_marker("gpu")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """This runs after `-k` and `-m`, so the sample is taken from what they have chosen."""
    candidates = items
    # With `-m gpu` and no GPU, the tests are skipped with the reason.
    if not torch.cuda.is_available() and "gpu" not in config.getoption("markexpr"):
        candidates = [item for item in items if not item.get_closest_marker("gpu")]
    if sampling.is_full_run:
        kept = set(candidates)
    else:
        kept = sampling.usual_tests(candidates, config.getoption("--first-seed"))
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_runtest_setup(item):
    if not item.get_closest_marker("gpu"):
        return
    if not torch.cuda.is_available():
        pytest.skip("no CUDA GPU here")
    if reason := library.why_no_kernels(torch.device("cuda")):
        pytest.skip(reason)


@pytest.fixture
def cuda():
    return "cuda"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.param


# Each of these gives a device, with each instruction set or each plan of a GPU forced in turn.
each_kernel = device_fixture(PLANS["kernels"])
each_plan = device_fixture(PLANS["selective_scan"])
each_group = device_fixture(PLANS["linear_scan"])


@pytest.fixture
def plan(request):
    """Forces the plan that a test is parametrized with."""
    with forced(request.param):
        yield request.param


@pytest.fixture(params=PLANS["chunk_scan"], ids=str)
def each_chunk_plan(request):
    with forced(request.param):
        yield Placement(request.param.device, request.param.dtype or torch.float32)


@pytest.fixture
def own_registry(monkeypatch):
    """Backends that the test registers or chooses end with it."""
    monkeypatch.setattr(backends, "_backends", dict(backends._backends))
    monkeypatch.setattr(backends, "_of_process", "native")


@pytest.fixture
def without_tf32(monkeypatch):
    """By default cuDNN rounds the inputs of a float32 convolution to 11 bits."""
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)


@pytest.fixture
def seeds(request):
    first = request.config.getoption("--first-seed")
    count = request.config.getoption("--random-calls") or (25 if sampling.is_full_run else 8)
    return range(first, first + count)


@pytest.fixture(scope="session")
def on_ranks(tmp_path_factory):
    processes = Processes(tmp_path_factory)
    yield processes
    processes.stop()


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(
        f"torch {torch.__version__}, GPU: "
        + (torch.cuda.get_device_name() if torch.cuda.is_available() else "none")
    )
