"""Every kernel and every kind of plan builds with the oldest NVRTC that torch brings. `make test-cuda12` runs this."""

import os
from dataclasses import replace

import pytest
from torch import float16, float32

from fp4kit.backends.cuda import conversions, linear_launches, moe_launches
from fp4kit.backends.cuda.gemv import GemvPlan
from fp4kit.backends.cuda.jit.compiler import build
from fp4kit.backends.cuda.moe import MoELaunches
from fp4kit.backends.cuda.operands import FP8
from fp4kit.backends.cuda.plan.chip import H100
from fp4kit.backends.cuda.plan.planner import plan_launches
from fp4kit.backends.cuda.quantize_gemm import QuantizeGemmPlan
from fp4kit.backends.cuda.sm80_gemm import Sm80Plan
from fp4kit.backends.cuda.stream_gemm import StreamPlan
from support.builds import checked_build
from support.cases import Case
from support.decoding import decoding_launches
from support.experts import GELU_ERF, RELU2, SILU
from support.moe_plans import RAGGED, MoECase, all_moe_plans, large_problem
from support.plans import OTHER_CHIPS, all_candidates, covering

if "FP4KIT_TEST_NVRTC" not in os.environ:
    pytest.skip("needs the NVRTC that `make test-cuda12` installs", allow_module_level=True)

CASES = (
    Case(1, 131, 2880, "nvfp4", "plain/nvidia", x="nvfp4", out=float16),
    Case(7, 144, 1088, "mxfp4", "aiter", "mxfp4"),
    Case(3, 131, 1040, "nvfp4", "tiled", "nvfp4", x=float16),
    Case(5, 131, 1040, "nvfp4", "tiled"),
    Case(70, 131, 1040, "nvfp4", x=float32, misaligned=True),
    Case(130, 262, 1056, "mxfp4", "tiled_narrow", x=float16),
    Case(135, 131, 1056, "mxfp4", x="mxfp4"),
    Case(211, 262, 2880, "mxfp4", "tiled_tight", "fp8"),
)
EXPERTS = (MoECase(2, RAGGED), MoECase(100, replace(RAGGED, gate=SILU)))
AMPERE, BLACKWELL = OTHER_CHIPS[0], OTHER_CHIPS[-1]


def _traits(case, plan):
    yield case, type(plan)
    if isinstance(plan, Sm80Plan):
        yield from (("split", plan.split_k > 1), ("depth", plan.depth), ("converts", plan.converts_x))
    elif isinstance(plan, QuantizeGemmPlan):
        yield type(plan), plan.split_k > 1, plan.cta_split_k > 1
    elif isinstance(plan, StreamPlan):
        yield "stream", plan.uses_wgmma, plan.split_k > 1
    elif not isinstance(plan, GemvPlan):
        is_fp8 = plan.arithmetic == FP8
        yield is_fp8, plan.split_k > 1, plan.cta_split_k > 1, plan.multicast
        yield is_fp8, "repacks", plan.repacks, plan.promoted_in_shared > 0
        yield from (("tile_n", plan.tile_n), ("ctas", plan.ctas_per_sm), (is_fp8, "batch", plan.batch_chunks))


def _moe_traits(case, plan):
    yield plan.sorts, plan.indexes_x, type(plan.gate_up)
    yield plan.sorts, type(plan.down)


def _conversions(chip):
    problem, shape = CASES[2].problem(), (1, 3, CASES[2].k)
    yield conversions.amax_launch(problem.x, shape, chip.sms)
    yield conversions.quantize_launch(problem.x, shape, "nearest", None)
    yield conversions.quantize_launch(problem.x, shape, "search", None)
    yield conversions.quantize_launch(problem.x, (1, 3, 1024), "even", None)
    yield conversions.dequantize_launch(problem.weight, shape, float16)


def _on_hopper():
    for case, plan in covering(all_candidates(CASES), _traits):
        yield from plan_launches(case.problem(), plan, H100)
    for case, plan in covering(all_moe_plans(EXPERTS), _moe_traits):
        yield from MoELaunches(case.problem(), plan).in_order(H100)
    for gate in (GELU_ERF, RELU2):
        yield from moe_launches(MoECase(2, replace(RAGGED, gate=gate)).problem(), H100)
    yield from _conversions(H100)
    yield from decoding_launches(H100)


def _without_wgmma(chip):
    for case in CASES[:3]:
        yield from linear_launches(case.problem(), chip)
    yield from moe_launches(large_problem(16), chip)
    yield from _conversions(chip)


def _distinct(launches):
    return [pytest.param(each, id=source.name) for source, each in {each.source: each for each in launches}.items()]


def test_the_old_compiler_is_the_one_loaded():
    from cuda.bindings import nvrtc

    assert "{}.{}".format(*nvrtc.nvrtcVersion()[1:]) == os.environ["FP4KIT_TEST_NVRTC"]


@pytest.mark.parametrize("launch", _distinct(_on_hopper()))
def test_hopper(launch):
    checked_build(launch, H100)


@pytest.mark.parametrize("launch", _distinct(_without_wgmma(AMPERE)))
def test_ampere(launch):
    checked_build(launch, AMPERE)


@pytest.mark.parametrize("launch", _distinct(_without_wgmma(BLACKWELL)))
def test_a_chip_that_it_does_not_know_gets_portable_ptx(launch, tmp_path, monkeypatch):
    monkeypatch.setenv("FP4KIT_CACHE_DIR", str(tmp_path))
    assert b"\n.target sm_90\n" in build(launch.source, BLACKWELL.target)
