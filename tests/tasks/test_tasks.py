"""The two tasks, at their own shapes and tolerances."""

import math

import pytest
import torch

from fp4kit import FP4Tensor, tasks
from support.contract import assert_contract, assert_same_bits
from support.tasks import mxfp4_mm_data, nvfp4_gemv_data
from support.truth import true_linear

MM_SHAPES = [  # M, N, K
    *[(4, 2880, 512), (16, 2112, 7168), (32, 4096, 512), (32, 2880, 512), (64, 7168, 2048), (256, 3072, 1536)],
    *[(8, 2112, 7168), (16, 3072, 1536), (64, 3072, 1536), (256, 2880, 512), (5, 192, 320)],
]
GEMV_SHAPES = [  # M, K, L
    *[(7168, 16384, 1), (4096, 7168, 8), (7168, 2048, 4), (128, 256, 1), (128, 1536, 1), (128, 3072, 1)],
    *[(256, 7168, 1), (2432, 4608, 2), (384, 7168, 2), (512, 512, 2), (512, 4096, 2), (512, 1536, 2)],
]
LARGEST_CPU_WEIGHT = 6_000_000


def _cases(shapes, weight_elements):
    return pytest.mark.parametrize(
        ("shape", "device"),
        [pytest.param(shape, "cuda", marks=pytest.mark.gpu, id=f"cuda-{shape}") for shape in shapes]
        + [pytest.param(s, "cpu", id=f"cpu-{s}") for s in shapes if weight_elements(s) <= LARGEST_CPU_WEIGHT],
        indirect=["device"],
    )


def _run(task, data, outputs=0):
    inputs = [tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor for tensor in data[: len(data) - outputs]]
    before = [tensor.clone() for tensor in inputs]
    result = task(data)
    for tensor, copy in zip(inputs, before, strict=True):
        assert_same_bits(tensor, copy)
    return result


def _assert_close(result, truth, tolerance):
    assert_contract(result, truth)
    torch.testing.assert_close(result.double(), truth, rtol=tolerance, atol=tolerance)


def _check_mm(data):
    a, _, codes, _, scales = data
    truth = true_linear(a, FP4Tensor.from_packed(codes, scales, "mxfp4", scale_layout="aiter"), activations="mxfp4")
    result = _run(tasks.mxfp4_mm, data)
    assert result.dtype == torch.bfloat16
    _assert_close(result, truth, 1e-2)


def _check_gemv(data):
    a, b, sfa, sfb, *_, c = data
    assert _run(tasks.nvfp4_gemv, data, outputs=1) is c
    for i in range(c.shape[-1]):
        matrix = FP4Tensor.from_packed(a[..., i], sfa[..., i], "nvfp4")
        vector = FP4Tensor.from_packed(b[0, :, i], sfb[0, :, i], "nvfp4")
        _assert_close(c[:, 0, i], true_linear(vector, matrix), 1e-3)


@_cases(MM_SHAPES, lambda shape: shape[1] * shape[2])
def test_mxfp4_mm(shape, device):
    _check_mm(mxfp4_mm_data(*shape, device))


@_cases(GEMV_SHAPES, math.prod)
def test_nvfp4_gemv(shape, device):
    _check_gemv(nvfp4_gemv_data(*shape, device))


@pytest.mark.parametrize(
    ("make", "shape", "check"),
    [(mxfp4_mm_data, (4, 64, 512), _check_mm), (nvfp4_gemv_data, (128, 256, 2), _check_gemv)],
)
def test_nothing_is_kept_from_the_same_memory(device, make, shape, check):
    data = make(*shape, device)
    check(data)
    for old, new in zip(data, make(*shape, device), strict=True):
        old.view(torch.uint8).copy_(new.view(torch.uint8)) if old.itemsize == 1 else old.copy_(new)
    check(data)
