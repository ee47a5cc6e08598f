"""Launching the general Triton GEMM, with a gate or without."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import triton

from fp4kit.backends.triton.kernels.gated_gemm import gated_gemm, gated_reduce_split_k
from fp4kit.backends.triton.kernels.gemm import gemm, reduce_split_k
from fp4kit.backends.triton.linear_programs import _SUMMED_COLUMNS, Loop
from fp4kit.backends.triton.plans import Plan
from fp4kit.backends.triton.views import Operand, Output, contiguous
from fp4kit.formats.layouts import ceil_div
from fp4kit.tasks.export.launchers.operands import Bytes, Shape

# The planner's choice for each timed shape, and a plan that serves any other.
PLANS: dict[Shape, Plan] = NotImplemented
FALLBACK: Plan = NotImplemented


@dataclass(frozen=True)
class SiluGate:
    """`silu(gate) * up`, in the terms of the kernels' more general gate."""

    alpha: float = 1.0
    up_offset: float = 0.0
    limit: float | None = None
    _name: str = "swiglu"
    _rows_per_result: int = 2
    _has_halves: bool = True


def accumulators(plan: Plan, out: torch.Tensor, n: int) -> torch.Tensor:
    """Where the GEMM stores: in the result itself, unless K is split."""
    batch, m, _ = out.shape
    return out if plan.split_k == 1 else out.new_empty((batch * plan.split_k, m, n), dtype=torch.float32)


def finish(plan: Plan, sums: torch.Tensor, out: torch.Tensor, gate: SiluGate | None) -> None:
    if plan.split_k > 1:
        (batch, m, width), n = out.shape, sums.shape[2]
        grid = (batch * m * ceil_div(n, _SUMMED_COLUMNS),)
        partials, output = contiguous(n), Output(contiguous(width))
        if gate is None:
            reduce_split_k[grid](
                sums, out, None, None, None, m, partials, output, plan.split_k, _SUMMED_COLUMNS, enable_fp_fusion=False
            )
        else:
            gated_reduce_split_k[grid](
                sums,
                out,
                None,
                None,
                None,
                m,
                partials,
                output,
                plan.split_k,
                _SUMMED_COLUMNS,
                gate,
                enable_fp_fusion=False,
            )


def multiply(
    plan: Plan,
    x: tuple[torch.Tensor, torch.Tensor | None],
    x_layout: Operand,
    weight: Bytes,
    weight_layout: Operand,
    out: torch.Tensor,
    k: int,
    up: Bytes | None,
) -> None:
    batch, m, width = out.shape
    n = width if up is None else 2 * width
    loop = Loop(
        x=x_layout,
        weight=weight_layout,
        plan=plan,
        k_tiles=plan.k_tiles(k),
        ragged_m=m % plan.tile_m != 0,
        ragged_n=n % plan.tile_n != 0,
        ragged_k=k % (plan.split_k * plan.tile_k) != 0,
        quantizes_x=x_layout.scales is None,
        in_hardware=False,
    )
    sums = accumulators(plan, out, n)
    output = Output(contiguous(sums.shape[2]))
    grid = (batch * plan.split_k * ceil_div(m, plan.tile_m) * ceil_div(n, plan.tile_n),)
    options = {"num_warps": plan.warps, "num_stages": plan.stages, "enable_fp_fusion": False}
    if up is None:
        gemm[grid](x[0], x[1], weight[0], weight[1], sums, None, None, None, m, loop, output, **options)
        finish(plan, sums, out, None)
    else:
        with triton.knobs.amd.scope():
            # With buffer loads, Triton 3.6 crashes for AMD on the choice between pointers into the two weights.
            triton.knobs.amd.use_buffer_ops = False
            gated_gemm[grid](
                x[0],
                x[1],
                weight[0],
                weight[1],
                up[0],
                up[1],
                sums,
                None,
                None,
                None,
                m,
                loop,
                output,
                SiluGate(),
                **options,
            )
        finish(plan, sums, out, SiluGate())
