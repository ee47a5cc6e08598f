"""What planning and compiling need to know of a GPU."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
import triton

from fp4kit.formats.spec import MXFP4, NVFP4, Format

_OLDEST_CAPABILITY = 80  # Older GPUs have no bfloat16 tensor cores.
_KIB = 1024
# The Blackwell chips that the tests compile for, each with the oldest Triton that multiplies FP4 natively there.
_OLDEST_NATIVE_TRITON = {"sm_100": (3, 6), "sm_103": (3, 6), "sm_120": (3, 6), "sm_121": (3, 8)}
_TRITON = tuple(map(int, triton.__version__.split(".")[:2]))


@dataclass(frozen=True)
class Target:
    arch: str  # "gfx950" or "sm_100".
    units: int  # Compute units, or SMs.
    shared_bytes: int  # The most that one workgroup may use.

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def capability(self) -> int:
        """Only NVIDIA targets have a compute capability."""
        return int(self.arch.removeprefix("sm_"))

    @property
    def lanes(self) -> int:
        return 64 if self.arch.startswith("gfx9") else 32

    @property
    def has_tensor_memory(self) -> bool:
        return self.arch in ("sm_100", "sm_103")

    @property
    def is_blackwell(self) -> bool:
        return self.arch in _OLDEST_NATIVE_TRITON

    @property
    def native_formats(self) -> tuple[Format, ...]:
        """The matrix units multiply these formats without decoding them."""
        if self.arch == "gfx950":
            return (MXFP4,)
        return (MXFP4, NVFP4) if self.is_blackwell and _OLDEST_NATIVE_TRITON[self.arch] <= _TRITON else ()

    @property
    def prefers_tma(self) -> bool:
        """On sm_120, Triton 3.6's TMA loads double the length of the main loop and use the stack."""
        return self.is_blackwell and bool(self.native_formats) and (self.has_tensor_memory or _TRITON >= (3, 7))


# One well-known chip of each architecture, to plan for when there is no GPU to ask.
TARGETS = {
    target.arch: target
    for target in (
        Target("gfx942", 304, 64 * _KIB),  # MI300X
        Target("gfx950", 256, 160 * _KIB),  # MI355X
        Target("sm_80", 108, 163 * _KIB),  # A100
        Target("sm_86", 84, 99 * _KIB),  # A40
        Target("sm_89", 128, 99 * _KIB),  # RTX 4090
        Target("sm_90", 132, 227 * _KIB),  # H100
        Target("sm_100", 148, 227 * _KIB),  # B200
        Target("sm_103", 148, 227 * _KIB),  # B300
        Target("sm_120", 170, 99 * _KIB),  # RTX 5090
        Target("sm_121", 48, 99 * _KIB),  # DGX Spark
    )
}


def has_native_fp4(capability: int) -> bool:
    target = TARGETS.get(f"sm_{capability}")
    return bool(target and target.native_formats)


@functools.cache
def target_of(device: torch.device) -> Target:
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip is None:
        shared_bytes = gpu.shared_memory_per_multiprocessor - _KIB  # The driver keeps the rest.
        return Target(f"sm_{gpu.major}{gpu.minor}", gpu.multi_processor_count, shared_bytes)
    arch = gpu.gcnArchName.partition(":")[0]  # Features follow, as in "gfx950:sramecc+:xnack-".
    return Target(arch, gpu.multi_processor_count, TARGETS.get(arch, TARGETS["gfx942"]).shared_bytes)


def refusal(device: torch.device) -> str | None:
    target = target_of(device)
    if not target.is_amd and target.capability < _OLDEST_CAPABILITY:
        return f"it needs sm_{_OLDEST_CAPABILITY} or newer, and this GPU is {target.arch}"
    return None
