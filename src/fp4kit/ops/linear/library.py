"""`linear` and its backward pass as `torch.library` ops, for torch.compile and autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fp4kit.backends import reference
from fp4kit.formats.packed import PackedTensor
from fp4kit.ops.linear import eager
from fp4kit.ops.parts import flatten, packed, unflatten
from fp4kit.ops.raw_memory import check_memory, check_traceable


@torch.library.custom_op("fp4kit::linear", mutates_args=())
def _linear(
    x: list[Tensor],
    x_kind: str,
    weight: list[Tensor],
    weight_kind: str,
    bias: Tensor | None,
    activations: str | None,
    input_scale: Tensor | None,
    dtype: torch.dtype,
    backend: str | None,
) -> Tensor:
    operands = unflatten(x, x_kind), packed(weight, weight_kind), bias
    return eager.linear(*operands, activations, input_scale, dtype, None, backend, None)


@_linear.register_fake
def _linear_fake(x: list[Tensor], x_kind: str, weight: list[Tensor], weight_kind: str, *rest: Any) -> Tensor:
    shape = (*unflatten(x, x_kind).shape[:-1], packed(weight, weight_kind).shape[-2])
    return x[0].new_empty(shape, dtype=rest[-2])


def linear(
    x: Tensor | PackedTensor,
    weight: PackedTensor,
    bias: Tensor | None,
    activations: str | None,
    input_scale: Tensor | None,
    dtype: torch.dtype,
    backend: str | None,
) -> Tensor:
    result: Tensor = _linear(*flatten(x), *flatten(weight), bias, activations, input_scale, dtype, backend)
    return result


@torch.library.custom_op("fp4kit::linear_input_gradient", mutates_args=())
def input_gradient(gradient: Tensor, weight: list[Tensor], kind: str, dtype: torch.dtype) -> Tensor:
    operand = packed(weight, kind)
    check_memory(weight=operand)  # Its storage may have been freed since the forward pass.
    return reference.input_gradient(gradient, operand, dtype)


@input_gradient.register_fake
def _input_gradient_fake(gradient: Tensor, weight: list[Tensor], kind: str, dtype: torch.dtype) -> Tensor:
    return gradient.new_empty((*gradient.shape[:-1], packed(weight, kind).shape[-1]), dtype=dtype)


def bias_gradient(gradient: Tensor, ndim: int, dtype: torch.dtype) -> Tensor:
    rows = gradient if ndim == 2 else gradient.unsqueeze(0).flatten(0, -2)
    return rows.sum(-2, dtype=torch.float32).to(dtype)


def _save_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, _, weight, ctx.kind, bias, *_ = inputs
    ctx.save_for_backward(*weight)
    ctx.x_parts, ctx.x_dtype = len(x), x[0].dtype if x[0].requires_grad else None
    ctx.bias = (bias.ndim, bias.dtype) if bias is not None and bias.requires_grad else None


def _linear_backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    """Quantizing counts as the identity, so `x` gets the gradient of its quantized values and `input_scale` none."""
    check_traceable("linear", gradient=gradient)
    weight = list(ctx.saved_tensors)
    of_x, of_bias = [None] * ctx.x_parts, None
    if ctx.x_dtype is not None:
        of_x[0] = input_gradient(gradient, weight, ctx.kind, ctx.x_dtype)
    if ctx.bias is not None:
        of_bias = bias_gradient(gradient, *ctx.bias)
    return of_x, None, [None] * len(weight), None, of_bias, None, None, None, None


def _save_input_gradient(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    gradient, weight, ctx.kind, _ = inputs
    ctx.save_for_backward(*weight)
    ctx.dtype = gradient.dtype


def _input_gradient_backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    weight = list(ctx.saved_tensors)
    of_gradient = linear(gradient, packed(weight, ctx.kind), None, None, None, ctx.dtype, None)
    return of_gradient, [None] * len(weight), None, None


_linear.register_autograd(_linear_backward, setup_context=_save_linear)
input_gradient.register_autograd(_input_gradient_backward, setup_context=_save_input_gradient)
