"""`moe`: sort the slots, run two grouped products, and add each token's terms."""

from __future__ import annotations

import torch

from fp4kit.backends import per_expert
from fp4kit.backends.allocation import allocator
from fp4kit.backends.cuda.chip import Chip, chip_of
from fp4kit.backends.cuda.launcher import Launcher, pointer_of
from fp4kit.backends.cuda.linear import bind_linear, bind_product
from fp4kit.backends.cuda.moe_launches import MOST_EXPERTS, MoELaunches
from fp4kit.backends.cuda.moe_planner import MoEPlan, choose_moe_plan
from fp4kit.backends.interface import BoundMoE, MoEOperands, MoEProblem


def bind_moe(problem: MoEProblem) -> BoundMoE:
    if problem.experts > MOST_EXPERTS:
        return per_expert.bind_moe(problem, bind_linear)
    chip = chip_of(problem.device)
    return bind_moe_plan(problem, choose_moe_plan(problem, chip), chip)


def bind_moe_plan(problem: MoEProblem, plan: MoEPlan, chip: Chip) -> BoundMoE:
    launches = MoELaunches(problem, plan)
    gate_up, down = (bind_product(each.problem, each.plan, chip, each.grouping) for each in launches.products)
    offsets = launches.scratch
    new_scratch = allocator((offsets.end,), torch.uint8, problem.device)
    if plan.sorts:
        route, combine = (Launcher(launch, problem.device, chip) for launch in (launches.route(), launches.combine()))

    def run(operands: MoEOperands, out: torch.Tensor) -> None:
        x, gate_up_weight, down_weight, ids, weights, gate_up_bias, down_bias, gate_up_scale, down_scale = operands
        scratch = new_scratch()
        start = scratch.data_ptr()
        sources, inner, staged = start + offsets.sources, start + offsets.inner, start + offsets.staged
        routing = (ids.data_ptr(), weights.data_ptr(), start + offsets.positions, sources, start + offsets.tiles)
        terms = start + offsets.terms if plan.sorts else out.data_ptr()
        if plan.sorts:
            route(*routing)
        gate_up((x.data_ptr(),), pointer_of(gate_up_scale), gate_up_weight, gate_up_bias, inner, staged, routing)
        down((inner,), pointer_of(down_scale), down_weight, down_bias, terms, staged, routing)
        if plan.sorts:
            combine(*routing, terms, out.data_ptr())

    return run
