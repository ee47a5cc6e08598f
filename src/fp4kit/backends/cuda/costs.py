"""Estimates of a plan's time in microseconds. Only their order matters.

Each is a fixed part plus the slowest of several resources. The rates were fitted to timings on an H100.
"""

from __future__ import annotations

import math

import torch

from fp4kit.backends.cuda.chip import RESERVED_SHARED_BYTES, Chip
from fp4kit.backends.cuda.device_types import is_tiled, scale_spread
from fp4kit.backends.cuda.launch import CHUNK_SIZE, STEP_SIZE, WARP_SIZE, ceil_div
from fp4kit.backends.cuda.plans import FP8, Arithmetic, GemmPlan, GemvPlan, Plan, SkinnyPlan, exact_arithmetic
from fp4kit.backends.cuda.products import staging_for
from fp4kit.backends.interface import LinearProblem, Packed
from fp4kit.formats.spec import NVFP4

R = dict(
    mem=3.2e6,
    stage0=1.2,
    stage1=2.5e6,
    nv=1.15,
    wide=1.25,
    f8=0.7,
    ghard=4.0,
    shard=2.5,
    g0=1.6,
    gten=0.00225,
    gdec=0.14,
    gmix=0.55,
    glat=0.22,
    glat2=0.5,
    gin=95e3,
    gl2=8e6,
    gepi=0.003,
    gtile=0.3,
    gx=0.3,
    gx1=0.006,
    gteam=0.1,
    ggat=0.1,
    ggat0=0.5,
    gcrowd=0.15,
    gpro=0.2,
    gring=0.6,
    s0=1.1,
    sdec=0.11,
    smma=0.025,
    sx=0.06,
    sq=0.1,
    slat=0.45,
    sone=1.8,
    sblock=0.3,
    sx0=0.3,
    sl1=0.004,
    sfin=0.03,
    sred=0.01,
    v0=1.0,
    vrow=0.03,
    vvec=0.06,
    vblock=0.08,
    vlat=0.8,
    vhard=4.0,
)


def cost(problem: LinearProblem, plan: Plan, chip: Chip) -> float:
    if isinstance(plan, GemvPlan):
        return _gemv(problem, plan, chip)
    product = _skinny(problem, plan, chip) if isinstance(plan, SkinnyPlan) else _gemm(problem, plan, chip)
    if staging := staging_for(problem, plan):
        return product + R["stage0"] + (2 * problem.batch * problem.m * problem.k + staging.scratch_bytes) / R["stage1"]
    return product


def _slowest(hardness: float, *times: float) -> float:
    """A maximum that also feels the others, since resources never overlap perfectly."""
    return float(sum(time**hardness for time in times) ** (1 / hardness))


def _reading(problem: LinearProblem) -> float:
    return problem.batch * problem.n * problem.k * (1 / 2 + 1 / problem.weight.format.block) / R["mem"]


def _decoding(problem: LinearProblem, arithmetic: Arithmetic) -> float:
    """Relative to prepared MXFP4 as bf16."""
    if arithmetic == FP8:
        return R["f8"]
    if problem.weight.format == NVFP4:
        return R["nv"]
    return 1.0 if math.isfinite(scale_spread(problem.weight)) else R["wide"]


def _residency(blocks: int, cluster: int, blocks_per_sm: int, chip: Chip) -> tuple[int, int]:
    """How many rounds the blocks take, and how many share the busiest SM in one."""
    # Clusters cannot straddle the chip's groups of SMs, so large ones leave some SMs unused.
    sms = chip.sms if cluster <= 2 else chip.sms * (10 if cluster <= 4 else 9) // 11
    slots = max(sms * blocks_per_sm // cluster, 1) * cluster
    return ceil_div(blocks, slots), ceil_div(min(blocks, slots), sms)


def _gemv(problem: LinearProblem, plan: GemvPlan, chip: Chip) -> float:
    blocks = problem.batch * ceil_div(problem.n, plan.rows)
    waves, _ = _residency(blocks, 1, plan.blocks_per_sm, chip)
    rounds = ceil_div(problem.k, CHUNK_SIZE * plan.lanes)
    warp = rounds * (plan.team_rows * R["vrow"] + R["vvec"]) + R["vblock"]
    issuing = ceil_div(blocks, chip.sms) * plan.threads / WARP_SIZE / 4 * warp
    return R["v0"] + _slowest(R["vhard"], _reading(problem), issuing, waves * (rounds * R["vlat"] + warp))


def _skinny(problem: LinearProblem, plan: SkinnyPlan, chip: Chip) -> float:
    arithmetic = exact_arithmetic(problem)
    blocks = problem.batch * ceil_div(problem.n, plan.rows) * ceil_div(problem.m, plan.tokens) * plan.split
    blocks_per_sm = min(plan.blocks_per_sm, chip.shared_bytes // (plan.shared_bytes + RESERVED_SHARED_BYTES))
    waves, resident = _residency(blocks, plan.split, blocks_per_sm, chip)
    blocks_on_sm = ceil_div(blocks, chip.sms) if plan.split <= 2 else waves * resident
    steps = ceil_div(ceil_div(problem.k, STEP_SIZE), plan.split)
    turns = ceil_div(steps, plan.warps)

    converts = not plan.staged and (problem.activations or isinstance(problem.x, Packed) or arithmetic.terms > 1)
    tile = R["sdec"] * _decoding(problem, arithmetic) + R["smma"] * plan.groups * arithmetic.terms
    turn = plan.tiles * tile + plan.groups * (R["sx"] + (R["sq"] if converts else 0))
    issuing = (blocks_on_sm * plan.warps + 3) // 4 * (turns * turn + R["sblock"])
    waiting = waves * (turns * turn * R["sone"] + ceil_div(turns, plan.depth) * R["slat"])
    activations = blocks_on_sm * steps * min(problem.m, plan.tokens) * R["sl1"]
    finishing = R["sfin"] * plan.tiles * plan.groups + R["sred"] * plan.warps + (R["sx0"] if plan.split > 1 else 0)
    return R["s0"] + finishing + _slowest(R["shard"], _reading(problem), issuing, waiting, activations)


def _gemm(problem: LinearProblem, plan: GemmPlan, chip: Chip) -> float:
    row_blocks = ceil_div(problem.n, plan.rows * plan.sharing) * plan.sharing
    blocks = problem.batch * row_blocks * ceil_div(problem.m, plan.tokens) * plan.split
    waves, resident = _residency(blocks, plan.split * plan.sharing, plan.blocks_per_sm, chip)
    steps = ceil_div(ceil_div(problem.k, STEP_SIZE), plan.split)

    tensor = R["gten"] * plan.tokens * plan.arithmetic.terms * plan.arithmetic.dtype.itemsize / 2
    decoding = _decoding(problem, plan.arithmetic)
    panel_step = max(
        tensor * (1 + (R["gpro"] if plan.arithmetic == FP8 else 0)), R["gdec"] * decoding + R["gmix"] * tensor
    )
    issuing = resident * steps * plan.panels * panel_step
    one_warp = ceil_div(steps, plan.teams) * (R["glat"] * decoding + R["glat2"] * tensor)
    filling = resident * steps * plan.stage_bytes / R["gin"]
    gathering = steps * plan.panels * R["ggat"] if plan.gathers else 0
    ring = steps * R["gring"] / (plan.stages - plan.teams)
    from_l2 = blocks * steps * plan.stage_bytes / plan.sharing / R["gl2"] / waves
    main_loop = _slowest(R["ghard"], issuing, one_warp, filling, gathering, ring, from_l2, _reading(problem) / waves)

    finishing = R["gtile"] + R["gepi"] * plan.tokens * plan.panels / plan.split
    if plan.split > 1:
        finishing += R["gx"] + R["gx1"] * plan.tokens * plan.consumers
    if plan.teams > 1:
        finishing += R["gteam"] * plan.teams
    if plan.gathers and plan.arithmetic == FP8:
        finishing += R["ggat0"]
    # With room for two, the scheduler may put two blocks on one SM while another idles.
    crowding = R["gcrowd"] if plan.blocks_per_sm > resident and plan.split == 1 else 0
    return R["g0"] + waves * (main_loop * (1 + crowding) + finishing)
