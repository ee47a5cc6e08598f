"""The two tasks' `data` tuples. Whatever an entry must not read holds NaN."""

import torch

import fp4kit
from support.makers import random_bytes, random_floats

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
