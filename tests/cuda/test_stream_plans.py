"""The streaming GEMMs' plans, on small ragged problems."""

from dataclasses import dataclass, replace

import pytest
import torch
from torch import bfloat16, float16, float32

from fp4kit.backends.cuda.linear import bind_plan
from fp4kit.backends.cuda.plan.chip import H100, chip_of
from fp4kit.backends.cuda.plan.planner import candidates
from fp4kit.backends.cuda.stream_gemm import StreamPlan
from fp4kit.backends.gates import Gate
from fp4kit.backends.operands import describe_linear
from support.cases import Case, moved
from support.contract import assert_contract, assert_same_bits
from support.experts import GELU, GPT_OSS, RELU2, SILU
from support.plan_runs import GPU, weight_over_the_range
from support.plans import covering, for_each_plan
from support.truth import decoded, true_gate, true_linear
from support.views import assert_surroundings_intact, awkward


@dataclass(frozen=True)
class Streamed:
    plain: Case
    gate: Gate | None = None

    def __str__(self):
        return f"{self.plain}-{self.gate._name}" if self.gate else str(self.plain)

    def plans(self):
        """A chip of one SM has use for those with several CTAs on an SM."""
        problem = replace(self.plain.problem(), gate=self.gate)
        plans = (plan for chip in (replace(H100, sms=1), H100) for plan in candidates(problem, chip))
        return [plan for plan in dict.fromkeys(plans) if isinstance(plan, StreamPlan)]


# The long rows go round the ring of stages several times.
PLAIN = (
    Streamed(Case(1, 275, 8208, "nvfp4", "tiled", bias=float16, scaled=True)),
    Streamed(Case(5, 131, 96, "mxfp4", "tiled_narrow", x=float16, out=float32)),
    Streamed(Case(7, 390, 2880, "nvfp4", "tiled", x=float16, scaled=True)),
    Streamed(Case(13, 326, 4128, "mxfp4", "tiled", bias=bfloat16)),
    Streamed(Case(37, 134, 2880, "mxfp4", "tiled_tight", x=float16, scaled=True)),
    Streamed(Case(64, 329, 3088, "nvfp4", "tiled", bias=float32)),
    Streamed(Case(115, 200, 2080, "mxfp4", "tiled_tight")),
    Streamed(Case(6, 709, 416, "mxfp4", "tiled_narrow", x=float16, bias=float16, scaled=True)),
)
# Neither half starts on a band of 64 rows.
GATED = (
    Streamed(Case(1, 2 * 176, 1056, "mxfp4", "tiled_narrow", x=float16, bias=float16, scaled=True), SILU),
    Streamed(Case(3, 2 * 85, 1040, "nvfp4", "tiled", bias=bfloat16), GPT_OSS),
    Streamed(Case(19, 2 * 160, 2880, "nvfp4", "tiled", scaled=True), GELU),
    Streamed(Case(29, 131, 1056, "mxfp4", "tiled_tight"), RELU2),
)
# These follow convert_x. With "nvfp4" or a packed x, each token has a tensor scale.
CONVERTED = (
    Streamed(Case(1, 275, 2080, "mxfp4", "tiled_tight", "mxfp4", bias=bfloat16)),
    Streamed(Case(7, 131, 1040, "nvfp4", "tiled", "nvfp4", x=float16, bias=float16)),
    Streamed(Case(21, 198, 1056, "mxfp4", "tiled", "fp8", x=float32)),
    Streamed(Case(45, 134, 3088, "nvfp4", "tiled", "nvfp4", bias=float32, scaled=True)),
    Streamed(Case(5, 709, 416, "mxfp4", "tiled_narrow", x="nvfp4", out=float32, scaled=True)),
    Streamed(Case(90, 70, 1056, "nvfp4", "tiled", x="mxfp4", scaled=True)),
    Streamed(Case(13, 131, 1040, "nvfp4", "tiled", x=float16, misaligned=True)),
    Streamed(Case(6, 2 * 176, 1040, "nvfp4", "tiled", "nvfp4", bias=bfloat16), SILU),
)


def _traits(case, plan):
    kind = plan.uses_wgmma
    yield case, kind, plan.split_k > 1, plan.passes > 1
    yield kind, "warps", plan.consumer_warps > 16, plan.passes
    yield kind, "split", plan.split_k, plan.cta_split_k > 1
    yield kind, "strips", plan.strips % 4, plan.strips > 4, bool(case.gate and case.gate._has_halves)
    yield kind, "partials", plan.partials_in_stages, plan.ctas_per_sm


PLANS = covering([(case, plan) for case in (*PLAIN, *GATED, *CONVERTED) for plan in case.plans()], _traits)


def _bound(case, plan, x, weight, bias, input_scale, out):
    if not chip_of(GPU).has_wgmma:
        pytest.skip("these plans are Hopper's")
    problem = describe_linear(x, weight, bias, case.plain.activations, input_scale, out, case.gate)
    return bind_plan(problem, plan, chip_of(GPU))


def _check(case, plan, operands):
    x, weight, bias, input_scale = operands
    truth = true_linear(x, weight, bias, activations=case.plain.activations, input_scale=input_scale)
    truth = true_gate(truth, case.gate) if case.gate else truth
    operands = [moved(each, GPU, case.plain.misaligned) for each in operands]
    outs = [
        awkward(torch.full(truth.shape, torch.nan, dtype=case.plain.out_dtype, device=GPU), "padded") for _ in range(2)
    ]
    for out in outs:
        _bound(case, plan, *operands, out)(*operands, out)
        assert_surroundings_intact(out)
    assert_contract(outs[0].cpu(), truth, case.plain.activations)
    assert_same_bits(*outs)


@pytest.mark.gpu
@for_each_plan(PLANS)
def test_plan(case, plan):
    _check(case, plan, case.plain.operands())


@pytest.mark.gpu
@for_each_plan([(case, plan) for case, plan in PLANS if case.plain.activations and case.plain.m > 3])
def test_a_quantized_token_affects_no_other(case, plan):
    operands = case.plain.operands()
    operands.x[0, -1] = torch.nan
    operands.x[1] = 0
    operands.x[2] *= 4
    _check(case, plan, operands)


@pytest.mark.gpu
@for_each_plan(covering([pair for pair in PLANS if pair[0] in PLAIN], lambda case, plan: [(case, plan.uses_wgmma)]))
def test_the_identity_returns_the_weights(case, plan):
    """The scales are from all the range of the layout. A plan takes one tile of tokens at a time."""
    plain = weight_over_the_range(case.plain)
    weight, k, tokens = moved(case.plain.laid_out(plain), GPU), case.plain.k, plan.tile_m
    x = torch.eye(k + -k % tokens, k, dtype=case.plain.x, device=GPU).split(tokens)
    outs = torch.full((len(x), tokens, case.plain.n), torch.nan, dtype=case.plain.out_dtype, device=GPU)
    out = outs[0].clone()
    run = _bound(case, plan, x[0], weight, None, None, out)
    for tile, result in zip(x, outs, strict=True):
        run(tile, weight, None, None, out)
        result.copy_(out)
    expected = decoded(plain).T.to(case.plain.out_dtype)
    assert_same_bits(outs.flatten(0, 1)[:k].cpu() + 0.0, expected + 0.0)  # A sum of zeros loses their sign.
