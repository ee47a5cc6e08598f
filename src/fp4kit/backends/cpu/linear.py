"""`linear`: one call of the kernels for a few tokens, and slabs through torch's GEMM for many."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import cast

import torch

from fp4kit.backends.cpu import descriptions, library, structures
from fp4kit.backends.cpu.descriptions import addresses
from fp4kit.backends.cpu.structures import linear_data
from fp4kit.backends.gate_pass import bind_gate_pass
from fp4kit.backends.interface import BoundLinear, LinearProblem
from fp4kit.formats.layouts import ceil_div, round_up
from fp4kit.formats.packed import PackedTensor

SLAB_ELEMENTS_PER_THREAD = 1 << 20
LEAST_SLAB_ROWS = 128  # torch's GEMM copies x again for every slab, and this many rows make up for it.

_SLAB_ROW_MULTIPLE = 32

_Multiply = Callable[[structures.Linear, bytes, int], int]


def _gemm_keeps_float32() -> bool:
    """`torch.set_float32_matmul_precision` can let it round its operands."""
    return torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]


def _slab_rows(n: int, k: int, threads: int) -> int:
    """Slabs of about equal size, so that the last is not too thin to be efficient."""
    slabs = ceil_div(n, max(LEAST_SLAB_ROWS, threads * SLAB_ELEMENTS_PER_THREAD // k))
    return min(n, round_up(ceil_div(n, slabs), _SLAB_ROW_MULTIPLE))


def _multiply_by_slabs(kernels: structures.Kernels, problem: structures.Linear, data: bytes, threads: int) -> int:
    if not _gemm_keeps_float32():
        return int(kernels.linear(problem, data, threads))
    m, n, k = problem.m, problem.n, round_up(problem.k, kernels.chunk)
    slab_rows = _slab_rows(n, k, threads)
    empty = functools.partial(torch.empty, dtype=torch.float32, device="cpu")
    reordered, slab, acc = empty(problem.batch, m, k), empty(slab_rows, k), empty(m * slab_rows)
    token_scales = empty(problem.batch, m)
    library.check(kernels.reorder_x(problem, data, reordered.data_ptr(), token_scales.data_ptr(), threads))
    for matrix, x in enumerate(reordered):
        for first in range(0, n, slab_rows):
            rows = structures.RowRange(matrix, first, min(slab_rows, n - first))
            library.check(kernels.decode_slab(problem, data, rows, slab.data_ptr(), threads))
            # Autocast leaves a call with `out` alone.
            torch.mm(x, slab[: rows.count].T, out=acc[: m * rows.count].view(m, rows.count))
            library.check(kernels.slab_epilogue(problem, data, rows, acc.data_ptr(), token_scales.data_ptr(), threads))
    return 0


def _is_integer_gemv(problem: LinearProblem, kernels: structures.Kernels) -> bool:
    return problem.m == 1 and problem.activation_format == problem.weight.format and bool(kernels.packed_gemv)


def _choose(problem: LinearProblem, kernels: structures.Kernels) -> _Multiply:
    if problem.m > kernels.most_tokens:
        return functools.partial(_multiply_by_slabs, kernels)
    return cast(_Multiply, kernels.packed_gemv if _is_integer_gemv(problem, kernels) else kernels.linear)


def describe_linear_plan(problem: LinearProblem) -> str:
    kernels = library.kernels()
    if problem.m > kernels.most_tokens and _gemm_keeps_float32():
        return "decoded slabs through torch.mm"
    return "integer GEMV" if _is_integer_gemv(problem, kernels) else "float GEMM"


def bind_linear(problem: LinearProblem) -> BoundLinear:
    if problem.gate:
        return bind_gate_pass(problem, bind_linear)
    multiply, described = _choose(problem, library.kernels()), descriptions.linear(problem)

    def run(
        x: torch.Tensor | PackedTensor,
        weight: PackedTensor,
        bias: torch.Tensor | None,
        input_scale: torch.Tensor | None,
        out: torch.Tensor,
        up: PackedTensor | None = None,
    ) -> None:
        if isinstance(x, PackedTensor):
            of_x = (0, *addresses(x))
        else:
            of_x = (x.data_ptr(), 0, 0, 0 if input_scale is None else input_scale.data_ptr())
        data = linear_data(*of_x, *addresses(weight), 0 if bias is None else bias.data_ptr(), out.data_ptr())
        if status := multiply(described, data, torch.get_num_threads()):
            library.check(status)

    return run
