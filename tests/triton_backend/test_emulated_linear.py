"""`linear`'s gfx950 binaries, executed instruction by instruction. Any access outside an operand raises."""

from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

import fp4kit
from fp4kit.backends.triton import plans
from fp4kit.backends.triton.kernels.signs import with_unsigned_scales
from fp4kit.backends.triton.launch import Kernel, Launch, Pointer, Program
from fp4kit.backends.triton.launcher import Launcher
from support.contract import assert_contract, assert_same_bits, checked_linear
from support.makers import LAYOUTS, NAN_SCALE, in_layout, random_floats, random_fp4, random_scale
from support.tasks import mxfp4_mm_data, nvfp4_gemv_data
from support.truth import E2M1, decoded, rounded, true_linear
from support.views import awkward, awkward_fp4, with_nan_padding

SCALED_MFMA = {16: "v_mfma_scale_f32_16x16x128_f8f6f4", 32: "v_mfma_scale_f32_32x32x64_f8f6f4"}
CONVERSION = "v_cvt_scalef32_pk_fp4_f32"
NATIVE, PORTABLE = plans.GFX950_TILINGS[0], plans.PORTABLE_TILINGS[0]
both_multiplies = pytest.mark.parametrize("plan", [NATIVE, PORTABLE], ids=plans.Plan.summary)


def check(x, weight, bias=None, **options):
    return checked_linear(x, weight, bias, backend="triton", **options)


@pytest.mark.parametrize("ragged", [False, True], ids=["unmasked", "ragged"])
@pytest.mark.parametrize("tiling", plans.GFX950_TILINGS, ids=plans.Plan.summary)
def test_every_native_tiling(emulation, tiling, ragged):
    emulation.force(replace(tiling, prequantized=not tiling.can_quantize_in_registers))
    m, n, k = tiling.tile_m, tiling.tile_n, 3 * tiling.tile_k
    if ragged:
        m, n, k = m + 3, n + 16, k - 192
    weight = with_nan_padding(random_fp4("mxfp4", (n, k), layout="aiter"))
    check(random_floats((m, k)), weight, activations="mxfp4")
    assert {SCALED_MFMA[tiling.mfma_size], CONVERSION} <= emulation.opcodes


@pytest.mark.parametrize("tiling", plans.PORTABLE_TILINGS, ids=plans.Plan.summary)
def test_every_portable_tiling(emulation, tiling, format):
    emulation.force(tiling)
    k = 3 * tiling.tile_k + (32 if format == "mxfp4" else 16)
    check(random_floats((tiling.tile_m + 1, k)), random_fp4(format, (tiling.tile_n + 7, k)))
    assert not set(SCALED_MFMA.values()) & emulation.opcodes


@pytest.mark.parametrize("ragged", [False, True], ids=["unmasked", "ragged"])
@pytest.mark.parametrize("tiling", [plans.TENSOR_MEMORY_TILINGS[1], plans.WARP_MMA_TILINGS[0]], ids=plans.Plan.summary)
def test_blackwell_s_swapped_tilings_and_scale_layout(emulation, tiling, ragged):
    """All but the instruction is the code that Blackwell runs."""
    emulation.force(replace(tiling, stages=2))
    m, n, k = (35, 130, 544) if ragged else (32, 256, 512)
    x, weight = (with_nan_padding(random_fp4("mxfp4", (rows, k), layout="plain/nvidia")) for rows in (m, n))
    check(x, weight)


@triton.jit
def _move_signs(codes, scales, rows):
    row = tl.arange(0, 32)[:, None]
    codes, scales = codes + row * 64 + tl.arange(0, 64), scales + row * 8 + tl.arange(0, 8)
    code_tile, scale_tile = with_unsigned_scales((tl.load(codes), tl.load(scales)))
    tl.debug_barrier()
    tl.store(codes, code_tile)
    tl.store(scales, scale_tile)


def test_blackwell_gets_unsigned_scales_and_the_same_values(emulation):
    tensor = random_fp4("nvfp4", (32, 128))
    tensor._scales.copy_(torch.arange(256).view(32, 8))
    before = decoded(tensor)
    kernel = Kernel(_move_signs, (Pointer("codes", torch.uint8), Pointer("scales", torch.uint8)), ())
    Launcher(Program((Launch(kernel, 1, 32),)), tensor.device)({"codes": tensor._codes, "scales": tensor._scales})
    assert tensor._scales.max() < 0x80
    assert_same_bits(decoded(tensor), before)


@both_multiplies
@pytest.mark.parametrize("prequantized", [False, True], ids=["fused", "prequantized"])
def test_split_k_of_a_batch_with_scales_and_bias(emulation, plan, prequantized):
    emulation.force(replace(plan, split_k=3, prequantized=prequantized))
    k = 4 * plan.tile_k + 32
    x, weight = random_floats((2, 3, k)), random_fp4("mxfp4", (2, 21, k), tensor_scale=(2, 21, 1))
    check(x, weight, random_floats((2, 21)), activations="mxfp4", out_dtype=torch.float32)
    assert emulation.kernels == ["quantize"] * prequantized + ["gemm", "reduce_split_k"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_read_in_place(emulation, format, layout):
    n, k = (144, 320) if layout.startswith("aiter") else (133, 288 if format == "mxfp4" else 272)
    weight = with_nan_padding(random_fp4(format, (2, n, k), tensor_scale=(2, 1, 1), layout=layout))
    check(random_fp4(format, (2, 16, k), tensor_scale=(2, 16, 1), layout=layout), weight)
    assert emulation.kernels == ["gemm"]
    assert (SCALED_MFMA[16] in emulation.opcodes) == (format == "mxfp4")
    if weight.code_layout != "plain":
        # The compiler loads single bytes, silently, if the addressing hides that a chunk is aligned.
        assert {"buffer_load_dwordx4", "global_load_dwordx4", "global_load_lds_dwordx4"} & emulation.opcodes


@pytest.mark.parametrize(
    ("format", "activations", "dtype"),
    [
        ("mxfp4", None, torch.float16),
        ("nvfp4", None, torch.float32),
        ("mxfp4", "mxfp4", torch.float32),
        ("nvfp4", "mxfp4", torch.float16),
        ("mxfp4", "nvfp4", torch.bfloat16),
        ("nvfp4", "nvfp4", torch.float32),
        ("mxfp4", "fp8", torch.bfloat16),
        ("nvfp4", "fp8", torch.float16),
    ],
)
def test_each_activation_mode_and_dtype_keeps_nan_to_its_own_outputs(emulation, format, activations, dtype):
    x, weight = random_floats((5, 96), dtype=dtype), random_fp4(format, (20, 96), tensor_scale=())
    x[1, 70], x[2] = torch.nan, 0
    if activations:
        x[4, 3] = torch.inf
    weight._scales[9, 2] = NAN_SCALE[format]
    rows = 2 if activations else 1
    result = check(x, weight, random_floats((20,), dtype=dtype), activations=activations)
    assert result.isnan().sum() == rows * 20 + 5 - rows


@pytest.mark.parametrize(
    ("dtype", "conversion"), [(torch.float32, CONVERSION), (torch.bfloat16, "v_cvt_scalef32_pk_fp4_bf16")]
)
def test_the_hardware_conversion_rounds_ties_and_extreme_blocks_as_the_recipe_does(emulation, dtype, conversion):
    steps = torch.tensor(E2M1)
    ties = (steps[1:] + steps[:-1]) / 2
    block = torch.cat((ties, -ties, steps, -steps, torch.tensor([6.5, -6.9])))
    x = (block * 2.0 ** torch.tensor([[-120], [-1], [0], [60], [124]])).to(dtype)
    identity = fp4kit.quantize(torch.eye(32), "mxfp4")
    result = fp4kit.linear(x, identity, activations="mxfp4", backend="triton")
    assert torch.equal(result.double(), rounded(x, "mxfp4"))
    assert conversion in emulation.opcodes


def test_a_given_input_scale_saves_a_launch(emulation):
    check(random_floats((3, 48)), random_fp4("nvfp4", (7, 48)), activations="nvfp4", input_scale=random_scale((3, 1)))
    assert emulation.kernels == ["quantize", "gemm"]


@both_multiplies
@pytest.mark.parametrize("view", ["misaligned", "transposed", "every_other"])
def test_awkward_views(emulation, plan, view):
    emulation.force(plan)
    x, bias, out = (awkward(random_floats(shape), view) for shape in ((3, 96), (2, 9), (3, 9)))
    check(x, awkward_fp4(random_fp4("mxfp4", (9, 96)), view), bias[0], activations="mxfp4", out=out)


def test_offsets_past_2_to_31(emulation):
    # The pages between the rows are never touched, so they take no memory.
    rows = torch.empty(2**31 + 256, dtype=torch.bfloat16).as_strided((3, 128), (2**30 + 64, 1))
    x, out = rows[:, :64].copy_(random_floats((3, 64))), rows[:, 64:80]
    check(x, random_fp4("mxfp4", (16, 64)), out=out)


@pytest.mark.parametrize(("format", "activations"), [("mxfp4", None), ("mxfp4", "mxfp4"), ("nvfp4", None)])
def test_identity_returns_each_weight_exactly(emulation, format, activations):
    scales = torch.arange(2, 253) if format == "mxfp4" else torch.cat((torch.arange(127), torch.arange(128, 255)))
    weight = random_fp4(format, (len(scales), 32))
    weight._scales.copy_(scales[:, None])
    result = fp4kit.linear(torch.eye(32, dtype=torch.bfloat16), weight, activations=activations, backend="triton")
    torch.testing.assert_close(result.double(), decoded(weight).T, rtol=0, atol=0)


@pytest.mark.parametrize(("m", "n", "k"), [(4, 192, 512), (16, 64, 7168)])
def test_the_mxfp4_task(emulation, m, n, k):
    data = mxfp4_mm_data(m, n, k, "cpu")
    weight = fp4kit.FP4Tensor.from_packed(*data[3:], "mxfp4", code_layout="aiter", scale_layout="aiter")
    truth = true_linear(data[0], in_layout(weight, "plain"), activations="mxfp4")
    emulation.make_default()
    result = fp4kit.tasks.mxfp4_mm(data)
    assert_contract(result, truth)
    assert emulation.kernels == ["gfx950_gemm"] + ["gfx950_reduce"] * (k == 7168)
    assert_same_bits(fp4kit.tasks.mxfp4_mm(data), result)


def test_the_gemv_task(emulation):
    expected = fp4kit.tasks.nvfp4_gemv(data := nvfp4_gemv_data(128, 256, 2, "cpu")).clone()
    data[-1].fill_(torch.nan)
    emulation.make_default()
    torch.testing.assert_close(fp4kit.tasks.nvfp4_gemv(data), expected, rtol=1e-3, atol=1e-3)
    assert emulation.kernels == ["gemm"]
