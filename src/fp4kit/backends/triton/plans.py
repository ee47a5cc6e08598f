"""The ways to run `linear` on a target."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from fp4kit.backends.interface import Dense, LinearProblem, Packed
from fp4kit.backends.triton.targets import Target
from fp4kit.formats.layouts import ceil_div
from fp4kit.formats.spec import FORMATS

_MOST_SPLIT = 8
_MOST_FUSED_ELEMENTS = 32 * 256  # Of a tile of x that is rounded in registers. More would spill.


@dataclass(frozen=True)
class Plan:
    """The header of the product kernel explains these."""

    native: bool
    tile_m: int
    tile_n: int
    tile_k: int
    swap: bool = False
    warps: int = 4
    stages: int = 2
    mfma_size: int = 0
    split: int = 1
    staged: bool = False  # A launch of its own rounds the activations first.

    @property
    def can_round_in_registers(self) -> bool:
        return self.tile_m * self.tile_k <= _MOST_FUSED_ELEMENTS

    def steps(self, k: int) -> int:
        """Of each workgroup."""
        return ceil_div(k, self.split * self.tile_k)

    def workgroups(self, problem: LinearProblem) -> int:
        return problem.batch * ceil_div(problem.m, self.tile_m) * ceil_div(problem.n, self.tile_n) * self.split

    def summary(self) -> str:
        words = ["native" if self.native else "portable", f"{self.tile_m}x{self.tile_n}x{self.tile_k}"]
        options = {"swapped": self.swap, f"split {self.split}": self.split > 1, "staged": self.staged}
        return ", ".join([" ".join(words), *(word for word, applies in options.items() if applies)])


# 16x16x128 wastes least on few tokens. The wide tiles feed several instructions from each rounded fragment.
GFX950_TILINGS = (
    Plan(True, 16, 64, 256, mfma_size=16),
    Plan(True, 16, 64, 512, mfma_size=16),
    Plan(True, 16, 128, 512, mfma_size=16),
    Plan(True, 32, 128, 256, mfma_size=32),
    Plan(True, 32, 256, 256, mfma_size=32),
    Plan(True, 64, 64, 256, mfma_size=32),
    Plan(True, 64, 128, 256, mfma_size=32),
    Plan(True, 128, 128, 256, mfma_size=32, warps=8),
)
# Under 128 rows on the left, Triton leaves tcgen05 for bfloat16 without a word.
TENSOR_MEMORY_TILINGS = (
    *(Plan(True, tokens, 128, 256, swap=True, warps=8, stages=3) for tokens in (16, 32, 64)),
    Plan(True, 128, 128, 256, warps=8, stages=3),
)
WARP_MMA_TILINGS = (
    *(Plan(True, tokens, 64, 256, swap=True, stages=3) for tokens in (32, 64)),
    Plan(True, 128, 128, 128, warps=8, stages=3),
)
PORTABLE_TILINGS = (
    Plan(False, 16, 64, 128, swap=True, stages=3),
    Plan(False, 32, 64, 128, swap=True, stages=3),
    Plan(False, 64, 64, 64, swap=True),
    Plan(False, 128, 128, 64, swap=True, warps=8),
)


def _tilings(problem: LinearProblem, target: Target) -> tuple[Plan, ...]:
    format = problem.weight.format
    if format != problem.activation_format or format not in target.native_formats:
        # Two terms of x would not fit in registers beside the largest tile of sums.
        has_two_terms = isinstance(problem.x, Dense) and problem.x.dtype != torch.bfloat16 and not problem.activations
        return PORTABLE_TILINGS[:-1] if has_two_terms else PORTABLE_TILINGS
    if target.is_amd:
        return GFX950_TILINGS
    return TENSOR_MEMORY_TILINGS if target.has_tensor_memory else WARP_MMA_TILINGS


def token_bytes(problem: LinearProblem, plan: Plan) -> float:
    """For each element of x that the product loads."""
    if isinstance(problem.x, Packed) or (plan.staged and problem.activations in FORMATS):
        return 0.5
    return torch.bfloat16.itemsize if plan.staged else problem.x.dtype.itemsize


def _stagings(problem: LinearProblem, tiling: Plan) -> tuple[bool, ...]:
    if problem.activations is None:
        return (False,)
    # The other roundings need a whole token's largest value, or divide, which every workgroup would repeat.
    may_fuse = problem.activations == "mxfp4" and tiling.can_round_in_registers
    return (False, True) if may_fuse else (True,)


def candidates(problem: LinearProblem, target: Target) -> Iterator[Plan]:
    for tiling in _tilings(problem, target):
        steps = tiling.steps(problem.k)
        # With these no workgroup is left without a step.
        splits = [split for split in range(1, _MOST_SPLIT + 1) if (split - 1) * ceil_div(steps, split) < steps]
        for split, staged in itertools.product(splits, _stagings(problem, tiling)):
            yield replace(tiling, split=split, staged=staged)
