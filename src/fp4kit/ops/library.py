"""The operations as `torch.library` ops, for torch.compile and autograd. Other calls skip the dispatcher's cost.

An op takes tensors, strings and integers only, so an `FP4Tensor` crosses as its parts.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp4kit.backends import reference
from fp4kit.formats.layouts import CODE_LAYOUTS, SCALE_LAYOUTS
from fp4kit.formats.spec import FORMATS, Format
from fp4kit.formats.tensor import FP4Tensor
from fp4kit.ops import eager_linear, eager_quantize


def flatten(operand: Tensor | FP4Tensor) -> tuple[list[Tensor], str]:
    """Its tensors, and the rest as text. A float tensor has no rest."""
    if not isinstance(operand, FP4Tensor):
        return [operand], ""
    scale = [] if operand._tensor_scale is None else [operand._tensor_scale]
    kind = f"{operand._format.name} {operand._code_layout.key} {operand._scale_layout.key}"
    # Padding hides the shape of a prepared tensor. An empty tensor carries it, so that it can stay symbolic.
    extent = operand._codes.new_empty((0, *(operand._extent or ())))
    return [operand._codes, operand._scales, extent, *scale], kind


def packed(parts: Sequence[Tensor], kind: str) -> FP4Tensor:
    codes, scales, extent, *scale = parts
    format, code_layout, scale_layout = kind.split()
    layouts = CODE_LAYOUTS[code_layout], SCALE_LAYOUTS[scale_layout]
    size = tuple(extent.shape[1:]) or None
    return FP4Tensor(codes, scales, scale[0] if scale else None, FORMATS[format], *layouts, size)


def unflatten(parts: Sequence[Tensor], kind: str) -> Tensor | FP4Tensor:
    return packed(parts, kind) if kind else parts[0]


@torch.library.custom_op("fp4kit::quantize", mutates_args=())
def _quantize(x: Tensor, format: str, recipe: str, tensor_scale: Tensor | None) -> list[Tensor]:
    return [part for part in eager_quantize.quantize(x, FORMATS[format], recipe, tensor_scale) if part is not None]


@_quantize.register_fake
def _quantize_fake(x: Tensor, format: str, recipe: str, tensor_scale: Tensor | None) -> list[Tensor]:
    return [part for part in eager_quantize.blank_parts(x, FORMATS[format], tensor_scale) if part is not None]


def quantize(x: Tensor, format: Format, recipe: str, tensor_scale: Tensor | None) -> eager_quantize.Parts:
    codes, scales, *derived = _quantize(x, format.name, recipe, tensor_scale)
    return codes, scales, derived[0] if derived else None


@torch.library.custom_op("fp4kit::dequantize", mutates_args=())
def _dequantize(parts: list[Tensor], kind: str, dtype: torch.dtype) -> Tensor:
    return eager_quantize.dequantize(packed(parts, kind), dtype)


@_dequantize.register_fake
def _dequantize_fake(parts: list[Tensor], kind: str, dtype: torch.dtype) -> Tensor:
    return parts[0].new_empty(packed(parts, kind).shape, dtype=dtype)


def dequantize(tensor: FP4Tensor, dtype: torch.dtype) -> Tensor:
    result: Tensor = _dequantize(*flatten(tensor), dtype)
    return result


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
    return eager_linear.linear(*operands, activations, input_scale, dtype, None, backend)


@_linear.register_fake
def _linear_fake(x: list[Tensor], x_kind: str, weight: list[Tensor], weight_kind: str, *rest: Any) -> Tensor:
    shape = (*unflatten(x, x_kind).shape[:-1], packed(weight, weight_kind).shape[-2])
    return x[0].new_empty(shape, dtype=rest[-2])


def linear(
    x: Tensor | FP4Tensor,
    weight: FP4Tensor,
    bias: Tensor | None,
    activations: str | None,
    input_scale: Tensor | None,
    dtype: torch.dtype,
    backend: str | None,
) -> Tensor:
    result: Tensor = _linear(*flatten(x), *flatten(weight), bias, activations, input_scale, dtype, backend)
    return result


@torch.library.custom_op("fp4kit::linear_input_gradient", mutates_args=())
def _input_gradient(gradient: Tensor, weight: list[Tensor], kind: str, dtype: torch.dtype) -> Tensor:
    return reference.input_gradient(gradient, packed(weight, kind), dtype)


@_input_gradient.register_fake
def _input_gradient_fake(gradient: Tensor, weight: list[Tensor], kind: str, dtype: torch.dtype) -> Tensor:
    return gradient.new_empty((*gradient.shape[:-1], packed(weight, kind).shape[-1]), dtype=dtype)


def _save_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, _, weight, ctx.kind, bias, *_ = inputs
    ctx.save_for_backward(*weight)
    ctx.x_parts, ctx.x_dtype = len(x), x[0].dtype if x[0].requires_grad else None
    ctx.bias = (bias.ndim, bias.dtype) if bias is not None and bias.requires_grad else None


def _linear_backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    """Rounding counts as the identity, so `x` gets the gradient of its rounded values and `input_scale` none."""
    weight = list(ctx.saved_tensors)
    of_x, of_bias = [None] * ctx.x_parts, None
    if ctx.x_dtype is not None:
        of_x[0] = _input_gradient(gradient, weight, ctx.kind, ctx.x_dtype)
    if ctx.bias is not None:
        ndim, dtype = ctx.bias
        rows = gradient if ndim == 2 else gradient.unsqueeze(0).flatten(0, -2)
        of_bias = rows.sum(-2, dtype=torch.float32).to(dtype)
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
_input_gradient.register_autograd(_input_gradient_backward, setup_context=_save_input_gradient)
