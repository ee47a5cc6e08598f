"""Choosing a plan: a pure function of the problem and the target. Nothing is timed in a user's process.

The cost counts rounds of workgroups over the compute units, in cycles. Its rates are round figures for the class of
chip. They are estimates, and have not been fitted to measurements.
"""

from __future__ import annotations

from fp4kit.backends.interface import LinearProblem
from fp4kit.backends.triton.plans import Plan, candidates, token_bytes
from fp4kit.backends.triton.targets import Target
from fp4kit.formats.layouts import ceil_div

_LAUNCH_CYCLES = 3000
_START_CYCLES = 1000  # Of a workgroup: its first loads and its stores.
_STEP_CYCLES = 500  # The latency of a step, which the workgroups that share a unit hide from each other.
_RESIDENT_WARPS = 16

# What one unit gets through in a cycle.
_LOADED_BYTES = 32
_ROUNDED_ELEMENTS = 12
_DECODED_ELEMENTS = 16
_NATIVE_PRODUCTS = 8192
_BFLOAT16_PRODUCTS = 2048


def _step_cycles(problem: LinearProblem, plan: Plan) -> float:
    tokens, weights = plan.tile_m * plan.tile_k, plan.tile_n * plan.tile_k
    cycles = (tokens * token_bytes(problem, plan) + weights / 2) / _LOADED_BYTES
    if problem.activations and not plan.staged:
        cycles += tokens / _ROUNDED_ELEMENTS
    if not plan.native:
        cycles += (weights + (tokens if problem.activation_format else 0)) / _DECODED_ELEMENTS
    return cycles + plan.tile_m * weights / (_NATIVE_PRODUCTS if plan.native else _BFLOAT16_PRODUCTS)


def cost(problem: LinearProblem, plan: Plan, target: Target) -> float:
    rounds, steps = ceil_div(plan.workgroups(problem), target.units), plan.steps(problem.k)
    waits = ceil_div(rounds, _RESIDENT_WARPS // plan.warps)
    cycles = rounds * steps * _step_cycles(problem, plan) + waits * (_START_CYCLES + steps * _STEP_CYCLES)
    tokens_per_unit = problem.batch * problem.m / target.units
    if plan.staged:
        cycles += _LAUNCH_CYCLES + tokens_per_unit * problem.k / _ROUNDED_ELEMENTS
    if plan.split > 1:
        stored_and_loaded = 2 * 4 * plan.split * problem.n
        cycles += _LAUNCH_CYCLES + tokens_per_unit * stored_and_loaded / _LOADED_BYTES
    return cycles


def choose_plan(problem: LinearProblem, target: Target) -> Plan:
    return min(candidates(problem, target), key=lambda plan: cost(problem, plan, target))
