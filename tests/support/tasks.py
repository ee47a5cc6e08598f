"""The tasks' `data` tuples and their float64 results. Whatever an entry must not read holds NaN."""

import torch

import fp4kit
from fp4kit import FP4Tensor
from support.contract import assert_contract
from support.makers import random_bytes, random_floats
from support.truth import true_gate, true_linear

CODES = torch.float4_e2m1fn_x2


def _poison(shape, device, dtype):
    return torch.full(shape, 0xFF, dtype=torch.uint8, device=device).view(dtype)


def mxfp4_mm_data(m, n, k, device):
    weight = fp4kit.quantize(random_floats((n, k), device), "mxfp4")
    shuffled, scales = weight.to_packed(code_layout="aiter", scale_layout="aiter")
    scales = scales.masked_fill(scales == 0, 0xFF).view(torch.float8_e8m0fnu)
    dense = _poison((n, 2 * k), device, torch.bfloat16)
    return random_floats((m, k), device), dense, weight.to_packed()[0].view(CODES), shuffled.view(CODES), scales


def nvfp4_gemv_data(m, k, batch, device):
    """Unlike the task's own generator, this draws every code byte, so that signs and high nibbles count."""
    a, b = (random_bytes((batch, rows, k // 2), device) for rows in (m, 128))
    sfa, sfb = (random_bytes((batch, rows, k // 16), device, 0, 2).float() for rows in (m, 128))
    sfa, sfb = (scales.to(torch.float8_e4m3fn).view(torch.uint8) for scales in (sfa, sfb))
    sfb[:, 1:] = 0x7F
    c = _poison((batch, m, 2), device, torch.float16)
    operands = a.view(CODES), b.view(CODES), sfa.view(torch.float8_e4m3fn), sfb.view(torch.float8_e4m3fn), c
    a, b, sfa, sfb, c = (operand.permute(1, 2, 0) for operand in operands)
    permuted = [_poison((32, 4, -(-rows // 128), 4, k // 64, batch), device, sfa.dtype) for rows in (m, 128)]
    return a, b, sfa, sfb, *permuted, c


def _permuted(scales):
    """`[L, R, C]` scale bytes in the task's permuted form, by its formula. The padding is NaN."""
    batch, rows, columns = scales.shape
    stored = torch.full(
        (batch, -(-rows // 128), -(-columns // 4), 32, 4, 4), 0x7F, dtype=torch.uint8, device=scales.device
    )
    permuted = stored.permute(3, 4, 1, 5, 2, 0)
    r, c = torch.arange(rows, device=scales.device)[:, None], torch.arange(columns, device=scales.device)
    permuted[r % 32, r % 128 // 32, r // 128, c % 4, c // 4] = scales.permute(1, 2, 0)
    return permuted.view(torch.float8_e4m3fn)


def _gemm_operand(rows, k, batch, device, scale_values):
    """Codes of every byte, scales, and permuted scales. `scale_values(shape)` draws the scales."""
    scales = scale_values((batch, rows, k // 16)).to(device, torch.float8_e4m3fn)
    codes = random_bytes((batch, rows, k // 2), device).view(CODES)
    return codes.permute(1, 2, 0), scales.permute(1, 2, 0), _permuted(scales.view(torch.uint8))


def _gemm_result(m, n, batch, device):
    return _poison((batch, m, 2 * n), device, torch.float16).permute(1, 2, 0)


def nvfp4_gemm_data(m, n, k, device, batch=1, scales=(0, 3)):
    def draw(shape):
        return random_bytes(shape, device, *scales).float()

    (a, sfa, pa), (b, sfb, pb) = (_gemm_operand(rows, k, batch, device, draw) for rows in (m, n))
    return a, b, sfa, sfb, pa, pb, _gemm_result(m, n, batch, device)


def nvfp4_dual_gemm_data(m, n, k, device, batch=1):
    """Every code is drawn, so the scales are smaller than the task's, or the results would overflow float16."""

    def draw(shape):
        return torch.rand(shape, device=device) / 4

    operands = [_gemm_operand(rows, k, batch, device, draw) for rows in (m, n, n)]
    return (*(operand[part] for part in range(3) for operand in operands), _gemm_result(m, n, batch, device))


def nvfp4_group_gemm_data(groups, device):
    each = [nvfp4_gemm_data(*shape, device, scales=(1, 2)) for shape in groups]
    return (
        [(a, b, c) for a, b, *_, c in each],
        [(sfa.cpu(), sfb.cpu()) for _, _, sfa, sfb, *_ in each],
        [tuple(data[4:6]) for data in each],
        [(*shape, 1) for shape in groups],
    )


def task_data(name, shape, device):
    """For a task's name on the command line, and one of its record's shapes."""
    if name == "nvfp4-group-gemm":
        return nvfp4_group_gemm_data(shape, device)
    makers = {
        "mxfp4-mm": mxfp4_mm_data,
        "nvfp4-gemv": nvfp4_gemv_data,
        "nvfp4-gemm": nvfp4_gemm_data,
        "nvfp4-dual-gemm": nvfp4_dual_gemm_data,
    }
    return makers[name](*shape, device)


def _product(a, b, sfa, sfb):
    """`[L, M, N]`, from the plain scales."""
    x, weight = (
        FP4Tensor.from_packed(codes.permute(2, 0, 1), scales.to(codes.device).permute(2, 0, 1), "nvfp4")
        for codes, scales in ((a, sfa), (b, sfb))
    )
    return true_linear(x, weight)


def true_results(name, data):
    """A list of float64 tensors, shaped as the task's results: one, or one for each group."""
    if name == "mxfp4-mm":
        a, _, codes, _, scales = data
        return [
            true_linear(a, FP4Tensor.from_packed(codes, scales, "mxfp4", scale_layout="aiter"), activations="mxfp4")
        ]
    if name == "nvfp4-gemv":
        a, b, sfa, sfb, *_ = data
        return [_product(b[:1], a, sfb[:1], sfa).permute(2, 1, 0)]
    if name == "nvfp4-dual-gemm":
        a, b1, b2, sfa, sfb1, sfb2, *_ = data
        projected = torch.cat([_product(a, b1, sfa, sfb1), _product(a, b2, sfa, sfb2)], dim=-1)
        return [true_gate(projected, fp4kit.SwiGLU()).permute(1, 2, 0)]
    groups = [data[:4]] if name == "nvfp4-gemm" else [(*abc[:2], *sf) for abc, sf in zip(*data[:2], strict=True)]
    return [_product(*group).permute(1, 2, 0) for group in groups]


def assert_task_result(name, data, result):
    """`result` is what the task's function returned. It must meet both the task's tolerance and the contract."""
    dtype, tolerance = (torch.bfloat16, 1e-2) if name == "mxfp4-mm" else (torch.float16, 1e-3)
    results = result if name == "nvfp4-group-gemm" else [result]
    for ours, truth in zip(results, true_results(name, data), strict=True):
        assert ours.dtype == dtype
        torch.testing.assert_close(ours.double(), truth, rtol=tolerance, atol=tolerance)
        # The contract is about `linear`'s rows.
        axes = (0, 1) if name == "mxfp4-mm" else (2, 1, 0) if name == "nvfp4-gemv" else (2, 0, 1)
        assert_contract(ours.permute(axes), truth.permute(axes))
