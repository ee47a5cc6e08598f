"""The plans of gated calls and of listed groups, which alone take weights in several allocations or copy their rows."""

import re
from dataclasses import dataclass, replace

import pytest
import torch

pytest.importorskip("cuda.bindings.nvrtc")

from fp4kit.backends import cuda
from fp4kit.backends.cuda import groups, linear
from fp4kit.backends.cuda.jit.config import KERNELS
from fp4kit.backends.cuda.jit.params import Pointer, members
from fp4kit.backends.cuda.operands import FP8, MOST_GROUPS
from fp4kit.backends.cuda.plan.chip import H100, chip_of
from fp4kit.backends.cuda.plan.planner import candidates
from fp4kit.backends.cuda.sm90_gemm import Sm90Plan
from fp4kit.backends.gates import Gate
from fp4kit.backends.interface import JoinsGroups
from fp4kit.backends.operands import describe_linear
from fp4kit.tasks import dual_gemm, group_gemm
from fp4kit.tasks.gemm import gemm_problem
from support.builds import checked_build
from support.cases import Case, moved
from support.contract import assert_contract, assert_same_bits
from support.experts import GELU, GPT_OSS, RELU2, SILU
from support.makers import random_fp4
from support.plan_runs import GPU, with_few_sms
from support.plans import OTHER_CHIPS, all_candidates, covering, for_each_plan
from support.truth import true_gate, true_linear
from support.views import assert_surroundings_intact, awkward, with_nan_padding


@dataclass(frozen=True)
class Gated:
    plain: Case
    gate: Gate
    separate_up: bool = False

    def __str__(self):
        return f"{self.plain}-{self.gate._name}{'-separate' * self.separate_up}"

    def problem(self):
        """All but the strides of the batch and of the result."""
        return replace(self.plain.problem(), gate=self.gate, separate_up=self.separate_up)


GATED = (
    # The producer copies these weights' rows. No tile divides the first two.
    Gated(Case(270, 448, 1152, "nvfp4", "plain/nvidia", x="nvfp4", out=torch.float32), SILU, separate_up=True),
    Gated(Case(70, 320, 896, "mxfp4", batch=2, bias=torch.float32, scaled=True), GPT_OSS),
    Gated(Case(70, 128, 256, "nvfp4", x=torch.float16), GELU),
    # It repacks these, or takes them prepared.
    Gated(Case(19, 96, 1040, "nvfp4", x="nvfp4", batch=2), SILU, separate_up=True),
    Gated(Case(70, 160, 1056, "mxfp4", "tiled_tight", "mxfp4", bias=torch.bfloat16), SILU),
    Gated(Case(19, 131, 1056, "nvfp4", "tiled", scaled=True), RELU2),
)


def _gated_traits(case, plan):
    yield case, type(plan), getattr(plan, "arithmetic", None)
    if case == GATED[0]:
        yield from (("n", plan.tile_n, plan.cta_split_k), ("split", plan.split_k > 1, plan.multicast))
        yield "ctas", plan.ctas_per_sm


def _out(shape, dtype):
    return awkward(torch.full(shape, torch.nan, dtype=dtype, device=GPU), "padded")


def _hopper():
    if not chip_of(GPU).has_wgmma:
        pytest.skip("these plans are Hopper's")
    return chip_of(GPU)


GATED_PLANS = covering(all_candidates(GATED), _gated_traits)


# With 16-bit results in aligned rows, a wide tile's results pass through its last stage.
STAGED = (
    Gated(Case(270, 448, 384, "nvfp4", "plain/nvidia", x="nvfp4"), SILU, separate_up=True),
    Gated(Case(391, 336, 160, "mxfp4", "tiled_tight", batch=2, bias=torch.float32, scaled=True), GPT_OSS),
    Gated(Case(270, 160, 128, "nvfp4", activations="nvfp4"), GELU),
)


def _staged_traits(case, plan):
    return case, ("n", plan.tile_n), ("cluster", plan.multicast, plan.ctas_per_sm), ("last pass", plan.tile_m % 32)


def _stores_through_stage(case, plan):
    return isinstance(plan, Sm90Plan) and plan.stores_through_stage(case.problem())


STAGED_PLANS = covering([pair for pair in all_candidates(STAGED) if _stores_through_stage(*pair)], _staged_traits)


@pytest.mark.gpu
@for_each_plan(GATED_PLANS)
def test_a_gated_plan(case, plan):
    _check_gated_plan(case, plan)


@pytest.mark.gpu
@for_each_plan(STAGED_PLANS)
def test_results_that_pass_through_a_stage(case, plan):
    assert plan.stores_through_stage(_check_gated_plan(case, plan))


def _check_gated_plan(case, plan):
    """Returns the problem that ran."""
    chip, plain = _hopper(), case.plain
    x, weight, bias, scale = plain.operands()
    truth = true_gate(true_linear(x, weight, bias, activations=plain.activations, input_scale=scale), case.gate)
    weights = [weight]
    if case.separate_up:
        weights = [plain.laid_out(weight[..., rows, :]) for rows in (slice(plain.n // 2), slice(plain.n // 2, None))]
        weights = [with_nan_padding(each._with(each._codes.clone(), each._scales.clone(), None)) for each in weights]
    x, bias, scale, weight, *up = (moved(each, GPU) for each in (x, bias, scale, *weights))
    outs = [_out(truth.shape, plain.out_dtype) for _ in range(2)]
    for out, sms in zip(outs, (chip, with_few_sms(chip)), strict=True):
        problem = describe_linear(x, weight, bias, plain.activations, scale, out, case.gate)
        problem = replace(problem, n=plain.n, separate_up=case.separate_up)
        linear.bind_plan(problem, plan, sms)(x, weight, bias, scale, out, *up)
        assert_surroundings_intact(out)
    assert_contract(outs[0].cpu(), truth, plain.activations)
    assert_same_bits(*outs)
    return problem


@dataclass(frozen=True)
class Listed:
    tokens: tuple[int, ...]
    n: int
    k: int
    layout: str

    def __str__(self):
        return f"{len(self.tokens)}x{self.n}x{self.k}"

    def operands(self):
        def operand(rows):
            return with_nan_padding(random_fp4("nvfp4", (rows, self.k), layout=self.layout))

        return [(operand(m), operand(self.n)) for m in self.tokens]

    def gemm(self):
        first = Case(1, self.n, self.k, "nvfp4", self.layout, x="nvfp4", out=torch.float16).problem()
        return groups.GroupedGemm(first, self.tokens)


LISTED = (
    Listed((130, 4, 256, 77), 320, 896, "plain/nvidia"),
    Listed(tuple(range(70, 70 - MOST_GROUPS * 4, -4)), 72, 272, "plain"),  # The producer repacks these.
)


def _listed_traits(case, plan):
    yield case, plan.k_parts > 1
    if case == LISTED[0]:
        yield from (("n", plan.tile_n), ("split", plan.split_k > 1, plan.multicast), ("m", plan.tile_m >= 128))


LISTED_PLANS = covering([(case, plan) for case in LISTED for plan in case.gemm().candidates(H100)], _listed_traits)


@pytest.mark.gpu
@for_each_plan(LISTED_PLANS)
def test_a_plan_of_listed_groups(case, plan):
    chip, operands = _hopper(), case.operands()
    truths = [true_linear(x, weight) for x, weight in operands]
    for sms in (chip, with_few_sms(chip)):
        placed = [(moved(x, GPU), moved(w, GPU), _out((x.shape[0], case.n), torch.float16)) for x, w in operands]
        x, weight, out = placed[0]
        groups.GroupedGemm(describe_linear(x, weight, None, None, None, out), case.tokens).bind(plan, sms)(placed)
        for (_, _, out), truth in zip(placed, truths, strict=True):
            assert_contract(out.cpu(), truth)
            assert_surroundings_intact(out)


@pytest.fixture
def launched(monkeypatch):
    """The arguments that each launch would get, by their paths."""
    arguments = []

    class Launcher:
        def __init__(self, launch, names, device, chip):
            self._launch, self._names = launch, names

        def enqueue(self, pointers):
            given = dict(zip(self._names, pointers, strict=True))
            values = dict(members(self._launch.params))
            addresses = {path: given[each.name] + each.offset for path, each in values.items() if type(each) is Pointer}
            arguments.append(values | addresses | {"ctas": self._launch.ctas})

    for module in (groups, linear):
        monkeypatch.setattr(module, "Launcher", Launcher)
        monkeypatch.setattr(module, "chip_of", lambda device: H100)
    return arguments


def test_each_group_s_own_tensors_reach_its_launches(launched):
    sizes = [(200, 128), (2, 64), (70, 128)]
    placed = [(random_fp4("nvfp4", (m, 256)), random_fp4("nvfp4", (n, 256)), torch.empty(m, n)) for m, n in sizes]
    groups.bind_groups([describe_linear(x, weight, None, None, None, out) for x, weight, out in placed])(placed)
    convert, gemm, alone = launched
    assert (convert["ctas"], convert["x.parts[1].first_row"], gemm["routing.parts[1].first_token"]) == (270, 200, 200)
    for i, (x, weight, out) in enumerate(placed[::2]):
        assert convert[f"x.parts[{i}].tensor.scales"] == x._scales.data_ptr()
        assert gemm[f"weight.parts[{i}].codes"] == weight._codes.data_ptr()
        assert gemm[f"routing.parts[{i}].out"] == out.data_ptr()
    assert gemm["output.bias.data"] == gemm["output.token_scale.data"] == gemm["output.row_scale.data"] == 0
    assert alone["output.out.data"] == placed[1][2].data_ptr()


def test_both_of_two_weights_reach_the_gemm(launched):
    x, gates, ups = (random_fp4("nvfp4", (rows, 256)) for rows in (128, 64, 64))
    half = describe_linear(x, gates, None, None, None, torch.empty(128, 64), SILU)
    linear.bind_linear(replace(half, n=128, separate_up=True))(x, gates, None, None, torch.empty(128, 64), ups)
    for i, weight in enumerate((gates, ups)):
        paths = (f"weight.parts[{i}].{name}" for name in ("tensor.codes", "tensor.scales", "first_row"))
        assert [launched[-1][path] for path in paths] == [weight._codes.data_ptr(), weight._scales.data_ptr(), 64 * i]


def test_groups_are_joined_in_runs_that_fit_the_kernel_and_only_on_hopper():
    problems = [gemm_problem(100 + i, 256, 512) for i in range(MOST_GROUPS + 1)]
    assert [len(step.positions) for step in groups.choose_steps(problems, H100)] == [MOST_GROUPS, 1]
    assert all(isinstance(step, groups.Alone) for step in groups.choose_steps(problems, OTHER_CHIPS[0]))
    assert isinstance(cuda, JoinsGroups)
    assert f"kMostGroups = {MOST_GROUPS};" in (KERNELS / "scheduler/group_list.cuh").read_text()


def test_a_gate_keeps_a_call_off_the_fp8_tensor_cores():
    problem = Case(256, 512, 1024, activations="fp8").problem()
    ungated, gated = ([*candidates(replace(problem, gate=gate), H100)] for gate in (None, SILU))
    assert any(plan.arithmetic == FP8 for plan in ungated)
    assert gated == [plan for plan in ungated if plan.arithmetic != FP8]


def _task_launches():
    for shape in dual_gemm.TASK.timed_shapes[1:3]:
        yield H100, linear.linear_launches(dual_gemm.dual_gemm_problem(*shape), H100)[-1]
    yield OTHER_CHIPS[0], linear.linear_launches(dual_gemm.dual_gemm_problem(256, 4096, 7168), OTHER_CHIPS[0])[-1]
    (step,) = groups.choose_steps(group_gemm.TASK.problems(group_gemm.TASK.timed_shapes[0]), H100)
    yield from ((H100, launch) for launch in step.launches(H100))


@pytest.mark.parametrize(("chip", "launch"), list(_task_launches()))
def test_the_lists_of_tensors_stay_out_of_local_memory(chip, launch):
    log = checked_build(launch, chip)
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill stores)", log)) == {"0"}, log
