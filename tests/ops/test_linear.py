"""`linear` meets the numerical contract with each of its arguments.

On a GPU every new combination of K, formats, layouts, dtypes and tile compiles a kernel, so the cases reuse a few.
"""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fp4kit
from fp4kit.backends import reference
from support.contract import assert_same_bits, checked_linear
from support.makers import ACTIVATIONS, FLOAT_DTYPES, LAYOUTS, random_floats, random_fp4, random_scale
from support.truth import rounded
from support.views import assert_surroundings_intact, awkward

ROWS = (1, 3, 16, 17, 40, 129, 300)
weight_layouts = pytest.mark.parametrize("layout", ["plain", "prepared"])
small_and_large = pytest.mark.parametrize("m", [3, 129])


@weight_layouts
@pytest.mark.parametrize("m", ROWS)
@pytest.mark.parametrize(("k", "dtype"), [(2880, torch.bfloat16), (96, torch.float16)])
def test_weight_only(device, format, layout, m, k, dtype):
    weight = random_fp4(format, (200, k), device, tensor_scale=() if format == "nvfp4" else None, layout=layout)
    assert checked_linear(random_floats((m, k), device, dtype), weight).dtype == dtype


@small_and_large
def test_float32_is_not_rounded_to_half_precision(device, format, m):
    x = random_floats((m, 256), device, torch.float32)
    assert checked_linear(x, random_fp4(format, (72, 256), device)).dtype == torch.float32


@weight_layouts
@pytest.mark.parametrize("m", [1, 17, 300])
@pytest.mark.parametrize("activations", ACTIVATIONS[1:])
def test_rounded_activations(device, format, layout, m, activations):
    x = random_floats((m, 256), device) * 2 ** torch.randint(-20, 20, (m, 1), device=device).bfloat16()
    x[m // 2, 32:64] = 0
    x[2:3] = 0
    checked_linear(x, random_fp4(format, (200, 256), device, layout=layout), activations=activations)


@weight_layouts
@pytest.mark.parametrize(("m", "out_dtype"), [(3, torch.float32), (16, None), (40, None), (129, torch.float32)])
@pytest.mark.parametrize("activations", ["mxfp4", "fp8"])
def test_long_sums_of_rounded_activations(device, layout, m, out_dtype, activations):
    weight = random_fp4("mxfp4", (200, 2880), device, layout=layout)
    checked_linear(random_floats((m, 2880), device), weight, activations=activations, out_dtype=out_dtype)


@pytest.mark.parametrize("m", [17, 300])
@pytest.mark.parametrize("activations", ["mxfp4", "fp8"])
def test_an_identity_weight_returns_the_rounded_activations(device, backend, activations, m):
    x = random_floats((m, 256), device) * 2 ** torch.randint(-60, 60, (m, 1), device=device).bfloat16()
    x[0], x[1] = (x[2] / x[2].abs().max() * maximum for maximum in (448, 450))  # Either side of a step in the scale.
    identity = fp4kit.quantize(torch.eye(256, device=device), "mxfp4").prepare()
    result = fp4kit.linear(x, identity, activations=activations, backend=backend)
    torch.testing.assert_close(result.double(), rounded(x, activations), rtol=0, atol=0)


@small_and_large
@pytest.mark.parametrize(("dtype", "exponents"), [(torch.float16, (-22, 12)), (torch.float32, (-100, 120))])
def test_the_last_bit_of_x_decides_a_tie_in_mxfp4(device, backend, m, dtype, exponents):
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]).repeat(2)
    blocks = [torch.cat((ties, -ties, torch.full((4,), largest))) for largest in (6.0, 7.0)]  # The scale steps up at 7.
    powers = 2.0 ** torch.linspace(*exponents, m).round()
    exact = (torch.cat(blocks) * powers[:, None]).to(dtype)
    x = torch.cat([exact.nextafter(exact * towards) for towards in (0, 1, 2)], 1).to(device)
    identity = fp4kit.quantize(torch.eye(x.shape[1], device=device), "mxfp4").prepare()
    result = fp4kit.linear(x, identity, activations="mxfp4", out_dtype=torch.float32, backend=backend)
    torch.testing.assert_close(result.double(), rounded(x, "mxfp4"), rtol=0, atol=0)


@small_and_large
@pytest.mark.parametrize("kind", ["number", "scalar", "rows"])
def test_input_scale(device, m, kind):
    x, weight = random_floats((m, 256), device), random_fp4("nvfp4", (200, 256), device)
    # Small enough that some blocks saturate.
    scale = 0.0007 if kind == "number" else random_scale(() if kind == "scalar" else (m, 1), device) / 1500
    checked_linear(x, weight, activations="nvfp4", input_scale=scale)


@small_and_large
@pytest.mark.parametrize("layout", ["plain/nvidia", "plain/aiter", "aiter"])
def test_other_projects_layouts(device, format, layout, m):
    checked_linear(random_floats((m, 256), device), random_fp4(format, (272, 256), device, layout=layout))


@pytest.mark.parametrize("m", [1, 17, 129])
@pytest.mark.parametrize("x_format", ["mxfp4", "nvfp4"])
def test_packed_x(device, format, x_format, m):
    x = random_fp4(x_format, (m, 96), device, tensor_scale=(m, 1))
    weight = random_fp4(format, (200, 96), device, tensor_scale=(200, 1))
    result = checked_linear(x, weight)
    assert result.dtype == torch.bfloat16
    assert_same_bits(fp4kit.linear(x, weight, activations=x_format), result)


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        *[((256,), "plain"), ((256,), "plain/nvidia"), ((256,), "prepared"), ((16, 256), "aiter")],
        *[((2, 8, 256), "plain"), ((2, 8, 256), "prepared"), ((1, 16, 256), "aiter")],
    ],
)
def test_packed_x_of_any_shape_and_layout(device, shape, layout):
    x = random_fp4("nvfp4", shape, device, tensor_scale=(*shape[:-2], 1, 1) if len(shape) > 2 else (), layout=layout)
    checked_linear(x, random_fp4("nvfp4", (72, 256), device, layout="prepared"))


@weight_layouts
@pytest.mark.parametrize(
    ("m", "x_kind", "bias_shape", "scale_shape"),
    [
        (1, "packed", (3, 70), (3, 1, 1)),
        (3, None, (70,), (3, 70, 1)),
        (40, "nvfp4", (3, 70), (70, 1)),
        (129, None, (3, 70), (3, 1, 1)),
    ],
)
def test_batched_weight(device, format, layout, m, x_kind, bias_shape, scale_shape):
    weight = random_fp4(format, (3, 70, 96), device, tensor_scale=scale_shape, layout=layout)
    bias = 10 * random_floats(bias_shape, device)
    if x_kind == "packed":
        checked_linear(random_fp4(format, (3, m, 96), device, tensor_scale=(3, 1, 1)), weight, bias)
    else:
        input_scale = random_scale((3, 1, 1), device) / 500 if x_kind else None
        checked_linear(random_floats((3, m, 96), device), weight, bias, activations=x_kind, input_scale=input_scale)


@small_and_large
@pytest.mark.parametrize(("bias_dtype", "out_dtype"), [(FLOAT_DTYPES[i - 1], FLOAT_DTYPES[i]) for i in range(3)])
def test_bias_and_result_of_other_dtypes(device, m, bias_dtype, out_dtype):
    weight = random_fp4("nvfp4", (72, 256), device, tensor_scale=(72, 1), layout="prepared")
    bias = 30 * random_floats((72,), device, bias_dtype)
    assert checked_linear(random_floats((m, 256), device), weight, bias, out_dtype=out_dtype).dtype == out_dtype


@pytest.mark.parametrize("leading", [(), (1, 1), (2, 3), (2, 1, 3)])
def test_leading_axes_are_rows(device, leading):
    result = checked_linear(random_floats((*leading, 256), device), random_fp4("mxfp4", (72, 256), device))
    assert result.is_contiguous()


def test_leading_axes_that_do_not_merge(device):
    x, weight = random_floats((3, 2, 256), device).transpose(0, 1), random_fp4("nvfp4", (200, 256), device)
    out = awkward(torch.zeros(2, 3, 200, dtype=torch.bfloat16, device=device), "padded")
    checked_linear(x, weight)
    assert checked_linear(x.contiguous(), weight, out=out) is out
    assert_surroundings_intact(out)
    checked_linear(x.contiguous(), weight, activations="nvfp4", input_scale=random_scale((2, 1, 1), device) / 500)


def test_out_sets_the_dtype_and_may_interleave_with_x(device):
    weight = random_fp4("mxfp4", (72, 256), device)
    memory = random_floats((3, 256 + 72), device)
    checked_linear(memory[:, :256], weight, out=memory[:, 256:])
    out = torch.full((3, 72), torch.nan, device=device)
    assert checked_linear(random_floats((3, 256), device), weight, out=out) is out


@small_and_large
def test_the_same_call_gives_the_same_bits(device, backend, m):
    x, weight = random_floats((m, 2880), device), random_fp4("mxfp4", (200, 2880), device, layout="prepared")
    first, *others = [fp4kit.linear(x, weight, backend=backend) for _ in range(5)]
    for other in others:
        assert_same_bits(other, first)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_reference_does_not_depend_on_the_slab(format, layout, monkeypatch):
    monkeypatch.setattr(reference, "slab_elements", lambda device: 500)
    weight = random_fp4(format, (2, 272, 64), tensor_scale=(2, 272, 1), layout=layout)
    checked_linear(random_floats((2, 3, 64)), weight, random_floats((2, 272)), backend="reference")


@pytest.mark.parametrize("layout", ["plain", "aiter", "prepared"])
def test_reference_never_holds_the_widened_weight(layout):
    x, weight = random_floats((1, 2048)), random_fp4("mxfp4", (4096, 2048), layout=layout)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        fp4kit.linear(x, weight, backend="reference")
    assert 0 < max(event.self_cpu_memory_usage for event in profile.function_events) < weight.shape.numel()


@pytest.mark.parametrize("activations", ACTIVATIONS)
def test_reference_ignores_autocast_and_tf32(device, format, activations):
    x, weight = (
        random_floats((17, 256), device, torch.float32),
        random_fp4(format, (72, 256), device, layout="prepared"),
    )
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device.type, dtype=torch.bfloat16):
            result = fp4kit.linear(x, weight, activations=activations, backend="reference")
    finally:
        torch.set_float32_matmul_precision(precision)
    assert_same_bits(result, checked_linear(x, weight, activations=activations, backend="reference"))


def test_random_calls(device):
    @settings(max_examples=200 if device.type == "cpu" else 20)
    @given(st.data())
    def check(data):
        def pick(*options):
            return data.draw(st.sampled_from(options))

        torch.manual_seed(data.draw(st.integers(0, 2**31)))
        batch, m, n, k = pick((), (2,)), data.draw(st.integers(0, 140)), data.draw(st.integers(0, 270)), pick(96, 256)
        layout = pick(*(LAYOUTS if n % 16 == 0 and k % 64 == 0 else LAYOUTS[:4]))
        scale = pick(None, (), (*batch, 1, 1), (n, 1))
        weight = random_fp4(pick("mxfp4", "nvfp4"), (*batch, n, k), device, tensor_scale=scale, layout=layout)
        bias = pick(None, random_floats((n,), device), random_floats((*batch, n), device, torch.float32))
        x, activations = random_floats((*batch, m, k), device, pick(*FLOAT_DTYPES)), pick(*ACTIVATIONS, "packed")
        if activations == "packed":
            x, activations = fp4kit.quantize(x, pick("mxfp4", "nvfp4")), None
        checked_linear(x, weight, bias, activations=activations, out_dtype=pick(None, *FLOAT_DTYPES))

    check()
