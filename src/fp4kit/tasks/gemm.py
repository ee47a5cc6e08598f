"""`nvfp4_gemm`: the product of two NVFP4 matrices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from fp4kit.backends.interface import Dense, LinearProblem
from fp4kit.formats.layouts import NVIDIA_SCALES
from fp4kit.formats.spec import NVFP4
from fp4kit.ops.linear.fused import grouped_linear
from fp4kit.tasks.data import batch_first, check_entries, with_permuted_scales
from fp4kit.tasks.record import GPU, Shape, Task, plain_operand


def nvfp4_gemm(data: Sequence[torch.Tensor]) -> torch.Tensor:
    """`nvfp4_gemm`: multiplies `a[M, K, L]` by `b[N, K, L]`, both NVFP4, writes `c[M, N, L]` and returns it.

    `data` is `(a, b, sfa, sfb, sfa_permuted, sfb_permuted, c)`. Of the scales, only the permuted ones are read.
    """
    check_entries("data", data, ("a", "b", "sfa", "sfb", "sfa_permuted", "sfb_permuted", "c"))
    a, b, _, _, sfa, sfb, c = data
    # As a group of one it gets the GEMM that copies an unprepared weight, where `linear` would repack it.
    grouped_linear([with_permuted_scales("a", a, sfa)], [with_permuted_scales("b", b, sfb)], [batch_first("c", c)])
    return c


def gemm_problem(m: int, n: int, k: int) -> LinearProblem:
    operand = replace(plain_operand(NVFP4, k), scale_layout=NVIDIA_SCALES, scale_strides=(0, 0, 1))
    return LinearProblem(GPU, 1, m, n, k, operand, operand, Dense(torch.float16, (0, n, 1), aligned=True))


TASK: Task[Shape] = Task(
    nvfp4_gemm,
    board="nvfp4_gemm",
    gpu="NVIDIA",
    axes="MNK",
    timed_shapes=((128, 7168, 16384), (128, 4096, 7168), (128, 7168, 2048)),
    checked_shapes=(
        (128, 256, 256),
        (128, 1536, 7168),
        (128, 3072, 1536),
        (256, 7168, 256),
        (256, 7168, 2048),
        (2304, 4608, 7168),
        (384, 7168, 2304),
        (512, 512, 7168),
        (512, 4096, 512),
        (512, 1536, 7168),
    ),
    tolerance=1e-3,
    problems=lambda shape: (gemm_problem(*shape),),
    is_grouped=True,
)
