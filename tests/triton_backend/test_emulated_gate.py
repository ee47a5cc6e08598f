"""The gfx950 binaries of `linear` with a gate, executed instruction by instruction."""

from dataclasses import replace

import pytest
import torch

from fp4kit import GeGLU, SquaredReLU, SwiGLU, tasks
from fp4kit.backends.triton.plans import Plan
from support.contract import checked_linear
from support.makers import random_floats, random_fp4, random_scale
from support.tasks import assert_task_result, nvfp4_dual_gemm_data
from support.views import with_nan_padding

NATIVE, PORTABLE = Plan(True, 16, 64, 256, mfma_size=16), Plan(False, 16, 64, 128, swap_ab=True)


@pytest.mark.parametrize(
    ("gate", "split_k", "layout"),
    [
        (SwiGLU(), 1, "plain/nvidia"),
        (GeGLU(), 2, "prepared"),
        (SwiGLU(1.702, 7.0, 1.0, True), 1, "plain/aiter"),
        (SquaredReLU(), 1, "plain"),
    ],
    ids=str,
)
def test_a_ragged_batch_with_scales_and_a_bias(emulation, gate, split_k, layout):
    weight = with_nan_padding(random_fp4("nvfp4", (2, 70, 144), tensor_scale=(2, 70, 1), layout=layout))
    out = torch.full((2, 70 // gate._rows_per_result, 17), torch.nan).mT
    options = {"activations": "nvfp4", "input_scale": random_scale((2, 17, 1)) / 500} if split_k > 1 else {}
    emulation.force(replace(PORTABLE, split_k=split_k, prequantized=bool(options)))
    x, bias = random_floats((2, 17, 144)), random_floats((2, 70))
    checked_linear(x, weight, bias, gate=gate, out=out, backend="triton", **options)
    assert emulation.kernels[-1] == ("gated_gemm" if split_k == 1 else "gated_reduce_split_k")


def test_the_native_multiply(emulation):
    emulation.force(NATIVE)
    weight = with_nan_padding(random_fp4("mxfp4", (96, 320), layout="aiter"))
    checked_linear(random_floats((5, 320)), weight, activations="mxfp4", gate=SwiGLU(), backend="triton")
    assert "v_mfma_scale_f32_16x16x128_f8f6f4" in emulation.opcodes


def test_two_weights_take_one_launch(emulation):
    data = nvfp4_dual_gemm_data(5, 40, 192, "cpu", batch=2)
    emulation.make_default()
    emulation.force(PORTABLE)
    assert_task_result("nvfp4-dual-gemm", data, tasks.nvfp4_dual_gemm(data))
    assert emulation.kernels == ["gated_gemm"]
