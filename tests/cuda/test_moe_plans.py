"""Every kind of plan for a mixture of experts, on small ragged layers, and how the planner chooses among them."""

from dataclasses import replace

import pytest
import torch
from torch import float16, float32

from fp4kit.backends.cuda.moe import MoELaunches, bind_moe_plan
from fp4kit.backends.cuda.plan.chip import H100, chip_of
from fp4kit.backends.cuda.plan.moe_planner import MoEPlan, choose_moe_plan, expected_tiles, families, moe_cost
from fp4kit.backends.cuda.sm80_gemm import Sm80Plan
from fp4kit.backends.cuda.sm90_gemm import Sm90Plan
from fp4kit.backends.cuda.stream_gemm import StreamPlan
from support.contract import assert_same_bits
from support.experts import GELU, GELU_ERF, RELU2, SILU, Layer, checked_moe
from support.just_written import assert_reads_what_was_just_written
from support.moe_plans import (
    RAGGED,
    MoECase,
    all_moe_plans,
    checked_moe_plan,
    described,
    gate_plan_traits,
    large_problem,
    moe_plan_name,
    moe_plan_traits,
)
from support.plan_runs import GPU, with_few_sms
from support.plans import AMPERE_AS_PTX, OTHER_CHIPS, covering

CASES = (
    MoECase(3, RAGGED),
    MoECase(2, replace(RAGGED, format="nvfp4", intermediate=272, layout="plain/nvidia", gate=SILU, dtype=float16)),
    MoECase(5, replace(RAGGED, top_k=1, layout="tiled", gate=SILU, dtype=float32, bias=None)),
    MoECase(37, replace(RAGGED, gate=SILU, dtype=float16, layout="tiled_narrow")),
    MoECase(23, replace(RAGGED, format="nvfp4", intermediate=48, layout="tiled", activations="nvfp4"), scaled=True),
    MoECase(150, replace(RAGGED, format="nvfp4", intermediate=272, layout="tiled", gate=SILU)),
    MoECase(150, replace(RAGGED, layout="plain", gate=SILU, activations="mxfp4")),
    MoECase(150, replace(RAGGED, hidden=384, intermediate=256, layout="plain", gate=SILU)),  # Its rows are copied.
    MoECase(300, RAGGED),
    MoECase(300, replace(RAGGED, activations="fp8")),
)
# Without a gate, N is the intermediate size, which need not be a multiple of 32 and can be less than a tile.
OTHER_GATES = (
    MoECase(3, replace(RAGGED, format="nvfp4", intermediate=272, layout="tiled", gate=GELU)),
    MoECase(3, replace(RAGGED, layout="plain", gate=GELU_ERF, dtype=float32)),
    MoECase(3, replace(RAGGED, format="nvfp4", intermediate=272, layout="tiled", gate=RELU2)),
    MoECase(2, replace(RAGGED, format="nvfp4", intermediate=16, layout="plain", gate=RELU2, dtype=float32)),
    MoECase(
        23, replace(RAGGED, format="nvfp4", intermediate=48, layout="tiled", gate=RELU2, activations="nvfp4"), True
    ),
    MoECase(37, replace(RAGGED, gate=GELU_ERF, dtype=float16, layout="tiled_narrow")),
    MoECase(150, replace(RAGGED, layout="plain", gate=RELU2, activations="mxfp4")),
    MoECase(23, replace(RAGGED, format="nvfp4", intermediate=48, layout="plain", gate=GELU, activations="nvfp4")),
    MoECase(37, replace(RAGGED, gate=GELU_ERF, activations="fp8")),
    MoECase(300, replace(RAGGED, gate=GELU, activations="fp8")),
    MoECase(300, replace(RAGGED, format="nvfp4", intermediate=272, layout="tiled", gate=RELU2)),
    MoECase(300, replace(RAGGED, gate=RELU2, activations="fp8")),
)
PLANS = covering(all_moe_plans(CASES), moe_plan_traits) + covering(all_moe_plans(OTHER_GATES), gate_plan_traits)


@pytest.mark.gpu
@pytest.mark.parametrize(("case", "plan"), PLANS, ids=[f"{case}-{moe_plan_name(plan)}" for case, plan in PLANS])
def test_plan(case, plan):
    chip, call = chip_of(GPU), case.call()
    if not chip.has_wgmma:
        pytest.skip("these plans are Hopper's")
    assert_same_bits(checked_moe_plan(call, plan, with_few_sms(chip)), checked_moe_plan(call, plan, chip))


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "sorts"), [(3, False), (37, True)])
def test_a_second_gemm_that_starts_early_reads_nothing_stale(tokens, sorts):
    """The streaming GEMM looks up its expert and copies its weight without waiting for the first."""
    chip, case = chip_of(GPU), MoECase(tokens, RAGGED)
    if not chip.has_wgmma:
        pytest.skip("these plans are Hopper's")
    plans = (plan for _, plan in all_moe_plans([case]) if plan.sorts == sorts and isinstance(plan.down, StreamPlan))
    plan, calls = next(plans), [case.call() for _ in range(2)]
    expected = [checked_moe_plan(call, plan, chip) for call in calls]
    operands, problem = described(calls[0], GPU)
    bound = bind_moe_plan(problem, plan, chip)

    def run():
        bound(operands, out := torch.empty_like(operands.x))
        return out

    assert_reads_what_was_just_written(run, operands, [described(call, GPU)[0] for call in calls], expected)


def _with_several_widths(case):
    """Plans that run both GEMMs alike, in more than one width."""
    problem = case.problem()
    for family in families(problem, H100):
        for _, gemm, indexes_x in family.gate_up:
            plan = MoEPlan(gemm, gemm, True, indexes_x)
            if isinstance(gemm, Sm90Plan) and len(gemm.widths(MoELaunches(problem, plan).gemms[0].grouping)) > 1:
                yield case, plan


def _width_traits(case, plan):
    gemm = plan.gate_up
    yield case, gemm.tile_m >= 128
    yield from (("n", gemm.tile_n, gemm.batch_chunks), ("x", gemm.multicast, plan.indexes_x))


WIDE = (
    MoECase(1600, replace(RAGGED, experts=14, top_k=1)),
    MoECase(1600, replace(RAGGED, experts=14, top_k=1, format="nvfp4", layout="tiled", gate=SILU, dtype=float16)),
)
WIDE_PLANS = covering([pair for case in WIDE for pair in _with_several_widths(case)], _width_traits)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "plan"), WIDE_PLANS, ids=[f"{case}-{moe_plan_name(plan)}" for case, plan in WIDE_PLANS]
)
def test_every_width_with_its_most_and_fewest_tokens(case, plan):
    chip, widths = chip_of(GPU), plan.gate_up.widths(MoELaunches(case.problem(), plan).gemms[0].grouping)
    if not chip.has_wgmma:
        pytest.skip("these plans are Hopper's")
    counts = torch.tensor([*widths, *(width - 7 for width in widths), 1, 2 * widths[0] + 1])
    ids = torch.arange(len(counts)).repeat_interleave(counts)
    call = case._replace(tokens=len(ids)).call() | {"expert_ids": ids[torch.randperm(len(ids)), None]}
    assert_same_bits(checked_moe_plan(call, plan, with_few_sms(chip)), checked_moe_plan(call, plan, chip))


@pytest.mark.gpu
@pytest.mark.parametrize("case", [CASES[0], CASES[2], CASES[6], *OTHER_GATES[:3]], ids=str)
def test_the_ampere_build(case):
    checked_moe_plan(case.call(), choose_moe_plan(case.problem(), AMPERE_AS_PTX), AMPERE_AS_PTX)


@pytest.mark.gpu
@pytest.mark.parametrize(("experts", "tokens"), [(300, 9), (300, 500), (1500, 700), (3000, 40)])
def test_sorting_among_many_experts(experts, tokens):
    layer = Layer(experts, top_k=9, hidden=32, intermediate=32, layout="plain")
    checked_moe(layer.call(tokens, GPU))


@pytest.mark.parametrize("chip", [H100, *OTHER_CHIPS], ids=lambda chip: chip.target)
@pytest.mark.parametrize("tokens", [1, 7, 300, 65536])
def test_scratch_grows_with_the_slots_and_not_with_the_experts(chip, tokens):
    def scratch(experts):
        problem = large_problem(tokens, experts)
        return MoELaunches(problem, choose_moe_plan(problem, chip)).scratch_bytes

    for_each_slot = 3 * 2880 * torch.bfloat16.itemsize + 64
    assert max(scratch(32), scratch(512)) <= 4 * tokens * for_each_slot + 2048


def test_one_token_takes_two_launches():
    problem = large_problem(1)
    assert len(MoELaunches(problem, choose_moe_plan(problem, H100)).in_order(H100)) == 2


@pytest.mark.parametrize(("hidden", "intermediate", "gate"), [(2048, 768, SILU), (2688, 1856, RELU2)])
def test_k_is_not_cut_short_when_the_tiles_fill_the_chip(hidden, intermediate, gate):
    plan = choose_moe_plan(large_problem(16, 128, 6, hidden, intermediate, "nvfp4", gate), H100)
    for gemm in (plan.gate_up, plan.down):
        assert gemm.split_k == 1
        assert (gemm.warps if isinstance(gemm, Sm80Plan) else gemm.cta_split_k) <= 4


def test_the_tiles_hold_the_worst_routing():
    problem = large_problem(100)
    launches = MoELaunches(problem, choose_moe_plan(problem, H100))
    width = launches.plan.down.tile_m
    singles = problem.experts - 1
    assert singles + -((singles - problem.slots) // width) <= launches.most_tiles
    assert expected_tiles(problem, width) <= launches.most_tiles


@pytest.mark.parametrize("tokens", [2, 256])
def test_the_cost_that_is_fitted_is_the_cost_that_ranks(tokens):
    problem = large_problem(tokens)
    for family in families(problem, H100):
        assert moe_cost(problem, family.plan(), H100) == pytest.approx(family.cost)
