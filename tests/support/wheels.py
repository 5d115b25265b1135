"""What pip would install, less the compiled libraries."""

import shutil
import zipfile

from support import ROOT, run_python


def unpacked_wheel(folder, hook="build_wheel"):
    """Runs that hook of setuptools on a copy of the sources. Without setup.py nothing compiles."""
    source, site = folder / "source", folder / "site"
    left_out = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "ssm_cuda", source / "ssm_cuda", ignore=left_out)
    for name in ("pyproject.toml", "README.md", "ssm_cuda_vllm.py"):
        shutil.copy(ROOT / name, source)
    result = run_python("-c", f"from setuptools.build_meta import *; {hook}('.')", cwd=source)
    assert result.returncode == 0, result.stderr
    (wheel,) = source.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    return site
