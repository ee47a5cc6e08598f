"""A `torch.library` op takes only tensors, strings and numbers, so packed tensors and gates cross it in parts."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from fp4kit.backends.gates import Gate, GeGLU, SquaredReLU, SwiGLU
from fp4kit.formats.layouts import CODE_LAYOUTS, SCALE_LAYOUTS
from fp4kit.formats.packed import PackedTensor
from fp4kit.formats.spec import FORMATS

_NO_LIMIT = 0.0
_SQUARED_RELU, _GELU_TANH, _GELU_ERF = 0.0, 1.0, 2.0


def kind_of(tensor: PackedTensor) -> str:
    return f"{tensor._format.name} {tensor._code_layout.key} {tensor._scale_layout.key}"


def flatten(operand: Tensor | PackedTensor) -> tuple[list[Tensor], str]:
    """Its tensors, and the rest as text. A float tensor has no rest."""
    if not isinstance(operand, PackedTensor):
        return [operand], ""
    scale = [] if operand._tensor_scale is None else [operand._tensor_scale]
    # Padding hides the shape of a prepared tensor. An empty tensor carries it, so that it can stay symbolic.
    extent = operand._codes.new_empty((0, *(operand._extent or ())))
    return [operand._codes, operand._scales, extent, *scale], kind_of(operand)


def packed(parts: Sequence[Tensor], kind: str) -> PackedTensor:
    codes, scales, extent, *scale = parts
    format, code_layout, scale_layout = kind.split()
    layouts = CODE_LAYOUTS[code_layout], SCALE_LAYOUTS[scale_layout]
    size = tuple(extent.shape[1:]) or None
    return PackedTensor(codes, scales, scale[0] if scale else None, FORMATS[format], *layouts, size)


def unflatten(parts: Sequence[Tensor], kind: str) -> Tensor | PackedTensor:
    return packed(parts, kind) if kind else parts[0]


def flatten_gate(gate: Gate) -> list[float]:
    """A `SwiGLU` is its four fields, and any other gate one code. Exported programs hold these for good."""
    if isinstance(gate, SquaredReLU):
        return [_SQUARED_RELU]
    if isinstance(gate, GeGLU):
        return [_GELU_TANH if gate.approximate == "tanh" else _GELU_ERF]
    return [gate.alpha, _NO_LIMIT if gate.limit is None else gate.limit, gate.up_offset, float(gate.interleaved)]


def unflatten_gate(numbers: Sequence[float]) -> Gate:
    if len(numbers) == 1:
        gates: dict[float, Gate] = {_SQUARED_RELU: SquaredReLU(), _GELU_TANH: GeGLU("tanh"), _GELU_ERF: GeGLU("none")}
        return gates[numbers[0]]
    alpha, limit, up_offset, interleaved = numbers
    return SwiGLU(alpha, None if limit == _NO_LIMIT else limit, up_offset, bool(interleaved))
