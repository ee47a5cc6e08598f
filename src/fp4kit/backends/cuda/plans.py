"""The ways to run `linear`. Each kernel's header comment explains its parameters."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from fp4kit.backends.cuda.device_types import scale_spread
from fp4kit.backends.cuda.launch import PANEL_ROWS, STEP_SIZE, TILE_ROWS, TOKEN_GROUP, WARP_SIZE, ceil_div
from fp4kit.backends.interface import Dense, LinearProblem
from fp4kit.formats.spec import NVFP4

WARPGROUP_SIZE = 4 * WARP_SIZE
_BARRIER_BYTES = 8


@dataclass(frozen=True)
class Arithmetic:
    """What the tensor cores multiply. The activations are a sum of `terms` matrices of `dtype`."""

    dtype: torch.dtype
    terms: int = 1


FP8 = Arithmetic(torch.float8_e4m3fn)


def exact_arithmetic(problem: LinearProblem) -> Arithmetic:
    """The cheapest 16-bit arithmetic that holds both operands."""
    x, weight = problem.x, problem.weight
    if not isinstance(x, Dense) or problem.activations or x.dtype == torch.bfloat16:
        return Arithmetic(torch.bfloat16)
    if x.dtype == torch.float16 and (weight.format == NVFP4 or math.isfinite(scale_spread(weight))):
        return Arithmetic(torch.float16)
    return Arithmetic(torch.bfloat16, terms=2)


def _inbox_bytes(threads: int, units: int, width: int, split: int) -> int:
    """The size of split_sum.cuh's SplitSum."""
    return max((split - 1) * ceil_div(units, split) * threads, 1) * width * torch.float32.itemsize


@dataclass(frozen=True)
class GemvPlan:
    lanes: int
    teams: int
    team_rows: int
    depth: int = 1

    @property
    def rows(self) -> int:
        return self.teams * self.team_rows


@dataclass(frozen=True)
class SkinnyPlan:
    tiles: int
    groups: int
    row_warps: int
    step_warps: int
    split: int
    depth: int
    blocks_per_sm: int
    staged: bool = False  # A kernel of its own rounds the activations first.

    @property
    def rows(self) -> int:
        return self.row_warps * self.tiles * TILE_ROWS

    @property
    def tokens(self) -> int:
        return self.groups * TOKEN_GROUP

    @property
    def threads(self) -> int:
        return self.row_warps * self.step_warps * WARP_SIZE

    @property
    def shared_bytes(self) -> int:
        partial_sums = self.step_warps * self.tokens * (self.rows + 4) * torch.float32.itemsize
        token_lanes = min(2 * self.threads // self.rows, self.tokens)
        inbox = _inbox_bytes(token_lanes * self.rows // 2, ceil_div(self.tokens, token_lanes), 2, self.split)
        return partial_sums + _BARRIER_BYTES + inbox


@dataclass(frozen=True)
class GemmPlan:
    arithmetic: Arithmetic
    consumers: int
    own_panels: int
    tokens: int
    stages: int
    split: int = 1
    sharing: int = 1
    blocks_per_sm: int = 1
    batch_chunks: int = 1

    @property
    def rows(self) -> int:
        return self.consumers * self.own_panels * PANEL_ROWS

    @property
    def threads(self) -> int:
        return (self.consumers + 1) * WARPGROUP_SIZE

    def stage_bytes(self, block: int) -> int:
        """For a weight with scale blocks of that size."""
        activations = self.arithmetic.terms * self.tokens * STEP_SIZE * self.arithmetic.dtype.itemsize
        return activations + self.rows * (STEP_SIZE // 2 + STEP_SIZE // block)

    def shared_bytes(self, block: int) -> int:
        sums = _inbox_bytes(self.consumers * WARPGROUP_SIZE, self.own_panels * self.tokens // TOKEN_GROUP, 4, self.split)
        return max(self.stages * self.stage_bytes(block), sums) + (2 * self.stages + 2) * _BARRIER_BYTES


Plan = GemvPlan | SkinnyPlan | GemmPlan
