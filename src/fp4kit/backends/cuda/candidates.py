"""Every plan that is valid for a problem and fits the chip."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch

from fp4kit.backends.cuda.chip import MOST_REGISTERS, RESERVED_SHARED_BYTES, Chip
from fp4kit.backends.cuda.device_types import has_vectors, is_tiled
from fp4kit.backends.cuda.launch import CHUNK_SIZE, PANEL_ROWS, STEP_SIZE, TOKEN_GROUP, WARP_SIZE
from fp4kit.backends.cuda.plans import (
    FP8,
    LEAST_SPARE_FP8_REGISTERS,
    Arithmetic,
    GemmPlan,
    GemvPlan,
    Plan,
    SkinnyPlan,
    exact_arithmetic,
)
from fp4kit.backends.cuda.products import copy_engine_can_read
from fp4kit.backends.interface import Dense, LinearProblem, Packed
from fp4kit.formats.layouts import TILED_TIGHT_SCALES, ceil_div
from fp4kit.formats.spec import MXFP4

ONE_LAUNCH_TOKENS = 16  # Up to here, rounding to MXFP4 happens inside the product unless that is much slower.
_MOST_SKINNY_TOKENS = 64
_GEMM_TOKENS = (*range(16, 161, 16), 192, 256)
_FP8_TOKENS = (*range(16, 209, 16), 216)  # Wider ones, with more totals in shared memory, are slower.
TILE_TOKENS = (TOKEN_GROUP, *sorted({*_GEMM_TOKENS, *_FP8_TOKENS}))
_MOST_STAGES = 12
_TEAMINGS = ((1, 1), (1, 2), (1, 4), (2, 1), (2, 2), (3, 1), (4, 1))  # Panels and teams.
_CLUSTERS = ((1, 1), (2, 1), (3, 1), (4, 1), (6, 1), (1, 2))  # Blocks that split K, and blocks that share tokens.
_LEAST_SHARED_TOKENS = 128  # Below this, keeping two blocks in step costs more than it saves.
_MOST_GATHERED_PANELS = 2  # The producer has no registers for more.


def candidates(problem: LinearProblem, chip: Chip) -> Iterator[Plan]:
    if _is_gemv(problem):
        yield from _gemv_plans(problem)
        return
    if problem.m <= _MOST_SKINNY_TOKENS or not chip.has_wgmma:
        yield from _skinny_plans(problem, chip)
    may_pay = problem.m > TOKEN_GROUP or (problem.m > 1 and copy_engine_can_read(problem))
    if may_pay and chip.has_wgmma:
        for arithmetic in _arithmetics(problem):
            yield from _gemm_plans(problem, chip, arithmetic)


def expert_plans(
    problem: LinearProblem, tile_tokens: int, chip: Chip, alternates: bool = False
) -> Iterator[SkinnyPlan | GemmPlan]:
    """For one of the experts' products. `alternates` says that it takes its rows from a gate half and an up half."""
    for plan in candidates(replace(problem, batch=1, m=tile_tokens), chip):
        if isinstance(plan, SkinnyPlan) and plan.tokens == tile_tokens:
            plan = replace(plan, registers=plan.registers + 8 * (1 + alternates * plan.tiles // 2))
            if plan.registers <= MOST_REGISTERS and plan.blocks_per_sm:
                yield plan
        elif isinstance(plan, GemmPlan) and plan.tokens == tile_tokens > TOKEN_GROUP:
            # The producer would spill, with bytes to assemble and twice the pointers.
            spills = alternates and plan.panels > 1 and not problem.weight.aligned
            if not spills:
                yield plan


def _is_gemv(problem: LinearProblem) -> bool:
    x, weight = problem.x, problem.weight
    return (
        problem.m == 1 and isinstance(x, Packed) and x.format == weight.format and not any(map(is_tiled, (x, weight)))
    )


def _gemv_plans(problem: LinearProblem) -> Iterator[GemvPlan]:
    chunks = ceil_div(problem.k, CHUNK_SIZE)
    for lanes in (8, 16, *range(WARP_SIZE, 8 * WARP_SIZE + 1, WARP_SIZE)):
        if lanes == 8 or lanes < chunks + min(lanes // 2, WARP_SIZE):
            for team_rows in (4, 8):
                yield GemvPlan(lanes, max(128 // lanes, 1), team_rows)


def _skinny_registers(problem: LinearProblem, tiles: int, groups: int, depth: int, staged: bool) -> int:
    """An upper estimate, checked against the compiler by the build tests."""
    x = problem.x
    x_words, converting = 16, 0
    if not staged:
        x_words = 5 if isinstance(x, Packed) else 8 * x.dtype.itemsize
        if isinstance(x, Packed) or problem.activations or exact_arithmetic(problem).terms > 1:
            converting = 16 * groups * exact_arithmetic(problem).terms
        if isinstance(x, Dense) and (not has_vectors(x) or (problem.activations and x.dtype != torch.bfloat16)):
            converting += 32 * groups
    in_flight = depth * (10 * tiles + x_words * groups)
    if depth > 1 and groups > 2 and problem.k % STEP_SIZE:  # Guarded loads need their zeros beside the old values.
        in_flight += x_words * groups
    weight = problem.weight
    ragged = not is_tiled(weight) and (problem.n % PANEL_ROWS or problem.k % STEP_SIZE)
    holds_addresses = ragged or weight.scale_layout.key == "nvidia" or not weight.aligned
    for_each_tile = 4 * groups + (8 if tiles == 4 else 2) + (10 if holds_addresses else 0)
    return ceil_div(36 + in_flight + converting + tiles * for_each_tile, 8) * 8


def _skinny_plans(problem: LinearProblem, chip: Chip) -> Iterator[SkinnyPlan]:
    steps = ceil_div(problem.k, STEP_SIZE)
    # These two roundings need a whole token's largest value, or divide, which every block would repeat.
    must_stage = problem.activations in ("fp8", "nvfp4")
    may_stage = must_stage or (not chip.has_wgmma and problem.m > ONE_LAUNCH_TOKENS and problem.activations is not None)
    all_groups = [groups for groups in (1, 2, 4) if groups == 1 or problem.m > groups // 2 * TOKEN_GROUP]
    splits = (1, 2, 3) if chip.has_clusters else (1,)
    options = ({must_stage, may_stage}, (1, 2, 4), all_groups, (1, 2, 4, 6, 8, 12, 16), splits, (1, 2))
    for staged, tiles, groups, warps, split, depth in itertools.product(*options):
        turns = ceil_div(ceil_div(steps, split), warps)
        if split > steps or depth > turns or (warps > 1 and warps >= 2 * ceil_div(steps, split)):
            continue
        # A second warp costs less than a second block. And a thread can exchange only so many sums from registers.
        if split > 1 and (warps == 1 or tiles * groups > 2 * warps):
            continue
        registers = _skinny_registers(problem, tiles, groups, depth, staged)
        plan = SkinnyPlan(tiles, groups, warps, split, depth, registers, staged)
        if registers <= MOST_REGISTERS and plan.blocks_per_sm and plan.shared_bytes <= _shared_room(chip, 1):
            yield plan


def _arithmetics(problem: LinearProblem) -> Iterator[Arithmetic]:
    yield exact_arithmetic(problem)
    x, weight = problem.x, problem.weight
    fits_e4m3 = problem.activations in ("fp8", "mxfp4") or (isinstance(x, Packed) and x.format == MXFP4)
    # An unprepared weight's rows are checked on the device.
    may_fit = weight.format == MXFP4 and (not is_tiled(weight) or weight.scale_layout == TILED_TIGHT_SCALES)
    precise_enough = problem.out.dtype == torch.bfloat16 or problem.activations == "fp8"
    if fits_e4m3 and may_fit and precise_enough:
        yield FP8


def _gemm_plans(problem: LinearProblem, chip: Chip, arithmetic: Arithmetic) -> Iterator[GemmPlan]:
    steps, gathers = ceil_div(problem.k, STEP_SIZE), not is_tiled(problem.weight)
    menu = _FP8_TOKENS if arithmetic == FP8 else _GEMM_TOKENS
    widest = next((tokens for tokens in menu if tokens >= problem.m), menu[-1])
    widths = [tokens for tokens in menu if widest // 8 <= tokens <= widest]
    step_scales = STEP_SIZE // problem.weight.format.block
    for tokens, (panels, teams), (split, sharing), blocks in itertools.product(widths, _TEAMINGS, _CLUSTERS, (1, 2)):
        if split * teams > steps or (gathers and panels > _MOST_GATHERED_PANELS):
            continue
        if sharing > 1 and (teams > 1 or tokens < _LEAST_SHARED_TOKENS):
            continue
        plan = GemmPlan(arithmetic, step_scales, gathers, panels, teams, tokens, split, sharing, blocks)
        if _has_registers(plan) and (ring := _with_deepest_ring(plan, steps, chip)):
            yield ring


def _has_registers(plan: GemmPlan) -> bool:
    """With fewer to spare, ptxas spills or serialises the wgmmas."""
    if plan.arithmetic != FP8:
        return plan.spare_registers >= 64
    least = LEAST_SPARE_FP8_REGISTERS + (8 if plan.consumer_registers < 224 else 0)
    return plan.spare_registers >= least and not (plan.shared_totals and plan.teams > 1)


def _with_deepest_ring(plan: GemmPlan, steps: int, chip: Chip) -> GemmPlan | None:
    least, most = max(3, 2 * plan.teams), _MOST_STAGES
    if plan.split * plan.teams > 1:
        # The block does one piece of work, and has no use for more stages than steps.
        most = min(most, max(ceil_div(steps, plan.split * plan.teams) * plan.teams, least))
    rings = (replace(plan, stages=stages) for stages in range(most, least - 1, -plan.teams))
    return next((ring for ring in rings if ring.shared_bytes <= _shared_room(chip, plan.blocks_per_sm)), None)


def _shared_room(chip: Chip, blocks_per_sm: int) -> int:
    return chip.shared_bytes // blocks_per_sm - RESERVED_SHARED_BYTES
