"""The ways to run `linear` on a target."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch

from fp4kit.backends.interface import Dense, LinearProblem, Packed
from fp4kit.backends.triton.targets import Target
from fp4kit.formats.layouts import ceil_div
from fp4kit.formats.spec import FORMATS

_MOST_SPLIT_K = 8
_MOST_FUSED_ELEMENTS = 32 * 256  # A larger tile of x would spill if it were quantized in registers.


@dataclass(frozen=True)
class Plan:
    """One way to run the GEMM kernel. The docstrings in kernels/gemm.py say what each field does there."""

    native: bool
    tile_m: int
    tile_n: int
    tile_k: int
    swap_ab: bool = False
    warps: int = 4
    stages: int = 2
    mfma_size: int = 0
    split_k: int = 1
    prequantized: bool = False  # A launch of its own quantizes the activations first.
    tma: bool = False  # The kernel is that of kernels/tma_gemm.py.

    @property
    def can_quantize_in_registers(self) -> bool:
        return self.tile_m * self.tile_k <= _MOST_FUSED_ELEMENTS

    def k_tiles(self, k: int) -> int:
        """The tiles of K that each workgroup walks."""
        return ceil_div(k, self.split_k * self.tile_k)

    def workgroups(self, problem: LinearProblem) -> int:
        return problem.batch * ceil_div(problem.m, self.tile_m) * ceil_div(problem.n, self.tile_n) * self.split_k

    def summary(self) -> str:
        words = ["native" if self.native else "portable", f"{self.tile_m}x{self.tile_n}x{self.tile_k}"]
        options = {
            "TMA": self.tma,
            "swap-AB": self.swap_ab,
            f"split-K {self.split_k}": self.split_k > 1,
            "prequantized": self.prequantized,
        }
        return ", ".join([" ".join(words), *(word for word, applies in options.items() if applies)])


# The 16x16x128 MFMA wastes least on few tokens, where gfx950_gemm.py does not take them.
GFX950_TILINGS = (
    Plan(True, 16, 64, 256, mfma_size=16),
    Plan(True, 32, 128, 256, mfma_size=32),
    Plan(True, 64, 64, 256, mfma_size=32),
    Plan(True, 64, 128, 256, mfma_size=32),
    Plan(True, 128, 128, 256, mfma_size=32, warps=8),
)
# With fewer than 128 rows in operand A, Triton silently falls back from tcgen05 to bfloat16.
TENSOR_MEMORY_TILINGS = (
    *(Plan(True, tokens, 128, 256, swap_ab=True, warps=8, stages=3) for tokens in (16, 32, 64)),
    Plan(True, 128, 128, 256, warps=8, stages=3),
)
WARP_MMA_TILINGS = (
    *(Plan(True, tokens, 64, 256, swap_ab=True, stages=3) for tokens in (32, 64)),
    Plan(True, 128, 128, 128, warps=8, stages=3),
)
PORTABLE_TILINGS = (
    Plan(False, 16, 64, 128, swap_ab=True, stages=3),
    Plan(False, 32, 64, 128, swap_ab=True, stages=3),
    Plan(False, 64, 64, 64, swap_ab=True),
    Plan(False, 128, 128, 64, swap_ab=True, warps=8),
)


def _tilings(problem: LinearProblem, target: Target) -> tuple[Plan, ...]:
    format = problem.weight.format
    if format != problem.activation_format or format not in target.native_formats:
        # Two terms of x would not fit in registers beside the largest tile of accumulators.
        has_two_terms = isinstance(problem.x, Dense) and problem.x.dtype != torch.bfloat16 and not problem.activations
        return PORTABLE_TILINGS[:-1] if has_two_terms else PORTABLE_TILINGS
    if target.is_amd:
        return GFX950_TILINGS
    return TENSOR_MEMORY_TILINGS if target.has_tensor_memory else WARP_MMA_TILINGS


def token_bytes(problem: LinearProblem, plan: Plan) -> float:
    """The bytes that the GEMM loads for each element of x."""
    if isinstance(problem.x, Packed) or (plan.prequantized and problem.activations in FORMATS):
        return 0.5
    return torch.bfloat16.itemsize if plan.prequantized else problem.x.dtype.itemsize


def _prequantized_choices(problem: LinearProblem, tiling: Plan) -> tuple[bool, ...]:
    if problem.activations is None:
        return (False,)
    # The other modes need a whole token's amax, or a division, and every workgroup would repeat that work.
    may_fuse = problem.activations == "mxfp4" and tiling.can_quantize_in_registers
    return (False, True) if may_fuse else (True,)


def candidates(problem: LinearProblem, target: Target) -> Iterator[Plan]:
    """The plans of the general kernel."""
    return plans_with(_tilings(problem, target), problem)


def plans_with(tilings: Iterable[Plan], problem: LinearProblem) -> Iterator[Plan]:
    for tiling in tilings:
        k_tiles = tiling.k_tiles(problem.k)
        # These leave no workgroup without a tile of K.
        splits = [split for split in range(1, _MOST_SPLIT_K + 1) if (split - 1) * ceil_div(k_tiles, split) < k_tiles]
        for split_k, prequantized in itertools.product(splits, _prequantized_choices(problem, tiling)):
            yield replace(tiling, split_k=split_k, prequantized=prequantized)
