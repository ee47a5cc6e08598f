"""The executable specification: plain PyTorch on any device, a slab of the weight at a time.

Products are taken in float64. It holds every decoded value exactly, tensor scale included, and neither TF32 nor
autocast applies to it. Nothing here waits for the device or copies to it, so all of it can be captured in a graph.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import torch

from fp4kit.backends import per_expert
from fp4kit.backends.gate_pass import bind_gate_pass
from fp4kit.backends.interface import BoundLinear, BoundMoE, LinearProblem, MoEProblem
from fp4kit.formats import recipes
from fp4kit.formats.encodings import decode
from fp4kit.formats.indexing import AnyPacked
from fp4kit.formats.packed import PackedTensor
from fp4kit.formats.slabs import as_batch, plain_slabs, slab_elements, slabs
from fp4kit.formats.spec import FORMATS, NVFP4, Format


def refusal(device: torch.device) -> str | None:
    return "it computes in float64, which MPS lacks" if device.type == "mps" else None


def _matrix_tensor_scale(x: torch.Tensor) -> torch.Tensor:
    maximum = x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
    for slab in slabs(x.shape, slab_elements(x.device)):
        maximum[slab] = recipes.finite_row_maximum(x[slab])
    return recipes.nvfp4_tensor_scale(maximum.amax(1, keepdim=True))


def quantize(
    x: torch.Tensor, format: Format, recipe: str, tensor_scale: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    batch, rows, k = x.shape
    if format == NVFP4 and tensor_scale is None:
        tensor_scale = _matrix_tensor_scale(x)
    codes = x.new_empty((batch, rows, k // 2), dtype=torch.uint8)
    scales = x.new_empty((batch, rows, k // format.block), dtype=torch.uint8)
    for slab in slabs(x.shape, slab_elements(x.device)):
        scale = None if tensor_scale is None else tensor_scale.expand(batch, rows, 1)[slab]
        codes[slab], scales[slab] = recipes.encode(x[slab], format, recipe, scale)
    return codes, scales, tensor_scale


def _decoded_slabs(tensor: PackedTensor, dtype: torch.dtype) -> Iterator[tuple[slice, slice, torch.Tensor]]:
    for matrices, rows, slab in plain_slabs(as_batch(tensor), slab_elements(tensor.device)):
        yield matrices, rows, decode(slab._codes, slab._scales, slab._tensor_scale, slab._format, dtype)


def dequantize(tensor: PackedTensor, dtype: torch.dtype) -> torch.Tensor:
    result = torch.empty(tensor.shape, dtype=dtype, device=tensor.device)
    batched = result.view(-1, tensor._rows, tensor.shape[-1])
    for matrices, rows, values in _decoded_slabs(tensor, torch.float64 if dtype == torch.float64 else torch.float32):
        batched[matrices, rows] = values
    return result


def prepare(tensor: AnyPacked) -> AnyPacked:
    return tensor


def _quantized(
    x: torch.Tensor | PackedTensor, activations: str | None, input_scale: torch.Tensor | None
) -> torch.Tensor:
    """The float64 values that enter the product."""
    if isinstance(x, PackedTensor):
        return dequantize(x, torch.float64)
    if activations is None:
        return x.double()
    if activations == "fp8":
        return recipes.round_to_fp8(x)
    format = FORMATS[activations]
    if format == NVFP4 and input_scale is None:
        input_scale = recipes.nvfp4_tensor_scale(recipes.finite_row_maximum(x))
    return decode(*recipes.encode(x, format, format.recipes[0], input_scale), input_scale, format, torch.float64)


@torch.no_grad()
def _linear(
    problem: LinearProblem,
    x: torch.Tensor | PackedTensor,
    weight: PackedTensor,
    bias: torch.Tensor | None,
    input_scale: torch.Tensor | None,
    out: torch.Tensor,
    up: PackedTensor | None = None,
) -> None:
    values = _quantized(x, problem.activations, input_scale).reshape(problem.batch, problem.m, problem.k)
    out = out.view(problem.batch, problem.m, problem.n)
    for matrices, rows, slab in _decoded_slabs(weight, torch.float64):
        product = values[matrices] @ slab.mT
        if bias is not None:
            product += bias.expand(problem.batch, problem.n)[matrices, None, rows]
        out[matrices, :, rows] = product


def describe_plan(problem: LinearProblem | MoEProblem) -> str:
    return "float64 in PyTorch, a slab of the weight at a time"


def token_counts(problem: LinearProblem | MoEProblem, most: int) -> set[int]:
    return set()


def warm_up(problems: Sequence[LinearProblem | MoEProblem]) -> None:
    """There is nothing to compile."""


def bind_linear(problem: LinearProblem) -> BoundLinear:
    return bind_gate_pass(problem, bind_linear) if problem.gate else functools.partial(_linear, problem)


def bind_moe(problem: MoEProblem) -> BoundMoE:
    return per_expert.bind_moe(problem, bind_linear)


def input_gradient(gradient: torch.Tensor, weight: PackedTensor, dtype: torch.dtype) -> torch.Tensor:
    """`gradient[..., N] @ weight`, which every back end's `linear` uses as its backward pass."""
    *leading, n = gradient.shape
    k = weight.shape[-1]
    total = gradient.new_zeros((*leading, k), dtype=torch.float64)
    if total.numel() and n:
        batch = weight.shape[:-2].numel()
        gradient, batched = gradient.reshape(batch, -1, n), total.view(batch, -1, k)
        for matrices, rows, slab in _decoded_slabs(weight, torch.float64):
            batched[matrices].baddbmm_(gradient[matrices, :, rows].double(), slab)
    return total.to(dtype)
