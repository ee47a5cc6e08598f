"""`linear`: the chosen plan's launches, bound to the pointers that each call gives."""

from __future__ import annotations

import torch

from fp4kit.backends.allocation import allocator
from fp4kit.backends.cuda.jit.launch import Launch
from fp4kit.backends.cuda.jit.launcher import Launcher
from fp4kit.backends.cuda.plan.chip import Chip, chip_of
from fp4kit.backends.cuda.plan.planner import Plan, choose_plan, gates_in_epilogue, plan_launches
from fp4kit.backends.gate_pass import bind_gate_pass, ungated
from fp4kit.backends.interface import BoundLinear, LinearProblem
from fp4kit.formats.packed import PackedTensor

_POINTERS = ("x", "x_scales", "x_tensor_scale", "codes", "scales", "tensor_scale", "bias", "out", "scratch")


def linear_launches(problem: LinearProblem, chip: Chip) -> list[Launch]:
    """Every launch that `bind_linear` makes on this chip, in order. It needs no GPU."""
    problem = problem if gates_in_epilogue(problem) else ungated(problem)
    return plan_launches(problem, choose_plan(problem, chip), chip)


def bind_linear(problem: LinearProblem) -> BoundLinear:
    if not gates_in_epilogue(problem):
        return bind_gate_pass(problem, bind_linear)
    chip = chip_of(problem.device)
    return bind_plan(problem, choose_plan(problem, chip), chip)


def bind_plan(problem: LinearProblem, plan: Plan, chip: Chip) -> BoundLinear:
    names = (*_POINTERS, "up_codes", "up_scales") if problem.separate_up else _POINTERS
    kernels = [Launcher(each, names, problem.device, chip).enqueue for each in plan_launches(problem, plan, chip)]
    convert = plan.convert_x(problem)
    new_scratch = allocator((convert.scratch_bytes,), torch.uint8, problem.device) if convert else None

    def run(
        x: torch.Tensor | PackedTensor,
        weight: PackedTensor,
        bias: torch.Tensor | None,
        input_scale: torch.Tensor | None,
        out: torch.Tensor,
        up: PackedTensor | None = None,
    ) -> None:
        if isinstance(x, PackedTensor):
            x_data, x_scales, input_scale = x._codes.data_ptr(), x._scales.data_ptr(), x._tensor_scale
        else:
            x_data, x_scales = x.data_ptr(), 0
        scratch = new_scratch() if new_scratch else None
        tensor_scale = weight._tensor_scale
        pointers: tuple[int, ...] = (
            x_data,
            x_scales,
            0 if input_scale is None else input_scale.data_ptr(),
            weight._codes.data_ptr(),
            weight._scales.data_ptr(),
            0 if tensor_scale is None else tensor_scale.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            out.data_ptr(),
            0 if scratch is None else scratch.data_ptr(),
        )
        if up is not None:
            pointers += (up._codes.data_ptr(), up._scales.data_ptr())
        for enqueue in kernels:
            enqueue(pointers)

    return run
