"""A gated `linear` for a back end whose GEMM has no gate: a float32 result, and then a pass over it in PyTorch."""

from __future__ import annotations

from dataclasses import replace

import torch

from fp4kit.backends.gates import gated
from fp4kit.backends.interface import BindLinear, BoundLinear, Dense, LinearProblem
from fp4kit.formats.packed import PackedTensor


def ungated(problem: LinearProblem) -> LinearProblem:
    """The GEMM that comes first. Separate gate and up rows take one each, into a half that can start anywhere."""
    strides = (problem.m * problem.n if problem.batch > 1 else 0, problem.n, 1)
    projected = Dense(torch.float32, strides, aligned=not problem.separate_up)
    return replace(problem, n=problem.stored_rows, out=projected, gate=None, separate_up=False)


def bind_gate_pass(problem: LinearProblem, bind_linear: BindLinear) -> BoundLinear:
    gate, project = problem.gate, bind_linear(ungated(problem))
    assert gate is not None

    @torch.no_grad()
    def run(
        x: torch.Tensor | PackedTensor,
        weight: PackedTensor,
        bias: torch.Tensor | None,
        input_scale: torch.Tensor | None,
        out: torch.Tensor,
        up: PackedTensor | None = None,
    ) -> None:
        projected = torch.empty((*out.shape[:-1], problem.n), dtype=torch.float32, device=problem.device)
        project(x, weight, bias, input_scale, projected[..., : problem.stored_rows])
        if up is not None:
            project(x, up, bias, input_scale, projected[..., problem.stored_rows :])
        out.copy_(gated(gate, projected))

    return run
