"""Choosing a plan: a pure function of the problem and the chip. Nothing is timed in a user's process."""

from __future__ import annotations

import functools
from dataclasses import replace

from fp4kit.backends.cuda.candidates import ONE_LAUNCH_TOKENS, candidates
from fp4kit.backends.cuda.chip import Chip
from fp4kit.backends.cuda.costs import cost
from fp4kit.backends.cuda.plans import Plan
from fp4kit.backends.cuda.products import copy_engine_can_read, staging_for
from fp4kit.backends.interface import Dense, LinearProblem

# A plan is chosen for the next of these, and serves every M up to it. That bounds the kernels that a weight needs.
# Past a few hundred tokens a few plans take turns, by which of them fills its last wave of blocks.
_PLANNED_TOKENS = (1, 8, *range(16, 96, 16), *range(96, 256, 32), *range(256, 1024, 64), *range(1024, 4097, 128))
# A second launch costs an eager caller host time as well, so for few tokens it must save at least this much.
_SECOND_LAUNCH_US = 3.0


def planned_tokens(m: int) -> int:
    return next((tokens for tokens in _PLANNED_TOKENS if tokens >= m), _PLANNED_TOKENS[-1])


def choose_plan(problem: LinearProblem, chip: Chip) -> Plan:
    m, x = planned_tokens(problem.m), problem.x
    if isinstance(x, Dense) and problem.batch > 1 and copy_engine_can_read(problem):
        x = replace(x, strides=(m * x.strides[1], *x.strides[1:]))  # The larger matrices must not overlap either.
    return _cheapest(replace(problem, m=m, x=x), chip)


@functools.lru_cache(4096)
def _cheapest(problem: LinearProblem, chip: Chip) -> Plan:
    def reluctant_cost(plan: Plan) -> float:
        avoidable = problem.m <= ONE_LAUNCH_TOKENS and problem.activations == "mxfp4" and staging_for(problem, plan)
        return cost(problem, plan, chip) + (_SECOND_LAUNCH_US if avoidable else 0)

    return min(candidates(problem, chip), key=reluctant_cost)
