"""Every kind of plan that the planner may choose, on small ragged problems."""

from dataclasses import replace

import pytest
import torch
from torch import bfloat16, float16, float32

from fp4kit.backends.cuda.gemv import GemvPlan
from fp4kit.backends.cuda.operands import FP8
from fp4kit.backends.cuda.quantize_gemm import QuantizeGemmPlan
from fp4kit.backends.cuda.sm80_gemm import Sm80Plan
from fp4kit.backends.cuda.sm90_gemm import Sm90Plan
from fp4kit.backends.cuda.stream_gemm import StreamPlan
from support.cases import Case, Operands, describe, moved
from support.contract import assert_same_bits
from support.plan_runs import assert_identity_returns_weights, checked_plan, chip_for, run_plan, with_few_sms
from support.plans import all_candidates, covering, for_each_plan, settings

CASES = (
    # Vectors.
    Case(1, 70, 48, "nvfp4", x="nvfp4", out=float16, batch=3, scaled=True, misaligned=True),
    Case(1, 131, 2880, "nvfp4", "plain/nvidia", x="nvfp4", out=float32, bias=float32),
    Case(1, 48, 1088, "mxfp4", "aiter", x="mxfp4", batch=2, bias=bfloat16),
    Case(1, 37, 8224, "mxfp4", x="mxfp4", scaled=True),
    # Few tokens.
    Case(1, 131, 1056, "nvfp4", "tiled", x=float16, bias=float16, scaled=True),
    Case(3, 70, 96, "mxfp4", "plain/aiter", "mxfp4", x=float32, batch=2, misaligned=True),
    Case(7, 201, 48, "nvfp4", activations="nvfp4", bias=float32),
    Case(13, 144, 2880, "mxfp4", "aiter", "mxfp4"),
    Case(11, 134, 1056, "mxfp4", "tiled_tight", "fp8", x=float16, batch=2, bias=bfloat16),
    Case(19, 131, 2880, "mxfp4", "tiled_narrow", x=float16, scaled=True),
    Case(21, 70, 1056, "nvfp4", "tiled", x="nvfp4", out=float32, batch=2, scaled=True),
    Case(37, 134, 2880, "mxfp4", "tiled", batch=2, bias=bfloat16),
    Case(41, 67, 1040, "nvfp4", "plain/nvidia", x=float32, bias=float32, scaled=True),
    Case(43, 208, 1056, "mxfp4", "plain", "mxfp4", bias=bfloat16, scaled=True),
    Case(9, 80, 96, "mxfp4", "plain/nvidia", "mxfp4", bias=float32),
    # Many. The longest K has a K tile for each part of the finest split-K.
    Case(70, 131, 48, "nvfp4", x=float16, batch=2, bias=float16, scaled=True, misaligned=True),
    Case(75, 198, 3104, "nvfp4", "tiled", bias=bfloat16, scaled=True),
    Case(67, 131, 3104, "mxfp4", "plain/aiter", "mxfp4", batch=2, bias=float32),
    Case(99, 262, 3104, "mxfp4", "tiled_tight", "fp8", bias=bfloat16),
    Case(90, 134, 96, "mxfp4", "tiled_narrow", "fp8", x=float32),
    Case(130, 256, 1056, "mxfp4", x=float16, bias=float16),
    Case(135, 326, 1056, "mxfp4", "tiled", x=float32, batch=2),
    Case(150, 198, 1040, "nvfp4", "tiled", "nvfp4", x=float16, batch=2, scaled=True),
    Case(211, 272, 2880, "mxfp4", "aiter", "fp8", x=float16, scaled=True),
    Case(270, 329, 1056, "mxfp4", "tiled_tight", x="mxfp4", batch=2, scaled=True),
    Case(263, 326, 1056, "nvfp4", "plain/nvidia", x="mxfp4", out=float16),
    Case(300, 521, 1056, "mxfp4", "tiled_narrow", x=float16, bias=float32),
    # The producer copies these as they lie.
    Case(70, 192, 1024, "nvfp4", "plain/nvidia", x=float16, batch=2, scaled=True),
    Case(135, 320, 512, "mxfp4", x=float32, bias=float32),
    Case(1100, 134, 96, "mxfp4", "tiled_tight", "mxfp4", batch=2),
)


def _traits(case, plan):
    kind = type(plan), getattr(plan, "arithmetic", None)
    yield case, kind
    for setting in settings(plan).items():
        yield kind, setting
    if isinstance(plan, QuantizeGemmPlan):
        yield case, plan.split_k > 1, plan.cta_split_k > 1
        yield kind, plan.tile_m, plan.consumers
    elif isinstance(plan, GemvPlan):
        yield kind, case.format, plan.group_rows, plan.lanes < 32
    elif isinstance(plan, Sm80Plan):
        yield kind, plan.mmas_n, plan.mmas_m, plan.split_k
        yield kind, "turns", plan.warps, plan.depth
        yield case, plan.split_k > 1, plan.mmas_n > 1
    elif isinstance(plan, Sm90Plan):
        yield plan.arithmetic == FP8, plan.repacks, plan.split_k, plan.cta_split_k, plan.multicast, plan.warpgroups_n
        yield kind, plan.repacks, plan.split_k > 1, plan.cta_split_k > 1, plan.multicast
        yield kind, "batches", plan.batch_chunks, plan.promoted_in_shared > 0, plan.split_k > 1


# test_stream_plans.py has the others.
PLANS = covering([pair for pair in all_candidates(CASES) if not isinstance(pair[1], StreamPlan)], _traits)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_case_describes_its_own_operands(case):
    out = moved(torch.empty(case.shape(case.m, case.n), dtype=case.out_dtype), "cpu", case.misaligned)
    operands = Operands(*(moved(operand, "cpu", case.misaligned) for operand in case.operands()))
    assert replace(describe(operands, out, case.activations), device=torch.device("meta")) == case.problem()


@pytest.mark.gpu
@for_each_plan(PLANS)
def test_plan(case, plan):
    chip, operands = chip_for(case, plan), case.operands()
    result = checked_plan(case, plan, chip, operands)
    assert_same_bits(run_plan(case, plan, chip, operands), result)
    assert_same_bits(run_plan(case, plan, with_few_sms(chip), operands), result)
    assert_identity_returns_weights(case, plan, with_few_sms(chip))


# A CTA of convert_x holds 16384 elements, and reads the rest of a longer token twice.
LONG_CASES = (
    Case(70, 37, 16384 + 1056, "mxfp4", "tiled_tight", "mxfp4"),
    Case(3, 37, 16384 + 48, "nvfp4", activations="nvfp4", x=float16),
)


@pytest.mark.gpu
@for_each_plan(covering(all_candidates(LONG_CASES), lambda case, plan: [(case, getattr(plan, "arithmetic", None))]))
def test_long_tokens(case, plan):
    operands = case.operands()
    operands.x[1, -1] = 100
    checked_plan(case, plan, chip_for(case, plan), operands)
