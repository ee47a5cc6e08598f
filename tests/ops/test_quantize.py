"""`quantize` and `dequantize`."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fp4kit
from fp4kit import FP4Tensor
from fp4kit.backends import reference
from fp4kit.formats.spec import NVFP4
from fp4kit.ops import dispatch
from support import truth
from support.contract import assert_same_bits
from support.makers import BLOCK, FLOAT_DTYPES, LAYOUTS, NAN_SCALE, random_floats, random_fp4, random_scale

RECIPES = [*(("mxfp4", recipe) for recipe in ("even", "floor", "ceil", "rceil")), ("nvfp4", "nearest")]
EVERY_RECIPE = [*RECIPES, ("nvfp4", "search")]


def _wide_floats(shape, dtype):
    """Blocks of every magnitude that `dtype` has, subnormals included."""
    info = torch.finfo(dtype)
    exponents = torch.randint(int(math.log2(info.tiny)) - 12, int(math.log2(info.max)) + 2, (*shape[:-1], 1))
    return (torch.randn(shape).double() * 2.0 ** exponents.double()).clamp(info.min, info.max).to(dtype)


@given(seed=st.integers(0, 2**31), dtype=st.sampled_from(FLOAT_DTYPES))
def test_default_recipes_match_the_truth_at_any_magnitude(device, format, seed, dtype):
    torch.manual_seed(seed)
    x = _wide_floats((16, 1, 96), dtype).to(device)
    assert torch.equal(truth.decoded(fp4kit.quantize(x, format)), truth.rounded(x, format))


@pytest.mark.parametrize(
    ("recipe", "last_below", "first_above"),
    [("floor", 1.9999999, 2), ("even", 1.7499999, 1.75), ("rceil", 1.5, 1.5000002), ("ceil", 1, 1.0000001)],
)
def test_mxfp4_recipes_step_where_they_say(device, recipe, last_below, first_above):
    x = torch.tensor([[last_below], [first_above]], device=device).repeat(1, 96)
    assert fp4kit.quantize(x, "mxfp4", recipe=recipe).to_packed()[1][:, 0].tolist() == [125, 126]


@pytest.mark.parametrize(("format", "negative_zero"), [("mxfp4", 8), ("nvfp4", 0)])
def test_ties_go_to_even_and_signs_survive(device, format, negative_zero):
    values = [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.25, -0.75, -5, -0.1, 0.0, -0.0, 0.2500001, 4.9999995]
    x = torch.tensor(values * 6, device=device)
    codes = fp4kit.quantize(x, format, tensor_scale=1.0 if format == "nvfp4" else None).to_packed()[0][:8].tolist()
    nibbles = [nibble for byte in codes for nibble in (byte % 16, byte // 16)]
    assert nibbles == [7, 0, 2, 2, 4, 4, 6, 6, 8, 10, 14, 8, 0, negative_zero, 1, 6]


@pytest.mark.parametrize(("format", "recipe"), EVERY_RECIPE)
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_finite_input_decodes_finite_with_the_same_bits_everywhere(device, format, recipe, dtype):
    x = _wide_floats((200, 2, 96), dtype)
    x[0, 0, 0], x[1, 0, 0] = torch.finfo(dtype).max, torch.finfo(dtype).min
    result = fp4kit.quantize(x.to(device), format, recipe=recipe)
    assert result.dequantize().isfinite().all()
    assert_same_bits(result, fp4kit.quantize(x, format, recipe=recipe))


@pytest.mark.parametrize(("format", "recipe"), EVERY_RECIPE)
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_a_non_finite_value_spoils_only_its_block(device, format, recipe, poison):
    x, block = random_floats((5, 96), device), BLOCK[format]
    x[2, block], x[2, block + 1] = 0, 100  # A finite value in the spoiled block still sets the tensor scale.
    expected = fp4kit.quantize(x, format, recipe=recipe)
    expected._codes[2, block // 2 : block], expected._scales[2, 1] = 0, NAN_SCALE[format]
    x[2, block] = poison
    result = fp4kit.quantize(x, format, recipe=recipe)
    assert_same_bits(result, expected)
    assert result.dequantize().isnan().sum() == block


@pytest.mark.parametrize(("format", "recipe"), EVERY_RECIPE)
def test_zeros_decode_to_zeros(device, format, recipe):
    zeros = torch.zeros(3, 96, device=device)
    assert_same_bits(fp4kit.quantize(zeros, format, recipe=recipe).dequantize(), zeros)


@pytest.mark.parametrize(
    ("shape", "scale_shape"),
    [
        *[((96,), ()), ((5, 96), ()), ((3, 5, 96), (3, 1, 1)), ((2, 3, 5, 96), (2, 3, 1, 1))],
        *[((0, 96), ()), ((5, 0), ()), ((3, 0, 96), (3, 1, 1)), ((0, 5, 96), (0, 1, 1))],
    ],
)
def test_shapes(device, format, shape, scale_shape):
    x = random_floats(shape, device)
    before = x.clone()
    result = fp4kit.quantize(x, format)
    assert_same_bits(x, before)
    assert result.shape == result.dequantize().shape == result.prepare().shape == shape
    assert result.tensor_scale is None if format == "mxfp4" else result.tensor_scale.shape == scale_shape
    assert_same_bits(result, fp4kit.quantize(x.cpu(), format))


@pytest.mark.parametrize("scale_shape", [(), (1,), (5, 1), (3, 1, 1), (2, 1, 1, 1), (2, 3, 5, 1)])
def test_a_given_tensor_scale_is_used_and_copied(device, scale_shape):
    x, scale = random_floats((2, 3, 5, 96), device), random_scale(scale_shape, device) / 300
    result = fp4kit.quantize(x, "nvfp4", tensor_scale=scale)
    expected = truth.rounded(x, "nvfp4", scale)
    scale.zero_()
    assert result.tensor_scale.shape == scale_shape
    assert torch.equal(truth.decoded(result), expected)


def test_search_picks_the_best_scale_near_the_nearest(device):
    x = random_floats((40, 96), device, torch.float32)
    nearest, searched = (fp4kit.quantize(x, "nvfp4", recipe=recipe) for recipe in ("nearest", "search"))
    assert_same_bits(searched.tensor_scale, nearest.tensor_scale)
    blocks, start = x.double().view(40, 6, 16), nearest.to_packed()[1].long()
    offsets = torch.arange(-2, 9, device=device).view(-1, 1, 1)
    scales = torch.tensor(truth.E4M3, dtype=torch.float64, device=device)[(start + offsets).clamp(1, 126)]
    grid = scales[..., None, None] * nearest.tensor_scale * torch.tensor(truth.ELEMENTS, device=device)
    errors = (grid - blocks[..., None]).square().amin(-1).sum(-1)
    achieved = (truth.decoded(searched).view(40, 6, 16) - blocks).square().sum(-1)
    torch.testing.assert_close(achieved, errors.amin(0), rtol=1e-4, atol=0)
    assert achieved.sum() < 0.85 * errors[2].sum()


def _assert_searches_as_the_reference(x, tensor_scale=None):
    on_host = None if tensor_scale is None else tensor_scale.cpu()
    codes, scales, _ = reference.quantize(x.cpu()[None], NVFP4, "search", on_host)
    result = fp4kit.quantize(x, "nvfp4", recipe="search", tensor_scale=tensor_scale).to("cpu").to_packed()
    assert torch.equal(result[1], scales[0])
    assert torch.equal(result[0], codes[0])


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_search_breaks_ties_as_the_reference_does(device, dtype):
    """Few small integers fit several scales equally well, and a factor that is no power of two makes near ties."""
    x = torch.randint(-24, 25, (600, 96)) * (torch.rand(600, 96) < torch.rand(600, 1))
    x = (x * 2.0 ** torch.randint(-13, 8, (600, 1))).to(device, dtype)
    for scale in (1.0, 1 / 3):
        _assert_searches_as_the_reference(x, torch.tensor(scale, device=device))
        _assert_searches_as_the_reference(x * scale, torch.tensor(scale, device=device))


def test_search_agrees_with_the_reference_under_any_tensor_scale(device):
    """Block scales run from below the subnormals to saturation, and their products underflow and overflow."""
    exponents = torch.arange(-149, 128).repeat(6)[:, None].double()
    scale = (2**exponents * (1 + torch.rand(exponents.shape) * 0.99)).float()
    spread = torch.randint(-14, 14, (len(scale), 6)).repeat_interleave(16, 1)
    limit = torch.finfo(torch.float32).max
    x = (torch.randn(spread.shape) * 2 ** (exponents + spread)).clamp(-limit, limit).float()
    _assert_searches_as_the_reference(x.to(device), scale.to(device))


@pytest.mark.parametrize("k", [48, 96])
def test_search_reads_any_strides(device, k):
    x = random_floats((2 * k + 1, 2 * k + 1), device)
    for view in (x[:, 1 : k + 1], x.T[:, :k], x[::2, 1::2], x[:1, :k].expand(3, k)):
        _assert_searches_as_the_reference(view)


def test_the_reference_does_not_depend_on_the_slab(format, monkeypatch):
    monkeypatch.setattr(dispatch, "_fastest", lambda device: "reference")
    x = random_floats((3, 70, 96))
    whole = fp4kit.quantize(x, format)
    values = whole.dequantize()
    monkeypatch.setattr(reference, "slab_elements", lambda device: 500)
    assert_same_bits(fp4kit.quantize(x, format), whole)
    assert_same_bits(whole.dequantize(), values)


def test_a_parameter_can_be_quantized(format):
    weight = torch.nn.Parameter(torch.randn(4, 32))
    assert not fp4kit.quantize(weight, format).dequantize().requires_grad


def _float32_values(tensor):
    elements, scales = (part.float() for part in truth.elements_and_scales(tensor))
    g = 1 if tensor.tensor_scale is None else tensor.tensor_scale
    return elements * scales * g if tensor.format == "mxfp4" else elements * (scales * g)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("tensor_scale", [None, 0.3])
def test_dequantize_every_code_under_every_scale(device, format, dtype, tensor_scale):
    every_byte = torch.arange(256, device=device).to(torch.uint8)
    codes, scales = every_byte.repeat(256).view(512, 128), every_byte.repeat_interleave(512 // BLOCK[format])
    tensor = FP4Tensor.from_packed(codes, scales.view(512, -1), format, tensor_scale=tensor_scale)
    assert_same_bits(tensor.dequantize(dtype), _float32_values(tensor).to(dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dequantize_every_layout(device, format, layout):
    tensor = random_fp4(format, (2, 2, 144, 256), device, tensor_scale=(2, 144, 1), layout=layout)
    assert_same_bits(tensor.dequantize(), _float32_values(tensor))


@pytest.mark.parametrize("shape", [(96,), (70, 96), (3, 70, 2880)])
def test_dequantize_leaves_out_the_padding(device, format, shape):
    tensor = random_fp4(format, shape, device, tensor_scale=(), layout="prepared")
    assert_same_bits(tensor.dequantize(), _float32_values(tensor))
