"""The ways to run `linear`. Each kernel's header comment explains its parameters."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from fp4kit.backends.cuda.chip import MOST_REGISTERS, REGISTERS_PER_SM, THREADS_PER_SM
from fp4kit.backends.cuda.device_types import scale_spread
from fp4kit.backends.cuda.launch import PANEL_ROWS, STEP_SIZE, TILE_ROWS, TOKEN_GROUP, WARP_SIZE
from fp4kit.backends.interface import Dense, LinearProblem
from fp4kit.formats.layouts import ceil_div
from fp4kit.formats.spec import NVFP4

WARPGROUP_SIZE = 4 * WARP_SIZE
_BARRIER_BYTES = 8
_WIDE_FP8_TOKENS = 192  # From here on, the sums and their totals take nearly all of a consumer's registers.
LEAST_SPARE_FP8_REGISTERS = 48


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


def _granted(registers: int) -> int:
    return min(registers // 8 * 8, MOST_REGISTERS)


def _blocks_that_fit(threads: int, registers: int) -> int:
    """Each of an SM's four schedulers has a quarter of the registers."""
    warps = REGISTERS_PER_SM // 4 // WARP_SIZE // registers * 4
    return min(warps * WARP_SIZE, THREADS_PER_SM) // threads


def _inbox_bytes(threads: int, units: int, width: int, split: int) -> int:
    """The size of split_sum.cuh's SplitSum."""
    return max((split - 1) * ceil_div(units, split) * threads, 1) * width * torch.float32.itemsize


@dataclass(frozen=True)
class GemvPlan:
    lanes: int
    teams: int
    team_rows: int

    @property
    def rows(self) -> int:
        return self.teams * self.team_rows

    @property
    def threads(self) -> int:
        return self.teams * self.lanes

    @property
    def blocks_per_sm(self) -> int:
        """Told to the compiler, which would otherwise delay loads to save registers."""
        return _blocks_that_fit(self.threads, 48 + 6 * self.team_rows)


@dataclass(frozen=True)
class SkinnyPlan:
    tiles: int
    groups: int
    warps: int
    split: int
    depth: int
    registers: int  # What a thread needs, so as not to spill.
    staged: bool = False  # A kernel of its own rounds the activations first.

    @property
    def rows(self) -> int:
        return self.tiles * TILE_ROWS

    @property
    def tokens(self) -> int:
        return self.groups * TOKEN_GROUP

    @property
    def threads(self) -> int:
        return self.warps * WARP_SIZE

    @property
    def blocks_per_sm(self) -> int:
        return _blocks_that_fit(self.threads, self.registers)

    @property
    def shared_bytes(self) -> int:
        partial_sums = self.warps * self.tokens * (self.rows + 4) * torch.float32.itemsize
        token_lanes = min(2 * self.threads // self.rows, self.tokens)
        inbox = _inbox_bytes(token_lanes * self.rows // 2, ceil_div(self.tokens, token_lanes), 2, self.split)
        return partial_sums + _BARRIER_BYTES + inbox


@dataclass(frozen=True)
class GemmPlan:
    arithmetic: Arithmetic
    step_scales: int  # Scale bytes in one step of a row.
    gathers: bool  # The weight is not prepared.
    panels: int
    teams: int
    tokens: int
    split: int = 1
    sharing: int = 1
    blocks_per_sm: int = 1
    stages: int = 0

    @property
    def rows(self) -> int:
        return self.panels * PANEL_ROWS

    @property
    def consumers(self) -> int:
        return self.teams * self.panels

    @property
    def threads(self) -> int:
        return (self.consumers + 1) * WARPGROUP_SIZE

    @property
    def launch_registers(self) -> int:
        return _granted(REGISTERS_PER_SM // (self.blocks_per_sm * self.threads))

    @property
    def _is_wide_fp8(self) -> bool:
        return self.arithmetic == FP8 and self.tokens >= _WIDE_FP8_TOKENS

    @property
    def producer_registers(self) -> int:
        return 56 if self.gathers else 24 if self._is_wide_fp8 else 40

    @property
    def consumer_registers(self) -> int:
        return _granted((self.launch_registers * (self.consumers + 1) - self.producer_registers) // self.consumers)

    @property
    def shared_totals(self) -> int:
        """FP8 keeps every sum twice. This many of each thread's second copies do not fit in its registers."""
        missing = self.tokens + LEAST_SPARE_FP8_REGISTERS - self.consumer_registers
        return max(missing, 0) if self._is_wide_fp8 and self.consumers <= 2 and self.blocks_per_sm == 1 else 0

    @property
    def spare_registers(self) -> int:
        """What a consumer has besides its sums."""
        sums = self.tokens - self.shared_totals if self.arithmetic == FP8 else self.tokens // 2
        return self.consumer_registers - sums

    @property
    def batch_chunks(self) -> int:
        """Chunks decoded at once. Two are faster where their fragments fit."""
        return 2 if self.spare_registers >= (56 if self.arithmetic == FP8 else 80) and self.tokens <= 192 else 1

    @property
    def stage_bytes(self) -> int:
        activations = self.arithmetic.terms * self.tokens * STEP_SIZE * self.arithmetic.dtype.itemsize
        return activations + self.rows * (STEP_SIZE // 2 + self.step_scales)

    @property
    def shared_bytes(self) -> int:
        threads = self.panels * WARPGROUP_SIZE
        inbox = self.teams * _inbox_bytes(threads, self.tokens // TOKEN_GROUP, 4, self.split * self.teams)
        totals = max(self.shared_totals * threads, 4) * torch.float32.itemsize
        factors = (2 * self.consumers * self.tokens if self.arithmetic == FP8 else 2) * torch.float32.itemsize
        barriers = (3 * self.stages + self.teams + 1) * _BARRIER_BYTES
        return max(self.stages * self.stage_bytes, inbox) + totals + factors + barriers


Plan = GemvPlan | SkinnyPlan | GemmPlan
