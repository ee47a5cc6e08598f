import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import fp4kit

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy, because setuptools writes into the tree and reuses what it finds there."""
    tree = tmp_path_factory.mktemp("tree")
    shutil.copytree(ROOT / "src", tree / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tree)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tree, check=True)
    (path,) = (tree / "dist").glob(f"fp4kit-{fp4kit.__version__}-py3-none-any.whl")
    with zipfile.ZipFile(path) as archive:
        yield archive


def test_the_wheel_holds_every_source_file_and_kernel(wheel):
    source = ROOT / "src"
    files = [path for path in (source / "fp4kit").rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert any(path.suffix == ".cu" for path in files)
    assert {path.relative_to(source).as_posix() for path in files} <= set(wheel.namelist())


def test_the_wheel_runs_the_benchmark_outside_the_checkout(wheel, tmp_path):
    wheel.extractall(tmp_path)
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "fp4kit", "bench", "--shape", "1,64,64"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "mxfp4_mm" in done.stdout and "nvfp4_gemv" in done.stdout
