"""`moe`: sort the slots, run two grouped GEMMs, and add each token's terms."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fp4kit.backends import per_expert
from fp4kit.backends.allocation import allocator
from fp4kit.backends.cuda.gemm import GemmPointers, Grouping, RoutingArgs, ScheduleKind
from fp4kit.backends.cuda.jit.launch import Launch
from fp4kit.backends.cuda.jit.launcher import Launcher
from fp4kit.backends.cuda.jit.params import Pointer
from fp4kit.backends.cuda.linear import bind_linear
from fp4kit.backends.cuda.operands import float_type_code
from fp4kit.backends.cuda.plan.chip import Chip, chip_of
from fp4kit.backends.cuda.plan.moe_planner import GroupedPlan, MoEPlan, choose_moe_plan, grouped_problems
from fp4kit.backends.cuda.plan.planner import plan_launches, summary
from fp4kit.backends.cuda.routing import MOST_EXPERTS, combine_launch, most_tiles, route_launch, term_dtype
from fp4kit.backends.interface import BoundMoE, LinearProblem, MoEOperands, MoEProblem
from fp4kit.formats.layouts import round_up

# These are the sizes of a position, a `SlotSource` and a `TokenTile` in kernels/moe/routing.cuh.
_POSITION_BYTES, _SOURCE_BYTES, _TILE_BYTES = 4, 8, 16
_SCRATCH_ALIGNMENT = 256
_PROJECTION_POINTERS = ("codes", "scales", "tensor_scale", "bias", "x_tensor_scale")
_POINTERS = (
    *("x", "ids", "weights", "out", "scratch"),
    *(f"{projection}_{name}" for projection in ("gate_up", "down") for name in _PROJECTION_POINTERS),
)


class GroupedGemm(NamedTuple):
    problem: LinearProblem
    plan: GroupedPlan
    grouping: Grouping


class Scratch(NamedTuple):
    """Where each part starts."""

    positions: Pointer
    sources: Pointer
    tiles: Pointer
    inner: Pointer
    terms: Pointer
    converted: Pointer  # `convert_x` fills it for each grouped GEMM in turn.


@dataclass(frozen=True)
class MoELaunches:
    """The launches that carry out a plan, and their scratch memory. Nothing here needs a GPU."""

    problem: MoEProblem
    plan: MoEPlan

    @property
    def most_tiles(self) -> int:
        return most_tiles(self.problem, self.plan.down.tile_m)

    @property
    def scratch_bytes(self) -> int:
        converts = [each.plan.convert_x(each.problem, each.grouping) for each in self.gemms]
        converted_bytes = max(convert.scratch_bytes if convert else 0 for convert in converts)
        return self._scratch.converted.offset + round_up(converted_bytes, _SCRATCH_ALIGNMENT)

    @functools.cached_property
    def _scratch(self) -> Scratch:
        problem, slots = self.problem, self.problem.slots
        sizes = (
            slots * _POSITION_BYTES,
            slots * _SOURCE_BYTES,
            self.most_tiles * _TILE_BYTES,
            slots * problem.intermediate * problem.x.dtype.itemsize,
            slots * problem.hidden * term_dtype(problem).itemsize if self.plan.sorts else 0,
        )
        offsets = itertools.accumulate((round_up(size, _SCRATCH_ALIGNMENT) for size in sizes), initial=0)
        return Scratch(*(Pointer("scratch", offset) for offset in offsets))

    @functools.cached_property
    def _routing(self) -> RoutingArgs:
        problem, scratch = self.problem, self._scratch
        return RoutingArgs(
            ids=Pointer("ids"),
            weights=Pointer("weights"),
            positions=scratch.positions,
            sources=scratch.sources,
            tiles=scratch.tiles,
            has_wide_ids=int(problem.expert_id_dtype == torch.int64),
            weight_type=float_type_code(problem.expert_weight_dtype),
            top_k=problem.top_k,
            experts=problem.experts,
        )

    @functools.cached_property
    def gemms(self) -> tuple[GroupedGemm, GroupedGemm]:
        problem, plan, scratch, routing = self.problem, self.plan, self._scratch, self._routing
        gate_up, down = grouped_problems(problem, plan.sorts)
        if plan.sorts:
            first = ScheduleKind.INDEXED if plan.indexes_x else ScheduleKind.SORTED, self.most_tiles
            second = ScheduleKind.SORTED, self.most_tiles
        else:
            # The second GEMM reads the ids before its PDL wait, and `convert_x` would let it start too early.
            assert all(
                each.convert_x(gemm) is None
                for each, gemm in zip((plan.gate_up, plan.down), (gate_up, down), strict=True)
            )
            first, second = (ScheduleKind.SLOT, problem.slots), (ScheduleKind.SLOT_SUM, problem.tokens)

        def pointers(projection: str, x: Pointer, out: Pointer) -> GemmPointers:
            own = {name: Pointer(f"{projection}_{name}") for name in _PROJECTION_POINTERS}
            return GemmPointers(x=x, out=out, scratch=scratch.converted, **own)

        gate_up_pointers = pointers("gate_up", Pointer("x"), scratch.inner)
        down_pointers = pointers("down", scratch.inner, scratch.terms if plan.sorts else Pointer("out"))
        return (
            GroupedGemm(gate_up, plan.gate_up, Grouping(*first, routing, gate_up_pointers)),
            GroupedGemm(down, plan.down, Grouping(*second, routing, down_pointers)),
        )

    def route(self) -> Launch:
        return route_launch(self.problem, self._routing, self.plan.down.tile_m)

    def combine(self) -> Launch:
        return combine_launch(self.problem, self._routing, self._scratch.terms, Pointer("out"))

    def in_order(self, chip: Chip) -> list[Launch]:
        gemms = [
            launch for each in self.gemms for launch in plan_launches(each.problem, each.plan, chip, each.grouping)
        ]
        return [self.route(), *gemms, self.combine()] if self.plan.sorts else gemms


def moe_launches(problem: MoEProblem, chip: Chip) -> list[Launch]:
    """Every launch that `bind_moe` makes on this chip, in order. It needs no GPU.

    A layer with too many experts to sort has none: it binds a `linear` for each expert as it runs.
    """
    return [] if problem.experts > MOST_EXPERTS else MoELaunches(problem, choose_moe_plan(problem, chip)).in_order(chip)


def moe_summary(problem: MoEProblem, chip: Chip) -> str:
    """One line with the chosen plan's kernels and settings."""
    if problem.experts > MOST_EXPERTS:
        return "two calls of linear for each expert"
    launches = MoELaunches(problem, choose_moe_plan(problem, chip))
    gemms = " + ".join(summary(each.problem, each.plan, chip, each.grouping) for each in launches.gemms)
    return f"route + {gemms} + combine" if launches.plan.sorts else gemms


def bind_moe(problem: MoEProblem) -> BoundMoE:
    if problem.experts > MOST_EXPERTS:
        return per_expert.bind_moe(problem, bind_linear)
    chip = chip_of(problem.device)
    return bind_moe_plan(problem, choose_moe_plan(problem, chip), chip)


def bind_moe_plan(problem: MoEProblem, plan: MoEPlan, chip: Chip) -> BoundMoE:
    launches = MoELaunches(problem, plan)
    kernels = [Launcher(launch, _POINTERS, problem.device, chip).enqueue for launch in launches.in_order(chip)]
    new_scratch = allocator((launches.scratch_bytes,), torch.uint8, problem.device)

    def run(operands: MoEOperands, out: torch.Tensor) -> None:
        x, gate_up, down, ids, weights, gate_up_bias, down_bias, gate_up_input_scale, down_input_scale = operands
        scratch, gate_up_scale, down_scale = new_scratch(), gate_up._tensor_scale, down._tensor_scale
        pointers = (
            x.data_ptr(),
            ids.data_ptr(),
            weights.data_ptr(),
            out.data_ptr(),
            scratch.data_ptr(),
            gate_up._codes.data_ptr(),
            gate_up._scales.data_ptr(),
            0 if gate_up_scale is None else gate_up_scale.data_ptr(),
            0 if gate_up_bias is None else gate_up_bias.data_ptr(),
            0 if gate_up_input_scale is None else gate_up_input_scale.data_ptr(),
            down._codes.data_ptr(),
            down._scales.data_ptr(),
            0 if down_scale is None else down_scale.data_ptr(),
            0 if down_bias is None else down_bias.data_ptr(),
            0 if down_input_scale is None else down_input_scale.data_ptr(),
        )
        for enqueue in kernels:
            enqueue(pointers)

    return run
