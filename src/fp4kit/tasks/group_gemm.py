"""`nvfp4_group_gemm`: independent products, each with its own sizes and allocations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fp4kit.ops.linear.fused import grouped_linear
from fp4kit.tasks.data import batch_first, check_entries, with_permuted_scales
from fp4kit.tasks.gemm import gemm_problem
from fp4kit.tasks.record import Groups, Task


def nvfp4_group_gemm(data: Sequence[Sequence[Any]]) -> list[torch.Tensor]:
    """`nvfp4_group_gemm`: does `nvfp4_gemm` for each group, and returns the list of their `c`.

    `data` is `(abc, scales, permuted_scales, sizes)`, four lists with an item for each group. The plain scales are not
    read, and the sizes are taken from the tensors.
    """
    check_entries("data", data, ("abc", "scales", "permuted_scales", "sizes"))
    abc, _, permuted_scales, _ = data
    for name, items in (("abc", abc), ("permuted_scales", permuted_scales)):
        if not isinstance(items, (tuple, list)):
            raise TypeError(f"{name} is a {type(items).__name__}; expected a list with an item for each group")
    if len(permuted_scales) != len(abc):
        raise ValueError(f"permuted_scales has {len(permuted_scales)} items; expected {len(abc)}, as abc has")
    xs, weights, outs = [], [], []
    for i, (matrices, scales) in enumerate(zip(abc, permuted_scales, strict=True)):
        check_entries(f"abc[{i}]", matrices, ("a", "b", "c"))
        check_entries(f"permuted_scales[{i}]", scales, ("sfa_permuted", "sfb_permuted"))
        (a, b, c), (sfa, sfb) = matrices, scales
        xs.append(with_permuted_scales("a", a, sfa))
        weights.append(with_permuted_scales("b", b, sfb))
        outs.append(batch_first("c", c))
    grouped_linear(xs, weights, outs)
    return [c for _, _, c in abc]


def _groups(ms: tuple[int, ...], n: int, k: int) -> Groups:
    return tuple((m, n, k) for m in ms)


TASK: Task[Groups] = Task(
    nvfp4_group_gemm,
    board="nvfp4_group_gemm",
    gpu="NVIDIA",
    axes="MNK",
    timed_shapes=(
        _groups((80, 176, 128, 72, 64, 248, 96, 160), 4096, 7168),
        _groups((40, 76, 168, 72, 164, 148, 196, 160), 7168, 2048),
        _groups((192, 320), 3072, 4096),
        _groups((128, 384), 4096, 1536),
    ),
    checked_shapes=(
        ((96, 128, 256), (128, 256, 512)),
        ((256, 512, 256), (72, 384, 256)),
        ((128, 128, 512), (128, 256, 256)),
        ((80, 384, 256), (128, 256, 512), (256, 128, 256)),
        ((64, 128, 512), (72, 384, 512), (96, 512, 256)),
        ((64, 768, 512), (256, 128, 256), (128, 256, 512)),
        ((128, 256, 768), (128, 512, 256), (64, 512, 768)),
        ((128, 128, 512), (128, 128, 256), (128, 128, 512), (128, 128, 256)),
        ((40, 512, 256), (56, 384, 256), (384, 256, 256), (512, 128, 256)),
        ((512, 256, 512), (384, 256, 768), (256, 256, 512), (128, 256, 768)),
    ),
    tolerance=1e-3,
    problems=lambda groups: tuple(gemm_problem(*shape) for shape in groups),
    is_grouped=True,
)
