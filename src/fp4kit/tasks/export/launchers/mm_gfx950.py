"""`amd-mxfp4-mm` on gfx950."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from fp4kit.backends.triton.gfx950_gemm import _MOST_STRIDE, _MOST_TURNS, Gfx950Plan
from fp4kit.backends.triton.kernels.gfx950_gemm import REDUCED_COLUMNS, Config, gfx950_gemm, gfx950_reduce
from fp4kit.formats.layouts import ceil_div
from fp4kit.tasks.export.launchers.operands import Shape, shuffled_operands

# The planner's choice for each timed (M, N, K), and a plan that serves any other once K is split to suit it.
PLANS: dict[Shape, Gfx950Plan] = NotImplemented
FALLBACK: Gfx950Plan = NotImplemented


def custom_kernel(data: Sequence[torch.Tensor]) -> torch.Tensor:
    a, _, _, codes, scales = data
    a, codes, scales = shuffled_operands(a, codes, scales)
    (m, k), n = a.shape, len(codes)
    out = a.new_empty((m, n))
    if m * n * k == 0:
        return out.zero_()
    plan = PLANS.get((m, n, k)) or replace(FALLBACK, split_k=ceil_div(FALLBACK.turns(k), _MOST_TURNS))
    if max(k, plan.split_k * n) > _MOST_STRIDE:
        raise ValueError(f"N = {n} and K = {k} are too large for the kernel's 32-bit offsets")
    config = Config(n, k, plan.tile_m, plan.tile_n, plan.split_k, m % plan.tile_m != 0, x_stride=k, out_stride=n)
    sums = out if plan.split_k == 1 else a.new_empty((m, plan.split_k, n), dtype=torch.float32)
    with torch.cuda.device_of(a):
        grid = (plan.workgroups(m, n),)
        gfx950_gemm[grid](a, codes, scales, sums, None, None, m, config, num_warps=plan.waves, enable_fp_fusion=False)
        if plan.split_k > 1:
            grid = (m * ceil_div(n, REDUCED_COLUMNS.value),)
            gfx950_reduce[grid](sums, out, None, None, m, config, num_warps=1, enable_fp_fusion=False)
    return out
