"""Compiles the CPU kernels. Everything else about the package is in pyproject.toml."""

import runpy
from pathlib import Path

from setuptools import Extension, setup

ROOT = Path(__file__).resolve().parent
SOURCES = runpy.run_path(str(ROOT / "src/fp4kit/backends/cpu/sources.py"))
FILES = [path.relative_to(ROOT).as_posix() for path in SOURCES["files"]()]
FLAGS = [
    "-std=c11",
    "-O3",
    "-fvisibility=hidden",
    # `quantize` must round after each operation, as the reference does, whatever CFLAGS says.
    "-fno-fast-math",
    "-ffp-contract=off",
    # Lets loops with comparisons be vectorised. It changes no value.
    "-fno-trapping-math",
]

# It is loaded with ctypes and includes no header of Python or torch, so one build serves every version of both.
kernels = Extension(
    f"fp4kit.backends.cpu.{SOURCES['LIBRARY_NAME']}",
    sources=[name for name in FILES if name.endswith(".c")],
    depends=FILES,
    define_macros=[("SOURCE_DIGEST", f"{SOURCES['digest']()}ULL")],
    extra_compile_args=FLAGS,
    py_limited_api=True,
    optional=True,  # Without a compiler the package still installs, and runs on the reference.
)

setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp310"}})
