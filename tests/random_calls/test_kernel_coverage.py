"""What `tests/sanitize` runs on a GPU. Those tests compute no reference, which would be slow."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from support import kernel_coverage, poisoned_allocations
from support.outcomes import faults_of, run
from support.plans import UNDER_INITCHECK, any_plan
from support.recipes import WITH_KERNELS, random_call

import ssm_cuda

each_group_of_calls = pytest.mark.parametrize(("group", "dtype"), kernel_coverage.GROUPS_AND_TYPES)
# initcheck does not see TMA write these, so it would report whoever reads them.
UNSEEN = (0, ("d", "x")) if UNDER_INITCHECK else ()


def results_with_nan(call, unread=()):
    with poisoned_allocations():
        results, _ = run(call)
    return [key for key, result in results.items() if key not in unread and result.isnan().any()]


@pytest.mark.sanitize
@each_group_of_calls
def test_each_coverage_call_writes_every_result(group, dtype, cuda):
    for call in kernel_coverage.calls(group, dtype, cuda):
        assert not results_with_nan(call, UNSEEN if group is kernel_coverage.chunk_scans else ()), (
            str(call)
        )


@pytest.mark.sanitize
def test_parts_of_context_parallelism_write_every_result(cuda):
    with poisoned_allocations():
        assert all(
            state.isfinite().all() for state in kernel_coverage.parts_of_context_parallelism(cuda)
        )


@pytest.mark.sanitize
@pytest.mark.parametrize("operator", WITH_KERNELS)
def test_random_calls_write_every_result(operator, cuda, seeds):
    for seed in seeds:
        call = random_call(operator, seed, cuda)
        with any_plan(cuda, call.draw.choice):
            assert not results_with_nan(call), f"seed {seed}{call}"


@each_group_of_calls
def test_each_coverage_call_matches_float64(group, dtype, cuda):
    for call in kernel_coverage.calls(group, dtype, cuda):
        assert not faults_of(call), str(call)


@pytest.mark.skipif(not shutil.which("cuobjdump"), reason="needs cuobjdump")
def test_every_kernel_is_launched(cuda):
    library = Path(ssm_cuda.__file__).with_name("libssm_cuda.so")
    listing = subprocess.check_output(["cuobjdump", "-res-usage", library], text=True)
    compiled = {torch._C._demangle(name) for name in re.findall(r"Function (\w+):", listing)}
    missed = compiled - kernel_coverage.launched_kernels()
    if torch.cuda.get_device_capability() != (9, 0):
        missed = {name for name in missed if not re.search("WgmmaPolicy|fused_step", name)}
    # It is only asked for its attributes.
    assert missed == {"ssm::cuda::(anonymous namespace)::probe_kernel()"}, "\n".join(missed)
