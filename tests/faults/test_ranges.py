"""The whole range of scales, sums that overflow float16, and NaN."""

import pytest
import torch

import fp4kit
from fp4kit import FP4Tensor
from support.contract import checked_linear
from support.makers import ACTIVATIONS, NAN_SCALE, in_layout, random_floats, random_fp4
from support.truth import decoded

weight_layouts = pytest.mark.parametrize("layout", ["plain", "prepared"])
small_and_large = pytest.mark.parametrize("m", [16, 256])


def _weights_over_the_range(format, device):
    """Scales mixed freely within rows; then close within each row; then also low, which allows the fast paths."""
    if format == "nvfp4":
        weight = random_fp4(format, (256, 256), device, scales=(0, 255))
        weight._scales.masked_fill_((weight._scales & 0x7F) == 0x7F, 1)
        return [weight]
    weights = [random_fp4(format, (256, 256), device, scales=(2, 252))]
    for spread, highest in ((24, 252), (12, 252), (11, 252), (24, 128), (11, 128)):
        rows = highest - spread - 1
        weights.append(random_fp4(format, (rows, 256), device, scales=(2, 2 + spread)))
        weights[-1]._scales.add_(torch.arange(rows, device=device).to(torch.uint8)[:, None])
    return weights


@weight_layouts
@small_and_large
@pytest.mark.parametrize(
    ("format", "dtype", "activations"),
    [
        *[("mxfp4", torch.bfloat16, activations) for activations in (None, "mxfp4", "fp8")],
        *[("mxfp4", torch.float16, None), ("nvfp4", torch.bfloat16, None), ("nvfp4", torch.float16, None)],
    ],
)
def test_identity_returns_each_weight_exactly(device, backend, format, dtype, activations, m, layout):
    identity = torch.eye(256, dtype=dtype, device=device)
    for plain in _weights_over_the_range(format, device):
        weight = in_layout(plain, layout)
        options = {"activations": activations, "out_dtype": torch.bfloat16, "backend": backend}
        result = torch.cat([fp4kit.linear(rows, weight, **options) for rows in identity.split(m)])
        torch.testing.assert_close(result.double(), decoded(plain).T, rtol=0, atol=0)


@weight_layouts
@small_and_large
@pytest.mark.parametrize("activations", [None, "mxfp4", "fp8"])
def test_extreme_scales_meet_opposite_activations(device, activations, m, layout):
    for scales, factor in (((2, 8), 2.0**110), ((246, 252), 2.0**-110)):
        weight = random_fp4("mxfp4", (72, 256), device, scales=scales, layout=layout)
        checked_linear(random_floats((m, 256), device) * factor, weight, activations=activations)


@weight_layouts
@small_and_large
def test_float16_results_of_sums_outside_its_range(device, m, layout):
    x = random_floats((m, 256), device, torch.float16)
    for scales, tensor_scale, factor in (((0x70, 0x7E), 1e-6, 8000), ((0x00, 0x07), 3e4, 1e-3)):
        weight = random_fp4("nvfp4", (72, 256), device, scales=scales, tensor_scale=tensor_scale, layout=layout)
        checked_linear(x * factor, weight)
    checked_linear(x * 1e-4, random_fp4("mxfp4", (72, 256), device, scales=(140, 146), layout=layout))


@pytest.mark.parametrize("m", [1, 129])
def test_packed_operands_with_opposite_extremes(device, m):
    for low, high in (((2, 8), (246, 252)), ((246, 252), (2, 8))):
        x, weight = random_fp4("mxfp4", (m, 96), device, scales=low), random_fp4("mxfp4", (72, 96), device, scales=high)
        checked_linear(x, weight)
    for scales, tensor_scale in (((0x00, 0x07), 100.0), ((0x70, 0x7E), 1e-3)):
        x, weight = (random_fp4("nvfp4", (n, 96), device, scales=scales, tensor_scale=tensor_scale) for n in (m, 72))
        checked_linear(x, weight, out_dtype=torch.float16)


@weight_layouts
@pytest.mark.parametrize("m", [17, 300])
@pytest.mark.parametrize("activations", ACTIVATIONS)
def test_nan_reaches_its_own_outputs_and_no_others(device, format, activations, m, layout):
    x, (codes, scales) = random_floats((m, 256), device), random_fp4(format, (200, 256), device).to_packed()
    x[5, 200] = torch.nan
    if activations is not None:
        x[m - 1, 3] = torch.inf
    scales[9, 2] = scales[130, 0] = NAN_SCALE[format]
    codes[130] = 0
    weight = in_layout(FP4Tensor.from_packed(codes, scales, format), layout)
    rows = 1 if activations is None else 2
    assert checked_linear(x, weight, activations=activations).isnan().sum() == rows * 200 + (m - rows) * 2


@weight_layouts
@small_and_large
def test_zero_blocks_may_have_any_scale(device, m, layout):
    codes, scales = random_fp4("mxfp4", (72, 256), device).to_packed()
    codes[:, :16], scales[:, 0] = 0x80, 0
    codes[::2, 16:32], scales[::2, 1] = 0, 252
    weight = in_layout(FP4Tensor.from_packed(codes, scales, "mxfp4"), layout)
    for activations in (None, "mxfp4", "fp8"):
        checked_linear(random_floats((m, 256), device), weight, activations=activations)
