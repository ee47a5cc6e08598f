"""Bit equality with aiter, torchao and ModelOpt."""

import pytest
import torch

import fp4kit
from fp4kit import FP4Tensor
from fp4kit.formats.layouts import AITER_CODES, AITER_SCALES, NVIDIA_SCALES
from fp4kit.formats.spec import MXFP4
from support.contract import assert_same_bits
from support.golden import golden_names, golden_vectors

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
DISPUTED = ("underflow_f32", "top_bf16")  # The peers disagree with each other on these.


@pytest.mark.parametrize(
    ("peer", "format", "recipe"),
    [
        ("aiter_even", "mxfp4", "even"),
        ("torchao_floor", "mxfp4", "floor"),
        ("torchao_ceil", "mxfp4", "ceil"),
        ("aiter_roundup", "mxfp4", "rceil"),
        ("modelopt_nvfp4", "nvfp4", "nearest"),
    ],
)
def test_recipes_equal_their_peers(device, peer, format, recipe):
    golden = golden_vectors()
    for case in golden_names("quant.", f".{peer}.codes"):
        if case in DISPUTED:
            continue
        key = f"quant.{case}.{peer}"
        scale = golden[f"{key}.global"].reshape(()) if format == "nvfp4" else None
        expected = FP4Tensor.from_packed(golden[f"{key}.codes"], golden[f"{key}.scales"], format, tensor_scale=scale)
        for dtype in {DTYPES[case.rpartition("_")[2]], torch.float32}:
            print(case, dtype)
            x = golden[f"quant.{case}.x"].to(device, dtype)
            assert_same_bits(fp4kit.quantize(x, format, recipe=recipe), expected)


@pytest.mark.parametrize("case", DISPUTED)
def test_disputed_cases_stay_finite_on_every_device(device, case):
    x = golden_vectors()[f"quant.{case}.x"]
    for format, recipe in [*(("mxfp4", recipe) for recipe in MXFP4.recipes), ("nvfp4", "nearest")]:
        result = fp4kit.quantize(x.to(device), format, recipe=recipe)
        assert result.dequantize().isfinite().all()
        assert_same_bits(result, fp4kit.quantize(x, format, recipe=recipe))


@pytest.mark.parametrize(
    ("kind", "layout"), [("to_blocked", NVIDIA_SCALES), ("shuffle_weight", AITER_CODES), ("e8m0_shuffle", AITER_SCALES)]
)
def test_layouts_equal_their_peers(device, kind, layout):
    for shape in golden_names(f"layout.{kind}.", ".in"):
        plain, shuffled = (golden_vectors()[f"layout.{kind}.{shape}.{end}"].to(device) for end in ("in", "out"))
        assert_same_bits(layout.arrange(plain, MXFP4), shuffled)
        assert_same_bits(layout.restore(shuffled, 0, *plain.shape[-2:], MXFP4), plain)
