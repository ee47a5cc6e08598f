"""Launching the TMA GEMM on NVFP4 operands, with a gate or without."""

from __future__ import annotations

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from fp4kit.backends.triton.kernels.tma_gemm import tma_gemm
from fp4kit.backends.triton.plans import Plan
from fp4kit.backends.triton.tma import TmaLoop
from fp4kit.backends.triton.views import Output, contiguous
from fp4kit.formats.layouts import ceil_div
from fp4kit.tasks.export.launchers.gemm import SiluGate, accumulators, finish
from fp4kit.tasks.export.launchers.operands import Bytes

HAS_TENSOR_MEMORY: bool = NotImplemented


def descriptor(tensor: torch.Tensor, shape: tuple[int, ...], box: list[int]) -> TensorDescriptor:
    """An axis of length 1 can have any stride, and TMA takes only some. Flattening gives it the plain one."""
    return TensorDescriptor.from_tensor(tensor.flatten().view(shape), box)


def descriptors(operand: Bytes, tile_k: int) -> tuple[TensorDescriptor, TensorDescriptor]:
    """A box is 128 rows by `tile_k`. No side may pass 256, so each 512-byte tile of scales is two lines."""
    codes, scales = operand
    return (
        descriptor(codes, codes.shape, [1, 128, tile_k // 2]),
        descriptor(scales.view(torch.float8_e4m3fn), (*scales.shape[:3], 2, 256), [1, 1, tile_k // 64, 2, 256]),
    )


def multiply_by_tma(plan: Plan, a: Bytes, b: Bytes, up: Bytes | None, out: torch.Tensor, k: int) -> None:
    batch, m, width = out.shape
    n = width if up is None else 2 * width
    x, x_scales = descriptors(a, plan.tile_k)
    codes, scales = descriptors(b, plan.tile_k)
    up_codes, up_scales = (None, None) if up is None else descriptors(up, plan.tile_k)
    gate = None if up is None else SiluGate()
    # The task promises that no scale is negative, so the kernel does not look for one.
    loop = TmaLoop(plan, plan.k_tiles(k), block=16, signed_scales=False, warp_specialized=HAS_TENSOR_MEMORY)
    sums = accumulators(plan, out, n)
    output = Output(contiguous(sums.shape[2]))
    grid = (batch * plan.split_k * ceil_div(m, plan.tile_m) * ceil_div(n, plan.tile_n),)
    options = {"num_warps": plan.warps, "num_stages": plan.stages, "enable_fp_fusion": False}
    tma_gemm[grid](
        x, x_scales, codes, scales, up_codes, up_scales, sums, None, None, None, m, loop, output, gate, **options
    )
    finish(plan, sums, out, gate)
