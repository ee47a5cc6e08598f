"""The host side of kernels/sm90/sm90_gemm.cu, the `wgmma` GEMM, whose header explains the tiling."""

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
    prefetch_k_tiles,
    split_k_bytes,
    weight_operand,
)
from fp4kit.backends.cuda.jit.config import KERNELS, Config, CppFunction, CppType
from fp4kit.backends.cuda.jit.launch import Box, Launch
from fp4kit.backends.cuda.jit.params import Pointer
from fp4kit.backends.cuda.operands import (
    CHUNK_SIZE,
    FLOAT_TYPES,
    FP8,
    MMA_ROWS,
    MMA_TOKENS,
    TILE_K,
    WGMMA_ROWS,
    Arithmetic,
    PackedArgs,
    Parts,
    exact_arithmetic,
    has_copyable_rows,
    has_vectors,
    is_repacked,
)
from fp4kit.backends.cuda.plan import costs
from fp4kit.backends.cuda.plan.chip import MOST_REGISTERS, REGISTERS_PER_SM, WARPGROUP_SIZE, Chip
from fp4kit.backends.cuda.plan.fitted import Sm90Gemm as Fitted
from fp4kit.backends.gates import GeGLU, SwiGLU
from fp4kit.backends.interface import Dense, LinearProblem, Packed
from fp4kit.formats.layouts import TILED_TIGHT_SCALES, ceil_div
from fp4kit.formats.spec import MXFP4

TILE_MS = (*range(16, 161, 16), 192, 256)
FP8_TILE_MS = (*range(16, 209, 16), 216)  # Wider tiles are slower, with more promoted accumulators in shared memory.
_TILE_NS_AND_CTA_SPLITS = ((64, 1), (64, 2), (64, 4), (128, 1), (128, 2), (192, 1), (256, 1))
_SPLITS_AND_MULTICASTS = ((1, 1), (2, 1), (3, 1), (4, 1), (6, 1), (1, 2))
_MOST_STAGES = 12
_LEAST_MULTICAST_TILE_M = 128  # Below this, keeping two CTAs in lockstep costs more than multicast saves.
_MOST_REPACKED_TILE_N = 128  # The producer has no registers to repack more rows.
_MOST_COPIED_TILE_N = 192  # With more rows to copy, the kernel spills.
# These three are read off timings of the GEMM tasks, and are not fitted.
_SCATTERED_LATENCY = 1.5  # With multicast, a stage of copied rows waits for the slowest of them in both CTAs.
_GATED_STORES, _STAGED_STORES = 1.35, 0.65  # These are relative to storing plain results.
_LEAST_STAGED_TILE_M = 128
_LEAST_VARIED_TILE_M = 96  # Narrower tiles wait for decoding, and not for the tensor cores.
_MOST_WIDTHS = 6  # Each adds a third of a second of compiling.
_WIDE_FP8_TILE_M = 192  # From here on, the two sets of accumulators take nearly all of a consumer's registers.
_LEAST_SPARE_FP8_REGISTERS = 48
_MOST_SPLIT_WAVES = 4  # With more tiles no cluster splits K to advantage, and costing them would slow `warm_up`.
_WGMMA_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
_WGMMA_BYTES = 32


@dataclass(frozen=True)
class Sm90Config(Config):
    path = KERNELS / "sm90/sm90_gemm.cu"

    weight: CppType
    operand: CppType
    out: CppType
    schedule: ScheduleKind
    gate_rows: int
    terms: int
    tile_m: int
    tile_n: int
    stages: int
    split_k: int
    cta_split_k: int
    multicast: int
    whole_tiles: bool
    copies_rows: bool
    stores_through_stage: bool
    least_width: int
    batch_chunks: int
    promoted_in_shared: int
    ctas_per_sm: int
    launch_registers: int
    producer_registers: int
    consumer_registers: int
    shared_bytes: int
    wgmma: CppFunction


class Sm90Params(NamedTuple):
    weight: PackedArgs | Parts
    output: OutputArgs
    routing: RoutingArgs | Parts
    token_factors: Pointer | None
    chunk_factors: Pointer | None
    x: Pointer | None
    x_row_bytes: int
    box_tokens: int
    works: int
    prefetch_k_tiles: int


@dataclass(frozen=True)
class Sm90Plan:
    arithmetic: Arithmetic
    k_tile_scales: int  # One K tile of a row has this many scale bytes.
    repacks: bool  # The producer repacks the weight on its way into the stages. Otherwise it copies it as it lies.
    tile_n: int
    cta_split_k: int  # Intra-CTA split-K: this many sets of consumer warpgroups take turns along K.
    tile_m: int
    split_k: int = 1
    multicast: int = 1  # This many CTAs of a cluster work on the same tokens, and load them once.
    ctas_per_sm: int = 1
    stages: int = 0

    @property
    def warpgroups_n(self) -> int:
        return self.tile_n // WGMMA_ROWS

    @property
    def consumers(self) -> int:
        return self.cta_split_k * self.warpgroups_n

    @property
    def threads(self) -> int:
        return (self.consumers + 1) * WARPGROUP_SIZE

    @property
    def k_parts(self) -> int:
        """Each output is the sum of this many partial accumulators. With only one, the CTAs are persistent."""
        return self.split_k * self.cta_split_k

    @property
    def launch_registers(self) -> int:
        return _granted(REGISTERS_PER_SM // (self.ctas_per_sm * self.threads))

    @property
    def _is_wide_fp8(self) -> bool:
        return self.arithmetic == FP8 and self.tile_m >= _WIDE_FP8_TILE_M

    @property
    def producer_registers(self) -> int:
        return 56 if self.repacks else 24 if self._is_wide_fp8 else 40

    @property
    def consumer_registers(self) -> int:
        return _granted((self.launch_registers * (self.consumers + 1) - self.producer_registers) // self.consumers)

    @property
    def promoted_in_shared(self) -> int:
        """This many of each thread's promoted accumulators, which only FP8 has, do not fit in its registers."""
        missing = self.tile_m + _LEAST_SPARE_FP8_REGISTERS - self.consumer_registers
        return max(missing, 0) if self._is_wide_fp8 and self.consumers <= 2 and self.ctas_per_sm == 1 else 0

    @property
    def spare_registers(self) -> int:
        """A consumer has this many besides its accumulators."""
        accumulators = self.tile_m - self.promoted_in_shared if self.arithmetic == FP8 else self.tile_m // 2
        return self.consumer_registers - accumulators

    @property
    def batch_chunks(self) -> int:
        """This many chunks are decoded at once. Two are faster where their fragments fit."""
        return 2 if self.spare_registers >= (56 if self.arithmetic == FP8 else 80) and self.tile_m <= 192 else 1

    @property
    def stage_bytes(self) -> int:
        activations = self.arithmetic.terms * self.tile_m * TILE_K * self.arithmetic.dtype.itemsize
        return activations + self.tile_n * (TILE_K // 2 + self.k_tile_scales)

    @property
    def shared_bytes(self) -> int:
        """The size of the kernel's `Shared`."""
        threads = self.warpgroups_n * WARPGROUP_SIZE
        inbox = self.cta_split_k * split_k_bytes(threads, self.tile_m // MMA_TOKENS, 4, self.k_parts)
        promoted = max(self.promoted_in_shared * threads, 4) * torch.float32.itemsize
        factors = (2 * self.consumers * self.tile_m if self.arithmetic == FP8 else 2) * torch.float32.itemsize
        barriers = (3 * self.stages + self.cta_split_k + 1) * BARRIER_BYTES
        return max(self.stages * self.stage_bytes, inbox) + promoted + factors + barriers

    def copies_rows(self, problem: LinearProblem) -> bool:
        """Whether the producer is that of kernels/sm90/producer_copies.cuh."""
        return not self.repacks and not is_repacked(problem.weight)

    def stores_through_stage(self, problem: LinearProblem) -> bool:
        """Whether gated results leave as vectors, as kernels/sm90/results.cuh describes."""
        if not isinstance(problem.gate, (SwiGLU, GeGLU)) or self.k_parts > 1 or self.arithmetic == FP8:
            return False
        are_vectors = problem.out.dtype.itemsize == 2 and has_vectors(problem.out) and problem.n % MMA_ROWS == 0
        return are_vectors and self.tile_m >= _LEAST_STAGED_TILE_M

    def widths(self, grouping: Grouping) -> range:
        """The kernel has a main loop for each of these numbers of tokens, since experts seldom fill their tiles."""
        overlaps = self.consumers > 2 or (self.consumers == 2 and self.batch_chunks > 1)  # Those loops need that.
        is_plain = self.k_parts == 1 and self.arithmetic != FP8 and not self.repacks
        varies = grouping.sources and is_plain and overlaps and self.tile_m >= _LEAST_VARIED_TILE_M
        return range(self.tile_m, 0, -MMA_TOKENS)[: _MOST_WIDTHS if varies else 1]

    def for_experts(self, problem: LinearProblem, alternates: bool) -> Sm90Plan | None:
        """This plan, unless its producer would spill, with misaligned bytes to assemble and twice the pointers."""
        return None if alternates and self.warpgroups_n > 1 and not problem.weight.aligned else self

    def convert_x(self, problem: LinearProblem, grouping: Grouping = DENSE) -> ConvertX | None:
        if grouping.needs_x_sorted(problem) or not tma_can_read_x(problem):
            return ConvertX(problem, self.arithmetic, not is_repacked(problem.weight), grouping)
        return None

    def cost(self, problem: LinearProblem, chip: Chip) -> float:
        tiles_n = ceil_div(problem.n, self.tile_n * self.multicast) * self.multicast
        ctas = problem.batch * tiles_n * ceil_div(problem.m, self.tile_m) * self.split_k
        waves, resident = costs.residency(ctas, self.split_k * self.multicast, self.ctas_per_sm, chip)
        k_tiles = ceil_div(ceil_div(problem.k, TILE_K), self.split_k)
        turns = ceil_div(k_tiles, self.cta_split_k)

        tensor = Fitted.token_k_tile * self.tile_m * self.arithmetic.terms * self.arithmetic.dtype.itemsize / 2
        decoding = costs.decoding(problem, self.arithmetic)
        warpgroup_k_tile = max(
            tensor * (1 + Fitted.promoting if self.arithmetic == FP8 else 1),
            Fitted.decode_k_tile * decoding + Fitted.tensor_interference * tensor,
        )

        fill_latency = Fitted.fill_latency * (
            _SCATTERED_LATENCY if self.copies_rows(problem) and self.multicast > 1 else 1
        )

        def wave(ctas_in_wave: float) -> float:
            main_loop = costs.slowest(
                Fitted.sharpness,
                resident * k_tiles * self.warpgroups_n * warpgroup_k_tile,
                turns * (Fitted.lone_decode_k_tile * decoding + Fitted.lone_tensor_share * tensor),
                resident * k_tiles * self.stage_bytes / Fitted.sm_bytes_per_us,
                ctas_in_wave * k_tiles * self.stage_bytes / self.multicast / Fitted.l2_bytes_per_us,
                k_tiles * self.warpgroups_n * Fitted.repack_k_tile if self.repacks else 0,
                k_tiles * fill_latency / (self.stages - self.cta_split_k),
                costs.reading(problem) * ctas_in_wave / ctas,
            )
            if self.ctas_per_sm > resident and self.split_k == 1:
                main_loop *= 1 + Fitted.crowding
            return main_loop + self._cost_around_main_loop(problem, turns, resident)

        time = Fitted.fixed + (Fitted.multicast if self.multicast > 1 else 0)
        if self.split_k > 1 and self.ctas_per_sm == resident and tma_can_read_x(problem):
            time += Fitted.cluster_start
        if self.split_k > 2:
            time += Fitted.wide_cluster
        if waves == 1:
            return time + wave(ctas)
        # The last wave leaves memory idle, so its CTAs cannot make up for the earlier ones.
        full_wave = min(chip.sms * resident, ctas / (waves - 1))
        last_wave = max(ctas - (waves - 1) * full_wave, 1)
        restarts = (waves - 1) * Fitted.restart if self.k_parts > 1 else 0
        all_waves = (waves - 1) * wave(full_wave) + wave(last_wave)
        return time + restarts + all_waves * (1 - Fitted.power_saving * (self.multicast - 1))

    def _cost_around_main_loop(self, problem: LinearProblem, turns: int, resident: int) -> float:
        stores = _STAGED_STORES if self.stores_through_stage(problem) else _GATED_STORES if problem.gate else 1
        time = Fitted.tile + stores * Fitted.store_token * self.tile_m * self.warpgroups_n / self.split_k
        if self.split_k > 1:
            time += Fitted.exchange + Fitted.exchange_token * self.tile_m * self.consumers * resident
            time += Fitted.crowded_exchange * self.split_k * resident
        if self.cta_split_k > 1:
            time += (Fitted.cta_split + Fitted.cta_split_token * self.tile_m) * self.cta_split_k
        if self.repacks and self.arithmetic == FP8:
            time += Fitted.scan + Fitted.scan_k_tile * turns
        return time

    def launch(self, problem: LinearProblem, chip: Chip, grouping: Grouping = DENSE) -> Launch:
        convert, cluster_rows = self.convert_x(problem, grouping), self.tile_n * self.multicast
        weight_type, weight = weight_operand(problem, grouping)
        widths = self.widths(grouping)
        config = Sm90Config(
            weight=weight_type,
            operand=FLOAT_TYPES[self.arithmetic.dtype],
            out=output_type(problem),
            schedule=grouping.schedule,
            gate_rows=gate_rows(problem),
            terms=self.arithmetic.terms,
            tile_m=self.tile_m,
            tile_n=self.tile_n,
            stages=self.stages,
            split_k=self.split_k,
            cta_split_k=self.cta_split_k,
            multicast=self.multicast,
            whole_tiles=problem.n % cluster_rows == 0,
            copies_rows=self.copies_rows(problem),
            stores_through_stage=self.stores_through_stage(problem),
            least_width=widths[-1],
            batch_chunks=self.batch_chunks,
            promoted_in_shared=self.promoted_in_shared,
            ctas_per_sm=self.ctas_per_sm,
            launch_registers=self.launch_registers,
            producer_registers=self.producer_registers,
            consumer_registers=self.consumer_registers,
            shared_bytes=self.shared_bytes,
            wgmma=CppFunction("\n".join(wgmma_function(self.arithmetic.dtype, width) for width in widths)),
        )
        works = grouping.tiles_along_m(problem, self.tile_m) * ceil_div(problem.n, cluster_rows) * self.split_k
        slots = chip.sms * self.ctas_per_sm // self.multicast
        ctas = works if self.k_parts > 1 else min(works, slots) * self.multicast
        box, indexes_x = self._box(problem, convert, grouping), grouping.schedule == ScheduleKind.INDEXED
        every_weight = replace(problem, batch=len(grouping.groups) or problem.batch)
        params = Sm90Params(
            weight=weight,
            output=output_args(problem, grouping.pointers, convert.found_scale if convert else None),
            routing=grouping.routing,
            token_factors=convert.token_factors if convert else None,
            chunk_factors=convert.chunk_factors if convert else None,
            x=box.data if indexes_x else None,
            x_row_bytes=box.strides[1] * box.element_bytes if indexes_x else 0,
            box_tokens=box.lines,
            works=works,
            prefetch_k_tiles=prefetch_k_tiles(every_weight, self.tile_n, self.split_k, ctas),
        )
        registers = self.launch_registers if self.consumer_registers > self.launch_registers else 0
        cluster = self.split_k * self.multicast
        return Launch(config, params, ctas, self.threads, self.shared_bytes, cluster, registers=registers, box=box)

    def _box(self, problem: LinearProblem, convert: ConvertX | None, grouping: Grouping) -> Box:
        x, m = convert.converted if convert else problem.x, problem.m
        assert isinstance(x, Dense)
        columns = convert.chunks * CHUNK_SIZE if convert else problem.k
        row = max(x.strides[1], columns)  # An axis of size 1 may come with any stride.
        matrices = problem.batch * self.arithmetic.terms
        strides = (x.strides[0] if matrices > 1 else m * row, row)
        # TMA is slow to fill in absent tokens, so a dense GEMM's tiles share the tokens evenly and copy only those.
        lines = ceil_div(m, ceil_div(m, self.tile_m)) if grouping.is_dense else min(m, self.tile_m)
        data = grouping.pointers.scratch if convert else grouping.pointers.x
        return Box(data, x.dtype.itemsize, (matrices, m, columns), strides, lines)


def _granted(registers: int) -> int:
    return min(registers // 8 * 8, MOST_REGISTERS)


def wgmma_function(dtype: torch.dtype, width: int) -> str:
    """Inline assembly takes no list of operands of variable length, so the instruction is written out here."""
    count = width // 2
    accumulators, weights = (", ".join(f"%{i}" for i in numbers) for numbers in (range(count), range(count, count + 4)))
    shape, name = f"m64n{width}k{_WGMMA_BYTES // dtype.itemsize}", _WGMMA_TYPES[dtype]
    modifiers = "1, 1" if dtype.itemsize == 1 else "1, 1, 0"  # Negate neither side, and do not transpose.
    outputs = ", ".join(f'"+f"(acc[{i}])' for i in range(count))
    return f"""\
DEVICE static void wgmma(float (&acc)[{count}], const u32 (&weights)[4], u64 lines, bool accumulate) {{
  asm volatile(
      "{{ .reg .pred accumulate; setp.ne.u32 accumulate, %{count + 5}, 0; "
      "wgmma.mma_async.sync.aligned.{shape}.f32.{name}.{name} "
      "{{{accumulators}}}, {{{weights}}}, %{count + 4}, accumulate, {modifiers}; }}"
      : {outputs}
      : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(lines), "r"(u32(accumulate)));
}}"""


def tma_can_read_x(problem: LinearProblem) -> bool:
    """Whether the kernel can take x as the caller has it."""
    x = problem.x
    if not isinstance(x, Dense) or problem.activations or exact_arithmetic(problem).terms > 1:
        return False
    batch, row, _ = x.strides
    nested = (problem.m == 1 or row >= problem.k) and (problem.batch == 1 or batch >= max(problem.m * row, problem.k))
    return is_repacked(problem.weight) and has_vectors(x) and nested


def candidates(problem: LinearProblem, chip: Chip) -> Iterator[Sm90Plan]:
    repacks = not is_repacked(problem.weight)
    may_pay = problem.m > MMA_TOKENS or (problem.m > 1 and tma_can_read_x(problem))
    if may_pay and chip.has_wgmma:
        is_whole = problem.n % WGMMA_ROWS == 0 and problem.k % TILE_K == 0
        if is_whole and has_copyable_rows(problem.weight):
            plans = _plans(problem, chip, exact_arithmetic(problem), repacks=False)
            yield from (plan for plan in plans if plan.tile_n <= _MOST_COPIED_TILE_N)
        else:
            yield from _plans(problem, chip, exact_arithmetic(problem), repacks)
        if _allows_fp8(problem):
            yield from _plans(problem, chip, FP8, repacks)


def _allows_fp8(problem: LinearProblem) -> bool:
    x, weight = problem.x, problem.weight
    fits_e4m3 = problem.activations in ("fp8", "mxfp4") or (isinstance(x, Packed) and x.format == MXFP4)
    # An unprepared weight's rows are checked on the device.
    may_fit = weight.format == MXFP4 and (not is_repacked(weight) or weight.scale_layout == TILED_TIGHT_SCALES)
    precise_enough = problem.out.dtype == torch.bfloat16 or problem.activations == "fp8"
    return fits_e4m3 and may_fit and precise_enough


def _plans(problem: LinearProblem, chip: Chip, arithmetic: Arithmetic, repacks: bool) -> Iterator[Sm90Plan]:
    k_tiles = ceil_div(problem.k, TILE_K)
    menu = FP8_TILE_MS if arithmetic == FP8 else TILE_MS
    widest = next((tile_m for tile_m in menu if tile_m >= problem.m), menu[-1])
    scales = TILE_K // problem.weight.format.block
    for tile_m in menu:
        if widest // 8 <= tile_m <= widest:
            plans = _plans_of_width(tile_m, k_tiles, scales, repacks, arithmetic, chip)
            rows = problem.batch * ceil_div(problem.m, tile_m) * problem.n
            yield from (
                plan for plan in plans if plan.split_k == 1 or rows < _MOST_SPLIT_WAVES * chip.sms * plan.tile_n
            )


@functools.lru_cache(1024)
def _plans_of_width(
    tile_m: int, k_tiles: int, scales: int, repacks: bool, arithmetic: Arithmetic, chip: Chip
) -> tuple[Sm90Plan, ...]:
    """Fitting the stages is most of planning's time, and is the same for every M and N."""
    plans = []
    options = itertools.product(_TILE_NS_AND_CTA_SPLITS, _SPLITS_AND_MULTICASTS, (1, 2))
    for (tile_n, cta_split_k), (split_k, multicast), ctas_per_sm in options:
        if split_k * cta_split_k > k_tiles or (repacks and tile_n > _MOST_REPACKED_TILE_N):
            continue
        if multicast > 1 and (cta_split_k > 1 or tile_m < _LEAST_MULTICAST_TILE_M):
            continue
        plan = Sm90Plan(arithmetic, scales, repacks, tile_n, cta_split_k, tile_m, split_k, multicast, ctas_per_sm)
        if _has_registers(plan) and (pipelined := _with_most_stages(plan, k_tiles, chip)):
            plans.append(pipelined)
    return tuple(plans)


def _has_registers(plan: Sm90Plan) -> bool:
    """With fewer registers to spare, ptxas spills or serialises the wgmmas."""
    if plan.arithmetic != FP8:
        return plan.spare_registers >= 64
    least = _LEAST_SPARE_FP8_REGISTERS + (8 if plan.consumer_registers < 224 else 0)
    return plan.spare_registers >= least and not (plan.promoted_in_shared and plan.cta_split_k > 1)


def _with_most_stages(plan: Sm90Plan, k_tiles: int, chip: Chip) -> Sm90Plan | None:
    least, most = max(3, 2 * plan.cta_split_k), _MOST_STAGES
    if plan.k_parts > 1:
        # The CTA computes one tile, and has no use for more stages than K tiles.
        most = min(most, max(ceil_div(k_tiles, plan.k_parts) * plan.cta_split_k, least))
    room = chip.shared_bytes_for_one_of(plan.ctas_per_sm)
    plans = (replace(plan, stages=stages) for stages in range(most, least - 1, -plan.cta_split_k))
    return next((each for each in plans if each.shared_bytes <= room), None)
