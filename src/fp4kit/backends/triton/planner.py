"""Choosing a plan: a pure function of the problem and the target. Nothing is timed in a user's process.

The cost counts waves of workgroups over the compute units, in cycles. Its rates are round figures for the class of
chip. They are estimates, and have not been fitted to measurements.
"""

from __future__ import annotations

from fp4kit.backends.interface import LinearProblem
from fp4kit.backends.triton import gfx950_gemm, tma
from fp4kit.backends.triton.plans import Plan, candidates, plans_with, token_bytes
from fp4kit.backends.triton.targets import Target
from fp4kit.formats.layouts import ceil_div

_LAUNCH_CYCLES = 3000
_START_CYCLES = 1000  # A workgroup spends these on its first loads and its stores.
_K_TILE_CYCLES = 500  # The workgroups that share a unit hide this latency of a K tile from each other.
_RESIDENT_WARPS = 16

# One compute unit gets through this much in a cycle.
_LOADED_BYTES = 32
_QUANTIZED_ELEMENTS = 12
_DECODED_ELEMENTS = 16
_NATIVE_MULTIPLY_ADDS = 8192
_BFLOAT16_MULTIPLY_ADDS = 2048


def _k_tile_cycles(problem: LinearProblem, plan: Plan) -> float:
    tokens, weights = plan.tile_m * plan.tile_k, plan.tile_n * plan.tile_k
    cycles = (tokens * token_bytes(problem, plan) + weights / 2) / _LOADED_BYTES
    if problem.activations and not plan.prequantized:
        cycles += tokens / _QUANTIZED_ELEMENTS
    if not plan.native:
        cycles += (weights + (tokens if problem.activation_format else 0)) / _DECODED_ELEMENTS
    return cycles + plan.tile_m * weights / (_NATIVE_MULTIPLY_ADDS if plan.native else _BFLOAT16_MULTIPLY_ADDS)


def cost(problem: LinearProblem, plan: Plan, target: Target) -> float:
    waves, k_tiles = ceil_div(plan.workgroups(problem), target.units), plan.k_tiles(problem.k)
    waits = ceil_div(waves, _RESIDENT_WARPS // plan.warps)
    cycles = waves * k_tiles * _k_tile_cycles(problem, plan) + waits * (_START_CYCLES + k_tiles * _K_TILE_CYCLES)
    tokens_per_unit = problem.batch * problem.m / target.units
    if plan.prequantized:
        cycles += _LAUNCH_CYCLES + tokens_per_unit * problem.k / _QUANTIZED_ELEMENTS
    if plan.split_k > 1:
        stored_and_loaded = 2 * 4 * plan.split_k * problem.n
        cycles += _LAUNCH_CYCLES + tokens_per_unit * stored_and_loaded / _LOADED_BYTES
    return cycles


def choose_tma_plan(problem: LinearProblem, target: Target) -> Plan | None:
    """The best plan of the TMA kernel, if it can serve. Without FP4 tensor cores it has the portable multiply."""
    plans = plans_with(tma.tilings(problem, target), problem)
    return min(plans, key=lambda plan: cost(problem, plan, target), default=None)


def choose_plan(problem: LinearProblem, target: Target) -> Plan | gfx950_gemm.Gfx950Plan:
    if plan := gfx950_gemm.choose_plan(problem, target):
        return plan
    if target.prefers_tma and (by_tma := choose_tma_plan(problem, target)) and not tma.may_fault(problem):
        return by_tma
    return min(candidates(problem, target), key=lambda plan: cost(problem, plan, target))
