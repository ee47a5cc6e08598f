"""The kernels' `quantize` and `dequantize` give the reference's bits."""

import math

import pytest
import torch

import fp4kit
from fp4kit.backends import cpu, reference
from fp4kit.formats.spec import FORMATS, NVFP4
from support.contract import assert_same_bits
from support.makers import FLOAT_DTYPES, LAYOUTS, random_bytes, random_floats, random_fp4
from support.views import VIEWS, awkward, awkward_fp4

every_recipe = pytest.mark.parametrize(
    ("format", "recipe"), [(format.name, recipe) for format in FORMATS.values() for recipe in format.recipes]
)


def assert_quantizes_as_the_reference(x, format, recipe, tensor_scale=None):
    ours, theirs = (each.quantize(x, FORMATS[format], recipe, tensor_scale) for each in (cpu, reference))
    for part, expected in zip(ours, theirs, strict=True):
        if part is not None or expected is not None:
            assert_same_bits(part, expected)


@every_recipe
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value(format, recipe, dtype):
    """Beside its neighbours, which gives every scale and many ties, and beside arbitrary others."""
    values = torch.arange(1 << 16).to(torch.int16).view(dtype)
    x = torch.cat((values, values.view(-1, 32, 16).mT.flatten(), values[torch.randperm(1 << 16)]))
    assert_quantizes_as_the_reference(x.view(-1, 2, 256), format, recipe)


@every_recipe
def test_float32_of_every_magnitude(format, recipe):
    exponents = torch.arange(-152, 129).double().view(-1, 1, 1)
    x = (torch.randn(len(exponents), 4, 96).double() * 2**exponents).float()
    assert_quantizes_as_the_reference(x, format, recipe)
    assert_quantizes_as_the_reference(random_bytes((4, 8, 1024)).view(torch.float32), format, recipe)


@pytest.mark.parametrize("recipe", NVFP4.recipes)
def test_given_tensor_scales_that_saturate_underflow_or_are_not_positive(recipe):
    scales = [*(2.0**power * 1.3 for power in range(-149, 127, 3)), 0, -1, math.inf, math.nan]
    x = random_floats((2, len(scales), 64), dtype=torch.float32)
    x[:, :, :16] = 0
    assert_quantizes_as_the_reference(x, "nvfp4", recipe, torch.tensor(scales).view(1, -1, 1))


@pytest.mark.parametrize("view", ["contiguous", *VIEWS])
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_rows_of_several_segments_in_several_bands(format, view, dtype):
    x = awkward(random_floats((2, 65, 1120), dtype=dtype), view)
    assert_quantizes_as_the_reference(x, format, FORMATS[format].recipes[0])


def test_dequantize_rounds_to_16_bits_as_torch_does():
    """The tensor scales put every float16, and the values around each midpoint, under a code and a scale of one."""
    halves = torch.arange(0x7C01).to(torch.int16).view(torch.float16).float()
    middles = (halves + halves.roll(1)) / 2
    scales = torch.cat(
        (halves, middles, middles.nextafter(halves), middles.nextafter(-halves), torch.tensor([65520.0]))
    )
    codes, ones = torch.tensor([0xA2], dtype=torch.uint8), torch.tensor([0x38], dtype=torch.uint8)
    rows = len(scales)
    tensor = fp4kit.FP4Tensor.from_packed(
        codes.expand(rows, 8), ones.expand(rows, 1), "nvfp4", tensor_scale=scales[:, None]
    )
    for dtype in (torch.float16, torch.bfloat16):
        assert_same_bits(tensor.dequantize(dtype)[:, :2], torch.stack((scales, -scales), dim=1).to(dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dequantize_long_rows(format, layout):
    tensor = random_fp4(format, (2, 48, 1088), scales=(0, 255), tensor_scale=(2, 48, 1), layout=layout)
    assert_same_bits(tensor.dequantize(), reference.dequantize(tensor, torch.float32))


def test_prepare_copies_only_what_would_be_gathered(format):
    plain = random_fp4(format, (32, 128), tensor_scale=(32, 1))
    for in_place in (plain, plain[::2], plain[:, 32:64]):
        assert in_place.prepare() is in_place
    others = [random_fp4(format, (32, 128), layout=layout) for layout in LAYOUTS[1:]]
    for gathered in (*others, awkward_fp4(plain, "transposed")):
        prepared = gathered.prepare()
        assert_same_bits(prepared, gathered)
        assert (prepared.code_layout, prepared.scale_layout) == ("plain", "plain")
        assert prepared._codes.is_contiguous() and prepared._scales.is_contiguous()
