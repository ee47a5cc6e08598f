"""`nvfp4_gemv`: a batch of matrices, each times a vector."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fp4kit.backends.interface import Dense, LinearProblem
from fp4kit.formats.spec import NVFP4
from fp4kit.ops.linear import linear
from fp4kit.ops.tensor import FP4Tensor
from fp4kit.tasks.data import batch_first, check_entries
from fp4kit.tasks.record import GPU, Shape, Task, plain_operand

VECTOR_ROWS = 128  # The task pads its vector to this many rows.


def nvfp4_gemv(data: Sequence[torch.Tensor]) -> torch.Tensor:
    """`nvfp4_gemv`: multiplies L NVFP4 matrices by one NVFP4 vector each, writes `c[M, 1, L]` and returns it.

    `data` is `(a, b, sfa, sfb, sfa_permuted, sfb_permuted, c)`. The permuted scales are not read, and of `b` and `sfb`
    only row 0 is.
    """
    check_entries("data", data, ("a", "b", "sfa", "sfb", "sfa_permuted", "sfb_permuted", "c"))
    a, b, sfa, sfb, _, _, c = data
    matrices = FP4Tensor.from_packed(batch_first("a", a), batch_first("sfa", sfa), "nvfp4")
    vectors = FP4Tensor.from_packed(batch_first("b", b)[:, :1], batch_first("sfb", sfb)[:, :1], "nvfp4")
    linear(vectors, matrices, out=batch_first("c", c).mT)
    return c


def gemv_problem(m: int, k: int, batch: int) -> LinearProblem:
    """The task's M counts the rows of a matrix, which `linear` calls N."""
    vector_rows, matrix_rows = (VECTOR_ROWS, m) if batch > 1 else (0, 0)
    vectors, matrices = plain_operand(NVFP4, k, vector_rows), plain_operand(NVFP4, k, matrix_rows)
    out = Dense(torch.float16, (matrix_rows, m, 1), aligned=True)
    return LinearProblem(GPU, batch, 1, m, k, vectors, matrices, out)


TASK: Task[Shape] = Task(
    nvfp4_gemv,
    board="nvfp4_gemv",
    gpu="NVIDIA",
    axes="MKL",
    timed_shapes=((7168, 16384, 1), (4096, 7168, 8), (7168, 2048, 4)),
    checked_shapes=(
        (128, 256, 1),
        (128, 1536, 1),
        (128, 3072, 1),
        (256, 7168, 1),
        (2432, 4608, 2),
        (384, 7168, 2),
        (512, 512, 2),
        (512, 4096, 2),
        (512, 1536, 2),
    ),
    tolerance=1e-3,
    problems=lambda shape: (gemv_problem(*shape),),
)
