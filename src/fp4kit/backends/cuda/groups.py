"""Independent GEMMs of packed operands as one grouped GEMM, which kernels/scheduler/group_list.cuh schedules.

One launch converts every group's x, and one multiplies. Together the groups fill a chip that each could fill only by
splitting K.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from fp4kit.backends.allocation import allocator
from fp4kit.backends.cuda import sm90_gemm
from fp4kit.backends.cuda.convert_x import converting_cost
from fp4kit.backends.cuda.gemm import Group, Grouping, ScheduleKind
from fp4kit.backends.cuda.jit.launch import Launch
from fp4kit.backends.cuda.jit.launcher import Launcher
from fp4kit.backends.cuda.jit.params import Pointer
from fp4kit.backends.cuda.linear import bind_plan
from fp4kit.backends.cuda.operands import MOST_GROUPS, PAST_ANY_INDEX, Parts, exact_arithmetic, is_repacked
from fp4kit.backends.cuda.plan import costs, planner
from fp4kit.backends.cuda.plan.chip import Chip, chip_of
from fp4kit.backends.cuda.sm90_gemm import Sm90Plan
from fp4kit.backends.interface import BoundGroups, GroupOperands, LinearProblem, Packed
from fp4kit.formats.layouts import ceil_div, round_up

_GROUP_POINTERS = ("x", "x_scales", "codes", "scales", "out")
_NULL_POINTERS = dict.fromkeys(("x_tensor_scale", "tensor_scale", "bias", "out"), 0)


@dataclass(frozen=True)
class GroupedGemm:
    """Problems that differ only in M. `first` is one of them."""

    first: LinearProblem
    tokens: tuple[int, ...]

    def _problem(self, plan: Sm90Plan) -> LinearProblem:
        """Its tokens are those of all groups. TMA is slow to fill in absent ones, so the scratch holds whole tiles."""
        ends = (
            start + round_up(count, plan.tile_m) for start, count in zip(_starts(self.tokens), self.tokens, strict=True)
        )
        return replace(self.first, m=max(ends))

    def _tiles(self, plan: Sm90Plan) -> list[int]:
        return [ceil_div(count, plan.tile_m) for count in self.tokens]

    def candidates(self, chip: Chip) -> Iterator[Sm90Plan]:
        largest = replace(self.first, m=max(self.tokens))
        plans = sm90_gemm.candidates(largest, chip)
        return (plan for plan in plans if plan.arithmetic == exact_arithmetic(largest))

    def cost(self, plan: Sm90Plan, chip: Chip) -> float:
        """That of a dense GEMM with as many tiles, but no less than reading every weight takes."""
        multiplying = plan.cost(replace(self.first, m=sum(self._tiles(plan)) * plan.tile_m), chip)
        joined = replace(self.first, m=sum(self.tokens))
        converting = converting_cost(joined, joined.m * joined.k * plan.arithmetic.dtype.itemsize)
        return max(multiplying, len(self.tokens) * costs.reading(self.first)) + converting

    def launches(self, plan: Sm90Plan, chip: Chip) -> list[Launch]:
        tiles = self._tiles(plan)
        groups = [
            Group(Pointer(f"out_{i}"), *numbers)
            for i, numbers in enumerate(zip(_starts(self.tokens), self.tokens, _starts(tiles), strict=True))
        ]
        routing = Parts.padded(groups, Group(None, 0, 0, PAST_ANY_INDEX))
        grouping = Grouping(ScheduleKind.LISTED, sum(tiles), routing, groups=tuple(groups))
        return planner.plan_launches(self._problem(plan), plan, chip, grouping)

    def bind(self, plan: Sm90Plan, chip: Chip) -> BoundGroups:
        device, problem = self.first.device, self._problem(plan)
        of_groups = (f"{name}_{i}" for i in range(len(self.tokens)) for name in _GROUP_POINTERS)
        names = ("scratch", *of_groups, *_NULL_POINTERS)
        kernels = [Launcher(launch, names, device, chip).enqueue for launch in self.launches(plan, chip)]
        convert = plan.convert_x(problem)
        assert convert is not None
        new_scratch = allocator((convert.scratch_bytes,), torch.uint8, device)

        def run(groups: Sequence[GroupOperands]) -> None:
            scratch = new_scratch()
            tensors = ((x._codes, x._scales, weight._codes, weight._scales, out) for x, weight, out in groups)
            addresses = (tensor.data_ptr() for group in tensors for tensor in group)
            pointers = (scratch.data_ptr(), *addresses, *_NULL_POINTERS.values())
            for enqueue in kernels:
                enqueue(pointers)

        return run


def _starts(counts: Sequence[int]) -> list[int]:
    return list(itertools.accumulate(counts[:-1], initial=0))


def _can_join(problem: LinearProblem) -> bool:
    return problem.batch == 1 and all(
        isinstance(operand, Packed) and operand.tensor_scale_strides is None and not is_repacked(operand)
        for operand in (problem.x, problem.weight)
    )


@dataclass(frozen=True)
class Joined:
    """The problems at some positions of a call, which run as one grouped GEMM."""

    positions: list[int]
    gemm: GroupedGemm
    plan: Sm90Plan

    def launches(self, chip: Chip) -> list[Launch]:
        return self.gemm.launches(self.plan, chip)

    def bind(self, chip: Chip) -> BoundGroups:
        return self.gemm.bind(self.plan, chip)


@dataclass(frozen=True)
class Alone:
    """The problem at one position, which runs as in `linear`."""

    positions: list[int]
    problem: LinearProblem
    plan: planner.Plan

    def launches(self, chip: Chip) -> list[Launch]:
        return planner.plan_launches(self.problem, self.plan, chip)

    def bind(self, chip: Chip) -> BoundGroups:
        run_linear = bind_plan(self.problem, self.plan, chip)

        def run(groups: Sequence[GroupOperands]) -> None:
            ((x, weight, out),) = groups
            run_linear(x, weight, None, None, out)

        return run


def choose_steps(problems: Sequence[LinearProblem], chip: Chip) -> Iterator[Joined | Alone]:
    """Joins the problems that differ only in M, if the largest has enough tokens for `wgmma`. It needs no GPU."""
    alike: dict[LinearProblem, list[int]] = {}
    for position, problem in enumerate(problems):
        alike.setdefault(replace(problem, m=1), []).append(position)
    for kind, positions in alike.items():
        for start in range(0, len(positions), MOST_GROUPS):
            some = positions[start : start + MOST_GROUPS]
            gemm = GroupedGemm(kind, tuple(problems[i].m for i in some))
            largest = replace(kind, m=max(gemm.tokens))
            if _can_join(kind) and isinstance(planner.choose_plan(largest, chip), Sm90Plan):
                yield Joined(some, gemm, min(gemm.candidates(chip), key=functools.partial(gemm.cost, chip=chip)))
            else:
                yield from (Alone([i], problems[i], planner.choose_plan(problems[i], chip)) for i in some)


def describe_groups(problems: Sequence[LinearProblem]) -> str:
    chip = chip_of(problems[0].device)
    return "; ".join(
        f"groups {step.positions} by {planner.summary(problems[step.positions[0]], step.plan, chip)}"
        for step in choose_steps(problems, chip)
    )


def bind_groups(problems: Sequence[LinearProblem]) -> BoundGroups:
    chip = chip_of(problems[0].device)
    steps = [(step.positions, step.bind(chip)) for step in choose_steps(problems, chip)]

    def run(groups: Sequence[GroupOperands]) -> None:
        for positions, run_step in steps:
            run_step([groups[i] for i in positions])

    return run
