"""Describing tensors as the `[batch, rows, columns]` operands of `interface`.

An axis of size 1 has no stride of its own. So that equal problems get equal descriptions, a lone batch entry gets
stride 0, a lone column stride 1, and a lone row the stride that a next row would have.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

import torch

from fp4kit.backends.gates import Gate
from fp4kit.backends.interface import Dense, LinearProblem, MoEOperands, MoEProblem, Packed, Projection, Strides
from fp4kit.formats.layouts import Layout
from fp4kit.formats.packed import PackedTensor
from fp4kit.formats.slabs import matrices_are_contiguous

ALIGNMENT = 16


class NeedsCopyError(Exception):
    """No three strides reach the elements of the operand."""


def _merged_stride(sizes: Sequence[int], strides: Sequence[int], lone: int) -> int:
    """The stride of several axes seen as one."""
    axes = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size != 1]
    for (_, outer), (size, inner) in pairwise(axes):
        if outer != size * inner:
            raise NeedsCopyError
    return axes[-1][1] if axes else lone


def _strides(tensor: torch.Tensor, batch_axes: int, *, broadcasts: bool = False) -> Strides:
    sizes, strides = tensor.shape, tensor.stride()
    column = strides[-1] if sizes[-1] != 1 else 0 if broadcasts else 1
    row = _merged_stride(sizes[batch_axes:-1], strides[batch_axes:-1], 0 if broadcasts else sizes[-1] * column)
    return _merged_stride(sizes[:batch_axes], strides[:batch_axes], 0), row, column


def _is_aligned(tensor: torch.Tensor) -> bool:
    return tensor.data_ptr() % ALIGNMENT == 0


def describe_dense(tensor: torch.Tensor, batch_axes: int) -> Dense:
    """The first `batch_axes` axes are the batch, the last is the columns, and all between are rows."""
    return Dense(tensor.dtype, _strides(tensor, batch_axes), _is_aligned(tensor))


def describe_bias(bias: torch.Tensor) -> Dense:
    batch, _, column = _strides(bias, bias.ndim - 1)
    return Dense(bias.dtype, (batch, 0, column), _is_aligned(bias))


def row_scale_strides(scale: torch.Tensor | None, shape: Sequence[int], batch_axes: int) -> Strides | None:
    return None if scale is None else _strides(scale.expand(*shape[:-1], 1), batch_axes, broadcasts=True)


def _stored_strides(stored: torch.Tensor, layout: Layout, batch_axes: int) -> Strides:
    if layout.is_plain:
        return _strides(stored, batch_axes)
    # Each matrix is shuffled by itself, so the rows of several cannot be seen as one axis.
    if stored.shape[batch_axes : -layout.axes].numel() != 1 or not matrices_are_contiguous(stored, layout):
        raise NeedsCopyError
    return _merged_stride(stored.shape[:batch_axes], stored.stride()[:batch_axes], 0), 0, 1


def describe_packed(tensor: PackedTensor, batch_axes: int) -> Packed:
    return Packed(
        tensor._format,
        tensor._code_layout,
        tensor._scale_layout,
        _stored_strides(tensor._codes, tensor._code_layout, batch_axes),
        _stored_strides(tensor._scales, tensor._scale_layout, batch_axes),
        row_scale_strides(tensor._tensor_scale, tensor.shape, batch_axes),
        _is_aligned(tensor._codes) and _is_aligned(tensor._scales),
    )


def describe_linear(
    x: torch.Tensor | PackedTensor,
    weight: PackedTensor,
    bias: torch.Tensor | None,
    activations: str | None,
    input_scale: torch.Tensor | None,
    out: torch.Tensor,
    gate: Gate | None = None,
) -> LinearProblem:
    *batch, n, k = weight.shape
    axes = len(batch)
    return LinearProblem(
        device=weight.device,
        batch=math.prod(batch),
        m=math.prod(x.shape[axes:-1]),
        n=n,
        k=k,
        x=describe_packed(x, axes) if isinstance(x, PackedTensor) else describe_dense(x, axes),
        weight=describe_packed(weight, axes),
        out=describe_dense(out, axes),
        bias=None if bias is None else describe_bias(bias),
        activations=activations,
        input_scale_strides=row_scale_strides(input_scale, x.shape, axes),
        gate=gate,
    )


def _describe_projection(
    weight: PackedTensor, bias: torch.Tensor | None, input_scale: torch.Tensor | None
) -> Projection:
    _, n, k = weight.shape
    return Projection(
        n=n,
        k=k,
        weight=describe_packed(weight, batch_axes=1),
        bias=None if bias is None else describe_bias(bias),
        input_scale_stride=None if input_scale is None else 0 if input_scale.numel() == 1 else input_scale.stride(0),
    )


def describe_moe(operands: MoEOperands, gate: Gate, activations: str | None) -> MoEProblem:
    tokens, top_k = operands.expert_ids.shape
    return MoEProblem(
        device=operands.gate_up.device,
        tokens=tokens,
        top_k=top_k,
        experts=operands.gate_up.shape[0],
        x=describe_dense(operands.x, batch_axes=0),
        gate_up=_describe_projection(operands.gate_up, operands.gate_up_bias, operands.gate_up_input_scale),
        down=_describe_projection(operands.down, operands.down_bias, operands.down_input_scale),
        expert_id_dtype=operands.expert_ids.dtype,
        expert_weight_dtype=operands.expert_weights.dtype,
        gate=gate,
        activations=activations,
    )
