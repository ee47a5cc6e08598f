"""Sampling the CUDA back end's plans for a mixture of experts, and running one."""

from dataclasses import replace
from typing import NamedTuple

import torch

from fp4kit.backends.cuda.moe import bind_moe_plan
from fp4kit.backends.cuda.operands import FP8
from fp4kit.backends.cuda.plan.chip import H100
from fp4kit.backends.cuda.plan.moe_planner import families
from fp4kit.backends.cuda.sm90_gemm import Sm90Plan
from fp4kit.backends.cuda.stream_gemm import StreamPlan
from fp4kit.backends.interface import MoEOperands
from fp4kit.backends.operands import describe_moe
from support.cases import PREPARED_SCALES, Case, moved
from support.experts import GPT_OSS, Layer, assert_moe_contract, input_scales
from support.makers import in_layout
from support.plan_runs import GPU
from support.plans import plan_name

RAGGED = Layer(hidden=416, intermediate=288, layout="tiled_tight", tensor_scale="row")


class MoECase(NamedTuple):
    tokens: int
    layer: Layer  # Its layout is an unprepared one, or one of `PREPARED_SCALES`.
    scaled: bool = False  # Each expert has input scales.

    def __str__(self):
        return f"{self.tokens}-{self.layer}"

    def call(self):
        """On the CPU, with uneven routing: one expert is popular, one is never chosen, and some ids are no expert's."""
        layer = self.layer
        prepared = layer.layout in PREPARED_SCALES
        scales = PREPARED_SCALES[layer.layout] if prepared and layer.format == "mxfp4" else None
        call = replace(layer, layout="plain", scales=scales).call(self.tokens)
        for name in ("gate_up", "down"):
            call[name] = in_layout(call[name], "prepared" if prepared else layer.layout)
        ids = call["expert_ids"]
        ids[ids == 1] = 0
        ids.view(-1)[1::7] = -1
        ids.view(-1)[5::11] = layer.experts
        return call | (input_scales((layer.experts,)) if self.scaled else {})

    def problem(self):
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            return described(self.call(), "cpu")[1]


def described(call, device):
    operands = MoEOperands(*(moved(call.get(name), device) for name in MoEOperands._fields))
    return operands, describe_moe(operands, call["gate"], call["activations"])


def all_moe_plans(cases, chip=H100):
    """Every plan of each grouped GEMM, with some plan of the other."""
    return [
        (case, family.plan(rank % len(family.gate_up), rank % len(family.down)))
        for case in cases
        for family in families(case.problem(), chip)
        for rank in range(max(len(family.gate_up), len(family.down)))
    ]


def moe_plan_traits(case, plan):
    yield case, plan.sorts, plan.indexes_x, type(plan.down)
    for name, gemm in (("gate_up", plan.gate_up), ("down", plan.down)):
        role = name, plan.sorts, type(gemm), name == "gate_up" and not case.layer.gate._has_halves
        yield role, gemm.split_k > 1
        if isinstance(gemm, Sm90Plan):
            yield role, gemm.repacks, gemm.arithmetic == FP8
            yield role, gemm.cta_split_k > 1, gemm.multicast, gemm.warpgroups_n > 1
            yield "tile", gemm.tile_m, gemm.arithmetic == FP8
        elif isinstance(gemm, StreamPlan):
            yield role, "passes", gemm.passes > 1, gemm.cta_split_k > 1
        else:
            yield role, gemm.mmas_n, gemm.mmas_m > 1


def gate_plan_traits(case, plan):
    """A gate bears only on the first GEMM: on its epilogue, and on which rows and tokens a thread finishes."""
    gemm = plan.gate_up
    role = type(case.layer.gate), type(gemm)
    yield case, plan.sorts, plan.indexes_x, type(gemm)
    yield case.layer.gate, type(gemm), plan.sorts, plan.indexes_x, gemm.split_k > 1
    if isinstance(gemm, Sm90Plan):
        yield case.layer.gate, gemm.repacks, gemm.arithmetic == FP8
        yield role, gemm.cta_split_k > 1, gemm.multicast, gemm.warpgroups_n > 1
    elif not isinstance(gemm, StreamPlan):
        yield role, gemm.mmas_n, gemm.mmas_m > 1


def moe_plan_name(plan):
    return f"sorts={plan.sorts:d}-indexes_x={plan.indexes_x:d}-{plan_name(plan.gate_up)}-{plan_name(plan.down)}"


def checked_moe_plan(call, plan, chip):
    operands, problem = described(call, GPU)
    out = torch.full_like(call["x"], torch.nan).to(GPU)
    bind_moe_plan(problem, plan, chip)(operands, out)
    assert_moe_contract(out.cpu(), call)
    return out.cpu()


def large_problem(tokens, experts=32, top_k=4, hidden=2880, intermediate=2880, format="mxfp4", gate=GPT_OSS):
    """A prepared layer, by default gpt-oss-20b's. It allocates nothing."""
    problem = Layer(experts, top_k, hidden, intermediate, format, layout="plain", gate=gate).problem(tokens)

    def prepared(projection):
        case = Case(
            1, projection.n, projection.k, format, "tiled_tight" if format == "mxfp4" else "tiled", batch=experts
        )
        return replace(projection, weight=case.problem().weight)

    return replace(problem, gate_up=prepared(problem.gate_up), down=prepared(problem.down))
