"""`linear`: a plan's program, bound to the names of a call's tensors."""

from __future__ import annotations

import torch

from fp4kit.backends.interface import BoundLinear, LinearProblem
from fp4kit.backends.triton import targets
from fp4kit.backends.triton.launcher import Launcher
from fp4kit.backends.triton.linear_programs import linear_program
from fp4kit.backends.triton.planner import choose_plan
from fp4kit.formats.packed import PackedTensor


def bind_linear(problem: LinearProblem) -> BoundLinear:
    target = targets.target_of(problem.device)
    launch = Launcher(linear_program(problem, choose_plan(problem, target), target), problem.device)

    def run(
        x: torch.Tensor | PackedTensor,
        weight: PackedTensor,
        bias: torch.Tensor | None,
        input_scale: torch.Tensor | None,
        out: torch.Tensor,
        up: PackedTensor | None = None,
    ) -> None:
        tensors = {"codes": weight._codes, "scales": weight._scales, "weight_scale": weight._tensor_scale}
        if isinstance(x, PackedTensor):
            tensors |= {"x": x._codes, "x_scales": x._scales, "token_scale": x._tensor_scale}
        else:
            tensors |= {"x": x, "token_scale": input_scale}
        if up is not None:
            tensors |= {"up_codes": up._codes, "up_scales": up._scales}
        launch(tensors | {"bias": bias, "out": out})

    return run
