"""The tuned path for NVIDIA GPUs: CUDA C++, compiled at first use. docs/kernels.md explains the design."""

from __future__ import annotations

import torch

from fp4kit.backends.cuda.conversions import dequantize, quantize
from fp4kit.backends.cuda.groups import bind_groups, describe_groups
from fp4kit.backends.cuda.linear import bind_linear, linear_launches
from fp4kit.backends.cuda.moe import bind_moe, moe_launches, moe_summary
from fp4kit.backends.cuda.plan.chip import OLDEST_CAPABILITY, chip_of
from fp4kit.backends.cuda.plan.planner import choose_plan, gates_in_epilogue, summary
from fp4kit.backends.cuda.warm_up import token_counts, warm_up
from fp4kit.backends.gate_pass import ungated
from fp4kit.backends.interface import LinearProblem, MoEProblem
from fp4kit.formats.repack import repack as prepare

__all__ = [
    "bind_groups",
    "bind_linear",
    "bind_moe",
    "dequantize",
    "describe_groups",
    "describe_plan",
    "linear_launches",
    "moe_launches",
    "prepare",
    "quantize",
    "refusal",
    "token_counts",
    "warm_up",
]


def describe_plan(problem: LinearProblem | MoEProblem) -> str:
    """One line with the kernels that the problem runs on its device, and their settings."""
    chip = chip_of(problem.device)
    if isinstance(problem, MoEProblem):
        return moe_summary(problem, chip)
    if not gates_in_epilogue(problem):
        return f"{describe_plan(ungated(problem))}, then the gate in PyTorch"
    return summary(problem, choose_plan(problem, chip), chip)


def refusal(device: torch.device) -> str | None:
    if torch.version.cuda is None:
        return "this build of torch is not for NVIDIA GPUs"
    capability = chip_of(device).capability
    if capability < OLDEST_CAPABILITY:
        return f"it needs sm_{OLDEST_CAPABILITY} or newer, and this GPU is sm_{capability}"
    return None
