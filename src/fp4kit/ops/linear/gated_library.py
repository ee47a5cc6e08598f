"""`linear` with a gate as a `torch.library` op. Programs that were exported hold the ungated op's schema for good.

The forward pass never stores the values that enter the gate, so the backward pass computes them again.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fp4kit.backends.gates import Gate, gated_gradient
from fp4kit.formats.packed import PackedTensor
from fp4kit.ops.linear import eager, library
from fp4kit.ops.linear.checks import result_shape
from fp4kit.ops.parts import flatten, flatten_gate, packed, unflatten, unflatten_gate
from fp4kit.ops.raw_memory import check_traceable


@torch.library.custom_op("fp4kit::gated_linear", mutates_args=())
def _gated_linear(
    x: list[Tensor],
    x_kind: str,
    weight: list[Tensor],
    weight_kind: str,
    bias: Tensor | None,
    activations: str | None,
    input_scale: Tensor | None,
    dtype: torch.dtype,
    backend: str | None,
    gate: list[float],
) -> Tensor:
    operands = unflatten(x, x_kind), packed(weight, weight_kind), bias
    return eager.linear(*operands, activations, input_scale, dtype, None, backend, unflatten_gate(gate))


@_gated_linear.register_fake
def _gated_linear_fake(x: list[Tensor], x_kind: str, weight: list[Tensor], weight_kind: str, *rest: Any) -> Tensor:
    *_, dtype, _, gate = rest
    shape = result_shape(unflatten(x, x_kind), packed(weight, weight_kind), unflatten_gate(gate))
    return x[0].new_empty(shape, dtype=dtype)


def linear(
    x: Tensor | PackedTensor,
    weight: PackedTensor,
    bias: Tensor | None,
    activations: str | None,
    input_scale: Tensor | None,
    dtype: torch.dtype,
    backend: str | None,
    gate: Gate,
) -> Tensor:
    options = activations, input_scale, dtype, backend, flatten_gate(gate)
    result: Tensor = _gated_linear(*flatten(x), *flatten(weight), bias, *options)
    return result


@torch.library.custom_op("fp4kit::gate_gradient", mutates_args=())
def _gate_gradient(gradient: Tensor, projected: Tensor, gate: list[float]) -> Tensor:
    return gated_gradient(unflatten_gate(gate), projected, gradient.float()).contiguous()


@_gate_gradient.register_fake
def _gate_gradient_fake(gradient: Tensor, projected: Tensor, gate: list[float]) -> Tensor:
    return projected.new_empty(projected.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.x_kind, weight, ctx.weight_kind, bias, ctx.activations, input_scale, _, ctx.backend, ctx.gate = inputs
    ctx.save_for_backward(bias, input_scale, *x, *weight)
    ctx.x_parts, ctx.x_needs_grad = len(x), x[0].requires_grad
    ctx.bias_needs_grad = bias is not None and bias.requires_grad


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    check_traceable("linear", gradient=gradient)
    bias, input_scale, *parts = ctx.saved_tensors
    x, weight = parts[: ctx.x_parts], parts[ctx.x_parts :]
    operands = unflatten(x, ctx.x_kind), packed(weight, ctx.weight_kind), bias
    projected = library.linear(*operands, ctx.activations, input_scale, torch.float32, ctx.backend)
    of_projected = _gate_gradient(gradient, projected, ctx.gate)
    of_x, of_bias = [None] * len(x), None
    if ctx.x_needs_grad:
        of_x[0] = library.input_gradient(of_projected, weight, ctx.weight_kind, x[0].dtype)
    if ctx.bias_needs_grad:
        of_bias = library.bias_gradient(of_projected, bias.ndim, bias.dtype)
    return of_x, None, [None] * len(weight), None, of_bias, None, None, None, None, None


def _refuse_second_derivatives(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    raise NotImplementedError("the gradients of fp4kit.linear with a gate cannot be differentiated again")


_gated_linear.register_autograd(_backward, setup_context=_save)
_gate_gradient.register_autograd(_refuse_second_derivatives)
