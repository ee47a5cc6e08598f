"""Choosing a plan for `linear`: a pure function of the problem and the chip. Nothing is timed in a user's process."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import fields, replace

from fp4kit.backends.cuda import gemv, quantize_gemm, sm80_gemm, sm90_gemm, stream_gemm
from fp4kit.backends.cuda.convert_x import converting_cost
from fp4kit.backends.cuda.gemm import DENSE, Grouping, gate_rows
from fp4kit.backends.cuda.jit.launch import Launch
from fp4kit.backends.cuda.operands import FP8, MMA_ROWS, is_repacked
from fp4kit.backends.cuda.plan.chip import Chip
from fp4kit.backends.interface import Dense, LinearProblem

Plan = gemv.GemvPlan | quantize_gemm.QuantizeGemmPlan | sm80_gemm.Sm80Plan | sm90_gemm.Sm90Plan | stream_gemm.StreamPlan
"""One kernel's tiling. It has the methods `cost`, `launch`, and `convert_x` for the launch that must come first."""

# A plan is chosen for the next of these, and serves every M up to it. That bounds the kernels that a weight needs.
# Past a few hundred tokens a few plans take turns, by which of them fills its last wave of CTAs.
PLANNED_TOKENS = (1, 8, *range(16, 96, 16), *range(96, 256, 32), *range(256, 1024, 64), *range(1024, 4097, 128))
# A second launch costs an eager caller host time as well, so for few tokens it must save at least this much.
_SECOND_LAUNCH_US = 3.0


def candidates(problem: LinearProblem, chip: Chip) -> Iterator[Plan]:
    """Every plan that is valid for the problem and fits the chip."""
    if problem.gate:
        yield from _gated_candidates(problem, chip)
    elif gemv.serves(problem):
        yield from gemv.candidates(problem, chip)
    else:
        yield from sm80_gemm.candidates(problem, chip)
        yield from sm90_gemm.candidates(problem, chip)
        yield from quantize_gemm.candidates(problem, chip)
        yield from stream_gemm.candidates(problem, chip)


def gates_in_epilogue(problem: LinearProblem) -> bool:
    """Whether the GEMMs can apply the problem's gate. They take halves in pieces of an MMA's rows at least."""
    return gate_rows(problem) % MMA_ROWS == 0 and not (problem.separate_up and is_repacked(problem.weight))


def _gated_candidates(problem: LinearProblem, chip: Chip) -> Iterator[Plan]:
    """The GEMV has no gate."""
    plans: list[sm80_gemm.Sm80Plan | sm90_gemm.Sm90Plan | stream_gemm.StreamPlan]
    plans = [*sm80_gemm.candidates(problem, chip), *stream_gemm.candidates(problem, chip)]
    # A gate can double the error of the FP8 tensor cores, and the bounds have no room for that.
    plans += (plan for plan in sm90_gemm.candidates(problem, chip) if plan.arithmetic != FP8)
    return filter(None, (plan.for_experts(problem, alternates=gate_rows(problem) > 0) for plan in plans))


def cost(problem: LinearProblem, plan: Plan, chip: Chip) -> float:
    """An estimate of the time of all the plan's launches, in microseconds."""
    time, convert = plan.cost(problem, chip), plan.convert_x(problem)
    return time + converting_cost(problem, convert.scratch_bytes) if convert else time


def plan_launches(problem: LinearProblem, plan: Plan, chip: Chip, grouping: Grouping = DENSE) -> list[Launch]:
    """The plan's launches, in the order in which they run."""
    convert = plan.convert_x(problem, grouping)
    return [*([convert.launch()] if convert else []), plan.launch(problem, chip, grouping)]


def summary(problem: LinearProblem, plan: Plan, chip: Chip, grouping: Grouping = DENSE) -> str:
    """One line with the plan's kernels and settings."""
    kernels = " + ".join(launch.config.path.stem for launch in plan_launches(problem, plan, chip, grouping))
    return f"{kernels}({', '.join(f'{field.name}={getattr(plan, field.name)}' for field in fields(plan))})"


def planned_tokens(m: int) -> int:
    return next((tokens for tokens in PLANNED_TOKENS if tokens >= m), PLANNED_TOKENS[-1])


def choose_plan(problem: LinearProblem, chip: Chip) -> Plan:
    m, x = planned_tokens(problem.m), problem.x
    if isinstance(x, Dense) and problem.batch > 1 and sm90_gemm.tma_can_read_x(problem):
        x = replace(x, strides=(m * x.strides[1], *x.strides[1:]))  # The larger matrices must not overlap either.
    return _cheapest(replace(problem, m=m, x=x, bias=None), chip)  # No plan depends on the bias.


@functools.lru_cache(4096)
def _cheapest(problem: LinearProblem, chip: Chip) -> Plan:
    one_launch_would_do = problem.m <= sm80_gemm.ONE_LAUNCH_TOKENS and problem.activations == "mxfp4"

    def reluctant_cost(plan: Plan) -> float:
        return cost(problem, plan, chip) + (_SECOND_LAUNCH_US if one_launch_would_do and plan.convert_x(problem) else 0)

    return min(candidates(problem, chip), key=reluctant_cost)
