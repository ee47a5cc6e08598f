"""Quantizing the weights of siblings and of experts, each value by itself."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import torch

from fp4kit.formats import recipes
from fp4kit.formats.slabs import slab_elements
from fp4kit.formats.spec import NVFP4, Format
from fp4kit.nn.handover import WeightBuffer
from fp4kit.ops.quantize import quantize
from fp4kit.ops.tensor import FP4Tensor
from fp4kit.quantization.stacks import Stack


def row_slabs(weight: torch.Tensor) -> list[slice]:
    step = max(1, slab_elements(weight.device) // max(1, weight.shape[1]))
    return [slice(start, start + step) for start in range(0, weight.shape[0], step)]


@torch.no_grad()
def quantize_siblings(weights: Sequence[torch.Tensor], format: Format, recipe: str) -> list[FP4Tensor]:
    """For NVFP4 they get one tensor scale: the one that they would get as a single matrix."""
    if any(weight.is_meta for weight in weights):
        return [WeightBuffer(weight.shape, format.name, weight.device).weight() for weight in weights]
    if format != NVFP4 or len(weights) == 1 or not all(weight.numel() for weight in weights):
        return [quantize(weight, format.name, recipe=recipe) for weight in weights]
    maxima = [recipes.finite_row_maximum(weight[rows]).amax() for weight in weights for rows in row_slabs(weight)]
    scale = recipes.nvfp4_tensor_scale(torch.stack([each.to(weights[0].device) for each in maxima]).amax())
    return [quantize(weight, format.name, recipe=recipe, tensor_scale=scale.to(weight.device)) for weight in weights]


def stack_weights(count: int, weights: Iterable[FP4Tensor]) -> FP4Tensor:
    """`[count, N, K]`. Each matrix is copied as it comes, so that they are never all held twice."""
    rest = iter(weights)
    first = next(rest)
    stack = WeightBuffer((count, *first.shape), first.format, first.device)
    for index, weight in enumerate(itertools.chain([first], rest) if first.device.type != "meta" else ()):
        stack.fill(index, weight)
    return stack.weight()


def quantize_weights(
    weights: Sequence[torch.Tensor], stack: Stack | None, format: Format, recipe: str
) -> list[FP4Tensor]:
    """They are those of sibling layers, or else projections of `stack`, whose experts are quantized one by one."""
    if stack is None:
        return quantize_siblings(weights, format, recipe)
    return [
        stack_weights(stack.experts, (quantize_siblings([each], format, recipe)[0] for each in stack.oriented(weight)))
        for weight in weights
    ]
