"""What the compiler makes of the kernels that the planner chooses. None of it needs a GPU."""

import itertools
import re

import pytest
from torch import bfloat16, float16, float32

from fp4kit.backends.cuda import conversions
from fp4kit.backends.cuda.jit.compiler import compile_source
from fp4kit.backends.cuda.jit.config import KERNELS
from fp4kit.backends.cuda.moe import MoELaunches
from fp4kit.backends.cuda.plan.chip import H100
from fp4kit.backends.cuda.plan.moe_planner import choose_moe_plan
from fp4kit.backends.cuda.plan.planner import choose_plan, plan_launches
from fp4kit.backends.cuda.sm90_gemm import Sm90Plan
from fp4kit.bench.suites import headline, layers
from support.builds import checked_build, multiplying_instruction
from support.cases import Case
from support.decoding import decoding_launches
from support.experts import GELU, GELU_ERF, RELU2, SILU
from support.machine_code import OPCODES, dump, opcodes, parse
from support.moe_plans import large_problem
from support.plans import OTHER_CHIPS, all_candidates, covering, for_each_plan

pytest.importorskip("cuda.bindings.nvrtc")

PREPARED = {"mxfp4": "tiled_tight", "nvfp4": "tiled"}

TASKS = (
    *(Case(m, n, k, "mxfp4", "aiter", "mxfp4") for m, n, k in headline.MM_SHAPES),
    *(Case(1, n, k, "nvfp4", x="nvfp4", out=float16, batch=batch) for n, k, batch in headline.GEMV_SHAPES),
)
LAYERS = tuple(
    Case(m, n, k, format, PREPARED[format], activations)
    for m, (n, k), format in itertools.product(layers.ROWS, layers.SHAPES, layers.FORMATS)
    for activations in layers.ACTIVATIONS[format]
)
VARIETY = (
    Case(1, 2880, 2880, "mxfp4", "plain/aiter", x="mxfp4"),
    Case(1, 4097, 1040, "nvfp4", "plain/nvidia", x="nvfp4", out=float32, misaligned=True),
    Case(3, 2880, 2880, "mxfp4", "tiled_narrow", x=float16),
    Case(3, 4097, 1040, "nvfp4", x=float32, misaligned=True),
    Case(8, 4096, 4096, "nvfp4", "plain/nvidia", "nvfp4", x=float16),
    Case(16, 2880, 2880, "mxfp4", "plain", "mxfp4", x=float16),
    Case(17, 4096, 4096, "nvfp4", "tiled", x="nvfp4"),
    Case(48, 2880, 2880, "mxfp4", "plain", "mxfp4"),
    Case(40, 2880, 2880, "mxfp4", "tiled", x=float16),
    Case(65, 4096, 4096, "nvfp4", "tiled", x=float16, batch=2),
    Case(129, 2880, 2880, "nvfp4", "plain/nvidia", "nvfp4"),
    Case(200, 4097, 1040, "nvfp4", x=float32, misaligned=True),
    Case(200, 2880, 2880, "mxfp4", "tiled_tight", x="mxfp4"),
    Case(1000, 2880, 2880, "mxfp4", "tiled_narrow", x=float16),
    Case(1000, 2880, 2880, "mxfp4", "tiled", "fp8", x=float32),
    Case(4096, 4096, 4096, "mxfp4", "plain", "fp8", x=float16),
    Case(4096, 4096, 4096, "nvfp4", "aiter"),
)
PORTABLE = (
    Case(1, 4096, 7168, "nvfp4", x="nvfp4", out=float16),
    Case(1, 4096, 4096, "mxfp4", "tiled_tight", x=float16),
    Case(16, 2112, 7168, "mxfp4", "aiter", "mxfp4"),
    Case(256, 2880, 2880, "nvfp4", "tiled", "fp8"),
)
HOPPER_ONLY = {"quantize_gemm", "sm90_gemm", "stream_mma", "stream_wgmma"}
OTHER_GATES = ((1, GELU), (4096, GELU), (4096, GELU_ERF), (1, RELU2), (4096, RELU2))


def _layer_traits(case, plan):
    kind = type(plan), getattr(plan, "arithmetic", None)
    return (case.m, case.format, case.activations), (case.m, case.n, case.k), (kind, case.format, plan.tile_m)


def _gemms(cases, chip):
    for case in cases:
        problem = case.problem()
        plan = choose_plan(problem, chip)
        yield from ((str(case), launch, plan) for launch in plan_launches(problem, plan, chip))


def _conversions(chip, cases):
    for case, recipe in cases:
        problem, name = case.problem(), f"{case}-{recipe}"
        yield name, conversions.quantize_launch(problem.x, (1, case.m, case.k), recipe, None), None
        yield name, conversions.dequantize_launch(problem.weight, (1, case.n, case.k), case.x), None
        if case.format == "nvfp4":
            yield name, conversions.amax_launch(problem.x, (1, case.m, case.k), chip.sms), None


def _experts(chip, problems):
    for problem in problems:
        launches = MoELaunches(problem, choose_moe_plan(problem, chip))
        name = f"{problem.tokens}-tokens-{problem.experts}-experts-{problem.gate_up.weight.format.name}"
        name += f"-{problem.gate._name}"
        for gemm in launches.gemms:
            for launch in plan_launches(gemm.problem, gemm.plan, chip, gemm.grouping):
                yield f"{name}-{gemm.grouping.schedule.name}", launch, gemm.plan
        yield from ((name, launch, None) for launch in (launches.route(), launches.combine()))


def _builds():
    """(chip, launch, plan) for each distinct kernel."""
    common = [(Case(64, 64, 8192, "mxfp4", "aiter"), "even"), (Case(64, 64, 8192, "nvfp4", "tiled"), "nearest")]
    common += [(Case(64, 64, 8192, "nvfp4", "tiled"), "search")]
    rare = [
        (Case(7, 7, 96, "mxfp4", "tiled", x=float16), "floor"),
        (Case(7, 7, 96, "mxfp4", "plain/aiter", x=float32), "ceil"),
        (Case(7, 7, 96, x=bfloat16, misaligned=True), "rceil"),
        (Case(7, 7, 48, "nvfp4", "plain/nvidia", x=float32, misaligned=True), "nearest"),
    ]
    some_layers = covering([(case, choose_plan(case.problem(), H100)) for case in LAYERS], _layer_traits)
    cases = (*TASKS, *(case for case, _ in some_layers), *VARIETY)
    found = {H100: [*_gemms(cases, H100), *_conversions(H100, common + rare)]}
    found |= {chip: [*_gemms(PORTABLE, chip), *_conversions(chip, common)] for chip in OTHER_CHIPS}
    deepseek = {"experts": 256, "top_k": 8, "hidden": 7168, "intermediate": 256, "format": "nvfp4", "gate": SILU}
    layers = [*map(large_problem, (1, 16, 64, 1024)), large_problem(1, **deepseek), large_problem(4096, **deepseek)]
    layers += [large_problem(tokens, 128, 8, 2816, 704, "nvfp4", gate) for tokens, gate in OTHER_GATES]
    found[H100] += _experts(H100, layers)
    for chip in OTHER_CHIPS:
        found[chip] += _experts(chip, [large_problem(16)])
    for chip, builds in found.items():
        for dtype in (bfloat16, float16, float32) if chip == H100 else (bfloat16,):
            builds += ((str(dtype), launch, None) for launch in decoding_launches(chip, dtype))
    distinct = {}
    for chip, builds in found.items():
        for name, launch, plan in builds:
            label = f"{chip.target}-{launch.source.name}-{name}"
            distinct.setdefault((chip, launch.source), pytest.param(chip, launch, plan, id=label))
    return list(distinct.values())


BUILDS = _builds()


@pytest.mark.parametrize("chip", [H100, *OTHER_CHIPS], ids=lambda chip: chip.target)
def test_every_kernel_is_among_the_builds(chip):
    built = {launch.source.name for target, launch, _ in (build.values for build in BUILDS) if target == chip}
    assert built == {path.stem for path in KERNELS.rglob("*.cu")} - (set() if chip.has_wgmma else HOPPER_ONLY)


@pytest.mark.parametrize(("chip", "launch", "plan"), BUILDS)
def test_build(chip, launch, plan):
    log = checked_build(launch, chip)
    local_bytes = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log)
    # The widest tiles of an unprepared weight use every register, and NVRTC 13.5 spills a few that 13.0 does not.
    allowed = 16 if isinstance(plan, Sm90Plan) and plan.repacks and plan.tile_m > 192 else 0
    assert max(map(int, local_bytes)) <= allowed, f"{plan}\n{log}"


@pytest.mark.parametrize(("case", "chip"), [(0, H100), (0, OTHER_CHIPS[-1]), (1, OTHER_CHIPS[0])])
def test_the_disassembler_agrees_on_the_opcodes(case, chip):
    *_, (_, launch, _) = _gemms([PORTABLE[case]], chip)
    cubin, expected = compile_source(launch.source, chip.target)[0], multiplying_instruction(launch, chip)
    pairs = zip(parse(dump(cubin, "-sass")), opcodes(cubin), strict=True)
    assert {instruction.name for instruction, opcode in pairs if opcode == OPCODES[expected]} == {expected}


def _consumers(case, plan):
    return [(plan.repacks, plan.warpgroups_n, plan.cta_split_k)]


@for_each_plan(covering(all_candidates([Case(129, 256, 1024, layout=name) for name in ("plain", "tiled")]), _consumers))
def test_gemms_that_the_planner_seldom_chooses_compile(case, plan):
    ptx, _ = compile_source(plan_launches(case.problem(), plan, H100)[-1].source, "compute_90a")
    assert b"wgmma.mma_async" in ptx
