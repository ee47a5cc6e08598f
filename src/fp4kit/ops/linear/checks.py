"""What `linear` accepts. These checks read only metadata, so they serve eager and traced calls alike."""

from __future__ import annotations

import torch

from fp4kit.backends.gates import Gate, check_gate, result_columns
from fp4kit.formats.checks import (
    FLOAT_DTYPES,
    check_choice,
    check_device,
    check_float_dtype,
    check_has_axes,
    check_row_scale,
    check_shape,
    check_tensor,
)
from fp4kit.formats.packed import PackedTensor
from fp4kit.formats.spec import FORMATS, check_whole_blocks
from fp4kit.ops.dispatch import BACKENDS

ACTIVATIONS = (*FORMATS, "fp8")


def _check_operands(x: torch.Tensor | PackedTensor, weight: PackedTensor, bias: torch.Tensor | None) -> None:
    if not isinstance(weight, PackedTensor):
        raise TypeError(f"weight is a {type(weight).__name__}; expected an FP4Tensor, as made by fp4kit.quantize")
    of_weight = tuple(weight.shape)
    if len(of_weight) not in (2, 3):
        raise ValueError(f"weight has shape {of_weight}; expected [N, K] or [L, N, K]")
    if not isinstance(x, PackedTensor):
        check_tensor("x", x, FLOAT_DTYPES)
    check_device("x", x.device, weight.device)
    of_x = tuple(x.shape)
    check_has_axes("x", of_x)
    if of_x[-1] != of_weight[-1]:
        raise ValueError(f"x has shape {of_x}; expected K = {of_weight[-1]} last, as weight has shape {of_weight}")
    if len(of_weight) == 3 and (len(of_x) != 3 or of_x[0] != of_weight[0]):
        raise ValueError(f"x has shape {of_x}; expected [{of_weight[0]}, M, K], as weight has shape {of_weight}")
    if bias is not None:
        check_tensor("bias", bias, FLOAT_DTYPES, weight.device)
        check_shape("bias", bias.shape, of_weight[-2:-1], of_weight[:-1])


def _check_activations(
    x: torch.Tensor | PackedTensor, activations: str | None, input_scale: torch.Tensor | float | None
) -> None:
    if activations is not None:
        check_choice("activations", activations, ACTIVATIONS)
        if isinstance(x, PackedTensor) and activations != x.format:
            raise ValueError(f"activations is {activations!r}; expected None or {x.format!r}, the format that x has")
        if activations in FORMATS:
            check_whole_blocks("x", x.shape[-1], FORMATS[activations])
    if input_scale is not None:
        if isinstance(x, PackedTensor):
            raise ValueError("input_scale was given; expected None, as x is an FP4Tensor with its own tensor scale")
        if activations != "nvfp4":
            raise ValueError(f"input_scale was given with activations={activations!r}; expected activations='nvfp4'")
        check_row_scale("input_scale", input_scale, x.shape, x.device)


def _check_gated(weight: PackedTensor, gate: Gate) -> None:
    check_gate(gate)
    if weight.shape[-2] % gate._rows_per_result:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}; expected [2I, K] or [L, 2I, K] for a {type(gate).__name__}"
        )


def result_shape(x: torch.Tensor | PackedTensor, weight: PackedTensor, gate: Gate | None) -> tuple[int, ...]:
    return (*x.shape[:-1], result_columns(gate, weight.shape[-2]))


def check_linear(
    x: torch.Tensor | PackedTensor,
    weight: PackedTensor,
    bias: torch.Tensor | None,
    activations: str | None,
    input_scale: torch.Tensor | float | None,
    out_dtype: torch.dtype | None,
    out: torch.Tensor | None,
    backend: str | None,
    gate: Gate | None = None,
) -> torch.dtype:
    """Raises for a call that is not valid, and returns the dtype of its result."""
    _check_operands(x, weight, bias)
    _check_activations(x, activations, input_scale)
    if gate is not None:
        _check_gated(weight, gate)
    if backend is not None:
        check_choice("backend", backend, BACKENDS)
    if out_dtype is not None:
        check_float_dtype("out_dtype", out_dtype)
    if out is not None:
        check_tensor("out", out, FLOAT_DTYPES if out_dtype is None else (out_dtype,), weight.device)
        check_shape("out", out.shape, result_shape(x, weight, gate))
        return out.dtype
    if out_dtype is not None:
        return out_dtype
    return torch.bfloat16 if isinstance(x, PackedTensor) else x.dtype
