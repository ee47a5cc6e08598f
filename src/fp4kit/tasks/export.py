"""A leaderboard entry: one file that carries the modules that a task runs, under a package name of its own.

The modules stay files, which the entry unpacks when it is imported, because Triton and NVRTC both compile from files.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
_NAME = _PACKAGE.name
_KERNEL_PATTERNS = ("*.cu", "*.cuh")


@dataclass(frozen=True)
class Task:
    function: str  # In `leaderboard`.
    leaderboard: str
    gpu: str


TASKS = {
    "mxfp4-mm": Task("mxfp4_mm", "amd-mxfp4-mm", "MI355X"),
    "nvfp4-gemv": Task("nvfp4_gemv", "nvfp4_gemv", "NVIDIA"),
}

_ENTRY = '''\
#!POPCORN leaderboard {task.leaderboard}
#!POPCORN gpu {task.gpu}
"""Generated for {arch} from the sources of {name}, under the Apache-2.0 licence. It needs only PyTorch's GPU build."""

import atexit
import importlib
import pathlib
import shutil
import sys
import tempfile

FILES = {{}}

{files}

def _unpack():
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for name, text in FILES.items():
        path = pathlib.Path(folder, "{package}", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    sys.path.append(folder)
    return importlib.import_module("{package}.tasks").{task.function}


_run = _unpack()


def custom_kernel(data):
    return _run(data)
'''


def _imported_names(source: Path) -> Iterator[str]:
    for node in ast.walk(ast.parse(source.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def _files_that_run(dotted_name: str) -> Iterator[Path]:
    """When that name is imported. The top `__init__` is left out, as it would bring in the whole library."""
    top, *parts = dotted_name.split(".")
    path = _PACKAGE
    for part in parts if top == _NAME else ():
        path /= part
        yield from (file for file in (path / "__init__.py", path.with_suffix(".py")) if file.is_file())


def _needed_files(modules: Iterable[str]) -> list[Path]:
    found: set[Path] = set()
    waiting = list(modules)
    while waiting:
        for file in set(_files_that_run(waiting.pop())) - found:
            found.add(file)
            waiting += _imported_names(file)
    folders = {file.parent / "kernels" for file in found}
    return sorted(found.union(*(folder.rglob(pattern) for folder in folders for pattern in _KERNEL_PATTERNS)))


def _literal(text: str) -> str:
    """As readable as the text allows."""
    return f"r'''{text}'''" if "'''" not in text and text.endswith("\n") else repr(text)


def entry(task_name: str, arch: str, backends: Iterable[str]) -> str:
    """The text of the file. It chooses among `backends` as the library does."""
    task = TASKS[task_name]
    package = f"entry_{task.function}_{arch}"
    modules = ["tasks", *(f"backends.{name}" for name in (*backends, "reference"))]
    texts = {"__init__.py": ""}
    for file in _needed_files(f"{_NAME}.{module}" for module in modules):
        # This renames the torch operators too, so an entry can share a process with the library.
        texts[file.relative_to(_PACKAGE).as_posix()] = re.sub(rf"\b{_NAME}\b", package, file.read_text("utf-8"))
    files = "".join(f'FILES["{name}"] = {_literal(text)}\n\n' for name, text in texts.items())
    return _ENTRY.format(task=task, arch=arch, name=_NAME, package=package, files=files)
