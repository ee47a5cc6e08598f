"""The two tasks' shapes, and the problems that they put to a back end."""

from __future__ import annotations

import torch

from fp4kit.backends.interface import Dense, LinearProblem, Packed
from fp4kit.formats.layouts import AITER_CODES, AITER_SCALES, PLAIN
from fp4kit.formats.spec import MXFP4, NVFP4, Format

Shape = tuple[int, int, int]

# (M, N, K). The leaderboard times the first list, and only checks the second.
MM_SHAPES: tuple[Shape, ...] = (
    (4, 2880, 512),
    (16, 2112, 7168),
    (32, 4096, 512),
    (32, 2880, 512),
    (64, 7168, 2048),
    (256, 3072, 1536),
)
CHECKED_MM_SHAPES: tuple[Shape, ...] = ((8, 2112, 7168), (16, 3072, 1536), (64, 3072, 1536), (256, 2880, 512))

# (M, K, L), likewise.
GEMV_SHAPES: tuple[Shape, ...] = ((7168, 16384, 1), (4096, 7168, 8), (7168, 2048, 4))
CHECKED_GEMV_SHAPES: tuple[Shape, ...] = (
    (128, 256, 1),
    (128, 1536, 1),
    (128, 3072, 1),
    (256, 7168, 1),
    (2432, 4608, 2),
    (384, 7168, 2),
    (512, 512, 2),
    (512, 4096, 2),
    (512, 1536, 2),
)

TASK_MULTIPLE = 64  # Of N and K, in the shuffled layout of mxfp4_mm.
GEMV_VECTOR_ROWS = 128  # The task pads its vector to this many rows.
_GPU = torch.device("cuda", 0)


def _plain(format: Format, k: int, rows_between_matrices: int = 0, *, has_tensor_scale: bool = False) -> Packed:
    codes, scales = ((rows_between_matrices * width, width, 1) for width in (k // 2, k // format.block))
    return Packed(format, PLAIN, PLAIN, codes, scales, (0, 0, 0) if has_tensor_scale else None, aligned=True)


def mm_problem(m: int, n: int, k: int, format: Format = MXFP4, activations: str | None = "mxfp4") -> LinearProblem:
    """bfloat16 in and out. The weight is in the task's layout where that fits, and else as `quantize` gives it."""
    if format == MXFP4 and n % TASK_MULTIPLE == 0 and k % TASK_MULTIPLE == 0:
        weight = Packed(format, AITER_CODES, AITER_SCALES, (0, 0, 1), (0, 0, 1), None, aligned=True)
    else:
        weight = _plain(format, k, has_tensor_scale=format == NVFP4)
    x, out = (Dense(torch.bfloat16, (0, width, 1), aligned=True) for width in (k, n))
    return LinearProblem(_GPU, 1, m, n, k, x, weight, out, activations=activations)


def gemv_problem(m: int, k: int, batch: int) -> LinearProblem:
    """The task's M counts the rows of a matrix, which `linear` calls N."""
    vector_rows, matrix_rows = (GEMV_VECTOR_ROWS, m) if batch > 1 else (0, 0)
    out = Dense(torch.float16, (matrix_rows, m, 1), aligned=True)
    return LinearProblem(_GPU, batch, 1, m, k, _plain(NVFP4, k, vector_rows), _plain(NVFP4, k, matrix_rows), out)
