"""The kernel that quantizes and multiplies in one launch: its rounding, the ends of its window, and what it serves."""

from dataclasses import replace

import pytest
import torch

import fp4kit
from fp4kit.backends.cuda.linear import bind_plan
from fp4kit.backends.cuda.plan.chip import H100
from fp4kit.backends.cuda.plan.planner import candidates, choose_plan
from fp4kit.backends.cuda.quantize_gemm import QuantizeGemmPlan
from fp4kit.formats.layouts import round_up
from support.cases import Case, Operands, describe, moved
from support.contract import assert_same_bits
from support.experts import SILU
from support.makers import random_fp4
from support.plan_runs import GPU, chip_for, run_plan
from support.plans import OTHER_CHIPS
from support.truth import decoded

BLOCK = 32
# These scale bytes reach well past both ends of the window of fp4/e5m2.cuh.
SCALES = range(104, 143)
SQUARE = Case(16, 128, 128, activations="mxfp4")
PLAN = QuantizeGemmPlan(tile_n=64, cta_split_k=1, tile_m=8, split_k=1, turns=1)


def _identity():
    return fp4kit.quantize(torch.eye(SQUARE.k), "mxfp4")


def _product(x, weight):
    """A sum of zeros loses their sign."""
    return run_plan(SQUARE, PLAN, chip_for(SQUARE, PLAN), Operands(x, weight)) + 0.0


@pytest.mark.gpu
@pytest.mark.parametrize("amax", [3.5, 4, 6.96875])
def test_every_value_under_every_scale_rounds_as_quantize_does(amax):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    values = values[(values.abs() <= amax) & ((values.abs() > 2**-9) | (values.abs() < 2**-125))]
    tile_values = PLAN.tile_m * SQUARE.k // BLOCK * (BLOCK - 1)
    blocks = values.repeat(2)[: round_up(len(values), tile_values)].view(-1, BLOCK - 1)
    blocks = torch.cat((blocks, torch.full((len(blocks), 1), -amax, dtype=torch.bfloat16)), dim=1)
    # The largest value takes every place in turn. A tile has one scale, so that it takes one path.
    blocks = torch.stack([block.roll(i) for i, block in enumerate(blocks)])
    x = torch.cat([blocks.view(-1, SQUARE.k) * 2.0 ** (scale - 127) for scale in SCALES])
    assert_same_bits(_product(x, _identity()), fp4kit.quantize(x, "mxfp4").dequantize(torch.bfloat16) + 0.0)


@pytest.mark.gpu
def test_every_code_under_every_scale_comes_through():
    warp_rows = 16
    weight = random_fp4("mxfp4", (warp_rows * len(SCALES), SQUARE.k))
    weight._scales.copy_(torch.tensor(SCALES).repeat_interleave(warp_rows)[:, None])
    expected = decoded(weight).T.to(torch.bfloat16) + 0.0
    assert_same_bits(_product(torch.eye(SQUARE.k, dtype=torch.bfloat16), weight), expected)


@pytest.mark.gpu
def test_views_are_read_and_written_by_their_strides():
    x, weight, *_ = replace(SQUARE, m=5).operands()
    wide_x, wide_out = (torch.full((7, 200), torch.nan, dtype=torch.bfloat16, device=GPU) for _ in range(2))
    operands = Operands(wide_x[1:6, 8:136].copy_(x), moved(weight, GPU))
    out = wide_out[1:6, 16:144]
    bind_plan(describe(operands, out, "mxfp4"), PLAN, chip_for(SQUARE, PLAN))(*operands, out)
    assert_same_bits(out.cpu() + 0.0, _product(x, weight))
    assert wide_out.isnan().sum() == wide_out.numel() - out.numel()


def _is_served(problem, chip=H100):
    return any(isinstance(plan, QuantizeGemmPlan) for plan in candidates(problem, chip))


@pytest.mark.parametrize(
    "change",
    [
        {"activations": None},
        {"activations": "fp8"},
        {"format": "nvfp4"},
        {"layout": "tiled_tight"},
        {"x": torch.float16},
        {"out": torch.float32},
        {"batch": 2},
        {"n": 136},
        {"m": 8},
        {"m": 2048},
        {"k": 1 << 16},
        {"misaligned": True},
    ],
    ids=str,
)
def test_other_calls_are_left_to_the_other_kernels(change):
    assert _is_served(SQUARE.problem())
    assert not _is_served(replace(SQUARE, **change).problem())


def test_gates_huge_strides_and_other_chips_are_left_to_the_other_kernels():
    problem = SQUARE.problem()
    assert not _is_served(replace(problem, gate=SILU))
    assert not _is_served(replace(problem, x=replace(problem.x, strides=(0, 2**31, 1))))
    assert not _is_served(replace(problem, out=replace(problem.out, strides=(0, 2**31, 1))))
    assert not any(_is_served(problem, chip) for chip in OTHER_CHIPS)


def test_few_rows_and_a_long_k_are_split_over_a_cluster():
    plan = choose_plan(Case(16, 1536, 8192, activations="mxfp4").problem(), H100)
    assert isinstance(plan, QuantizeGemmPlan)
    assert plan.split_k > 2
