"""The three NVFP4 GEMM tasks, beside bf16 doing the same work."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import fp4kit
from fp4kit import FP4Tensor
from fp4kit.bench.harness.measure import attempt, each_element_within, finish_case, in_turn, measure
from fp4kit.bench.harness.operands import Operands
from fp4kit.bench.harness.results import BF16, FLOOR, OURS, Case, Comparison, Timing
from fp4kit.bench.harness.timing import cold_copies, read_floor_us
from fp4kit.bench.peers.moe_glue import glue_for
from fp4kit.formats.layouts import ceil_div
from fp4kit.formats.spec import NVFP4
from fp4kit.tasks import dual_gemm, gemm, group_gemm
from fp4kit.tasks.record import Groups, Shape, Task, groups_of

TITLES: dict[Task[Any], str] = {
    gemm.TASK: "NVFP4 GEMM",
    dual_gemm.TASK: "two NVFP4 GEMMs and SwiGLU",
    group_gemm.TASK: "grouped NVFP4 GEMM",
}
# The dual task draws small codes and scales up to 1. With every code, scales up to 1/4 keep its results in float16.
_SCALES = {gemm.TASK: [0, 1, 2, 3], dual_gemm.TASK: [step / 1024 for step in range(256)], group_gemm.TASK: [1, 2]}


@dataclass(frozen=True)
class Operand:
    """One operand's three entries in a task's data."""

    codes: torch.Tensor
    scales: torch.Tensor
    permuted_scales: torch.Tensor

    @staticmethod
    def of(tensor: FP4Tensor) -> Operand:
        codes, scales = tensor.to_packed()
        _, tiled = tensor.to_packed(scale_layout="nvidia")
        permuted = tiled.view(1, ceil_div(len(codes), 128), -1, 32, 4, 4).permute(3, 4, 1, 5, 2, 0)
        return Operand(
            _with_batch_last(codes).view(torch.float4_e2m1fn_x2),
            _with_batch_last(scales).view(NVFP4.scale_dtype),
            permuted.view(NVFP4.scale_dtype),
        )


def _with_batch_last(matrix: torch.Tensor) -> torch.Tensor:
    return matrix.unsqueeze(0).permute(1, 2, 0)


class Workload:
    """One shape of a task. Each group has an x and its weights, of which only the dual task has two."""

    def __init__(self, task: Task[Any], shape: Shape | Groups, operands: Operands) -> None:
        self.task, self.sizes, self._operands = task, groups_of(shape), operands
        self._gate = dual_gemm.GATE if task is dual_gemm.TASK else None
        self._xs = [self._random(m, k) for m, _, k in self.sizes]
        self.weights = [[self._random(n, k) for _ in range(2 if self._gate else 1)] for _, n, k in self.sizes]
        self.weight_bytes = sum(weight.nbytes for group in self.weights for weight in group)
        options: dict[str, Any] = {"gate": self._gate, "out_dtype": torch.float32, "backend": "reference"}
        expected = [fp4kit.linear(x, FP4Tensor.cat(w), **options) for x, w in zip(self._xs, self.weights, strict=True)]
        self._check = each_element_within(_flat(expected), task.tolerance)

    def _random(self, rows: int, k: int) -> FP4Tensor:
        values = torch.tensor(_SCALES[self.task]).to(NVFP4.scale_dtype).view(torch.uint8).to(self._operands.device)
        picks = self._operands.bytes(rows, k // NVFP4.block, high=len(values))
        return FP4Tensor.from_packed(self._operands.bytes(rows, k // 2), values[picks.int()], "nvfp4")

    def _data(self, xs: Sequence[Operand]) -> tuple[Any, ...]:
        """With weights and results of its own."""
        groups = []
        for x, weights, (m, n, _) in zip(xs, self.weights, self.sizes, strict=True):
            entries = [x, *(Operand.of(copy.deepcopy(weight)) for weight in weights)]
            c = _with_batch_last(torch.full((m, n), torch.nan, dtype=torch.float16, device=self._operands.device))
            codes, scales = [each.codes for each in entries], [each.scales for each in entries]
            groups.append((codes, scales, [each.permuted_scales for each in entries], c))
        if self.task is not group_gemm.TASK:
            ((codes, scales, permuted, c),) = groups
            return (*codes, *scales, *permuted, c)
        abc = [(*codes, c) for codes, _, _, c in groups]
        sizes = [(*shape, 1) for shape in self.sizes]
        return abc, [group[1] for group in groups], [group[2] for group in groups], sizes

    def calls(self) -> Iterator[Callable[[], Any]]:
        xs = [Operand.of(x) for x in self._xs]
        for _ in range(cold_copies(self.weight_bytes, self._operands.device)):
            yield partial(self.task.function, self._data(xs))

    def check(self, result: torch.Tensor | list[torch.Tensor]) -> float:
        return self._check(_flat(result if isinstance(result, list) else [result]))

    def dense_calls(self) -> Iterator[Callable[[], object]]:
        """Two weights count as one, and their gate takes one kernel, which is the best that bf16 could be given."""
        normal, glue = self._operands.normal, glue_for(self._operands.device) if self._gate else None
        xs = [normal(m, k) for m, _, k in self.sizes]
        shapes = [(len(group) * n, k) for group, (_, n, k) in zip(self.weights, self.sizes, strict=True)]

        def call(weights: list[torch.Tensor]) -> object:
            products = [torch.mm(x, weight.T) for x, weight in zip(xs, weights, strict=True)]
            return glue.apply_gate(products[0], self._gate, None) if glue and self._gate else products

        nbytes = sum(n * k for n, k in shapes) * torch.bfloat16.itemsize
        for _ in range(cold_copies(nbytes, self._operands.device)):
            yield partial(call, [normal(*shape) for shape in shapes])


def _flat(results: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat([result.flatten() for result in results])


def _compare(workload: Workload, device: torch.device, turn: int) -> Case:
    contenders = {
        OURS: partial(measure, workload.calls, device, workload.check),
        FLOOR: partial(attempt, lambda: Timing(read_floor_us(workload.weight_bytes, device))),
        BF16: partial(measure, workload.dense_calls, device),
    }
    _, n, k = workload.sizes[0]  # The timed groups differ only in M.
    shape = {"M": sum(m for m, _, _ in workload.sizes), "N": n, "K": k}
    if workload.task is group_gemm.TASK:
        shape = {"groups": len(workload.sizes)} | shape
    return finish_case(workload.task.function.__name__, shape, in_turn(contenders, turn))


def run(device: torch.device, task: Task[Any], shapes: Sequence[Shape | Groups] | None = None) -> Comparison:
    """Times one of the tasks in `TITLES`, by default at the shapes that its board times."""
    operands = Operands(device)
    shapes = shapes or task.timed_shapes
    cases = [_compare(Workload(task, shape, operands), device, turn) for turn, shape in enumerate(shapes)]
    return Comparison(task.function.__name__, TITLES[task], cases)
