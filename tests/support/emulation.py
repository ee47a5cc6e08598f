"""Running the Triton back end on CPU tensors: each launch is compiled for gfx950, and executed by the emulator."""

import functools
import importlib

from fp4kit.backends.triton.compiler import compile_kernel
from fp4kit.backends.triton.targets import TARGETS
from support import gfx950

GFX950 = TARGETS["gfx950"]


@functools.cache
def _build(kernel):
    compiled = compile_kernel(kernel, GFX950)
    return gfx950.parse(compiled.asm["amdgcn"]), compiled.metadata.shared


def trace(launch, workgroup=0):
    """The instructions that each wave of one of a launch's workgroups executes. No operand need exist."""
    binary, shared_bytes = _build(launch.kernel)
    arguments = [*(0 for pointer in launch.kernel.pointers if pointer), launch.rows]
    return gfx950.trace(binary, arguments, workgroup, launch.kernel.warps, shared_bytes)


class Emulation:
    """Stands in for the GPU of `package` until `monkeypatch` is undone, and keeps the launches that it has run."""

    def __init__(self, monkeypatch, package="fp4kit"):
        self.launches = []
        self._monkeypatch, self._package = monkeypatch, package
        target = self._module("backends.triton.targets").TARGETS[GFX950.arch]
        self._patch("backends.triton.targets.target_of", lambda device: target)
        self._patch("backends.triton.launcher.bind_launch", lambda launch, device: functools.partial(self._run, launch))
        for cached in ("_quantizer", "_dequantizer"):
            uncached = getattr(self._module("backends.triton.conversions"), cached).__wrapped__
            self._patch(f"backends.triton.conversions.{cached}", uncached)
        monkeypatch.setitem(self._module("ops.dispatch").BACKENDS, "triton", None)
        self.make_default("reference")  # Expected values come from there.

    def make_default(self, backend="triton"):
        self._patch("ops.dispatch._fastest", lambda device: backend)
        for module in ("eager", "fused"):
            self._patch(f"ops.linear.{module}._calls", {})

    def force(self, plan):
        self._patch("backends.triton.linear.choose_plan", lambda problem, target: plan)

    def _module(self, name):
        return importlib.import_module(f"{self._package}.{name}")

    def _patch(self, path, value):
        module, _, name = path.rpartition(".")
        self._monkeypatch.setattr(self._module(module), name, value)

    @property
    def kernels(self):
        return [launch.kernel.name for launch in self.launches]

    @property
    def opcodes(self):
        return {each.opcode for launch in self.launches for each in _build(launch.kernel)[0].instructions}

    def _run(self, launch, tensors):
        self.launches.append(launch)
        binary, shared_bytes = _build(launch.kernel)
        tensors = [tensor for tensor in tensors if tensor is not None]
        for pointer, tensor in zip(filter(None, launch.kernel.pointers), tensors, strict=True):
            assert tensor.dtype == pointer.dtype
            assert not pointer.aligned or tensor.data_ptr() % 16 == 0
        gfx950.launch(binary, [*tensors, launch.rows], launch.workgroups, launch.kernel.warps, shared_bytes)
