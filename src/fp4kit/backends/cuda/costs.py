"""Estimates of a plan's time in microseconds. Only their order matters.

Each is a fixed part plus the slowest of several resources. The constants are chosen to match H100 timings of whole
plans, so read each as a rate in this model and not as a measurement by itself.
"""

from __future__ import annotations

import math

from fp4kit.backends.cuda.chip import H100, RESERVED_SHARED_BYTES, Chip
from fp4kit.backends.cuda.device_types import scale_spread
from fp4kit.backends.cuda.launch import CHUNK_SIZE, STEP_SIZE, WARP_SIZE
from fp4kit.backends.cuda.plans import FP8, Arithmetic, GemmPlan, GemvPlan, Plan, SkinnyPlan, exact_arithmetic
from fp4kit.backends.cuda.products import PREFETCH_BYTES, copy_engine_can_read, staging_for
from fp4kit.backends.interface import LinearProblem, MoEProblem, Packed
from fp4kit.formats.layouts import ceil_div
from fp4kit.formats.spec import NVFP4

_SCHEDULERS = 4  # In an SM.
_MEMORY_BYTES_PER_US = 3.2e6
# Clusters cannot straddle the chip's groups of SMs, so those of more than two blocks reach only so many of an H100's.
_SMS_IN_CLUSTERS = {3: 117, 4: 120, 6: 102}


class _Staging:
    fixed = 1.2
    bytes_per_us = 2530000.0


class _Decoding:
    """Relative to narrow MXFP4 as 16-bit floats."""

    nvfp4 = 1.13
    any_mxfp4 = 1.2
    to_fp8 = 0.879


class _Gemv:
    fixed = 0.579
    sharpness = 12.0
    row_round = 0.0514
    vector_round = 0.0388
    warp = 0.171
    load_latency = 0.147
    revisiting = 0.0045  # Memory is slower when each row is read in several short pieces.
    tail = 1.16  # Of a block's life, while the chip drains.
    lockstep = 0.177  # The fewer blocks an SM holds, the less one's loads overlap another's arithmetic.


class _Skinny:
    fixed = 1.16
    sharpness = 11.3
    decode_tile = 0.108
    multiply_fragment = 0.000699
    load_group = 0.0982
    convert_group = 0.102
    warp = 0.0175
    cold_warp = 2.62  # More, for the part of the weight that was not prefetched.
    lone_warp = 1.02  # Its slowdown with no other to fill its stalls.
    load_latency = 0.211
    token_step = 0.00556  # Through L1.
    crowding = 0.369  # Of a block. Placed around the previous kernel, blocks with room to spare settle unevenly.
    staggering = 0.535  # Waves that do not run in step cost this much less than whole ones.
    contention = 0.102  # The share of other warps' turns that a warp waits out.
    ragged_latency = 0.0789  # A guarded load does not stay in flight across a turn.
    draining = 0.0121  # Of the life of a block that starts late, while the chip empties.
    late_start = 1.9
    finish_fragment = 0.00458
    finish_warp = 0.0538
    exchange = 0.343


class _Gemm:
    fixed = 0.462
    sharpness = 4.12
    token_step = 0.00235  # For one panel, on the 16-bit tensor cores.
    promoting = 0.187  # Extra, on the FP8 ones.
    decode_step = 0.149
    tensor_interference = 0.569  # Decoding and the tensor cores share the register file.
    lone_decode_step = 0.223
    lone_tensor_share = 0.21
    sm_bytes_per_us = 194000.0
    l2_bytes_per_us = 19400000.0
    gather_step = 0.048
    fill_latency = 0.698
    crowding = 0.018  # As above, but of the main loop.
    cluster_start = 0.229  # A cluster is slow to launch, unless it can do so beside the previous product.
    wide_cluster = 0.388
    restart = 1.24  # Of a block that is not persistent.
    sharing = 1.28
    power_saving = 0.0101  # Of a long product, whose clock depends on the power that sharing saves in L2.
    crowded_exchange = 0.0561
    tile = 0.471
    store_token = 0.00557
    exchange = 0.00431
    exchange_token = 0.00727
    team = 0.0448
    team_token = 0.00223
    scan = 0.578
    scan_step = 0.0302


class _Experts:
    sorting = 5.0
    gather_token_step = 0.0032
    hidden_tokens = 6  # The main loop hides the gathering of this many.
    memory_bound_tokens = 16
    second_block = 0.02  # With tiles that narrow, two blocks on an SM are this much slower than one.


def cost(problem: LinearProblem, plan: Plan, chip: Chip) -> float:
    if isinstance(plan, GemvPlan):
        return _gemv(problem, plan, chip)
    product = _skinny(problem, plan, chip) if isinstance(plan, SkinnyPlan) else _gemm(problem, plan, chip)
    if staging := staging_for(problem, plan):
        return product + _staging(problem, staging.scratch_bytes)
    return product


def experts_cost(problem: LinearProblem, plan: SkinnyPlan | GemmPlan, chip: Chip) -> float:
    """Of a product whose batch is the experts' tiles of tokens."""
    crowded = isinstance(plan, GemmPlan) and plan.blocks_per_sm > 1 and plan.tokens <= _Experts.memory_bound_tokens
    return cost(problem, plan, chip) * (1 + _Experts.second_block * crowded)


def gathering_cost(problem: LinearProblem, plan: SkinnyPlan | GemmPlan, in_product: bool, chip: Chip) -> float:
    """What `experts_cost` leaves out when an expert's tokens are not consecutive."""
    if isinstance(plan, SkinnyPlan) or staging_for(problem, plan):
        return 0.0
    if in_product:
        exposed = max(problem.m - _Experts.hidden_tokens, 0)
        copies = problem.batch * exposed * ceil_div(problem.n, plan.rows) * ceil_div(problem.k, STEP_SIZE)
        return copies * _Experts.gather_token_step / chip.sms
    return _staging(problem, problem.batch * problem.m * problem.k)  # Most of x is read again from L2.


def sorting_cost(problem: MoEProblem) -> float:
    """The launches that route the slots and add up their terms."""
    return _Experts.sorting + 2 * problem.slots * problem.hidden / _MEMORY_BYTES_PER_US


def _staging(problem: LinearProblem, scratch_bytes: int) -> float:
    return _Staging.fixed + (2 * problem.batch * problem.m * problem.k + scratch_bytes) / _Staging.bytes_per_us


def _slowest(sharpness: float, *times: float) -> float:
    """A maximum that also feels the others, since resources never overlap perfectly."""
    return float(sum(time**sharpness for time in times) ** (1 / sharpness))


def _reading(problem: LinearProblem) -> float:
    return problem.batch * problem.n * problem.k * (1 / 2 + 1 / problem.weight.format.block) / _MEMORY_BYTES_PER_US


def _decoding(problem: LinearProblem, arithmetic: Arithmetic) -> float:
    if arithmetic == FP8:
        return _Decoding.to_fp8
    if problem.weight.format == NVFP4:
        return _Decoding.nvfp4
    return 1.0 if math.isfinite(scale_spread(problem.weight)) else _Decoding.any_mxfp4


def _residency(blocks: int, cluster: int, blocks_per_sm: int, chip: Chip) -> tuple[int, int]:
    """How many waves the blocks take, and how many share the busiest SM in one."""
    sms = max(chip.sms * _SMS_IN_CLUSTERS.get(cluster, H100.sms) // H100.sms, 1)
    slots = max(sms * blocks_per_sm // cluster, 1) * cluster
    return ceil_div(blocks, slots), ceil_div(min(blocks, slots), sms)


def _gemv(problem: LinearProblem, plan: GemvPlan, chip: Chip) -> float:
    blocks = problem.batch * ceil_div(problem.n, plan.rows)
    waves, _ = _residency(blocks, 1, plan.blocks_per_sm, chip)
    rounds = ceil_div(problem.k, CHUNK_SIZE * plan.lanes)
    warp = rounds * (plan.team_rows * _Gemv.row_round + _Gemv.vector_round) + _Gemv.warp
    life = rounds * _Gemv.load_latency + warp
    issuing = ceil_div(blocks, chip.sms) * plan.threads / WARP_SIZE / _SCHEDULERS * warp
    reading = _reading(problem) * (1 + _Gemv.revisiting * (1 - 1 / rounds) * WARP_SIZE / plan.lanes)
    exposed = _Gemv.tail * life + _Gemv.lockstep * issuing / plan.blocks_per_sm
    return _Gemv.fixed + exposed + _slowest(_Gemv.sharpness, reading, issuing, waves * life)


def _skinny(problem: LinearProblem, plan: SkinnyPlan, chip: Chip) -> float:
    arithmetic = exact_arithmetic(problem)
    blocks = problem.batch * ceil_div(problem.n, plan.rows) * ceil_div(problem.m, plan.tokens) * plan.split
    blocks_per_sm = min(plan.blocks_per_sm, chip.shared_bytes // (plan.shared_bytes + RESERVED_SHARED_BYTES))
    waves, resident = _residency(blocks, plan.split, blocks_per_sm, chip)
    blocks_on_sm: float = ceil_div(blocks, chip.sms) if plan.split <= 2 else waves * resident
    if blocks_per_sm > resident:
        blocks_on_sm += _Skinny.crowding
    steps = ceil_div(ceil_div(problem.k, STEP_SIZE), plan.split)
    turns = ceil_div(steps, plan.warps)

    converts = not plan.staged and (problem.activations or isinstance(problem.x, Packed) or arithmetic.terms > 1)
    multiplying = _Skinny.multiply_fragment * plan.groups * arithmetic.terms
    tile = _Skinny.decode_tile * _decoding(problem, arithmetic) + multiplying
    turn = plan.tiles * tile + plan.groups * (_Skinny.load_group + (_Skinny.convert_group if converts else 0))
    issuing = max(blocks_on_sm * plan.warps / _SCHEDULERS, 1) * (turns * turn + _Skinny.warp)
    lives = waves - _Skinny.staggering * max(waves - max(blocks / (chip.sms * blocks_per_sm), 1), 0)
    cold = max(1 - PREFETCH_BYTES / (_reading(problem) * _MEMORY_BYTES_PER_US), 0)
    slowdown = _Skinny.lone_warp + _Skinny.cold_warp * cold
    slowdown += _Skinny.contention * resident * plan.warps / _SCHEDULERS / plan.depth
    latency = ceil_div(turns, plan.depth) * _Skinny.load_latency
    if plan.depth > 1 and problem.k % (STEP_SIZE * plan.warps * plan.split * plan.depth):
        latency += turns * _Skinny.ragged_latency
    life = turns * turn * slowdown + latency
    waiting = lives * life
    activations = blocks_on_sm * steps * min(problem.m, plan.tokens) * _Skinny.token_step

    finishing = _Skinny.finish_fragment * plan.tiles * plan.groups + _Skinny.finish_warp * plan.warps
    if plan.split > 1:
        finishing += _Skinny.exchange
    if waves > 1:
        finishing += _Skinny.late_start + _Skinny.draining * life
    return _Skinny.fixed + finishing + _slowest(_Skinny.sharpness, _reading(problem), issuing, waiting, activations)


def _gemm(problem: LinearProblem, plan: GemmPlan, chip: Chip) -> float:
    row_blocks = ceil_div(problem.n, plan.rows * plan.sharing) * plan.sharing
    blocks = problem.batch * row_blocks * ceil_div(problem.m, plan.tokens) * plan.split
    waves, resident = _residency(blocks, plan.split * plan.sharing, plan.blocks_per_sm, chip)
    steps = ceil_div(ceil_div(problem.k, STEP_SIZE), plan.split)
    turns = ceil_div(steps, plan.teams)

    tensor = _Gemm.token_step * plan.tokens * plan.arithmetic.terms * plan.arithmetic.dtype.itemsize / 2
    decoding = _decoding(problem, plan.arithmetic)
    panel_step = max(
        tensor * (1 + _Gemm.promoting if plan.arithmetic == FP8 else 1),
        _Gemm.decode_step * decoding + _Gemm.tensor_interference * tensor,
    )

    def wave(blocks_in_wave: float) -> float:
        main_loop = _slowest(
            _Gemm.sharpness,
            resident * steps * plan.panels * panel_step,
            turns * (_Gemm.lone_decode_step * decoding + _Gemm.lone_tensor_share * tensor),
            resident * steps * plan.stage_bytes / _Gemm.sm_bytes_per_us,
            blocks_in_wave * steps * plan.stage_bytes / plan.sharing / _Gemm.l2_bytes_per_us,
            steps * plan.panels * _Gemm.gather_step if plan.gathers else 0,
            steps * _Gemm.fill_latency / (plan.stages - plan.teams),
            _reading(problem) * blocks_in_wave / blocks,
        )
        if plan.blocks_per_sm > resident and plan.split == 1:
            main_loop *= 1 + _Gemm.crowding
        return main_loop + _around_main_loop(plan, turns, resident)

    time = _Gemm.fixed + (_Gemm.sharing if plan.sharing > 1 else 0)
    if plan.split > 1 and plan.blocks_per_sm == resident and copy_engine_can_read(problem):
        time += _Gemm.cluster_start
    if plan.split > 2:
        time += _Gemm.wide_cluster
    if waves == 1:
        return time + wave(blocks)
    # The last wave leaves memory idle, so its blocks cannot make up for the earlier ones.
    full_wave = min(chip.sms * resident, blocks / (waves - 1))
    last_wave = max(blocks - (waves - 1) * full_wave, 1)
    restarts = (waves - 1) * _Gemm.restart if plan.split * plan.teams > 1 else 0
    all_waves = (waves - 1) * wave(full_wave) + wave(last_wave)
    return time + restarts + all_waves * (1 - _Gemm.power_saving * (plan.sharing - 1))


def _around_main_loop(plan: GemmPlan, turns: int, resident: int) -> float:
    time = _Gemm.tile + _Gemm.store_token * plan.tokens * plan.panels / plan.split
    if plan.split > 1:
        time += _Gemm.exchange + _Gemm.exchange_token * plan.tokens * plan.consumers * resident
        time += _Gemm.crowded_exchange * plan.split * resident
    if plan.teams > 1:
        time += (_Gemm.team + _Gemm.team_token * plan.tokens) * plan.teams
    if plan.gathers and plan.arithmetic == FP8:
        time += _Gemm.scan + _Gemm.scan_step * turns
    return time
