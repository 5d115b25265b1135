"""torch's disk caches of compiled graphs do not outlive a build."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import run_python
from torch._inductor import config

import ssm_cuda
from ssm_cuda._core.compile_cache import fingerprint

PACKAGE = Path(ssm_cuda.__file__).parent

# The graph has nothing but our operators, so no C++ is compiled. The garbage collector would
# take a third of the time.
PROGRAM = """
import gc, sys
gc.disable()
sys.path.insert(0, sys.argv[1])
import torch
from torch._dynamo.utils import counters
import ssm_cuda

x = torch.ones(1, 2, 3, requires_grad=True)
torch.compile(ssm_cuda.causal_conv1d)(x, torch.full((2, 1), 2.0)).backward(torch.ones(1, 2, 3))
print(x.grad.mean().item(), counters["aot_autograd"]["autograd_cache_hit"])
print(torch.compiler.config.cache_key_tag)
gc.freeze()
"""
NEW_DERIVATIVE = """
_old = Derivative._gradients
Derivative._gradients = lambda self, ctx, dy, *others: _old(
    self, ctx, _old(self, ctx, dy, *others)[0], *others
)
"""


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(PACKAGE, tmp_path / "ssm_cuda")


def test_a_changed_derivative_is_compiled_again(copy):
    def run():
        result = run_python("-c", PROGRAM, copy.parent, TORCH_COMPILE_CACHE_KEY_TAG="mine")
        assert result.returncode == 0, result.stderr
        return result.stdout.split()

    assert run() == ["2.0", "0", "mine"]
    assert run() == ["2.0", "1", "mine"]
    with (copy / "_core" / "autograd.py").open("a") as source:
        source.write(NEW_DERIVATIVE)
    assert run() == ["4.0", "0", "mine"]


def test_the_key_follows_the_libraries_and_not_the_folder(copy):
    assert fingerprint(copy) == fingerprint(PACKAGE)
    with (copy / "libssm_cpu.so").open("ab") as library:
        library.write(b"\0")
    assert fingerprint(copy) != fingerprint(PACKAGE)


def test_every_thread_has_the_key():
    def key():
        table = config.save_config_portable()["unsafe_marked_cacheable_functions"]
        return [value for name, value in table.items() if name.startswith("ssm_cuda")]

    with ThreadPoolExecutor(1) as other:
        assert other.submit(key).result() == key() == [fingerprint(PACKAGE)]
