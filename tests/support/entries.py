"""Running an exported entry without a GPU, through Triton's own JIT as far as the launch."""

import functools
import importlib.util
import sys
import types
from dataclasses import dataclass

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.tools.tensor_descriptor import TensorDescriptor

from fp4kit.backends.triton.targets import TARGETS
from fp4kit.tasks import export
from fp4kit.tasks.catalog import TASKS
from support import gfx950


@functools.cache
def entry_text(task, arch):
    return export.entry(TASKS[task], TARGETS[arch])


def write_entry(task, arch, folder):
    """Under the name that the boards' harness imports."""
    path = folder / "submission.py"
    path.write_text(entry_text(task, arch), encoding="utf-8")
    return path


def load_entry(task, arch, folder, monkeypatch):
    path = write_entry(task, arch, folder)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    entry = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, entry)
    spec.loader.exec_module(entry)
    return entry


@dataclass
class JitLaunch:
    name: str
    grid: tuple
    arguments: dict
    options: dict
    compiled: object = None


class MockGpu:
    """Stands in for Triton's driver. It keeps each launch, and can also compile it, or compile and emulate it."""

    def __init__(self, monkeypatch, arch, action="keep"):
        self.launches, self._target, self._action = [], TARGETS[arch], action
        chip = ("hip", arch) if self._target.is_amd else ("cuda", self._target.capability)
        driver = types.SimpleNamespace(
            get_current_device=lambda: arch,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget(*chip, self._target.lanes),
        )
        self._jit = triton.JITFunction.run
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr(triton.JITFunction, "run", lambda *args, **named: self._run(*args, **named))

    def _run(self, function, *args, grid, warmup, **options):
        launch = JitLaunch(function.__name__, grid, dict(zip(function.arg_names, args, strict=True)), options)
        self.launches.append(launch)
        if self._action == "keep":
            return
        launch.compiled = compiled = self._jit(function, *args, grid=grid, warmup=True, **options)
        assert compiled.metadata.shared <= self._target.shared_bytes
        if self._action == "emulate":
            kinds = compiled.src.signature.values()
            values = [
                part for kind, arg in zip(kinds, args, strict=True) if kind != "constexpr" for part in _parts(arg)
            ]
            binary = gfx950.parse(compiled.asm["amdgcn"])
            gfx950.launch(binary, values, *grid, compiled.metadata.num_warps, compiled.metadata.shared)


def _parts(argument):
    """On a chip without TMA, Triton's launcher passes a descriptor as these values."""
    if not isinstance(argument, TensorDescriptor):
        return [argument]
    extent = (*argument.shape, *argument.strides)
    return [argument.base.view(torch.uint8), *extent, False, *extent]
