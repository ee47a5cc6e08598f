"""The host side of kernels/sm80/sm80_gemm.cu, the `mma.sync` GEMM, whose header explains the tiling."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from fp4kit.backends.cuda.convert_x import ConvertX
from fp4kit.backends.cuda.gemm import (
    BARRIER_BYTES,
    DENSE,
    PREFETCH_BYTES,
    Grouping,
    OutputArgs,
    Quantization,
    RoutingArgs,
    ScheduleKind,
    gate_rows,
    output_args,
    output_type,
    prefetch_k_tiles,
    split_k_bytes,
    weight_operand,
    x_args,
)
from fp4kit.backends.cuda.jit.config import KERNELS, Config, CppType
from fp4kit.backends.cuda.jit.launch import Launch
from fp4kit.backends.cuda.operands import (
    FLOAT_TYPES,
    MMA_ROWS,
    MMA_TOKENS,
    TILE_K,
    WGMMA_ROWS,
    PackedArgs,
    Parts,
    View,
    exact_arithmetic,
    has_vectors,
    is_repacked,
    operand_type,
    view,
)
from fp4kit.backends.cuda.plan import costs
from fp4kit.backends.cuda.plan.chip import (
    MOST_REGISTERS,
    RESERVED_SHARED_BYTES,
    SCHEDULERS_PER_SM,
    WARP_SIZE,
    Chip,
    ctas_that_fit,
)
from fp4kit.backends.cuda.plan.fitted import Sm80Gemm as Fitted
from fp4kit.backends.interface import Dense, LinearProblem, Packed
from fp4kit.formats.layouts import ceil_div, round_up

ONE_LAUNCH_TOKENS = 16  # Up to here, the GEMM quantizes x to MXFP4 itself unless that is much slower.
_MOST_TOKENS_BESIDE_WGMMA = 64


@dataclass(frozen=True)
class Sm80Config(Config):
    path = KERNELS / "sm80/sm80_gemm.cu"

    weight: CppType
    x: CppType
    operand: CppType
    out: CppType
    schedule: ScheduleKind
    gate_rows: int
    quantization: Quantization
    terms: int
    tile_m: int
    tile_n: int
    warps: int
    split_k: int
    depth: int
    whole_tiles: bool
    ctas_per_sm: int
    shared_bytes: int


class Sm80Params(NamedTuple):
    weight: PackedArgs | Parts
    output: OutputArgs
    routing: RoutingArgs | Parts
    x: View | PackedArgs
    prefetch_k_tiles: int


@dataclass(frozen=True)
class Sm80Plan:
    tile_n: int
    tile_m: int
    warps: int  # They take turns along K, which is this kernel's intra-CTA split-K.
    split_k: int
    depth: int  # A warp has the loads of this many K tiles in flight.
    registers: int  # A thread needs this many so as not to spill.
    converts_x: bool = False  # `convert_x` quantizes the activations first.

    @property
    def mmas_n(self) -> int:
        return self.tile_n // MMA_ROWS

    @property
    def mmas_m(self) -> int:
        return self.tile_m // MMA_TOKENS

    @property
    def threads(self) -> int:
        return self.warps * WARP_SIZE

    @property
    def ctas_per_sm(self) -> int:
        return ctas_that_fit(self.threads, self.registers)

    @property
    def shared_bytes(self) -> int:
        """The size of the kernel's `Shared`."""
        partial = self.warps * self.tile_m * (self.tile_n + 4) * torch.float32.itemsize
        token_lanes = min(2 * self.threads // self.tile_n, self.tile_m)
        inbox = split_k_bytes(token_lanes * self.tile_n // 2, ceil_div(self.tile_m, token_lanes), 2, self.split_k)
        return partial + BARRIER_BYTES + inbox

    def for_experts(self, problem: LinearProblem, alternates: bool) -> Sm80Plan | None:
        """This plan with the registers that a grouped or gated GEMM needs, if it still fits."""
        turns = ceil_div(problem.k, TILE_K * self.split_k * self.warps)
        # With one turn more than a depth of two, the compiler puts all three K tiles in flight.
        depth = turns if (self.depth, turns) == (2, 3) else self.depth
        registers = _registers(problem, self.mmas_n, self.mmas_m, depth, self.converts_x)
        plan = replace(self, registers=registers + 8 * (1 + alternates * self.mmas_n // 2))
        return plan if plan.registers <= MOST_REGISTERS and plan.ctas_per_sm else None

    def convert_x(self, problem: LinearProblem, grouping: Grouping = DENSE) -> ConvertX | None:
        return ConvertX(problem, exact_arithmetic(problem), False, grouping) if self.converts_x else None

    def cost(self, problem: LinearProblem, chip: Chip) -> float:
        arithmetic, reading = exact_arithmetic(problem), costs.reading(problem)
        ctas = problem.batch * ceil_div(problem.n, self.tile_n) * ceil_div(problem.m, self.tile_m) * self.split_k
        ctas_per_sm = min(self.ctas_per_sm, chip.shared_bytes // (self.shared_bytes + RESERVED_SHARED_BYTES))
        waves, resident = costs.residency(ctas, self.split_k, ctas_per_sm, chip)
        ctas_on_sm: float = ceil_div(ctas, chip.sms) if self.split_k <= 2 else waves * resident
        if ctas_per_sm > resident:
            ctas_on_sm += Fitted.crowding
        k_tiles = ceil_div(ceil_div(problem.k, TILE_K), self.split_k)
        turns = ceil_div(k_tiles, self.warps)

        converts = not self.converts_x and _needs_converting(problem)
        multiplying = Fitted.multiply_fragment * self.mmas_m * arithmetic.terms
        for_rows = Fitted.decode_mma_rows * costs.decoding(problem, arithmetic) + multiplying
        for_tokens = Fitted.load_mma_tokens + (Fitted.convert_mma_tokens if converts else 0)
        turn = self.mmas_n * for_rows + self.mmas_m * for_tokens
        issuing = max(ctas_on_sm * self.warps / SCHEDULERS_PER_SM, 1) * (turns * turn + Fitted.warp)
        lives = waves - Fitted.staggering * max(waves - max(ctas / (chip.sms * ctas_per_sm), 1), 0)
        cold = max(1 - PREFETCH_BYTES / (reading * costs.MEMORY_BYTES_PER_US), 0)
        slowdown = Fitted.lone_warp + Fitted.cold_warp * cold
        slowdown += Fitted.contention * resident * self.warps / SCHEDULERS_PER_SM / self.depth
        latency = ceil_div(turns, self.depth) * Fitted.load_latency
        if self.depth > 1 and problem.k % (TILE_K * self.warps * self.split_k * self.depth):
            latency += turns * Fitted.ragged_latency
        life = turns * turn * slowdown + latency
        activations = ctas_on_sm * k_tiles * min(problem.m, self.tile_m) * Fitted.token_k_tile

        finishing = Fitted.finish_fragment * self.mmas_n * self.mmas_m + Fitted.finish_warp * self.warps
        if self.split_k > 1:
            finishing += Fitted.exchange
        if waves > 1:
            finishing += Fitted.late_start + Fitted.draining * life
        return Fitted.fixed + finishing + costs.slowest(Fitted.sharpness, reading, issuing, lives * life, activations)

    def launch(self, problem: LinearProblem, chip: Chip, grouping: Grouping = DENSE) -> Launch:
        arithmetic, convert, pointers = exact_arithmetic(problem), self.convert_x(problem, grouping), grouping.pointers
        weight_type, weight = weight_operand(problem, grouping)
        may_read_padding = is_repacked(problem.weight) and not gate_rows(problem)
        stored_rows = round_up(problem.n, WGMMA_ROWS) if may_read_padding else problem.n
        config = Sm80Config(
            weight=weight_type,
            x=operand_type(convert.converted if convert else problem.x, problem.k),
            operand=FLOAT_TYPES[arithmetic.dtype],
            out=output_type(problem),
            schedule=grouping.schedule,
            gate_rows=gate_rows(problem),
            quantization=Quantization.NONE if convert else Quantization.of(problem),
            terms=arithmetic.terms,
            tile_m=self.tile_m,
            tile_n=self.tile_n,
            warps=self.warps,
            split_k=self.split_k,
            depth=self.depth,
            whole_tiles=stored_rows % self.tile_n == 0,
            ctas_per_sm=min(self.ctas_per_sm, chip.most_ctas_per_sm),
            shared_bytes=self.shared_bytes,
        )
        ctas = grouping.tiles_along_m(problem, self.tile_m) * ceil_div(problem.n, self.tile_n) * self.split_k
        params = Sm80Params(
            weight=weight,
            output=output_args(problem, pointers, convert.found_scale if convert else None),
            routing=grouping.routing,
            x=view(pointers.scratch, convert.converted.strides) if convert else x_args(problem.x, pointers),
            prefetch_k_tiles=prefetch_k_tiles(problem, self.tile_n, self.split_k, ctas),
        )
        return Launch(config, params, ctas, self.threads, self.shared_bytes, self.split_k)


def _needs_converting(problem: LinearProblem) -> bool:
    """Whether x differs from the tensor cores' operand."""
    return isinstance(problem.x, Packed) or bool(problem.activations) or exact_arithmetic(problem).terms > 1


def _registers(problem: LinearProblem, mmas_n: int, mmas_m: int, depth: int, converts_x: bool) -> int:
    """An upper estimate, which the build tests check against the compiler."""
    x = problem.x
    x_words, converting = 16, 0
    if not converts_x:
        x_words = 5 if isinstance(x, Packed) else 8 * x.dtype.itemsize
        if _needs_converting(problem):
            converting = 16 * mmas_m * exact_arithmetic(problem).terms
        if isinstance(x, Dense) and (not has_vectors(x) or (problem.activations and x.dtype != torch.bfloat16)):
            converting += 32 * mmas_m
    in_flight = depth * (10 * mmas_n + x_words * mmas_m)
    if depth > 1 and mmas_m > 2 and problem.k % TILE_K:  # Guarded loads need their zeros beside the old values.
        in_flight += x_words * mmas_m
    weight = problem.weight
    ragged = not is_repacked(weight) and (problem.n % WGMMA_ROWS or problem.k % TILE_K)
    holds_addresses = ragged or weight.scale_layout.key == "nvidia" or not weight.aligned
    for_mma_rows = 4 * mmas_m + (8 if mmas_n == 4 else 2) + (10 if holds_addresses else 0)
    return round_up(36 + in_flight + converting + mmas_n * for_mma_rows, 8)


def candidates(problem: LinearProblem, chip: Chip) -> Iterator[Sm80Plan]:
    if chip.has_wgmma and problem.m > _MOST_TOKENS_BESIDE_WGMMA:
        return
    k_tiles = ceil_div(problem.k, TILE_K)
    # These two formats need a whole token's amax, or a division, which every CTA would repeat.
    must_convert = problem.activations in ("fp8", "nvfp4")
    may_pay = not chip.has_wgmma and problem.m > ONE_LAUNCH_TOKENS and problem.activations is not None
    conversions = (True,) if must_convert else (False, True) if may_pay else (False,)
    all_mmas_m = [mmas for mmas in (1, 2, 4) if mmas == 1 or problem.m > mmas // 2 * MMA_TOKENS]
    splits = (1, 2, 3) if chip.has_clusters else (1,)
    options = (conversions, (1, 2, 4), all_mmas_m, (1, 2, 4, 6, 8, 12, 16), splits, (1, 2))
    for converts_x, mmas_n, mmas_m, warps, split_k, depth in itertools.product(*options):
        cta_k_tiles = ceil_div(k_tiles, split_k)
        if split_k > k_tiles or depth > ceil_div(cta_k_tiles, warps) or (warps > 1 and warps >= 2 * cta_k_tiles):
            continue
        # A second warp costs less than a second CTA, and a thread can exchange only so many accumulators.
        if split_k > 1 and (warps == 1 or mmas_n * mmas_m > 2 * warps):
            continue
        registers = _registers(problem, mmas_n, mmas_m, depth, converts_x)
        plan = Sm80Plan(mmas_n * MMA_ROWS, mmas_m * MMA_TOKENS, warps, split_k, depth, registers, converts_x)
        if registers <= MOST_REGISTERS and plan.ctas_per_sm and plan.shared_bytes <= chip.shared_bytes_for_one_of(1):
            yield plan
