"""Imports point down the layers, and importing the package does little."""

import ast
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

import fp4kit

PACKAGE = Path(fp4kit.__file__).parent
LAYERS = [
    "formats",
    "backends",
    "ops",
    "nn tasks",
    "checkpoint",
    "quantization",
    "integrations",
    "bench",
    "cli",
    "__main__",
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names.split()}
# The package's own `__init__` gathers the public names, so using one means importing from that height.
PUBLIC_HEIGHT = HEIGHT["integrations"] + 0.5
SHARED_BY_BACK_ENDS = {
    "allocation",
    "debug",
    "gate_pass",
    "gates",
    "interface",
    "operands",
    "per_expert",
    "torch_private",
}
SOURCES = sorted(path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py"))


def _imports(source):
    """Each of the package's names that `source` imports, as its parts after "fp4kit"."""
    package = ".".join(("fp4kit", *source.parts[:-1]))
    for node in ast.walk(ast.parse((PACKAGE / source).read_text(encoding="utf-8"))):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        yield from (name.split(".")[1:] for name in names if name.split(".")[0] == "fp4kit")


@pytest.mark.parametrize("source", SOURCES, ids=str)
def test_imports_point_down(source):
    own = source.with_suffix("").parts
    height = PUBLIC_HEIGHT if own == ("__init__",) else HEIGHT[own[0]]
    for target in _imports(source):
        layer = target[0] if target else None
        assert layer == own[0] or HEIGHT.get(layer, PUBLIC_HEIGHT) < height, f"{source} imports {target}"
        if layer == own[0] == "backends":
            assert target[1] in {own[1], "reference", *SHARED_BY_BACK_ENDS}, f"{source} imports another back end"


def test_public_names():
    operations = {"FP4Tensor", "GeGLU", "SquaredReLU", "SwiGLU", "linear", "moe", "quantize", "tasks"}
    models = {"FP4Config", "load", "nn", "quantize_model", "save", "shard", "warm_up"}
    assert set(fp4kit.__all__) == {"__version__", *operations, *models}
    assert fp4kit.nn.__all__ == ["Experts", "Linear"]
    assert fp4kit.tasks.__all__ == ["mxfp4_mm", "nvfp4_dual_gemm", "nvfp4_gemm", "nvfp4_gemv", "nvfp4_group_gemm"]


def test_work_on_the_cpu_loads_no_extra_and_no_gpu():
    script = """
import sys, torch
before = set(sys.modules)
import fp4kit
fp4kit.linear(torch.ones(32), fp4kit.quantize(torch.ones(2, 32), "nvfp4").prepare())
fp4kit.quantize_model(torch.nn.Sequential(torch.nn.Linear(32, 2)))
heavy = ("cuda", "triton", "typer", "rich", "matplotlib", "safetensors", "transformers", "huggingface", "torch._dynamo")
print([name for name in set(sys.modules) - before if name.startswith((*heavy, "fp4kit.backends.cuda"))])
print(torch.cuda.is_initialized())
"""
    environment = os.environ | {"PYTHONPATH": str(PACKAGE.parent)}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["[]", "False"]
