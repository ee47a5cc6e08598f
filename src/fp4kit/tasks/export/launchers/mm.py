"""`amd-mxfp4-mm` on any chip but gfx950."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fp4kit.backends.triton.conversions import _TILE_K, _TILE_ROWS
from fp4kit.backends.triton.kernels.conversions import quantize
from fp4kit.backends.triton.views import Operand, View, contiguous
from fp4kit.formats.layouts import Digit, ceil_div, round_up
from fp4kit.tasks.export.launchers.gemm import FALLBACK, PLANS, multiply
from fp4kit.tasks.export.launchers.operands import Bytes, shuffled_operands


def aiter_layout(k: int) -> Operand:
    """Codes lie in tiles of 16 rows by 16 bytes, and scales in shuffled tiles of 32 rows by 8 blocks."""
    codes = View(k // 2, 0, (Digit(16, 0, 8 * k), Digit(1, 16, 16)), (Digit(16, 0, 256), Digit(1, 16, 1)))
    rows = Digit(32, 0, round_up(k, 256)), Digit(16, 2, 1), Digit(1, 16, 4)
    return Operand(codes, View(k // 32, 0, rows, (Digit(8, 0, 256), Digit(4, 2, 2), Digit(1, 4, 64))), 32)


def quantized(a: torch.Tensor, layout: Operand) -> Bytes:
    m, k = a.shape
    codes, scales = a.new_empty((m, k // 2), dtype=torch.uint8), a.new_empty((m, k // 32), dtype=torch.uint8)
    grid = (ceil_div(m, _TILE_ROWS) * ceil_div(k, _TILE_K),)
    quantize[grid](
        a,
        None,
        codes,
        scales,
        m,
        contiguous(k),
        None,
        layout,
        "even",
        False,
        _TILE_ROWS,
        _TILE_K,
        enable_fp_fusion=False,
    )
    return codes, scales


def custom_kernel(data: Sequence[torch.Tensor]) -> torch.Tensor:
    a, _, _, codes, scales = data
    a, codes, scales = shuffled_operands(a, codes, scales)
    (m, k), n = a.shape, len(codes)
    out = a.new_empty((m, n))
    if m * n * k == 0:
        return out.zero_()
    plan = PLANS.get((m, n, k), FALLBACK)
    with torch.cuda.device_of(a):
        if plan.prequantized:
            layout = Operand(contiguous(k // 2), contiguous(k // 32), 32)
            multiply(plan, quantized(a, layout), layout, (codes, scales), aiter_layout(k), out[None], k, None)
        else:
            multiply(plan, (a, None), Operand(contiguous(k)), (codes, scales), aiter_layout(k), out[None], k, None)
    return out
