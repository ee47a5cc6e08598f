"""The FP8 tensor cores: operands that they cannot hold under one scale, and sums that their accumulator truncates."""

import pytest
import torch

import fp4kit
from fp4kit import FP4Tensor
from fp4kit.backends.cuda.operands import FP8
from fp4kit.backends.cuda.plan.chip import H100
from fp4kit.backends.cuda.plan.planner import choose_plan
from fp4kit.backends.cuda.quantize_gemm import QuantizeGemmPlan
from support.cases import PREPARED_SCALES, Case, Operands
from support.contract import assert_same_bits
from support.makers import NAN_SCALE, random_floats
from support.plan_runs import checked_plan, chip_for, run_plan, with_few_sms
from support.plans import all_candidates, covering, for_each_plan

pytestmark = pytest.mark.gpu

LONG_K = 4096
CASES = [
    *(Case(200, 262, LONG_K, "mxfp4", layout, way) for layout in ("plain", "tiled_tight") for way in ("fp8", "mxfp4")),
    Case(141, 199, 1056, "mxfp4", "plain/aiter", "mxfp4", batch=2),
]


def _traits(case, plan):
    yield case, plan.k_parts > 1
    yield plan.repacks, plan.split_k > 1, plan.cta_split_k > 1, plan.multicast
    yield plan.repacks, "promoted", plan.promoted_in_shared > 0
    yield "tile_n", plan.warpgroups_n


def _one_launch_traits(case, plan):
    yield case, plan.split_k > 1
    yield from (("slices", plan.cta_split_k > 1), ("runs", plan.turns > 4), ("tile_m", plan.tile_m))


ONE_LAUNCH_CASES = [Case(41, 208, LONG_K, "mxfp4", "aiter", "mxfp4"), Case(41, 208, 1056, "mxfp4", "plain", "mxfp4")]
PLANS = [
    *covering([pair for pair in all_candidates(CASES) if pair[1].arithmetic == FP8], _traits),
    *covering(
        [pair for pair in all_candidates(ONE_LAUNCH_CASES) if isinstance(pair[1], QuantizeGemmPlan)], _one_launch_traits
    ),
]


def _plans(condition):
    return for_each_plan([(case, plan) for case, plan in PLANS if condition(case)])


def _x(case):
    return random_floats(case.shape(case.m, case.k))


def _checked(case, plan, x, plain):
    """With few SMs a CTA goes from one path to the other, and back."""
    return checked_plan(case, plan, with_few_sms(chip_for(case, plan)), Operands(x, case.laid_out(plain)))


@_plans(lambda case: case.layout not in PREPARED_SCALES)
def test_rows_whose_scales_spread_too_far(case, plan):
    x, (codes, scales) = _x(case), case.plain_weight().to_packed()
    row_scales = torch.ones(case.shape(case.n, 1))
    # The one large block meets zeros, and the tensor scale makes the small ones count.
    x[..., 32:64] = 0
    for row, drop in ((70, 12), (75, 20), (case.n - 1, 60)):
        scales[..., row, :] -= drop
        scales[..., row, 1], row_scales[..., row, :] = 127, 2.0**drop
    scales[..., 3, :] += 30
    row_scales[..., 3, :] = 2.0**-30
    _checked(case, plan, x, FP4Tensor.from_packed(codes, scales, "mxfp4", tensor_scale=row_scales))


@_plans(lambda case: case.activations == "mxfp4")
def test_tokens_whose_blocks_spread_too_far(case, plan):
    x, weight = _x(case), case.plain_weight()
    weight._codes[..., 16:32] = 0
    for token, rise in ((0, 15), (9, 18), (case.m - 1, 60)):
        x[..., token, 32:64] *= 2.0**rise
    _checked(case, plan, x, weight)


@_plans(lambda case: True)
def test_extreme_rows_meet_opposite_tokens(case, plan):
    x, weight = _x(case), case.plain_weight()
    weight._scales.sub_(weight._scales.min()).add_(2)
    _checked(case, plan, x * 2.0**120, weight)
    if case.layout not in PREPARED_SCALES:
        weight._scales.add_(252 - weight._scales.max())
        _checked(case, plan, x * 2.0**-110, weight)


@_plans(lambda case: True)
def test_scales_of_zero_blocks_change_nothing(case, plan):
    x, weight = _x(case), case.plain_weight()
    x[..., 64:96], x[..., 5, :] = 0, 0
    weight._codes[..., 16:32], weight._codes[..., ::2, 48:64] = 0x80, 0
    weight._scales[..., 1], weight._scales[..., ::2, 3] = 120, 120
    ordinary = _checked(case, plan, x, weight)
    weight._scales[..., 1], weight._scales[..., ::2, 3] = 0, 128 if case.layout in PREPARED_SCALES else 252
    assert_same_bits(run_plan(case, plan, chip_for(case, plan), Operands(x, case.laid_out(weight))), ordinary)


@_plans(lambda case: True)
def test_nan_reaches_its_own_outputs_and_no_others(case, plan):
    x, weight = _x(case), case.plain_weight()
    x[..., 5, 200], x[..., -1, -1] = torch.nan, torch.inf
    rows = 0
    if case.layout not in PREPARED_SCALES:
        weight._scales[..., 9, 2] = weight._scales[..., 130, -1] = NAN_SCALE["mxfp4"]
        weight._codes[..., 130, :], rows = 0, 2
    assert _checked(case, plan, x, weight).isnan().sum() == case.batch * (2 * case.n + (case.m - 2) * rows)


@_plans(lambda case: case.k == LONG_K)
def test_products_of_one_sign(case, plan):
    _checked(case, plan, _x(case).abs(), fp4kit.quantize(random_floats((case.n, case.k)).abs(), "mxfp4"))


@_plans(lambda case: case.k == LONG_K)
def test_x_equal_to_the_weight(case, plan):
    # One sum dominates each row. At this size it lies high in a binade, so that its own rounding does not use up the
    # bound and hide the accumulator's error.
    dense = 1.33 * random_floats((case.n, case.k))
    weight = fp4kit.quantize(dense, "mxfp4")
    _checked(case, plan, weight.dequantize(torch.bfloat16)[: case.m], weight)
    _checked(case, plan, dense[: case.m], weight)


@pytest.mark.parametrize("layout", PREPARED_SCALES)
@pytest.mark.parametrize("activations", ["fp8", "mxfp4"])
def test_each_layout_of_prepared_scales(layout, activations):
    case = Case(600, 1094, 1056, "mxfp4", layout, activations)
    plan = choose_plan(case.problem(), H100)
    checked_plan(case, plan, chip_for(case, plan), case.operands())
