"""The host side of kernels/quantize_gemm/quantize_gemm.cu, whose header explains the tiling."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fp4kit.backends.cuda.gemm import BARRIER_BYTES, DENSE, Grouping, OutputArgs, has_paired_results, output_args
from fp4kit.backends.cuda.jit.config import KERNELS, Config, CppFunction, CppType
from fp4kit.backends.cuda.jit.launch import Launch
from fp4kit.backends.cuda.jit.params import Pointer
from fp4kit.backends.cuda.operands import (
    MMA_ROWS,
    MMA_TOKENS,
    TILE_K,
    VECTOR_BYTES,
    WGMMA_ROWS,
    has_code_vectors,
    has_vectors,
    is_repacked,
    operand_type,
)
from fp4kit.backends.cuda.plan import costs
from fp4kit.backends.cuda.plan.chip import REGISTERS_PER_SM, SCHEDULERS_PER_SM, WARP_SIZE, Chip
from fp4kit.backends.cuda.plan.fitted import QuantizeGemm as Fitted
from fp4kit.backends.cuda.sm90_gemm import wgmma_function
from fp4kit.backends.interface import Dense, LinearProblem
from fp4kit.formats.layouts import ceil_div, round_up
from fp4kit.formats.spec import MXFP4

_DEPTHS = {8: 4, 16: 4, 32: 3, 64: 2}  # By tile_m. The more of x a CTA needs, the less of the weight should go ahead.
_TILE_NS_AND_CTA_SPLITS = ((64, 1), (64, 2), (128, 1), (192, 1))
_SPLITS = (1, 2, 3, 4, 6, 8)
_MOST_TURNS = 16  # Each is unrolled.
_MOST_TOKENS = 1024  # This keeps the kernel's division by a reciprocal exact.
_MOST_ROW_ELEMENTS = 2**30  # The kernel holds the distance between two tokens in 32 bits.
_SHORT_TURNS = 4  # A weight of this few turns is prefetched whole. Of a longer one, more than one turn only delays x.
_QUANTIZER_REGISTERS = 72
_LEAST_SPARE_REGISTERS = 36
_FRAGMENT_BYTES = MMA_ROWS * MMA_TOKENS * torch.float32.itemsize


@dataclass(frozen=True)
class QuantizeGemmConfig(Config):
    path = KERNELS / "quantize_gemm/quantize_gemm.cu"

    weight: CppType
    rows_adjoin: bool
    tile_m: int
    tile_n: int
    split_k: int
    cta_split_k: int
    quantizers: int
    depth: int
    prefetched_turns: int
    launch_registers: int
    quantizer_registers: int
    consumer_registers: int
    shared_bytes: int
    wgmma: CppFunction


class QuantizeGemmParams(NamedTuple):
    codes: Pointer
    scales: Pointer
    x: Pointer
    x_row_bytes: int
    tiles_m: int
    tiles_m_reciprocal: int
    output: OutputArgs


@dataclass(frozen=True)
class QuantizeGemmPlan:
    tile_n: int
    cta_split_k: int  # Intra-CTA split-K: this many slices of consumers take turns along K.
    tile_m: int
    split_k: int
    turns: int  # Of each slice. It follows from K and the splits.

    ctas_per_sm = 1

    @property
    def groups(self) -> int:
        return self.tile_m // MMA_TOKENS

    @property
    def k_tiles(self) -> int:
        return self.turns * self.cta_split_k

    @property
    def k_parts(self) -> int:
        return self.split_k * self.cta_split_k

    @property
    def consumers(self) -> int:
        """These are warps, as are the quantizers."""
        return self.cta_split_k * self.tile_n // MMA_ROWS

    @property
    def quantizers(self) -> int:
        """A warp quantizes one K tile of one group of tokens at a time."""
        return SCHEDULERS_PER_SM * (1 if self.groups * self.k_tiles <= SCHEDULERS_PER_SM else 2)

    @property
    def threads(self) -> int:
        return (self.consumers + self.quantizers) * WARP_SIZE

    @property
    def launch_registers(self) -> int:
        return REGISTERS_PER_SM // self.threads // 8 * 8

    @property
    def consumer_registers(self) -> int:
        """Only the largest CTAs are so short of registers that the quantizers must give some up."""
        spare = (self.launch_registers - _QUANTIZER_REGISTERS) * self.quantizers // self.consumers // 8 * 8
        return self.launch_registers + (spare if self.launch_registers < 128 else 0)

    @property
    def spare_registers(self) -> int:
        """A consumer has this many besides its two sets of accumulators and the scales of all its turns."""
        return self.consumer_registers - self.tile_m - 2 * self.turns

    @property
    def depth(self) -> int:
        return min(_DEPTHS[self.tile_m], self.turns)

    @property
    def owned_warps(self) -> int:
        return ceil_div(self.tile_n // MMA_ROWS, self.split_k)

    @property
    def shared_bytes(self) -> int:
        """The size of the kernel's `Shared`."""
        x = self.k_tiles * self.tile_m * TILE_K * torch.bfloat16.itemsize
        codes = self.consumers * self.depth * MMA_ROWS * TILE_K // 2
        inboxes = self.owned_warps * max((self.k_parts - 1) * self.groups, 1) * _FRAGMENT_BYTES
        barriers = (self.k_tiles + self.owned_warps) * BARRIER_BYTES
        return round_up(x + codes + inboxes + barriers + self.quantizers, VECTOR_BYTES)

    def ctas(self, problem: LinearProblem) -> int:
        return ceil_div(problem.m, self.tile_m) * ceil_div(problem.n, self.tile_n) * self.split_k

    def convert_x(self, problem: LinearProblem, grouping: Grouping = DENSE) -> None:
        """The kernel always reads x as the caller has it."""

    def cost(self, problem: LinearProblem, chip: Chip) -> float:
        warpgroup_k_tile = Fitted.decode_k_tile + Fitted.token_k_tile * self.tile_m
        quantizing = Fitted.quantize_piece * self.groups
        issuing = self.k_tiles * (self.tile_n // WGMMA_ROWS * warpgroup_k_tile + quantizing)
        one_warp = self.turns * (Fitted.lone_turn + Fitted.token_k_tile * self.tile_m)
        main_loop = costs.slowest(Fitted.sharpness, issuing, one_warp, Fitted.reading * costs.reading(problem))

        time = Fitted.fixed + main_loop + Fitted.warp * self.consumers + Fitted.store_token * self.tile_m
        if self.split_k > 1:
            fragments = self.owned_warps * (self.k_parts - self.cta_split_k) * self.groups
            time += Fitted.exchange + Fitted.exchange_fragment * fragments
        return time

    def launch(self, problem: LinearProblem, chip: Chip, grouping: Grouping = DENSE) -> Launch:
        x, pointers, tiles_m = problem.x, grouping.pointers, ceil_div(problem.m, self.tile_m)
        assert isinstance(x, Dense)
        config = QuantizeGemmConfig(
            weight=operand_type(problem.weight, problem.k),
            rows_adjoin=not problem.weight.code_layout.is_plain,
            tile_m=self.tile_m,
            tile_n=self.tile_n,
            split_k=self.split_k,
            cta_split_k=self.cta_split_k,
            quantizers=self.quantizers,
            depth=self.depth,
            prefetched_turns=self.turns if self.turns <= _SHORT_TURNS else 1,
            launch_registers=self.launch_registers,
            quantizer_registers=_QUANTIZER_REGISTERS,
            consumer_registers=self.consumer_registers,
            shared_bytes=self.shared_bytes,
            wgmma=CppFunction(wgmma_function(torch.float8_e5m2, self.tile_m)),
        )
        params = QuantizeGemmParams(
            codes=pointers.codes,
            scales=pointers.scales,
            x=pointers.x,
            x_row_bytes=x.strides[1] * x.dtype.itemsize,
            tiles_m=tiles_m,
            tiles_m_reciprocal=ceil_div(2**31, tiles_m),
            output=output_args(problem, pointers),
        )
        registers = self.launch_registers if self.consumer_registers > self.launch_registers else 0
        ctas = self.ctas(problem)
        return Launch(config, params, ctas, self.threads, self.shared_bytes, self.split_k, registers=registers)


def _serves(problem: LinearProblem) -> bool:
    """The FP8 tensor cores truncate too much for any result but bf16."""
    x, weight, out = problem.x, problem.weight, problem.out
    if not isinstance(x, Dense) or problem.activations != "mxfp4" or weight.format != MXFP4:
        return False
    is_plain_call = problem.batch == 1 and not problem.gate and x.dtype == out.dtype == torch.bfloat16
    is_aligned = has_vectors(x) and has_code_vectors(weight) and has_paired_results(problem)
    fits = problem.m <= _MOST_TOKENS and max(x.strides[1], out.strides[1]) <= _MOST_ROW_ELEMENTS
    return is_plain_call and is_aligned and fits and problem.n % MMA_ROWS == 0 and not is_repacked(weight)


def candidates(problem: LinearProblem, chip: Chip) -> Iterator[QuantizeGemmPlan]:
    if not chip.has_wgmma or not _serves(problem):
        return
    k_tiles = ceil_div(problem.k, TILE_K)
    if problem.m <= MMA_TOKENS and k_tiles <= SCHEDULERS_PER_SM:
        return  # A lone warp on each scheduler does all that in one turn of sm80_gemm, with no barrier to wait at.
    tile_ms = [tile_m for tile_m in _DEPTHS if tile_m == MMA_TOKENS or tile_m < 2 * problem.m]
    for (tile_n, cta_split_k), tile_m, split_k in itertools.product(_TILE_NS_AND_CTA_SPLITS, tile_ms, _SPLITS):
        plan = QuantizeGemmPlan(tile_n, cta_split_k, tile_m, split_k, ceil_div(k_tiles, split_k * cta_split_k))
        has_idle_part = (split_k - 1) * plan.k_tiles >= k_tiles or cta_split_k > k_tiles
        fits = plan.spare_registers >= _LEAST_SPARE_REGISTERS and plan.shared_bytes <= chip.shared_bytes_for_one_of(1)
        waves, _ = costs.residency(plan.ctas(problem), split_k, plan.ctas_per_sm, chip)
        if fits and waves == 1 and plan.turns <= _MOST_TURNS and not has_idle_part:
            yield plan
