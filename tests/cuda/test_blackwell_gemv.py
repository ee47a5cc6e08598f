"""The GEMV as Blackwell runs it: its machine code, and its PTX on this GPU with stand-ins for the new instructions."""

import re
from dataclasses import replace

import pytest
import torch
from torch import bfloat16, float16, float32

from fp4kit import FP4Tensor
from fp4kit.backends.cuda import linear_launches
from fp4kit.backends.cuda.gemv import GemvPlan
from fp4kit.backends.cuda.jit import launcher
from fp4kit.backends.cuda.jit.compiler import compile_source
from fp4kit.backends.cuda.linear import bind_plan
from fp4kit.backends.cuda.plan.chip import H100, Chip, chip_of
from fp4kit.backends.cuda.plan.planner import candidates, choose_plan
from fp4kit.tasks.gemv import gemv_problem
from support.cases import Case, Operands, describe, moved
from support.contract import assert_contract, assert_same_bits
from support.machine_code import dump, loops, parse
from support.makers import random_fp4
from support.plan_runs import GPU, assert_identity_returns_weights, checked_plan, run_plan
from support.plans import for_each_plan
from support.truth import true_linear
from support.views import awkward_fp4

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
if nvrtc.nvrtcVersion()[1:] < (12, 9):
    pytest.skip("256-bit loads need NVRTC 12.9", allow_module_level=True)

B200 = Chip(100, 148, 228 * 1024)
MOST_INSTRUCTIONS = 430


@pytest.mark.parametrize("capability", [100, 103, 120, 121])
def test_256_weights_take_few_instructions(capability):
    chip = replace(B200, capability=capability)
    (launch,) = linear_launches(gemv_problem(4096, 7168, 8), chip)  # The other timed shapes have no loop left.
    instructions = parse(dump(compile_source(launch.source, chip.target)[0], "-sass"))
    (loop,) = (each for each in loops(instructions) if any("256" in instruction.modifiers for instruction in each))
    loads = [set(each.modifiers) for each in loop if "256" in each.modifiers]
    assert sum({"NA", "EFL2"} <= load for load in loads) == 4  # Each has 64 weights, and keeps them out of the caches.
    assert sum("EL" in load for load in loads) == 1  # The vector stays in L1.
    assert sum("E2M1" in each.modifiers for each in loop) == (256 + 64) // 2
    assert len(loop) <= MOST_INSTRUCTIONS


@pytest.mark.parametrize(
    ("case", "wide"),
    [
        (Case(1, 70, 2880, "nvfp4", "plain/nvidia", x="nvfp4", batch=2), True),
        (Case(1, 70, 2880, "mxfp4", x="mxfp4"), True),
        (Case(1, 70, 2880 + 32, "nvfp4", x="nvfp4"), False),
        (Case(1, 70, 2880, "nvfp4", x="nvfp4", misaligned=True), False),
        (Case(1, 64, 2880, "mxfp4", "aiter/plain", x="mxfp4"), False),
        (Case(1, 64, 2880, "mxfp4", "plain/aiter", x="mxfp4"), False),
    ],
    ids=str,
)
def test_wide_loads_are_planned_only_where_they_can_be_aligned(case, wide):
    assert choose_plan(case.problem(), B200).wide == wide
    assert not choose_plan(case.problem(), H100).wide


@pytest.mark.parametrize("view", ["odd_rows", "transposed", "every_other"])
def test_awkward_strides_get_no_wide_loads(view):
    operands = Operands(random_fp4("nvfp4", (1, 128)), awkward_fp4(random_fp4("nvfp4", (5, 128)), view))
    assert not choose_plan(describe(operands, torch.empty(1, 5), None), B200).wide


# The two constants are the high bytes of the eight magnitudes in fp16. The low bytes are those of the first, zero.
CONVERSION = r"""{ .reg .b32 codes, low, high;
  cvt.u32.u8 codes, \2;
  and.b32 low, codes, 0x07; shl.b32 low, low, 4; and.b32 high, codes, 0x70; shl.b32 high, high, 8;
  or.b32 low, low, high; prmt.b32 \1, 0x3e3c3800, 0x46444240, low;
  and.b32 low, codes, 0x08; shl.b32 low, low, 12; and.b32 high, codes, 0x80; shl.b32 high, high, 24;
  or.b32 low, low, high; or.b32 \1, \1, low; }"""
# A load that Blackwell would refuse as misaligned gives ones, which spoils the result and leaves the GPU usable.
WIDE_LOAD = r"""{ .reg .b64 address, rest; .reg .pred misaligned; .reg .b32 first;
  mov.b64 address, \4; and.b64 rest, address, 31; setp.ne.b64 misaligned, rest, 0;
  ld.global.v4.u32 {first, \2}, [address]; ld.global.v4.u32 {\3}, [address+16];
  selp.b32 \1, 0xffffffff, first, misaligned; }"""


def with_stand_ins(source, capability):
    """The PTX that sm_100 gets, in which only the instructions that older chips lack are replaced."""
    ptx = compile_source(source, "compute_100a")[0].decode()
    ptx, conversions = re.subn(r"cvt\.rn\.f16x2\.e2m1x2 (%\w+), (\w+);", CONVERSION, ptx)
    wide_load = r"ld\.global\S+\.v8\.u32 \{(%\w+), (%\w+, %\w+, %\w+), (.*?)\}, \[(%\w+)\];"
    ptx, loads = re.subn(wide_load, WIDE_LOAD, ptx)
    assert conversions > 0
    assert (loads > 0) == ("kWideRows = true" in source.config)
    return ptx.replace(".target sm_100a", f".target sm_{capability}").encode()


@pytest.fixture
def stand_ins(monkeypatch):
    chip = chip_of(GPU)
    if not chip.has_pdl:
        pytest.skip("Blackwell's PTX has PDL, which needs sm_90")
    monkeypatch.setattr(launcher, "build", lambda source, target: with_stand_ins(source, chip.capability))
    monkeypatch.setattr(launcher, "_function", launcher._function.__wrapped__)


PLANS = [
    (Case(1, 128, 4096, "nvfp4", x="nvfp4", out=float16, batch=2), GemvPlan(32, 4, 4, wide=True)),
    (Case(1, 131, 2880, "nvfp4", "plain/nvidia", x="nvfp4", out=float32, bias=float32), GemvPlan(8, 16, 4, wide=True)),
    (Case(1, 37, 8256, "mxfp4", x="mxfp4", out=float32, batch=3, scaled=True), GemvPlan(96, 1, 4, wide=True)),
    (Case(1, 70, 1040, "nvfp4", x="nvfp4", out=float32, batch=3, scaled=True, misaligned=True), GemvPlan(16, 8, 4)),
    (Case(1, 48, 1088, "mxfp4", "aiter", x="mxfp4", bias=bfloat16), GemvPlan(32, 4, 8)),
]


def test_the_plans_are_candidates():
    assert all(plan in candidates(case.problem(), B200) for case, plan in PLANS)


@pytest.mark.gpu
@for_each_plan(PLANS)
def test_plan(stand_ins, case, plan):
    checked_plan(case, plan, B200, case.operands())
    assert_identity_returns_weights(case, plan, B200)


ONE_BLOCK = Case(1, 256, 64, "nvfp4", x="nvfp4", out=float32)


@pytest.mark.gpu
def test_the_largest_dot_product_is_exact_under_every_pair_of_scales(stand_ins):
    """Fifteen products of 36 and one of 1/4 do not add up in fp16. Each batch entry has one scale of x."""
    codes = torch.zeros((256, 256, 32), dtype=torch.uint8)
    codes[..., :8] = torch.tensor([0x77] * 7 + [0x17])
    scales = torch.arange(256, dtype=torch.uint8)[:, None].repeat(256, 1, 4)
    weight = FP4Tensor.from_packed(codes, scales, "nvfp4")
    x = FP4Tensor.from_packed(codes[0, :, None].clone(), scales[0, :, None].clone(), "nvfp4")
    result = run_plan(ONE_BLOCK, choose_plan(ONE_BLOCK.problem(), B200), B200, Operands(x, weight))
    assert_same_bits(result + 0.0, true_linear(x, weight).float() + 0.0)


@pytest.mark.gpu
@pytest.mark.parametrize("shifted", [0, 1])
def test_codes_halfway_between_wide_loads(stand_ins, shifted):
    case, plan = PLANS[0]
    operands = list(case.operands())
    truth = true_linear(*operands[:2])
    operands = [moved(operand, GPU) for operand in operands]
    codes, scales = operands[shifted].to_packed()
    padded = torch.cat((codes.new_zeros(16), codes.flatten()))
    operands[shifted] = FP4Tensor.from_packed(padded[16:].view(codes.shape), scales, case.format)
    out = torch.full(truth.shape, torch.nan, dtype=case.out_dtype, device=GPU)
    problem = describe(Operands(*operands), out, None)
    assert plan in candidates(problem, B200)
    bind_plan(problem, plan, B200)(*operands, out)
    assert_contract(out.cpu(), truth)
