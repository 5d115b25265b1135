"""The rules of docs/architecture.md for the Python package."""

import ast
import importlib.util

from support import ROOT
from support.processes import run_forked

PACKAGE = ROOT / "ssm_cuda"
TREES = {path.relative_to(ROOT): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}

# What each folder may import besides itself.
OPERATORS = {"_core", "_ops"}
MAY_IMPORT = {
    "_core": set(),
    "_ops": {"_core"},
    "reference": {"_core"},
    "hybrid": OPERATORS,
    "distributed": OPERATORS,
    "nn": OPERATORS | {"distributed", "hybrid", "reference"},
    "compat": OPERATORS | {"distributed", "nn", "reference"},
    "_testing": {"_core"},
    "_cli": OPERATORS | {"_build_info", "_testing", "_version", "hybrid", "reference"},
}

# These are attributes of torch's objects, which no import shows.
PRIVATE_ATTRIBUTES = {"_base", "_op", "_schema", "_version", "_modules", "_parameters", "_buffers"}


def imported_names(path, tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            name = "." * node.level + (node.module or "")
            module = importlib.util.resolve_name(name, ".".join(path.parent.parts))
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_imports_go_one_way():
    imports = {
        (path, name.split(".")[1])
        for path, tree in TREES.items()
        for name in imported_names(path, tree)
        if name.startswith("ssm_cuda.") and len(path.parts) > 2
    }
    assert {path.parts[1] for path, _ in imports} == MAY_IMPORT.keys()
    allowed = {folder: others | {folder} for folder, others in MAY_IMPORT.items()}
    assert {(str(path), to) for path, to in imports if to not in allowed[path.parts[1]]} == set()


def is_private_in_torch(name):
    parts = name.split(".")
    is_ours = parts[:3] == ["torch", "ops", "ssm_cuda"]
    is_private = any(part.startswith("_") and not part.endswith("__") for part in parts)
    return parts[0] == "torch" and is_private and not is_ours


def test_private_names_of_torch_stand_in_one_file():
    found = set()
    for path, tree in TREES.items():
        attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        names = [*imported_names(path, tree), *map(ast.unparse, attributes)]
        if any(map(is_private_in_torch, names)) or PRIVATE_ATTRIBUTES & {
            a.attr for a in attributes
        }:
            found.add(path.as_posix())
    assert found == {"ssm_cuda/_core/torch_internals.py"}


def test_hybrid_is_imported_on_first_use_and_its_operators_before():
    program = """
import sys, torch, ssm_cuda
assert "ssm_cuda.hybrid" not in sys.modules
y = torch.ops.ssm_cuda.hybrid_softmax(torch.ones(2, requires_grad=True))
assert y.grad_fn.name() == "HybridSoftmaxBackward"
assert torch.equal(ssm_cuda.hybrid.softmax(torch.ones(2)), y)
"""
    result = run_forked("-c", program)
    assert result.returncode == 0, result.stderr
