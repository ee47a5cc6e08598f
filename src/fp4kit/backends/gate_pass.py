"""A gated `linear` for a back end whose GEMM has no gate: a float32 result, and then a pass over it in PyTorch."""

from __future__ import annotations

from dataclasses import replace

import torch

from fp4kit.backends.gates import gated
from fp4kit.backends.interface import BindLinear, BoundLinear, Dense, LinearProblem
from fp4kit.formats.packed import PackedTensor


def bind_gate_pass(problem: LinearProblem, bind_linear: BindLinear) -> BoundLinear:
    gate, (batch, m, n) = problem.gate, (problem.batch, problem.m, problem.n)
    assert gate is not None
    # Separate gate and up rows each fill half of the columns, and the second half can start anywhere.
    halves = Dense(torch.float32, (m * n if batch > 1 else 0, n, 1), aligned=not problem.separate_up)
    project = bind_linear(replace(problem, n=problem.stored_rows, out=halves, gate=None, separate_up=False))

    @torch.no_grad()
    def run(
        x: torch.Tensor | PackedTensor,
        weight: PackedTensor,
        bias: torch.Tensor | None,
        input_scale: torch.Tensor | None,
        out: torch.Tensor,
        up: PackedTensor | None = None,
    ) -> None:
        projected = torch.empty((*out.shape[:-1], n), dtype=torch.float32, device=problem.device)
        project(x, weight, bias, input_scale, projected[..., : problem.stored_rows])
        if up is not None:
            project(x, up, bias, input_scale, projected[..., problem.stored_rows :])
        out.copy_(gated(gate, projected))

    return run
