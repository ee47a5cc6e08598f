"""The planner and the launches that it leads to, without a GPU."""

import random
from dataclasses import replace

import pytest
import torch

from fp4kit.backends.cuda.gemv import GemvPlan
from fp4kit.backends.cuda.jit.params import members
from fp4kit.backends.cuda.operands import FP8, TILE_K, WGMMA_ROWS
from fp4kit.backends.cuda.plan import planner
from fp4kit.backends.cuda.plan.chip import H100, REGISTERS_PER_SM, RESERVED_SHARED_BYTES, WARP_SIZE, WARPGROUP_SIZE
from fp4kit.backends.cuda.plan.planner import candidates, choose_plan, cost, plan_launches
from fp4kit.backends.cuda.quantize_gemm import QuantizeGemmPlan
from fp4kit.backends.cuda.sm80_gemm import Sm80Plan
from fp4kit.backends.cuda.sm90_gemm import Sm90Plan
from fp4kit.backends.cuda.stream_gemm import StreamPlan
from fp4kit.formats.layouts import ceil_div
from support.cases import PREPARED_SCALES, Case
from support.makers import ACTIVATIONS, BLOCK, FLOAT_DTYPES
from support.plans import AMPERE_AS_PTX, OTHER_CHIPS

every_chip = pytest.mark.parametrize("chip", [H100, *OTHER_CHIPS, AMPERE_AS_PTX], ids=lambda chip: chip.target)

MOST_THREADS, MOST_CLUSTER_CTAS, MOST_BOX_LINES = 1024, 8, 256
MOST_KERNELS_FOR_A_WEIGHT = 30


def _odd_case(draw):
    def size(bits):
        return int(2 ** draw.uniform(0, bits))

    format = draw.choice(list(BLOCK))
    x = draw.choice([*FLOAT_DTYPES, *FLOAT_DTYPES, *BLOCK])
    activations = None if x in BLOCK else draw.choice(ACTIVATIONS)
    n, k = size(18), size(12) * max(BLOCK.get(name, 0) for name in (format, x, activations))
    prepared = list(PREPARED_SCALES) if format == "mxfp4" else ["tiled"] * 3
    layout = draw.choice(["plain", "plain/nvidia", "aiter" if n % 16 == k % 64 == 0 else "plain/aiter", *prepared])
    m, batch = draw.choice([1, size(6), size(15)]), draw.choice([1, 1, size(7)])
    out, bias = (draw.choice([None, None, *FLOAT_DTYPES]) for _ in range(2))
    return Case(m, n, k, format, layout, activations, x, out, batch, bias, draw.random() < 0.5, draw.random() < 0.2)


def _odd_problems(count, seed):
    draw = random.Random(seed)
    return [_odd_case(draw).problem() for _ in range(count)]


def _assert_valid_launch(launch, chip):
    assert 0 < launch.ctas < 2**31
    assert 0 < launch.threads <= MOST_THREADS
    assert launch.threads % WARP_SIZE == 0
    assert launch.cluster <= (MOST_CLUSTER_CTAS if chip.has_clusters else 1)
    assert launch.ctas % launch.cluster == 0
    assert launch.shared_bytes + RESERVED_SHARED_BYTES <= chip.shared_bytes
    assert all(0 <= value < 2**63 for _, value in members(launch.params) if isinstance(value, int))
    if box := launch.box:
        assert 0 < box.lines <= min(MOST_BOX_LINES, box.shape[1])
        assert all(0 < size < 2**32 for size in box.shape)
        assert all(stride * box.element_bytes in range(16, 2**40, 16) for stride in box.strides)


def _assert_valid_gemm(problem, plan, chip):
    assert chip.has_wgmma
    assert plan.k_parts <= ceil_div(problem.k, TILE_K)
    assert plan.multicast == 1 or plan.k_parts == 1
    assert plan.stages % plan.cta_split_k == 0
    assert plan.stages >= 2 * plan.cta_split_k  # A slice holds one stage while it waits for the next.
    assert plan.ctas_per_sm * (plan.shared_bytes + RESERVED_SHARED_BYTES) <= chip.shared_bytes
    assert plan.ctas_per_sm * plan.threads * plan.launch_registers <= REGISTERS_PER_SM
    traded = plan.producer_registers + plan.consumers * plan.consumer_registers
    assert traded * WARPGROUP_SIZE <= plan.threads * plan.launch_registers
    assert not plan.repacks or problem.weight.code_layout.name != "prepared"
    assert not plan.copies_rows(problem) or (
        problem.n % WGMMA_ROWS == problem.k % TILE_K == 0 and problem.weight.aligned
    )
    if plan.arithmetic == FP8:
        assert problem.weight.format.name == "mxfp4"
        assert plan.repacks or problem.weight.scale_layout.key == "tiled_tight"
        assert problem.activations in ("fp8", "mxfp4") or problem.x.format.name == "mxfp4"


def _assert_valid_stream(problem, plan, chip):
    k_tiles = ceil_div(problem.k, TILE_K)
    assert chip.has_wgmma
    assert problem.weight.code_layout.name == "prepared"
    assert plan.split_k * plan.cta_split_k <= k_tiles
    assert plan.stages % plan.cta_split_k == 0
    assert plan.stages >= min(2 * plan.cta_split_k, plan.passes * ceil_div(k_tiles, plan.split_k))
    shared_bytes = plan.launch(problem, chip).shared_bytes
    assert chip.shared_bytes // (shared_bytes + RESERVED_SHARED_BYTES) == plan.ctas_per_sm


def _assert_valid(problem, plan, chip):
    for launch in plan_launches(problem, plan, chip):
        _assert_valid_launch(launch, chip)
    assert plan.ctas_per_sm >= 1
    if isinstance(plan, GemvPlan):
        assert problem.m == 1
        assert problem.x.format == problem.weight.format
        assert plan.group_rows <= min(plan.lanes, WARP_SIZE)
    elif isinstance(plan, QuantizeGemmPlan):
        assert plan.k_parts * plan.turns * TILE_K >= problem.k
        assert plan.quantizers % plan.groups == 0
        assert problem.batch == 1
        assert problem.x.dtype == problem.out.dtype == torch.bfloat16
    elif isinstance(plan, Sm80Plan):
        assert plan.split_k <= ceil_div(problem.k, TILE_K)
        assert plan.converts_x or problem.activations not in ("fp8", "nvfp4")
    elif isinstance(plan, StreamPlan):
        _assert_valid_stream(problem, plan, chip)
    else:
        _assert_valid_gemm(problem, plan, chip)


@every_chip
def test_odd_problems_get_valid_plans(chip):
    for problem in _odd_problems(300 if chip == H100 else 80, chip.capability + chip.as_ptx):
        _assert_valid(problem, choose_plan(problem, chip), chip)


def test_every_candidate_is_valid():
    kinds = set()
    for problem in (*_odd_problems(60, seed=0), Case(70, 208, 1056, activations="mxfp4").problem()):
        for plan in candidates(problem, H100):
            _assert_valid(problem, plan, H100)
            kinds.add(type(plan))
    assert kinds == {GemvPlan, QuantizeGemmPlan, Sm80Plan, Sm90Plan, StreamPlan}


def test_a_plan_depends_on_the_problem_and_the_chip_alone(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: pytest.fail("the planner asked for a GPU"))
    problems = _odd_problems(40, seed=1)
    plans = [choose_plan(problem, H100) for problem in problems]
    planner._cheapest.cache_clear()
    elsewhere = [replace(problem, device=torch.device("cuda", 3)) for problem in reversed(problems)]
    assert [choose_plan(problem, H100) for problem in elsewhere] == plans[::-1]


@pytest.mark.parametrize("chip", [H100, OTHER_CHIPS[0]], ids=lambda chip: chip.target)
@pytest.mark.parametrize(
    "case",
    [
        Case(1, 4096, 4096, "nvfp4", "tiled"),
        Case(1, 2880, 2880, "mxfp4", "aiter", "mxfp4"),
        Case(1, 4096, 14336, "mxfp4", "tiled_tight", "fp8", x=torch.float16),
    ],
    ids=str,
)
def test_a_weight_needs_few_kernels_for_every_m(case, chip):
    problem = case.problem()
    problems = (replace(problem, m=m) for m in range(1, 4097))
    sources = {launch.source for each in problems for launch in plan_launches(each, choose_plan(each, chip), chip)}
    assert len(sources) <= MOST_KERNELS_FOR_A_WEIGHT


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (28672, 4096), (2880, 2880)])
def test_planning_for_a_rounded_m_costs_little(n, k):
    for m in (17, 40, 65, 129, 200, 257, 513, 1000, 1025, 2049):
        problem = Case(m, n, k, "mxfp4", "tiled_tight").problem()
        best = min(cost(problem, plan, H100) for plan in candidates(problem, H100))
        assert cost(problem, choose_plan(problem, H100), H100) <= 1.2 * best, m


def test_tma_is_asked_for_hardly_any_absent_tokens():
    for m in range(17, 1200, 16):
        problem = Case(m, 4096, 4096, "mxfp4", "tiled_tight").problem()
        plan = choose_plan(problem, H100)
        if box := plan_launches(problem, plan, H100)[-1].box:
            tiles = ceil_div(m, plan.tile_m)
            assert box.lines <= plan.tile_m
            assert m <= tiles * box.lines < m + tiles


@every_chip
@pytest.mark.parametrize("layout", ["aiter", "tiled_tight"])
def test_mxfp4_activations_take_one_launch_for_few_tokens_and_never_three(chip, layout):
    on_widest = 0 if chip.has_wgmma and layout in PREPARED_SCALES else 8  # Streaming it pays for a second launch.
    for n, k, few in ((2880, 512, 16), (2112, 7168, 16), (4096, 4096, 8), (28672, 4096, on_widest)):
        for m in (1, 4, 9, 16, 17, 64, 256, 4096):
            problem = Case(m, n, k, "mxfp4", layout, "mxfp4").problem()
            assert len(plan_launches(problem, choose_plan(problem, chip), chip)) <= (1 if m <= few else 2)


@pytest.mark.parametrize("activations", filter(None, ACTIVATIONS))
@pytest.mark.parametrize("m", [1, 8, 16, 64])
def test_a_wide_weight_is_streamed_with_quantized_activations_too(m, activations):
    problem = Case(m, 28672, 4096, "nvfp4", "tiled", activations).problem()
    plan = choose_plan(problem, H100)
    assert isinstance(plan, StreamPlan)
    assert plan.convert_x(problem)


@pytest.mark.parametrize("activations", ACTIVATIONS)
def test_scratch_does_not_depend_on_n(format, activations):
    small, large = (Case(50, n, 1056, format, "plain", activations, torch.float32).problem() for n in (8, 1 << 20))
    converts = {(plan.convert_x(small), plan.convert_x(large)) for plan in candidates(large, H100)}
    sizes = [(first.scratch_bytes, second.scratch_bytes) for first, second in converts - {(None, None)}]
    assert sizes
    assert all(first == second <= 2 * 50 * 1056 * torch.float32.itemsize for first, second in sizes)
