"""Seeded random operands, made on the device."""

from __future__ import annotations

import copy

import torch

from fp4kit import FP4Tensor
from fp4kit.bench.harness.timing import cold_copies
from fp4kit.checkpoint.memory import device_memory

# Generous allowances for the copies, the baselines' weights and the check's temporaries.
BYTES_PER_WEIGHT = 16
BYTES_PER_ACTIVATION = 32
MAX_CPU_MULTIPLIES = 10**12


class Operands:
    """A source of random tensors that gives the same ones on every run, and leaves torch's global seed alone."""

    def __init__(self, device: torch.device, seed: int = 0) -> None:
        self.device = device
        self._generator = torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16, std: float = 1.0) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device).normal_(std=std, generator=self._generator)

    def bytes(self, *shape: int, low: int = 0, high: int = 256) -> torch.Tensor:
        return torch.randint(low, high, shape, dtype=torch.uint8, device=self.device, generator=self._generator)

    def choices(self, odds: torch.Tensor, count: int) -> torch.Tensor:
        """Draws `count` different indices for each row of `odds`."""
        return torch.multinomial(odds, count, generator=self._generator)


def cold_weights(weight: FP4Tensor) -> list[FP4Tensor]:
    """Enough copies of a weight, prepared or not, to keep them out of the L2."""
    return [weight] + [copy.deepcopy(weight) for _ in range(cold_copies(weight.nbytes, weight.device) - 1)]


def size_refusal(m: int, n: int, k: int, device: torch.device) -> str | None:
    """Why a GEMM is too large to benchmark on `device`, or None if it is not."""
    nbytes = BYTES_PER_WEIGHT * n * k + BYTES_PER_ACTIVATION * m * (n + k)
    return work_refusal(f"M={m} N={n} K={k}", nbytes, ("M*N*K", m * n * k), device)


def work_refusal(label: str, nbytes: int, multiplies: tuple[str, int], device: torch.device) -> str | None:
    """Says why any work is too large. `multiplies` is the formula that counts its multiplies, and its value."""
    memory = device_memory(device)
    if nbytes > memory:
        return f"{label} needs about {nbytes >> 30} GiB, and this device has {memory >> 30} GiB"
    formula, count = multiplies
    if device.type != "cuda" and count > MAX_CPU_MULTIPLIES:
        return f"{label} takes too long without a GPU: keep {formula} within {MAX_CPU_MULTIPLIES:.0e}"
    return None
