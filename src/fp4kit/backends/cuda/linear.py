"""`linear`: a plan's launchers, bound to the order in which they take a call's pointers."""

from __future__ import annotations

import torch

from fp4kit.backends.cuda.chip import Chip, chip_of
from fp4kit.backends.cuda.launcher import Launcher
from fp4kit.backends.cuda.planner import choose_plan
from fp4kit.backends.cuda.plans import GemmPlan, Plan
from fp4kit.backends.cuda.products import product_launch, staging_for
from fp4kit.backends.interface import BoundLinear, LinearProblem
from fp4kit.formats.layouts import ceil_div
from fp4kit.formats.tensor import FP4Tensor


def bind_linear(problem: LinearProblem) -> BoundLinear:
    chip = chip_of(problem.device)
    return bind_plan(problem, choose_plan(problem, chip), chip)


def bind_plan(problem: LinearProblem, plan: Plan, chip: Chip) -> BoundLinear:
    product = Launcher(product_launch(problem, plan, chip), problem.device, chip)
    takes_factors = isinstance(plan, GemmPlan)
    staging = staging_for(problem, plan)
    if staging:
        stage = Launcher(staging.launch(), problem.device, chip)
        scratch_size = ceil_div(staging.scratch_bytes, problem.out.dtype.itemsize)
        token_offset, chunk_offset = staging.token_factors_offset, staging.chunk_factors_offset
        finds_token_scales = staging.finds_token_scales

    def run(
        x: torch.Tensor | FP4Tensor,
        weight: FP4Tensor,
        bias: torch.Tensor | None,
        input_scale: torch.Tensor | None,
        out: torch.Tensor,
    ) -> None:
        activations: tuple[int, ...]
        if isinstance(x, FP4Tensor):
            activations, input_scale = (x._codes.data_ptr(), x._scales.data_ptr()), x._tensor_scale
        else:
            activations = (x.data_ptr(),)
        token_scale = 0 if input_scale is None else input_scale.data_ptr()
        token_factors = chunk_factors = 0
        if staging:
            scratch = out.new_empty(scratch_size)
            staged = scratch.data_ptr()
            token_factors, chunk_factors = staged + token_offset, staged + chunk_offset
            stage(*activations, token_scale, staged, token_factors, chunk_factors)
            activations = (staged,)
            if finds_token_scales:
                token_scale = token_factors
        if takes_factors:
            activations = (token_factors, chunk_factors, *activations)
        row_scale = weight._tensor_scale
        product(
            weight._codes.data_ptr(),
            weight._scales.data_ptr(),
            out.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            0 if row_scale is None else row_scale.data_ptr(),
            token_scale,
            *activations,
        )

    return run
