"""Strided, sliced, transposed and misaligned operands, amid memory full of NaN."""

import pytest
import torch

import fp4kit
from fp4kit import FP4Tensor
from support.contract import assert_same_bits, checked_linear
from support.makers import random_floats, random_fp4, random_scale
from support.views import VIEWS, assert_surroundings_intact, awkward, awkward_fp4

small_and_large = pytest.mark.parametrize("m", [3, 129])
every_view = pytest.mark.parametrize("view", ["contiguous", *VIEWS])


@small_and_large
@every_view
@pytest.mark.parametrize(("format", "k", "activations"), [("nvfp4", 48, None), ("mxfp4", 96, "mxfp4")])
def test_linear(device, format, k, activations, view, m):
    x, bias = awkward(random_floats((m, k), device), view), awkward(random_floats((70,), device), view)
    weight = awkward_fp4(random_fp4(format, (70, k), device, tensor_scale=(70, 1)), view)
    out = awkward(torch.full((m, 70), torch.nan, dtype=torch.bfloat16, device=device), view)
    checked_linear(x, weight, bias, activations=activations, out=out)
    assert_surroundings_intact(out)


@every_view
def test_batched_packed_operands(device, view):
    x, weight = (awkward_fp4(random_fp4("nvfp4", (2, n, 48), device, tensor_scale=(2, n, 1)), view) for n in (1, 70))
    out = awkward(torch.full((2, 1, 70), torch.nan, dtype=torch.float16, device=device), view)
    checked_linear(x, weight, out=out)
    assert_surroundings_intact(out)


@small_and_large
def test_slices_of_a_weight_and_a_broadcast_x(device, m):
    weight = random_fp4("nvfp4", (2, 140, 256), device, tensor_scale=(2, 140, 1))
    checked_linear(random_floats((48,), device).expand(m, 48), weight[1, 3::2, 16:64])


@small_and_large
def test_one_expert_of_a_prepared_stack(device, format, m):
    weight = random_fp4(format, (3, 70, 96), device, layout="prepared")
    checked_linear(random_floats((m, 96), device, torch.float16), weight[2])


@pytest.mark.parametrize("view", ["misaligned", "padded", "transposed"])
def test_shuffled_bytes_in_a_view(device, view):
    weight = random_fp4("mxfp4", (48, 256), device, layout="aiter")
    checked_linear(random_floats((3, 256), device), awkward_fp4(weight, view))
    assert_same_bits(awkward_fp4(weight, view).dequantize(), weight.dequantize())


@small_and_large
@pytest.mark.parametrize(("format", "k", "layout"), [("mxfp4", 96, "aiter"), ("nvfp4", 48, "nvidia")])
def test_padding_of_scales_is_never_used(device, format, k, layout, m):
    plain = random_fp4(format, (70, k), device)
    codes, scales = plain.to_packed(scale_layout=layout)
    weight = FP4Tensor.from_packed(codes, scales.masked_fill(scales == 0, 0xFF), format, scale_layout=layout)
    x = random_floats((m, k), device)
    checked_linear(x, weight, activations=format)
    assert_same_bits(weight.dequantize(), plain.dequantize())
    assert_same_bits(weight.prepare(), plain)


@every_view
def test_quantize_and_dequantize(device, format, view):
    x = random_floats((2, 7, 96), device)
    expected = fp4kit.quantize(x.cpu(), format)
    assert_same_bits(fp4kit.quantize(awkward(x, view), format), expected)
    assert_same_bits(awkward_fp4(expected.to(device), view).dequantize(), expected.dequantize())


def test_strided_row_scales(device):
    x, scale = random_floats((3, 256), device), awkward(random_scale((3, 1), device) / 500, "odd_rows")
    checked_linear(x, random_fp4("nvfp4", (200, 256), device), activations="nvfp4", input_scale=scale)
    expected = fp4kit.quantize(x.cpu(), "nvfp4", tensor_scale=scale.cpu())
    assert_same_bits(fp4kit.quantize(x, "nvfp4", tensor_scale=scale), expected)
