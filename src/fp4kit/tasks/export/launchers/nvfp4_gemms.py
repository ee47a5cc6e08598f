"""The three NVFP4 GEMM tasks. Each one's function becomes an entry's `custom_kernel`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fp4kit.backends.triton.views import Operand, View, contiguous
from fp4kit.formats.layouts import Digit, round_up
from fp4kit.tasks.export.launchers.gemm import FALLBACK, PLANS, multiply
from fp4kit.tasks.export.launchers.operands import Bytes, result, with_permuted_scales
from fp4kit.tasks.export.launchers.tma_gemm import multiply_by_tma

USES_TMA: bool = NotImplemented


def nvidia_layout(rows: int, k: int) -> Operand:
    """Codes are plain, and scales lie in shuffled tiles of 128 rows by 4 blocks."""
    of_rows, of_blocks = (Digit(128, 0, 8 * k), Digit(32, 4, 4), Digit(1, 32, 16)), (Digit(4, 0, 512), Digit(1, 4, 1))
    return Operand(contiguous(k // 2), View(k // 16, round_up(rows, 128) * k // 16, of_rows, of_blocks), 16)


def product(a: Bytes, b: Bytes, up: Bytes | None, c: torch.Tensor) -> torch.Tensor:
    """Each operand is its codes and its permuted scales."""
    (m, half_k, batch), n = a[0].shape, len(b[0])
    k, out = 2 * half_k, result(c, (batch, m, n))
    a = with_permuted_scales("a", a, batch, m, k)
    b = with_permuted_scales("b", b, batch, n, k)
    if up is not None:
        up = with_permuted_scales("b2", up, batch, n, k)
    if batch * m * n * k == 0:
        return c.zero_()
    plan = PLANS.get((m, n, k), FALLBACK)
    with torch.cuda.device_of(c):
        if USES_TMA:
            multiply_by_tma(plan, a, b, up, out, k)
        else:
            multiply(plan, a, nvidia_layout(m, k), b, nvidia_layout(n, k), out, k, up)
    return c


def nvfp4_gemm(data: Sequence[torch.Tensor]) -> torch.Tensor:
    a, b, _, _, sfa_permuted, sfb_permuted, c = data
    return product((a, sfa_permuted), (b, sfb_permuted), None, c)


def nvfp4_dual_gemm(data: Sequence[torch.Tensor]) -> torch.Tensor:
    a, b1, b2, _, _, _, sfa_permuted, sfb1_permuted, sfb2_permuted, c = data
    return product((a, sfa_permuted), (b1, sfb1_permuted), (b2, sfb2_permuted), c)


def nvfp4_group_gemm(data: Sequence[Sequence[Any]]) -> list[torch.Tensor]:
    """Each group has a launch of its own."""
    abc, _, permuted_scales, _ = data
    groups = zip(abc, permuted_scales, strict=True)
    return [product((a, sfa), (b, sfb), None, c) for (a, b, c), (sfa, sfb) in groups]
