"""`nvfp4_dual_gemm`: two products with one left operand, joined by SwiGLU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from fp4kit.backends.gates import SwiGLU
from fp4kit.backends.interface import LinearProblem
from fp4kit.formats.checks import check_shape
from fp4kit.ops.linear.fused import dual_linear
from fp4kit.tasks.data import batch_first, check_entries, with_permuted_scales
from fp4kit.tasks.gemm import gemm_problem
from fp4kit.tasks.record import Shape, Task

GATE = SwiGLU()
_ENTRIES = ("a", "b1", "b2", "sfa", "sfb1", "sfb2", "sfa_permuted", "sfb1_permuted", "sfb2_permuted", "c")


def nvfp4_dual_gemm(data: Sequence[torch.Tensor]) -> torch.Tensor:
    """`nvfp4_dual_gemm`: writes `silu(a @ b1.T) * (a @ b2.T)` to `c[M, N, L]`, rounded once, and returns it.

    `data` is `(a, b1, b2, sfa, sfb1, sfb2, sfa_permuted, sfb1_permuted, sfb2_permuted, c)`. Of the scales, only the
    permuted ones are read.
    """
    check_entries("data", data, _ENTRIES)
    a, b1, b2, _, _, _, sfa, sfb1, sfb2, c = data
    x = with_permuted_scales("a", a, sfa)
    gates, ups = with_permuted_scales("b1", b1, sfb1), with_permuted_scales("b2", b2, sfb2)
    check_shape("b2", b2.shape, tuple(b1.shape))
    dual_linear(x, gates, ups, GATE, batch_first("c", c))
    return c


def dual_gemm_problem(m: int, n: int, k: int) -> LinearProblem:
    """The task's N counts the rows of each weight, and `linear`'s those of both."""
    return replace(gemm_problem(m, n, k), n=2 * n, gate=GATE, separate_up=True)


TASK: Task[Shape] = Task(
    nvfp4_dual_gemm,
    board="nvfp4_dual_gemm",
    gpu="NVIDIA",
    axes="MNK",
    timed_shapes=((256, 4096, 7168), (512, 4096, 7168), (256, 3072, 4096), (512, 3072, 7168)),
    checked_shapes=(
        (1536, 512, 7168),
        (256, 512, 256),
        (3072, 1024, 1536),
        (7168, 1024, 256),
        (7168, 2304, 2048),
        (4608, 384, 7168),
        (7168, 384, 2304),
        (512, 768, 7168),
        (4096, 768, 512),
    ),
    tolerance=1e-3,
    problems=lambda shape: (dual_gemm_problem(*shape),),
)
