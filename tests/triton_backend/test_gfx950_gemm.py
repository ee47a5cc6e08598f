"""gfx950's kernel for few tokens, executed instruction by instruction. Any access outside an operand raises."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fp4kit
from fp4kit.backends.triton import gfx950_gemm
from fp4kit.backends.triton.gfx950_gemm import TILINGS, Gfx950Plan
from fp4kit.backends.triton.planner import choose_plan
from fp4kit.backends.triton.targets import TARGETS, Target
from fp4kit.formats.spec import NVFP4
from fp4kit.tasks.builds import builds
from fp4kit.tasks.mm import mm_problem
from support.cases import Operands, describe
from support.contract import checked_linear
from support.emulation import GFX950, trace
from support.gfx950 import traces
from support.makers import NAN_SCALE, in_layout, random_floats, random_fp4
from support.truth import rounded
from support.views import awkward, awkward_fp4, with_nan_padding

MFMA = {16: "v_mfma_scale_f32_16x16x128_f8f6f4", 32: "v_mfma_scale_f32_32x32x64_f8f6f4"}
MASKING = ("v_cmp_gt_i32", "v_cmp_lt_i32", "v_cmp_gt_u32", "v_cmp_lt_u32", "s_cmp", "s_and_saveexec")


def check(x, weight, bias=None, **options):
    return checked_linear(x, weight, bias, activations="mxfp4", backend="triton", **options)


def traced(emulation):
    return trace(emulation.launches[0])[0]


@pytest.mark.parametrize("plan", TILINGS, ids=Gfx950Plan.summary)
def test_every_plan_on_whole_tiles(emulation, plan):
    emulation.force(plan)
    turns = 4
    weight = with_nan_padding(random_fp4("mxfp4", (plan.tile_n, turns * plan.tile_k), layout="aiter"))
    check(random_floats((plan.tile_m, weight.shape[1])), weight)
    assert emulation.kernels == ["gfx950_gemm"]

    wave, mfmas = traced(emulation), plan.tile_n // plan.tile_m
    assert traces.count(wave, MFMA[plan.tile_m]) == turns * mfmas
    assert traces.count(wave, "v_cvt_scalef32_pk_fp4_bf16") == turns * 16
    # A turn takes four loads of x, and one each of the codes and the scale for every MFMA.
    assert traces.count(wave, "buffer_load") == turns * (4 + 2 * mfmas)
    assert min(traces.loads_in_flight(wave, "v_cvt_scalef32")[: (turns - 2) * 16]) >= 4 + 2 * mfmas
    assert traces.loads_in_flight(wave, "v_mfma")[0] >= 4 + 2 * mfmas
    assert not traces.count(wave, MASKING)
    assert not list(traces.conversion_hazards(wave))


@pytest.mark.parametrize("plan", TILINGS, ids=Gfx950Plan.summary)
def test_every_plan_on_ragged_tiles(emulation, plan):
    """Half the plans split K, so that the second range has a ragged turn and an empty one."""
    emulation.force(replace(plan, split_k=2) if plan.waves == 4 else plan)
    m, n, k = plan.tile_m + 3, plan.tile_n + 16, (2 if plan.waves == 4 else 1) * plan.tile_k + 192
    weight = with_nan_padding(random_fp4("mxfp4", (n, k), layout="aiter"))
    check(random_floats((m, k)), weight, out_dtype=torch.float32)
    assert emulation.kernels == ["gfx950_gemm"] + ["gfx950_reduce"] * (plan.waves == 4)
    assert traces.count(traced(emulation), MASKING)
    assert not list(traces.conversion_hazards(traced(emulation)))


@pytest.mark.parametrize(
    ("plan", "layout", "n", "k", "tensor_scale", "dtype"),
    [
        (Gfx950Plan(16, 16, 4), "plain", 21, 96, (21, 1), torch.bfloat16),
        (Gfx950Plan(32, 96, 4), "plain/aiter", 133, 288, (), torch.float16),
        (Gfx950Plan(16, 32, 4, split_k=3), "plain", 261, 1056, (261, 1), torch.float32),
        (Gfx950Plan(16, 32, 8), "aiter/plain", 48, 320, (48, 1), torch.float32),
    ],
    ids=lambda value: value.summary() if isinstance(value, Gfx950Plan) else None,
)
def test_layouts_strides_scale_and_bias_keep_nan_to_its_own_outputs(emulation, plan, layout, n, k, tensor_scale, dtype):
    emulation.force(plan)
    x, weight = random_floats((7, k)), random_fp4("mxfp4", (n, k), tensor_scale=tensor_scale)
    x[0, 70], x[1, 71], x[2], x[3, 2], x[4, k - 1] = torch.nan, -torch.nan, 0, torch.inf, -torch.inf
    weight._scales[9, 2] = NAN_SCALE["mxfp4"]
    weight = with_nan_padding(in_layout(weight, layout))
    if layout == "plain":
        weight = fp4kit.FP4Tensor.from_packed(
            *awkward_fp4(weight, "padded").to_packed(), "mxfp4", tensor_scale=weight.tensor_scale
        )
    out = awkward(random_floats((7, n), dtype=dtype), "odd_rows")
    result = check(awkward(x, "padded"), weight, awkward(random_floats((n,)), "misaligned"), out=out)
    assert result.isnan().sum() == 4 * n + 3
    # The scale and the bias load with the operands.
    assert traces.waits_in_sequence(traced(emulation)) == 1


def test_every_finite_amax_in_either_half_of_a_pair_gets_the_recipe_s_scale(emulation):
    """The mantissas lie on both sides of where the recipe rounds up, and the other half is as large as it can be."""
    exponents = torch.tensor([0, 1, 2, 3, 4, 100, 127, 252, 253, 254])
    bits = (exponents[:, None] << 7 | torch.tensor([0x5F, 0x60, 0x7F])).flatten().short()
    amax = bits.view(torch.bfloat16)[:, None]
    x = (amax.float() * (2 * torch.rand(len(amax), 32) - 1)).bfloat16()
    x = torch.cat((x, x))
    x[: len(amax), 6:7], x[len(amax) :, 31:] = -amax, amax
    identity = fp4kit.quantize(torch.eye(32), "mxfp4")
    result = fp4kit.linear(x, identity, activations="mxfp4", out_dtype=torch.float32, backend="triton")
    assert torch.equal(result.double(), rounded(x, "mxfp4"))
    assert emulation.kernels == ["gfx950_gemm"]


def test_rows_more_than_2_to_31_bytes_from_the_first(emulation):
    # The pages between the rows are never touched, so they take no memory.
    m, stride = 260, 2**22
    rows = torch.empty(m * stride, dtype=torch.bfloat16).as_strided((m, 128), (stride, 1))
    x, out = rows[:, :64].copy_(random_floats((m, 64))), rows[:, 64:80]
    check(x, random_fp4("mxfp4", (16, 64)), out=out)
    assert emulation.kernels == ["gfx950_gemm"]


def test_the_largest_tile_does_not_spill_with_the_most_turns_and_every_mask():
    problem = mm_problem(250, 3008, 8128)
    problem = replace(problem, bias=problem.out, weight=replace(problem.weight, tensor_scale_strides=(0, 1, 0)))
    (build,) = builds(problem, GFX950)
    assert (build.plan, build.spill_bytes) == (Gfx950Plan(32, 96, 8).summary(), 0)
    assert build.shared_bytes <= GFX950.shared_bytes


def operands_with(x_view="contiguous", weight_view="contiguous", out_view="contiguous", layout="plain", batch=()):
    x, out = (awkward(random_floats((*batch, 3, width)), view) for width, view in ((64, x_view), (16, out_view)))
    weight = random_fp4("mxfp4", (*batch, 16, 64), layout=layout)
    weight = awkward_fp4(weight, weight_view) if layout == "plain" else weight
    return replace(describe(Operands(x, weight), out, None), activations="mxfp4")


def test_what_the_kernel_cannot_do_goes_to_the_general_one():
    taken = operands_with()
    declined = [
        *(operands_with(x_view=view) for view in ("odd_rows", "misaligned", "transposed", "every_other")),
        *(operands_with(weight_view=view) for view in ("odd_rows", "misaligned", "transposed", "every_other")),
        *(operands_with(out_view=view) for view in ("transposed", "every_other")),
        *(operands_with(layout=layout) for layout in ("prepared", "plain/nvidia")),
        operands_with(batch=(2,)),
        replace(taken, gate=fp4kit.SwiGLU()),
        replace(taken, gate=fp4kit.SquaredReLU()),
        replace(taken, x=replace(taken.x, dtype=torch.float16)),
        replace(taken, x=replace(taken.x, strides=(0, 2**26, 1))),
        replace(taken, x=taken.weight, activations=None),
        replace(taken, bias=replace(taken.x, strides=(0, 0, 2))),
        *(replace(taken, activations=activations) for activations in (None, "nvfp4", "fp8")),
        mm_problem(3, 64, 64, NVFP4),
        mm_problem(3, 64, 2**17),
        mm_problem(4096, 4096, 4096),
    ]
    assert isinstance(choose_plan(taken, GFX950), Gfx950Plan)
    assert not isinstance(choose_plan(taken, TARGETS["gfx942"]), Gfx950Plan)
    assert [problem for problem in declined if isinstance(choose_plan(problem, GFX950), Gfx950Plan)] == []


@given(st.integers(1, 9000), st.integers(1, 30000), st.integers(1, 8192))
def test_every_shape_has_a_plan_that_covers_k(m, n, blocks):
    plan = gfx950_gemm.best_plan(m, n, 32 * blocks, GFX950)
    share = plan.turns(32 * blocks) * plan.tile_k
    assert (plan.split_k - 1) * share < 32 * blocks <= plan.split_k * share
    assert plan.turns(32 * blocks) <= 16


def test_long_k_is_split_only_on_a_chip_with_idle_units():
    assert gfx950_gemm.best_plan(16, 2112, 7168, GFX950).split_k > 1
    assert gfx950_gemm.best_plan(16, 2112, 7168, Target("gfx950", 66, GFX950.shared_bytes)).split_k == 1


def test_a_wide_tile_is_taken_when_it_saves_a_round_of_workgroups():
    assert [gfx950_gemm.best_plan(256, n, 1536, GFX950).tile_n for n in (2048, 3072)] == [64, 96]
