"""`amd-mxfp4-mm`: quantize, then multiply."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fp4kit.backends.interface import Dense, LinearProblem, Packed
from fp4kit.formats.layouts import AITER_CODES, AITER_SCALES
from fp4kit.formats.spec import MXFP4, NVFP4, Format
from fp4kit.ops.linear import linear
from fp4kit.ops.tensor import FP4Tensor
from fp4kit.tasks.data import check_entries
from fp4kit.tasks.record import GPU, Shape, Task, plain_operand

SHUFFLED_MULTIPLE = 64  # Of N and K, in the task's layout.


def mxfp4_mm(data: Sequence[torch.Tensor]) -> torch.Tensor:
    """`amd-mxfp4-mm`: rounds `A[M, K]` to MXFP4 and multiplies it by an MXFP4 weight, giving bfloat16 `[M, N]`.

    `data` is `(A, B, B_q, B_shuffle, B_scale_sh)`. `B` and `B_q` are not read.
    """
    check_entries("data", data, ("A", "B", "B_q", "B_shuffle", "B_scale_sh"))
    a, _, _, codes, scales = data
    weight = FP4Tensor.from_packed(codes, scales, "mxfp4", code_layout="aiter", scale_layout="aiter")
    return linear(a, weight, activations="mxfp4", out_dtype=torch.bfloat16)


def mm_problem(m: int, n: int, k: int, format: Format = MXFP4, activations: str | None = "mxfp4") -> LinearProblem:
    """bfloat16 in and out. The weight is in the task's layout where that fits, and else as `quantize` gives it."""
    if format == MXFP4 and n % SHUFFLED_MULTIPLE == 0 and k % SHUFFLED_MULTIPLE == 0:
        weight = Packed(format, AITER_CODES, AITER_SCALES, (0, 0, 1), (0, 0, 1), None, aligned=True)
    else:
        weight = plain_operand(format, k, has_tensor_scale=format == NVFP4)
    x, out = (Dense(torch.bfloat16, (0, width, 1), aligned=True) for width in (k, n))
    return LinearProblem(GPU, 1, m, n, k, x, weight, out, activations=activations)


TASK: Task[Shape] = Task(
    mxfp4_mm,
    board="amd-mxfp4-mm",
    gpu="MI355X",
    axes="MNK",
    timed_shapes=(
        (4, 2880, 512),
        (16, 2112, 7168),
        (32, 4096, 512),
        (32, 2880, 512),
        (64, 7168, 2048),
        (256, 3072, 1536),
    ),
    checked_shapes=((8, 2112, 7168), (16, 3072, 1536), (64, 3072, 1536), (256, 2880, 512)),
    tolerance=1e-2,
    problems=lambda shape: (mm_problem(*shape),),
)
