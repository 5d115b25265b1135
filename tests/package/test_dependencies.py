"""pyproject.toml declares whatever the package imports."""

import ast
import re
import sys

import pytest
from support import ROOT

tomllib = pytest.importorskip("tomllib", reason="Python 3.10 has no TOML parser")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# Three extras are for work on ssm_cuda itself, and torch or the user imports those of two more.
NOT_IMPORTED = {"test", "lint", "bench", "onnx", "mamba-ssm"}
FEATURES = PROJECT["optional-dependencies"].keys() - NOT_IMPORTED
SOURCES = {*(ROOT / "ssm_cuda").rglob("*.py"), ROOT / "ssm_cuda_vllm.py"}
# Only vLLM loads these.
PLUG_IN = set((ROOT / "ssm_cuda" / "compat" / "_vllm").glob("*.py"))


def module_names(requirements):
    return {re.match(r"[\w-]+", each)[0].replace("-", "_") for each in requirements}


def imported_by(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom) and node.level == 0:
        return [node.module]
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
        return [name.value for name in node.args[:1] if isinstance(name, ast.Constant)]
    return []


def third_party_imports(nodes_of, paths=SOURCES):
    trees = [ast.parse(path.read_text()) for path in paths]
    names = [name for tree in trees for node in nodes_of(tree) for name in imported_by(node)]
    return {name.partition(".")[0] for name in names} - {"", "ssm_cuda", *sys.stdlib_module_names}


def test_what_a_module_imports_as_it_loads_is_required():
    imported = third_party_imports(lambda tree: tree.body, SOURCES - PLUG_IN)
    assert "torch" in imported and imported <= module_names(PROJECT["dependencies"])
    by_plug_in = third_party_imports(lambda tree: tree.body, PLUG_IN)
    assert by_plug_in - module_names(PROJECT["dependencies"]) == {"vllm"}


def test_every_other_import_has_an_extra_and_each_extra_is_used():
    extras = [each for name in FEATURES for each in PROJECT["optional-dependencies"][name]]
    optional = third_party_imports(ast.walk) - module_names(PROJECT["dependencies"])
    assert optional == module_names(extras)
