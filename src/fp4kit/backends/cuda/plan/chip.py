"""What planning needs to know of a GPU."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch

OLDEST_CAPABILITY = 80
WARP_SIZE = 32
WARPGROUP_SIZE = 4 * WARP_SIZE
SCHEDULERS_PER_SM = 4
REGISTERS_PER_SM = 65536
MOST_REGISTERS = 248  # A thread is granted registers in eights, so it cannot have all 255.
THREADS_PER_SM = 1536  # Every supported chip holds at least this many.
RESERVED_SHARED_BYTES = 1024  # The driver takes this much for each resident CTA.


@dataclass(frozen=True)
class Chip:
    capability: int  # 90 is sm_90.
    sms: int
    shared_bytes: int  # For each SM.
    as_ptx: bool = False  # The driver then generates the code, which lets a newer chip stand in for this one.

    @property
    def has_wgmma(self) -> bool:
        return self.capability == 90

    @property
    def is_blackwell(self) -> bool:
        return self.capability in (100, 103, 120, 121)

    @property
    def has_clusters(self) -> bool:
        return self.capability >= 90

    @property
    def has_pdl(self) -> bool:
        """Whether it has programmatic dependent launch, by which a kernel starts before its predecessor ends."""
        return self.capability >= 90

    @property
    def most_ctas_per_sm(self) -> int:
        return 32 if self.capability in (80, 90, 100, 103) else 16

    def shared_bytes_for_one_of(self, ctas_per_sm: int) -> int:
        return self.shared_bytes // ctas_per_sm - RESERVED_SHARED_BYTES

    @property
    def target(self) -> str:
        suffix = "a" if self.has_wgmma or self.is_blackwell else ""  # It unlocks wgmma, and the E2M1 conversion.
        return f"{'compute' if self.as_ptx else 'sm'}_{self.capability}{suffix}"


H100 = Chip(90, sms=132, shared_bytes=228 * 1024)


def ctas_that_fit(threads: int, registers: int) -> int:
    """How many CTAs an SM holds. Each of its schedulers has an equal part of the registers."""
    warps = REGISTERS_PER_SM // SCHEDULERS_PER_SM // WARP_SIZE // registers * SCHEDULERS_PER_SM
    return min(warps * WARP_SIZE, THREADS_PER_SM) // threads


@functools.cache
def chip_of(device: torch.device) -> Chip:
    gpu = torch.cuda.get_device_properties(device)
    return Chip(10 * gpu.major + gpu.minor, gpu.multi_processor_count, gpu.shared_memory_per_multiprocessor)
