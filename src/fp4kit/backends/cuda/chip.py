"""What planning needs to know of a GPU."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch

OLDEST_CAPABILITY = 80
REGISTERS_PER_SM = 65536
MOST_REGISTERS = 248  # For a thread: they are granted in eights.
THREADS_PER_SM = 1536  # The least among the supported chips.
RESERVED_SHARED_BYTES = 1024  # For each resident block.


@dataclass(frozen=True)
class Chip:
    capability: int  # 90 is sm_90.
    sms: int
    shared_bytes: int  # For each SM.
    as_ptx: bool = False  # Leaves code generation to the driver, which lets a newer chip stand in for this one.

    @property
    def has_wgmma(self) -> bool:
        return self.capability == 90

    @property
    def has_clusters(self) -> bool:
        """And dependent launch."""
        return self.capability >= 90

    @property
    def most_blocks_per_sm(self) -> int:
        return 32 if self.capability in (80, 90, 100) else 16

    @property
    def target(self) -> str:
        return f"{'compute' if self.as_ptx else 'sm'}_{self.capability}{'a' if self.has_wgmma else ''}"


H100 = Chip(90, sms=132, shared_bytes=228 * 1024)


@functools.cache
def chip_of(device: torch.device) -> Chip:
    gpu = torch.cuda.get_device_properties(device)
    return Chip(10 * gpu.major + gpu.minor, gpu.multi_processor_count, gpu.shared_memory_per_multiprocessor)
