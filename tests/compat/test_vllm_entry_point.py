"""The vLLM plug-in as it is installed. These tests need no vLLM."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
from support import run_python
from support.wheels import unpacked_wheel

import ssm_cuda_vllm
from ssm_cuda.compat._vllm import fallback

pytestmark = pytest.mark.every_case

LOAD = """
import importlib.metadata, os, site, sys
site.addsitedir(sys.argv[1])
(entry,) = importlib.metadata.entry_points(group="vllm.general_plugins")
assert entry.name == "ssm_cuda"
before = set(sys.modules)
os.environ.pop("SSM_CUDA_VLLM", None)
entry.load()()
for value in ("", "0"):
    os.environ["SSM_CUDA_VLLM"] = value
    entry.load()()
print(*set(sys.modules) - before)
"""


@pytest.mark.parametrize("hook", ["build_wheel", "build_editable"])
def test_an_install_declares_it_and_it_imports_nothing_when_off(hook, tmp_path):
    site = unpacked_wheel(tmp_path, hook)
    result = run_python("-I", "-S", "-c", LOAD, site, cwd=tmp_path)
    assert result.stdout.split() == ["ssm_cuda_vllm"], result.stderr


@pytest.mark.parametrize("version", ["0.35.2", "0.37.0", "0.360.0", "0.36.1.dev5+g1a2b3c", "dev"])
def test_another_version_keeps_its_own_layers(version, monkeypatch):
    monkeypatch.setenv("SSM_CUDA_VLLM", "1")
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
    with mock.patch.object(fallback, "_LOGGER") as logger:
        ssm_cuda_vllm.register()
        ssm_cuda_vllm.register()
    logger.warning.assert_called_once()
    assert logger.warning.call_args.args[-1].endswith(f"this is {version}")


@pytest.mark.parametrize("version", ["0.36.0", "0.36.2.post1+cu130"])
def test_a_vllm_that_lacks_a_name_keeps_its_own_layers(version, monkeypatch):
    monkeypatch.setenv("SSM_CUDA_VLLM", "1")
    for name in [name for name in sys.modules if name.startswith("vllm.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delitem(sys.modules, "ssm_cuda.compat._vllm.registration", raising=False)
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
    fallback.report.cache_clear()
    with mock.patch.object(fallback, "_LOGGER") as logger:
        ssm_cuda_vllm.register()
    assert "lacks a name" in logger.warning.call_args.args[-1]
