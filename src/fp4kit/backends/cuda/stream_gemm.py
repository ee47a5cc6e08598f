"""The host side of the two streaming GEMMs. kernels/stream/stream.cuh explains their tiling."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from fp4kit.backends.cuda.convert_x import ConvertX
from fp4kit.backends.cuda.gemm import (
    BARRIER_BYTES,
    DENSE,
    Grouping,
    OutputArgs,
    RoutingArgs,
    ScheduleKind,
    gate_rows,
    output_args,
    output_type,
    split_k_bytes,
    weight_operand,
)
from fp4kit.backends.cuda.jit.config import KERNELS, Config, CppFunction, CppType
from fp4kit.backends.cuda.jit.launch import Box, Launch
from fp4kit.backends.cuda.operands import (
    FLOAT_TYPES,
    MMA_ROWS,
    MMA_TOKENS,
    TILE_K,
    VECTOR_BYTES,
    WGMMA_ROWS,
    PackedArgs,
    Parts,
    View,
    exact_arithmetic,
    is_repacked,
    view,
)
from fp4kit.backends.cuda.plan import costs
from fp4kit.backends.cuda.plan.chip import REGISTERS_PER_SM, SCHEDULERS_PER_SM, WARP_SIZE, WARPGROUP_SIZE, Chip
from fp4kit.backends.cuda.plan.fitted import StreamGemm as Fitted
from fp4kit.backends.cuda.sm90_gemm import tma_can_read_x, wgmma_function
from fp4kit.backends.interface import Dense, LinearProblem
from fp4kit.formats.layouts import ceil_div, round_up
from fp4kit.formats.spec import NVFP4

_WGMMA_TILE_MS = (8, 16, 32, 48, 64, 80, 96, 128)
_MOST_TILE_N = 256
_FEW_TOKENS = 64  # With more, `sm90_gemm` is faster unless each SM has only one narrow tile.
_WARPS_PER_SM = (4, 8, 12, 16, 28)  # Of consumers.
_CTAS_PER_SM = (1, 2, 3)
_PASSES = (2, 4, 8)
_MOST_K_TILES_FOR_PASSES = 16  # A CTA with longer rows lives long enough to pay for its start.
_MOST_STAGES = 32
_TOKEN_BYTES = TILE_K * torch.bfloat16.itemsize
_UNIT_ROWS = 4
_MOST_SEPARATE_PARTIALS_BYTES = 20 << 10
_IN_FLIGHT_BYTES = 52 << 10  # Of the weight, for each SM. Memory gets slower with more.
_PREFETCH_BYTES = 4 << 20
_LEAST_EAGER_BYTES = 2 << 20
_EAGER_SHARE = 0.4  # Of the weight.
_MOST_MEMORY_BOUND_TOKENS = 32


@dataclass(frozen=True)
class StreamMmaConfig(Config):
    path = KERNELS / "stream/stream_mma.cu"

    weight: CppType
    operand: CppType
    out: CppType
    schedule: ScheduleKind
    gate_rows: int
    is_converted: bool
    tile_m: int
    tile_n: int
    cta_split_k: int
    split_k: int
    passes: int
    stages: int
    stage_x_bytes: int
    token_lanes: int
    partials_in_stages: bool
    ctas_per_sm: int
    shared_bytes: int


@dataclass(frozen=True)
class StreamWgmmaConfig(StreamMmaConfig):
    path = KERNELS / "stream/stream_wgmma.cu"

    wgmma: CppFunction


class StreamParams(NamedTuple):
    output: OutputArgs
    weight: PackedArgs | Parts
    routing: RoutingArgs | Parts
    x: View
    prefetch_k_tiles: int
    eager_k_tiles: int


@dataclass(frozen=True)
class StreamPlan:
    uses_wgmma: bool
    k_tile_scales: int  # One K tile of a row has this many scale bytes.
    tile_m: int
    tile_n: int
    cta_split_k: int  # This many slices of consumer warps take turns along K.
    split_k: int
    passes: int  # A CTA computes this many tiles.
    ctas_per_sm: int
    stages: int = 0

    @property
    def strips(self) -> int:
        return self.tile_n // MMA_ROWS

    @property
    def consumer_warps(self) -> int:
        return self.strips * self.cta_split_k

    @property
    def threads(self) -> int:
        return WARPGROUP_SIZE + self.consumer_warps * WARP_SIZE

    @property
    def stage_x_bytes(self) -> int:
        return self.tile_m * (_TOKEN_BYTES + (0 if self.uses_wgmma else VECTOR_BYTES))

    @property
    def stage_weight_bytes(self) -> int:
        return self.tile_n * (TILE_K // 2 + self.k_tile_scales)

    @property
    def token_lanes(self) -> int:
        """This many tokens are finished at once. Each CTA of a cluster should own some of every thread's."""
        most = min(self.consumer_warps * WARP_SIZE * _UNIT_ROWS // self.tile_n, max(self.tile_m // self.split_k, 1))
        return next(lanes for lanes in range(most, 0, -1) if self.tile_m % lanes == 0)

    @property
    def partials_bytes(self) -> int:
        return min(self.passes, 2) * self.cta_split_k * self.tile_m * (self.tile_n + 4) * torch.float32.itemsize

    @property
    def partials_in_stages(self) -> bool:
        return self.passes == 1 and self.partials_bytes * self.ctas_per_sm > _MOST_SEPARATE_PARTIALS_BYTES

    @property
    def shared_bytes(self) -> int:
        """The size of the kernel's `Shared`."""
        stages, partials = self.stages * (self.stage_x_bytes + self.stage_weight_bytes), self.partials_bytes
        lanes, rows = self.token_lanes, min(self.passes, 2) * 2 * self.tile_n * torch.float32.itemsize
        inbox = split_k_bytes(lanes * self.tile_n // _UNIT_ROWS, self.tile_m // lanes, _UNIT_ROWS, self.split_k)
        barriers = (2 * self.stages + 8) * BARRIER_BYTES
        return (max(stages, partials) if self.partials_in_stages else stages + partials) + rows + inbox + barriers

    def fits(self, chip: Chip) -> bool:
        return self.shared_bytes <= chip.shared_bytes_for_one_of(self.ctas_per_sm)

    def for_experts(self, problem: LinearProblem, alternates: bool) -> StreamPlan | None:
        """This plan, if it can take as many gate rows as up rows."""
        return None if alternates and self.strips % 2 else self

    def convert_x(self, problem: LinearProblem, grouping: Grouping = DENSE) -> ConvertX | None:
        return None if tma_can_read_x(problem) else ConvertX(problem, exact_arithmetic(problem), False, grouping)

    def ctas(self, problem: LinearProblem, grouping: Grouping = DENSE) -> int:
        return (
            grouping.tiles_along_m(problem, self.tile_m) * ceil_div(problem.n, self.tile_n * self.passes) * self.split_k
        )

    def cost(self, problem: LinearProblem, chip: Chip) -> float:
        ctas, slots = self.ctas(problem), costs.cta_slots(self.split_k, self.ctas_per_sm, chip)
        waves: float = ceil_div(ctas, slots)
        waves -= Fitted.staggering * (waves - max(ctas / slots, 1))
        passes = min(self.passes, ceil_div(problem.n, self.tile_n))
        k_tiles = ceil_div(ceil_div(problem.k, TILE_K), self.split_k)
        steps, turns = passes * k_tiles, passes * ceil_div(k_tiles, self.cta_split_k)

        turn = Fitted.wgmma_turn + Fitted.token_turn * self.tile_m if self.uses_wgmma else Fitted.mma_turn
        turn += Fitted.crowded_token_turn * self.tile_m * (self.ctas_per_sm - 1)
        turn += Fitted.nvfp4_turn * (problem.weight.format == NVFP4)
        # CTAs settle unevenly, so the busiest SM has as many as fit.
        all_turns = turn * ceil_div(self.ctas_per_sm * self.consumer_warps, SCHEDULERS_PER_SM)
        stage_bytes = min(problem.m, self.tile_m) * _TOKEN_BYTES + self.stage_weight_bytes
        loading = self.ctas_per_sm * stage_bytes / Fitted.sm_bytes_per_us
        # Only those of a slice's stages that it does not hold can hide the time that filling one takes.
        own_stages = self.stages // self.cta_split_k
        filling = (Fitted.fill_latency + Fitted.queueing * loading) / max(own_stages - 1.5 * self.uses_wgmma, 0.5)
        producing = Fitted.step + Fitted.piece * (self.tile_n % WGMMA_ROWS > 0)
        results = self.tile_m * self.tile_n
        finishing = Fitted.finish_result * results + Fitted.finish_slice_result * results * self.cta_split_k
        if self.split_k > 1:
            finishing += Fitted.exchange_cta * self.split_k + Fitted.exchange_result * results

        waits = max(turns - own_stages, 0) * filling, turns * (turn + Fitted.lone_turn), steps * producing
        life = costs.slowest(Fitted.sharpness, *waits) + (passes - 1) * (finishing + Fitted.next_pass)
        lives = waves * life + (waves - 1) * (finishing + Fitted.restart)
        busy = waves * (turns * all_turns + Fitted.interference * steps * loading)
        busy += (waves - 1) * Fitted.idle / self.ctas_per_sm
        reading = costs.reading(problem) * Fitted.reading + Fitted.last_turn * all_turns
        reading += Fitted.draining * life * min(waves - 1, 1)
        main_loop = costs.slowest(Fitted.sharpness, reading, busy, waves * steps * loading, lives)
        return Fitted.fixed + main_loop + finishing * (1 + Fitted.crowded_finish * (self.ctas_per_sm - 1))

    def _eager_bytes(self, problem: LinearProblem, ctas: int) -> float:
        """This much is prefetched even if there turns out to be no kernel to wait for.

        It keeps memory busy during the set-up, but holds up the first stage. Only a long, memory-bound call recovers.
        """
        steps = ctas * self.passes * ceil_div(problem.k, TILE_K) / self.split_k
        wanted = _EAGER_SHARE * steps * self.stage_weight_bytes if self.tile_m <= _MOST_MEMORY_BOUND_TOKENS else 0
        return min(max(wanted, _LEAST_EAGER_BYTES), _PREFETCH_BYTES)

    def launch(self, problem: LinearProblem, chip: Chip, grouping: Grouping = DENSE) -> Launch:
        convert, pointers = self.convert_x(problem, grouping), grouping.pointers
        x, x_data = (convert.converted, pointers.scratch) if convert else (problem.x, pointers.x)
        assert isinstance(x, Dense)
        assert (problem.batch == 1 and problem.m <= self.tile_m) if grouping.is_dense else not convert
        assert not grouping.needs_x_sorted(problem), "the kernel takes a sorted schedule for the second GEMM's"
        ctas = self.ctas(problem, grouping)
        weight_type, weight = weight_operand(problem, grouping)
        # With room for another CTA, some SMs would get two of this kernel's while others had none.
        shared_bytes = max(self.shared_bytes, chip.shared_bytes // (self.ctas_per_sm + 1))
        config = StreamMmaConfig(
            weight=weight_type,
            operand=FLOAT_TYPES[x.dtype],
            out=output_type(problem),
            schedule=grouping.schedule,
            gate_rows=gate_rows(problem),
            is_converted=convert is not None,
            tile_m=self.tile_m,
            tile_n=self.tile_n,
            cta_split_k=self.cta_split_k,
            split_k=self.split_k,
            passes=self.passes,
            stages=self.stages,
            stage_x_bytes=self.stage_x_bytes,
            token_lanes=self.token_lanes,
            partials_in_stages=self.partials_in_stages,
            ctas_per_sm=self.ctas_per_sm,
            shared_bytes=self.shared_bytes,
        )
        k_tile_bytes = min(ctas, chip.sms * self.ctas_per_sm) * self.stage_weight_bytes  # Of all CTAs that run at once.
        params = StreamParams(
            output=output_args(problem, pointers, convert.found_scale if convert else None),
            weight=weight,
            routing=grouping.routing,
            x=view(x_data, x.strides),
            prefetch_k_tiles=ceil_div(_PREFETCH_BYTES, k_tile_bytes),
            eager_k_tiles=max(round(self._eager_bytes(problem, ctas) / k_tile_bytes), 1),
        )
        box = None
        if self.uses_wgmma:
            config = StreamWgmmaConfig(**vars(config), wgmma=CppFunction(wgmma_function(x.dtype, self.tile_m)))
            row = max(x.strides[1], problem.k)  # An axis of size 1 may come with any stride.
            box = Box(x_data, x.dtype.itemsize, (1, problem.m, problem.k), (problem.m * row, row), problem.m)
        return Launch(config, params, ctas, self.threads, shared_bytes, self.split_k, box=box)


def candidates(problem: LinearProblem, chip: Chip) -> Iterator[StreamPlan]:
    """The plans of a dense call. An SM has room for several CTAs only if there are that many."""
    if problem.batch == 1 and problem.m <= _WGMMA_TILE_MS[-1]:
        tile_m = next(tile_m for tile_m in _WGMMA_TILE_MS if tile_m >= problem.m)
        for plan in (*_mma_plans(problem, chip), *_plans_of(problem, True, tile_m, chip)):
            ctas = plan.ctas(problem)
            pays = tile_m <= _FEW_TOKENS or (plan.tile_n == WGMMA_ROWS and ctas <= chip.sms)
            if pays and ctas > (plan.ctas_per_sm - 1) * chip.sms:
                yield plan


def grouped_candidates(problem: LinearProblem, chip: Chip) -> Iterator[StreamPlan]:
    """The plans that can take their tokens by index. `problem` is one tile of tokens."""
    for plan in _grouped_mma_plans(problem, chip):
        # Clusters come and go with empty stages, so those that run must keep more of the weight in flight.
        deeper = replace(plan, stages=plan.stages + plan.cta_split_k)
        pays = plan.split_k > 1 and deeper.stages <= min(_MOST_STAGES, problem.k / TILE_K / plan.split_k)
        yield deeper if pays and deeper.fits(chip) else plan


def slot_sum_candidates(problem: LinearProblem, top_k: int, chip: Chip) -> Iterator[StreamPlan]:
    """The plans in which the CTAs of a cluster are one token's slots, each with all of K."""
    for alone in _grouped_mma_plans(replace(problem, m=1), chip):
        plan = replace(alone, split_k=top_k)
        if alone.split_k == alone.passes == 1 and plan.fits(chip):
            yield plan


def _grouped_mma_plans(problem: LinearProblem, chip: Chip) -> tuple[StreamPlan, ...]:
    """None of them follows `convert_x`, which would let a second GEMM start before the routing is known."""
    return _mma_plans(problem, chip) if tma_can_read_x(problem) else ()


def _mma_plans(problem: LinearProblem, chip: Chip) -> tuple[StreamPlan, ...]:
    return _plans_of(problem, False, 1 if problem.m == 1 else MMA_TOKENS, chip) if problem.m <= MMA_TOKENS else ()


def _plans_of(problem: LinearProblem, uses_wgmma: bool, tile_m: int, chip: Chip) -> tuple[StreamPlan, ...]:
    if not (chip.has_wgmma and is_repacked(problem.weight) and exact_arithmetic(problem).terms == 1):
        return ()
    return _plans(uses_wgmma, tile_m, ceil_div(problem.k, TILE_K), TILE_K // problem.weight.format.block, chip)


@functools.lru_cache(1024)
def _plans(uses_wgmma: bool, tile_m: int, k_tiles: int, scales: int, chip: Chip) -> tuple[StreamPlan, ...]:
    step = WGMMA_ROWS if uses_wgmma else MMA_ROWS
    plans = []
    for tile_n, ctas_per_sm in itertools.product(range(step, _MOST_TILE_N + 1, step), _CTAS_PER_SM):
        # Fewer than 16 warps pay only where each slice costs much shared memory.
        all_warps = _WARPS_PER_SM if uses_wgmma else _WARPS_PER_SM[-2:]
        slices = sorted({warps * MMA_ROWS // (tile_n * ctas_per_sm) for warps in all_warps} - {0})
        ways = [(min(each, k_tiles // split), split, 1) for each in slices for split in (1, 2, 4) if split <= k_tiles]
        if slices and not uses_wgmma and tile_n % WGMMA_ROWS == 0 and k_tiles <= _MOST_K_TILES_FOR_PASSES:
            ways += [(1, 1, passes) for passes in _PASSES]
        for way in dict.fromkeys(ways):
            plan = StreamPlan(uses_wgmma, scales, tile_m, tile_n, *way, ctas_per_sm)
            if _has_registers(plan) and (pipelined := _with_stages(plan, ceil_div(k_tiles, plan.split_k), chip)):
                plans.append(pipelined)
    return tuple(plans)


def _has_registers(plan: StreamPlan) -> bool:
    """With fewer, ptxas spills or serialises the wgmmas."""
    needed = 48 + (plan.tile_m // 2 + 8 * (plan.tile_m < 64) if plan.uses_wgmma else 0)
    return plan.ctas_per_sm * round_up(plan.threads, WARPGROUP_SIZE) * round_up(needed, 8) <= REGISTERS_PER_SM


def _with_stages(plan: StreamPlan, k_tiles: int, chip: Chip) -> StreamPlan | None:
    """Every slice has the same number of stages: at least two, since it holds one while it waits for the next."""
    slices = plan.cta_split_k
    in_flight = _IN_FLIGHT_BYTES / (plan.ctas_per_sm * slices * plan.stage_weight_bytes)
    wanted = max(min(round(in_flight + (1 if plan.uses_wgmma else 0.5)), _MOST_STAGES // slices), 2 + plan.uses_wgmma)
    most = min(wanted, ceil_div(plan.passes * k_tiles, slices))
    plans = (replace(plan, stages=each * slices) for each in range(most, min(most, 2) - 1, -1))
    return next((each for each in plans if each.fits(chip)), None)
