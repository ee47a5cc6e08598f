"""Any M from 0 up, any N, any K of whole blocks, and offsets past 2^31."""

import pytest
import torch

import fp4kit
from support.contract import assert_contract, assert_same_bits, checked_linear
from support.makers import ACTIVATIONS, in_layout, random_floats, random_fp4
from support.truth import true_linear

GPU = torch.device("cuda", 0)


@pytest.mark.parametrize("layout", ["plain", "prepared"])
@pytest.mark.parametrize("m", [1, 17, 129])
@pytest.mark.parametrize(("format", "k"), [("nvfp4", 48), ("mxfp4", 96)])
def test_ragged_n(device, format, k, m, layout):
    for n in (1, 7, 65, 257):
        checked_linear(random_floats((m, k), device), random_fp4(format, (n, k), device, layout=layout))


@pytest.mark.parametrize("m", [3, 129])
@pytest.mark.parametrize("activations", ["nvfp4", "fp8"])
def test_k_that_is_no_multiple_of_32(device, m, activations):
    checked_linear(random_floats((m, 48), device), random_fp4("nvfp4", (65, 48), device), activations=activations)


@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize(
    ("batch", "m", "n", "k"), [((), 0, 8, 96), ((), 3, 0, 96), ((), 3, 8, 0), ((2,), 3, 8, 0), ((0,), 3, 8, 96)]
)
def test_empty_axes(device, format, batch, m, n, k, activations):
    x, weight = random_floats((*batch, m, k), device), random_fp4(format, (*batch, n, k), device)
    for bias in (None, random_floats((*batch, n), device)):
        out = torch.full((*batch, m, n), torch.nan, device=device)
        assert checked_linear(x, weight, bias, activations=activations).shape == out.shape
        checked_linear(x, weight, bias, activations=activations, out=out)


@pytest.mark.gpu
@pytest.mark.usefixtures("release_gpu_memory")
class TestOffsetsPast2To31:
    @pytest.mark.parametrize("layout", ["plain", "prepared"])
    def test_weight(self, layout):
        plain = random_fp4("mxfp4", (2**31 // 1440 + 300, 2880), GPU)
        weight = in_layout(plain, layout)
        for m in (1, 129):
            x = random_floats((m, 2880), GPU)
            result = fp4kit.linear(x, weight)
            for rows in (slice(0, 200), slice(-600, None)):
                assert_contract(result[:, rows], true_linear(x, plain[rows]))

    def test_x_and_out(self):
        memory = torch.empty(2**31 + 2**20, dtype=torch.bfloat16, device=GPU)
        weight = random_fp4("mxfp4", (200, 256), GPU, layout="prepared")
        for m in (3, 129):
            rows = memory.as_strided((m, 512), (2**31 // (m - 1) + 512, 1))
            x, out = rows[:, :256].copy_(random_floats((m, 256), GPU)), rows[:, 256:456]
            for activations in (None, "mxfp4"):
                checked_linear(x, weight, activations=activations, out=out.fill_(torch.nan))
            for format in ("mxfp4", "nvfp4"):
                assert_same_bits(fp4kit.quantize(x, format), fp4kit.quantize(x.contiguous(), format))

    def test_result_of_quantize(self):
        matrix = random_floats((1024, 2880), GPU)
        result = fp4kit.quantize(matrix.expand(2**31 // (1024 * 1440) + 2, -1, -1), "nvfp4")
        assert_same_bits(result[-1], fp4kit.quantize(matrix, "nvfp4"))

    def test_result_of_dequantize(self):
        tensor = random_fp4("mxfp4", (2**31 // 2880 + 100, 2880), GPU)
        assert_same_bits(tensor.dequantize(torch.bfloat16)[-200:], tensor[-200:].to("cpu").dequantize(torch.bfloat16))
