"""`nvfp4_gemv` on AMD GPUs, where the library runs it as a GEMM with one token."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fp4kit.backends.triton.views import Operand, strided
from fp4kit.tasks.export.launchers.gemm import FALLBACK, PLANS, multiply
from fp4kit.tasks.export.launchers.operands import gemv_operands, result


def plain_layout(rows: int, stored_rows: int, k: int) -> Operand:
    codes = strided((stored_rows * k // 2, k // 2, 1), rows, k // 2)
    return Operand(codes, strided((stored_rows * k // 16, k // 16, 1), rows, k // 16), 16)


def custom_kernel(data: Sequence[torch.Tensor]) -> torch.Tensor:
    a, b, sfa, sfb, _, _, c = data
    m, k, batch = len(a), 2 * a.shape[1], a.shape[2]
    matrices, vectors = gemv_operands(a, b, sfa, sfb)
    out = result(c, (batch, m, 1))
    if m * k * batch == 0:
        return c.zero_()
    plan = PLANS.get((m, k, batch), FALLBACK)
    with torch.cuda.device_of(c):
        multiply(plan, vectors, plain_layout(1, len(b), k), matrices, plain_layout(m, m, k), out.mT, k, None)
    return c
