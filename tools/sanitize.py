"""Every kernel and every kind of plan, once each on a small ragged problem, for compute-sanitizer. See `make sanitize`.

Torch's kernels are slow under the sanitizer, so operands are made on the CPU and results are checked there.
"""

import argparse
import os
from dataclasses import replace

import torch
from torch import bfloat16, float16, float32

import fp4kit
from fp4kit.backends.cuda import conversions
from fp4kit.backends.cuda.gemv import GemvPlan
from fp4kit.backends.cuda.moe import MoELaunches
from fp4kit.backends.cuda.operands import FP8
from fp4kit.backends.cuda.plan.chip import H100, chip_of
from fp4kit.backends.cuda.quantize_gemm import QuantizeGemmPlan
from fp4kit.backends.cuda.sm90_gemm import Sm90Plan
from fp4kit.backends.cuda.stream_gemm import StreamPlan
from fp4kit.formats.spec import FORMATS
from support.cases import PREPARED_SCALES, Case, moved
from support.contract import assert_same_bits
from support.decoding import ATTENTIONS, NORMS, check_attention, check_norm
from support.experts import RELU2, SILU
from support.moe_plans import RAGGED, MoECase, all_moe_plans, checked_moe_plan, moe_plan_name
from support.plan_runs import GPU, checked_plan, with_few_sms
from support.plans import all_candidates, covering, plan_name
from support.precompile import precompile

GEMMS = (
    Case(1, 37, 48, "nvfp4", x="nvfp4", batch=2, bias=float32, scaled=True, misaligned=True),
    Case(1, 21, 2880, "mxfp4", "plain/aiter", x="mxfp4"),
    Case(3, 37, 96, "mxfp4", activations="mxfp4", misaligned=True),
    Case(7, 67, 1040, "nvfp4", "plain/nvidia", "nvfp4", batch=2, bias=bfloat16),
    Case(5, 275, 1552, "nvfp4", "tiled", bias=bfloat16, scaled=True),
    Case(11, 70, 1040, "nvfp4", "tiled", "nvfp4", scaled=True),
    Case(19, 70, 1056, "mxfp4", "tiled_narrow", x=float16, bias=float16, scaled=True),
    Case(13, 80, 1088, "mxfp4", "aiter", "mxfp4"),
    Case(43, 208, 1056, "mxfp4", activations="mxfp4", bias=bfloat16, scaled=True),
    Case(70, 192, 512, "nvfp4"),
    Case(70, 131, 1040, "nvfp4", x=float32, scaled=True, misaligned=True),
    Case(70, 80, 1088, "mxfp4", "aiter", x="mxfp4", scaled=True),
    Case(130, 262, 1056, "nvfp4", "tiled", batch=2, bias=bfloat16),
    Case(135, 131, 1056, "mxfp4", activations="mxfp4", batch=2),
    Case(211, 262, 1056, "mxfp4", "tiled_tight", "fp8", bias=float32),
)
EXPERTS = (
    MoECase(2, replace(RAGGED, format="nvfp4", intermediate=272, layout="plain", gate=SILU, dtype=float16)),
    MoECase(3, RAGGED),
    MoECase(37, replace(RAGGED, gate=SILU)),
    MoECase(150, replace(RAGGED, format="nvfp4", intermediate=48, layout="tiled", activations="nvfp4"), scaled=True),
    MoECase(150, replace(RAGGED, layout="plain", gate=SILU, activations="fp8")),
    MoECase(150, RAGGED),
    MoECase(37, replace(RAGGED, format="nvfp4", intermediate=272, layout="tiled", gate=RELU2)),
)
# Each quantizes its x to the format, and dequantizes its weight.
CONVERSIONS = (
    Case(7, 37, 96, "mxfp4", "plain/aiter", batch=2, misaligned=True),
    Case(5, 70, 1056, "mxfp4", "tiled", x=float32, batch=2),
    Case(7, 37, 48, "nvfp4", x=float16, batch=3, scaled=True, misaligned=True),
    Case(9, 70, 1056, "nvfp4", "plain/nvidia", batch=2),
)


def _traits(case, plan):
    kind = type(plan), getattr(plan, "arithmetic", None)
    yield case, kind
    if isinstance(plan, GemvPlan):
        yield kind, plan.lanes < 32, plan.lanes > 32
    elif isinstance(plan, QuantizeGemmPlan):
        yield kind, plan.split_k > 1, plan.cta_split_k > 1
        yield from ((kind, "tile_m", plan.tile_m), (kind, "tile_n", plan.tile_n))
    elif isinstance(plan, Sm90Plan):
        yield plan.arithmetic == FP8, plan.repacks, plan.split_k > 1, plan.cta_split_k > 1, plan.multicast
        yield "tile_n", plan.warpgroups_n
        yield "promoted", plan.promoted_in_shared > 0
    elif isinstance(plan, StreamPlan):
        yield kind, plan.uses_wgmma, plan.split_k > 1, plan.passes > 1, plan.partials_in_stages
    else:
        yield kind, plan.split_k, plan.warps > 1
        yield from (("tile_n", plan.mmas_n), ("tile_m", plan.mmas_m), ("depth", plan.depth))


def _moe_traits(case, plan):
    yield case, plan.sorts, plan.indexes_x, type(plan.gate_up), getattr(plan.gate_up, "arithmetic", None)
    yield plan.sorts, type(plan.gate_up), plan.gate_up.split_k > 1, plan.indexes_x
    yield plan.sorts, type(plan.down)


def _conversion_launches(case, chip):
    problem, shape = case.problem(), (case.batch, case.m, case.k)
    yield from (conversions.quantize_launch(problem.x, shape, recipe, None) for recipe in FORMATS[case.format].recipes)
    yield conversions.dequantize_launch(problem.weight, (case.batch, case.n, case.k), case.x)
    if case.format == "nvfp4":
        yield conversions.amax_launch(problem.x, shape, chip.sms)


def run_gemm(case, plan, chip):
    operands = case.operands()
    if isinstance(plan, QuantizeGemmPlan) or getattr(plan, "arithmetic", None) == FP8:
        # Some tiles take the exact path, and some scan for zero blocks.
        if case.activations == "mxfp4":
            operands.x[..., -1, :32] *= 2.0**20
        if case.layout not in PREPARED_SCALES:
            plain = case.plain_weight()
            plain._scales[..., -1, -1] = 90
            operands = operands._replace(weight=case.laid_out(plain))
    checked_plan(case, plan, with_few_sms(chip), operands)


def run_experts(case, plan, chip):
    checked_moe_plan(case.call(), plan, with_few_sms(chip))


def run_conversions(case):
    x, weight, *_ = case.operands()
    for recipe in FORMATS[case.format].recipes:
        packed = fp4kit.quantize(moved(x, GPU, case.misaligned), case.format, recipe=recipe)
        assert_same_bits(moved(packed, "cpu"), fp4kit.quantize(x, case.format, recipe=recipe))
    assert_same_bits(moved(weight, GPU, case.misaligned).dequantize(case.x).cpu(), weight.dequantize(case.x))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precompile", action="store_true", help="only fill the disk cache, on all cores")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the cases whose names contain this")
    options = parser.parse_args()
    # Otherwise tensors lie inside one large allocation, and an overrun goes unseen.
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    if not (options.precompile or torch.cuda.is_available()):
        parser.error("there is no CUDA GPU")
    chip = chip_of(GPU) if torch.cuda.is_available() else H100
    plans = covering(all_candidates(GEMMS, chip), _traits)
    moe_plans = covering(all_moe_plans(EXPERTS, chip), _moe_traits)
    if options.precompile:
        experts = (launch for case, plan in moe_plans for launch in MoELaunches(case.problem(), plan).in_order(chip))
        others = (launch for case in CONVERSIONS for launch in _conversion_launches(case, chip))
        precompile(plans, chip, [*experts, *others])
        return

    runs = [(f"{case}-{plan_name(plan)}", run_gemm, (case, plan, chip)) for case, plan in plans]
    runs += [(f"moe-{case}-{moe_plan_name(plan)}", run_experts, (case, plan, chip)) for case, plan in moe_plans]
    runs += [(f"{case}-conversions", run_conversions, (case,)) for case in CONVERSIONS]
    runs += [(f"add_norm-{case}", check_norm, (*case, GPU)) for case in NORMS]
    runs += [(f"attention-{case}", check_attention, (*case, GPU)) for case in ATTENTIONS]
    runs = [run for run in runs if options.only in run[0]]
    for number, (name, run, arguments) in enumerate(runs, 1):
        print(f"[{number}/{len(runs)}] {name}", flush=True)
        torch.manual_seed(0)
        run(*arguments)
    print(f"{len(runs)} cases gave the right results")


if __name__ == "__main__":
    main()
