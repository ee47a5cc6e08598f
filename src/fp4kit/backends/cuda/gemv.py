"""The host side of kernels/gemv/gemv.cu, whose header explains the tiling."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fp4kit.backends.cuda.gemm import (
    DENSE,
    PREFETCH_BYTES,
    Grouping,
    OutputArgs,
    output_args,
    output_type,
    weight_args,
    x_args,
)
from fp4kit.backends.cuda.jit.config import KERNELS, Config, CppType
from fp4kit.backends.cuda.jit.launch import Launch
from fp4kit.backends.cuda.operands import CHUNK_SIZE, PackedArgs, View, has_code_vectors, is_repacked, operand_type
from fp4kit.backends.cuda.plan import costs
from fp4kit.backends.cuda.plan.chip import SCHEDULERS_PER_SM, WARP_SIZE, Chip, ctas_that_fit
from fp4kit.backends.cuda.plan.fitted import Gemv as Fitted
from fp4kit.backends.interface import Dense, LinearProblem, Packed
from fp4kit.formats.layouts import NVIDIA_SCALES, PLAIN, ceil_div, round_up

_MOST_WHOLE_ROW_LANES = 512
_MOST_IDLE_LANES = 0.15  # For each busy one.


@dataclass(frozen=True)
class GemvConfig(Config):
    path = KERNELS / "gemv/gemv.cu"

    weight: CppType
    x: CppType
    out: CppType
    lanes: int
    row_groups: int
    group_rows: int
    whole_tiles: bool
    wide_rows: bool
    ctas_per_sm: int


class GemvParams(NamedTuple):
    weight: PackedArgs
    output: OutputArgs
    x: View | PackedArgs
    prefetching_ctas: int


@dataclass(frozen=True)
class GemvPlan:
    lanes: int  # The threads of a row group, which split K among them.
    row_groups: int
    group_rows: int
    wide: bool = False  # A lane takes two chunks of a row at a time, by one of Blackwell's 256-bit loads.

    @property
    def span_chunks(self) -> int:
        return 2 if self.wide else 1

    @property
    def tile_n(self) -> int:
        return self.row_groups * self.group_rows

    @property
    def threads(self) -> int:
        return self.row_groups * self.lanes

    @property
    def ctas_per_sm(self) -> int:
        """The compiler is told this, since it would otherwise delay loads to save registers."""
        return ctas_that_fit(self.threads, 32 + 8 * self.group_rows * self.span_chunks)

    def convert_x(self, problem: LinearProblem, grouping: Grouping = DENSE) -> None:
        """The kernel always reads x as the caller has it."""

    def cost(self, problem: LinearProblem, chip: Chip) -> float:
        ctas = problem.batch * ceil_div(problem.n, self.tile_n)
        waves, _ = costs.residency(ctas, 1, self.ctas_per_sm, chip)
        rounds = ceil_div(problem.k, CHUNK_SIZE * self.span_chunks * self.lanes)
        warp = rounds * self.span_chunks * (self.group_rows * Fitted.row_round + Fitted.vector_round) + Fitted.warp
        life = rounds * Fitted.load_latency + warp
        issuing = ceil_div(ctas, chip.sms) * self.threads / WARP_SIZE / SCHEDULERS_PER_SM * warp
        reading = costs.reading(problem) * (1 + Fitted.revisiting * (1 - 1 / rounds) * WARP_SIZE / self.lanes)
        exposed = Fitted.tail * life + Fitted.lockstep * issuing / self.ctas_per_sm
        return Fitted.fixed + exposed + costs.slowest(Fitted.sharpness, reading, issuing, waves * life)

    def launch(self, problem: LinearProblem, chip: Chip, grouping: Grouping = DENSE) -> Launch:
        config = GemvConfig(
            weight=operand_type(problem.weight, problem.k),
            x=operand_type(problem.x, problem.k),
            out=output_type(problem),
            lanes=self.lanes,
            row_groups=self.row_groups,
            group_rows=self.group_rows,
            whole_tiles=problem.n % self.tile_n == 0,
            wide_rows=self.wide,
            # Codes that arrive in pieces take more registers.
            ctas_per_sm=self.ctas_per_sm if has_code_vectors(problem.weight) else ctas_that_fit(self.threads, 128),
        )
        params = GemvParams(
            weight=weight_args(problem, grouping.pointers),
            output=output_args(problem, grouping.pointers),
            x=x_args(problem.x, grouping.pointers),
            prefetching_ctas=PREFETCH_BYTES // (self.tile_n * self.lanes * self.span_chunks * CHUNK_SIZE // 2),
        )
        return Launch(config, params, problem.batch * ceil_div(problem.n, self.tile_n), self.threads)


def serves(problem: LinearProblem) -> bool:
    x, weight = problem.x, problem.weight
    if problem.m != 1 or not isinstance(x, Packed):
        return False
    return x.format == weight.format and not is_repacked(x) and not is_repacked(weight)


def _has_wide_rows(operand: Dense | Packed, k: int) -> bool:
    """Whether every span of two chunks has its codes, and its scales, together and aligned to their size."""
    span = 2 * CHUNK_SIZE
    if not isinstance(operand, Packed) or not operand.aligned or k % span:
        return False
    if not operand.code_layout.is_plain or operand.scale_layout not in (PLAIN, NVIDIA_SCALES):
        return False
    parts = (operand.code_strides, span // 2), (operand.scale_strides, span // operand.format.block)
    return all(column == 1 and batch % size == row % size == 0 for (batch, row, column), size in parts)


def _plan(lanes: int, group_rows: int, wide: bool) -> GemvPlan:
    return GemvPlan(lanes, max(128 // lanes, 1), group_rows, wide)


def candidates(problem: LinearProblem, chip: Chip) -> Iterator[GemvPlan]:
    wide = chip.is_blackwell and all(_has_wide_rows(operand, problem.k) for operand in (problem.x, problem.weight))
    spans = ceil_div(problem.k, CHUNK_SIZE * (2 if wide else 1))
    # CTAs that each read a few whole rows at once go through memory in order, and drain quickly. That is worth most
    # to a call that overlaps no other, which the cost model is not fitted to. It has been timed only on Hopper.
    whole_row = round_up(spans, WARP_SIZE)
    if chip.has_wgmma and whole_row <= min(spans * (1 + _MOST_IDLE_LANES), _MOST_WHOLE_ROW_LANES):
        yield _plan(whole_row, 4, wide)
        return
    for lanes in (8, 16, *range(WARP_SIZE, 8 * WARP_SIZE + 1, WARP_SIZE)):
        if lanes == 8 or lanes < spans + min(lanes // 2, WARP_SIZE):
            # Eight rows would not fit in registers if they were wide, or came in pieces.
            for group_rows in (4, 8) if has_code_vectors(problem.weight) and not wide else (4,):
                yield _plan(lanes, group_rows, wide)
