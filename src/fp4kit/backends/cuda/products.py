"""The launches that carry out a plan. Pure functions, so that every kernel can be built without a GPU."""

from __future__ import annotations

import torch

from fp4kit.backends.cuda.chip import Chip
from fp4kit.backends.cuda.compiler import Source
from fp4kit.backends.cuda.device_types import (
    FLOAT_TYPES,
    has_vectors,
    is_tiled,
    operand_fields,
    operand_type,
    output_fields,
    output_type,
)
from fp4kit.backends.cuda.grouping import DENSE, Grouping, Schedule
from fp4kit.backends.cuda.launch import CHUNK_SIZE, PANEL_ROWS, POINTER, STEP_SIZE, Box, Fields, Launch
from fp4kit.backends.cuda.plans import GemmPlan, GemvPlan, Plan, SkinnyPlan, exact_arithmetic
from fp4kit.backends.cuda.staging import Staging, given_scale_strides, rounding
from fp4kit.backends.interface import Dense, LinearProblem
from fp4kit.formats.layouts import ceil_div, round_up

_WGMMA_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float8_e4m3fn: "e4m3"}
_WGMMA_BYTES = 32
# What memory delivers between two kernels. More is evicted, or delays the kernel that is still running.
PREFETCH_BYTES = 3 << 20


def copy_engine_can_read(problem: LinearProblem) -> bool:
    """Whether the GEMM can take x as the caller has it."""
    x = problem.x
    if not isinstance(x, Dense) or problem.activations or exact_arithmetic(problem).terms > 1:
        return False
    batch, row, _ = x.strides
    nested = (problem.m == 1 or row >= problem.k) and (problem.batch == 1 or batch >= max(problem.m * row, problem.k))
    return is_tiled(problem.weight) and has_vectors(x) and nested


def staging_for(problem: LinearProblem, plan: Plan, grouping: Grouping = DENSE) -> Staging | None:
    if isinstance(plan, SkinnyPlan) and plan.staged:
        return Staging(problem, exact_arithmetic(problem), False, grouping)
    if isinstance(plan, GemmPlan) and (grouping.stages_to_gather or not copy_engine_can_read(problem)):
        return Staging(problem, plan.arithmetic, not is_tiled(problem.weight), grouping)
    return None


def product_launch(problem: LinearProblem, plan: Plan, chip: Chip, grouping: Grouping = DENSE) -> Launch:
    """Takes the weight's two pointers, the four of `output_fields`, any of the routing, and then the activations'."""
    staging = staging_for(problem, plan, grouping)
    token_scale = given_scale_strides(problem)
    if staging and staging.finds_token_scales:
        token_scale = (problem.m if problem.batch > 1 else 0, 1, 0)
    fields = (*operand_fields(problem.weight), *output_fields(problem, token_scale))
    if isinstance(plan, GemvPlan):
        return _gemv(problem, plan, fields)
    if isinstance(plan, SkinnyPlan):
        return _skinny(problem, plan, (*fields, *grouping.routing), staging, grouping, chip)
    return _gemm(problem, plan, (*fields, *grouping.routing), staging, grouping, chip)


def product_launches(problem: LinearProblem, plan: Plan, chip: Chip, grouping: Grouping = DENSE) -> list[Launch]:
    """In the order in which they run."""
    staging = staging_for(problem, plan, grouping)
    return [*([staging.launch()] if staging else []), product_launch(problem, plan, chip, grouping)]


def _token_tiles(problem: LinearProblem, plan: SkinnyPlan | GemmPlan, grouping: Grouping) -> int:
    return grouping.token_tiles or problem.batch * ceil_div(problem.m, plan.tokens)


def _prefetch_steps(problem: LinearProblem, rows: int, split: int, resident_blocks: int) -> int:
    """How much of its K each block fetches into L2 before it starts."""
    rows_in_flight = min(problem.batch * problem.n * split, resident_blocks * rows)
    return min(PREFETCH_BYTES // (rows_in_flight * STEP_SIZE // 2), ceil_div(problem.k, STEP_SIZE))


def _gemv(problem: LinearProblem, plan: GemvPlan, fields: Fields) -> Launch:
    source = Source.of(
        "gemv",
        weight_operand=operand_type(problem.weight, problem.k),
        x_operand=operand_type(problem.x, problem.k),
        output=output_type(problem),
        lanes=plan.lanes,
        teams=plan.teams,
        team_rows=plan.team_rows,
        blocks_per_sm=plan.blocks_per_sm,
        whole_blocks=problem.n % plan.rows == 0,
    )
    prefetching_blocks = PREFETCH_BYTES // (plan.rows * plan.lanes * CHUNK_SIZE // 2)
    fields = (*fields, *operand_fields(problem.x), prefetching_blocks)
    return Launch(source, fields, problem.batch * ceil_div(problem.n, plan.rows), plan.threads)


def _skinny(
    problem: LinearProblem, plan: SkinnyPlan, fields: Fields, staging: Staging | None, grouping: Grouping, chip: Chip
) -> Launch:
    arithmetic = exact_arithmetic(problem)
    x = staging.activations if staging else problem.x
    gate_rows = grouping.gate_rows(problem.n)
    stored_rows = round_up(problem.n, PANEL_ROWS) if is_tiled(problem.weight) and not gate_rows else problem.n
    source = Source.of(
        "skinny",
        weight_operand=operand_type(problem.weight, problem.k),
        x_operand=operand_type(x, problem.k),
        operand_type=FLOAT_TYPES[arithmetic.dtype],
        output=output_type(problem, grouping.gate),
        schedule=grouping.schedule.value,
        gate_rows=gate_rows,
        rounding="Rounding::None" if staging else rounding(problem),
        terms=arithmetic.terms,
        tiles=plan.tiles,
        groups=plan.groups,
        warps=plan.warps,
        split=plan.split,
        depth=plan.depth,
        whole_blocks=stored_rows % plan.rows == 0,
        blocks_per_sm=min(plan.blocks_per_sm, chip.most_blocks_per_sm),
        shared_bytes=plan.shared_bytes,
    )
    blocks = _token_tiles(problem, plan, grouping) * ceil_div(problem.n, plan.rows) * plan.split
    prefetch = _prefetch_steps(problem, plan.rows, plan.split, blocks)
    return Launch(source, (*fields, *operand_fields(x), prefetch), blocks, plan.threads, plan.shared_bytes, plan.split)


def _wgmma_instruction(plan: GemmPlan) -> str:
    dtype, count = plan.arithmetic.dtype, plan.tokens // 2
    sums, weights = (", ".join(f"%{i}" for i in numbers) for numbers in (range(count), range(count, count + 4)))
    shape, name = f"m64n{plan.tokens}k{_WGMMA_BYTES // dtype.itemsize}", _WGMMA_TYPES[dtype]
    modifiers = "1, 1" if dtype.itemsize == 1 else "1, 1, 0"  # Negate neither side, and do not transpose.
    return (
        f'"{{ .reg .pred accumulate; setp.ne.u32 accumulate, %{count + 5}, 0; '
        f"wgmma.mma_async.sync.aligned.{shape}.f32.{name}.{name} "
        f'{{{sums}}}, {{{weights}}}, %{count + 4}, accumulate, {modifiers}; }}"'
    )


def _box_tokens(m: int, plan: GemmPlan) -> int:
    """The copy engine is slow to fill in absent tokens, so the tiles share the tokens evenly and copy only those."""
    return ceil_div(m, ceil_div(m, plan.tokens))


def _activation_box(problem: LinearProblem, plan: GemmPlan, staging: Staging | None, grouping: Grouping) -> Box:
    x = staging.activations if staging else problem.x
    assert isinstance(x, Dense)
    columns = staging.chunks * CHUNK_SIZE if staging else problem.k
    row = max(x.strides[1], columns)  # An axis of size 1 may come with any stride.
    matrices = problem.batch * plan.arithmetic.terms
    strides = (x.strides[0] if matrices > 1 else problem.m * row, row)
    lines = _box_tokens(problem.m, plan) if grouping == DENSE else min(problem.m, plan.tokens)
    return Box(x.dtype.itemsize, (matrices, problem.m, columns), strides, lines)


def _gemm(
    problem: LinearProblem, plan: GemmPlan, fields: Fields, staging: Staging | None, grouping: Grouping, chip: Chip
) -> Launch:
    source = Source.of(
        "gemm",
        weight_operand=operand_type(problem.weight, problem.k),
        operand_type=FLOAT_TYPES[plan.arithmetic.dtype],
        output=output_type(problem, grouping.gate),
        schedule=grouping.schedule.value,
        gate_rows=grouping.gate_rows(problem.n),
        terms=plan.arithmetic.terms,
        teams=plan.teams,
        panels=plan.panels,
        tokens=plan.tokens,
        shared_totals=plan.shared_totals,
        stages=plan.stages,
        split=plan.split,
        sharing=plan.sharing,
        whole_blocks=problem.n % (plan.rows * plan.sharing) == 0,
        batch_chunks=plan.batch_chunks,
        blocks_per_sm=plan.blocks_per_sm,
        launch_registers=plan.launch_registers,
        producer_registers=plan.producer_registers,
        consumer_registers=plan.consumer_registers,
        shared_bytes=plan.shared_bytes,
        wgmma_instruction=_wgmma_instruction(plan),
        wgmma_sums=", ".join(f'"+f"(sums[{i}])' for i in range(plan.tokens // 2)),
    )
    works = _token_tiles(problem, plan, grouping) * ceil_div(problem.n, plan.rows * plan.sharing) * plan.split
    slots = chip.sms * plan.blocks_per_sm // plan.sharing
    blocks = works if plan.split * plan.teams > 1 else min(works, slots) * plan.sharing
    box = _activation_box(problem, plan, staging, grouping)
    gathered_x = (POINTER, box.strides[1] * box.element_bytes) if grouping.schedule == Schedule.GATHERING else (0, 0)
    prefetch = _prefetch_steps(problem, plan.rows, plan.split, blocks)
    fields = (*fields, POINTER, POINTER, *gathered_x, box.lines, works, prefetch)
    registers = plan.launch_registers if plan.consumer_registers > plan.launch_registers else 0
    cluster = plan.split * plan.sharing
    return Launch(source, fields, blocks, plan.threads, plan.shared_bytes, cluster, registers=registers, box=box)
