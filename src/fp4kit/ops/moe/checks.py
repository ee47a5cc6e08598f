"""What `moe` accepts. These checks read only metadata, so they serve eager and traced calls alike."""

from __future__ import annotations

import torch

from fp4kit.backends.gates import Gate, check_gate
from fp4kit.backends.interface import MoEOperands
from fp4kit.formats.checks import FLOAT_DTYPES, check_choice, check_device, check_row_scale, check_shape, check_tensor
from fp4kit.formats.packed import PackedTensor
from fp4kit.formats.spec import FORMATS, check_whole_blocks
from fp4kit.ops.dispatch import BACKENDS
from fp4kit.ops.linear.checks import ACTIVATIONS

_ID_DTYPES = (torch.int32, torch.int64)
_EXPERT_WEIGHT_DTYPES = (*FLOAT_DTYPES, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2)


def _check_experts(gate_up: PackedTensor, down: PackedTensor, gate: Gate) -> None:
    for name, weight in (("gate_up", gate_up), ("down", down)):
        if not isinstance(weight, PackedTensor):
            raise TypeError(f"{name} is a {type(weight).__name__}; expected an FP4Tensor, as made by fp4kit.quantize")
    shape, rows = tuple(gate_up.shape), gate._rows_per_result
    axes = "[E, 2I, H]" if rows == 2 else "[E, I, H]"
    if len(shape) != 3 or shape[1] % rows or shape[1] == 0 or shape[2] == 0:
        raise ValueError(f"gate_up has shape {shape}; expected {axes}, with I and H above 0")
    check_device("down", down.device, gate_up.device)
    expected = (shape[0], shape[2], shape[1] // rows)
    if tuple(down.shape) != expected:
        raise ValueError(
            f"down has shape {tuple(down.shape)}; expected [E, H, I] = {expected}, "
            f"as gate_up has shape {axes} = {shape} for a {type(gate).__name__}"
        )


def _check_tokens(operands: MoEOperands) -> None:
    x, gate_up, _, ids, weights = operands[:5]
    check_tensor("x", x, FLOAT_DTYPES, gate_up.device)
    if x.ndim != 2 or x.shape[1] != gate_up.shape[2]:
        raise ValueError(
            f"x has shape {tuple(x.shape)}; expected [T, {gate_up.shape[2]}], "
            f"as gate_up has shape {tuple(gate_up.shape)}"
        )
    check_tensor("expert_ids", ids, _ID_DTYPES, gate_up.device)
    if ids.ndim != 2 or ids.shape[0] != x.shape[0]:
        raise ValueError(
            f"expert_ids has shape {tuple(ids.shape)}; expected [{x.shape[0]}, top_k], as x has shape {tuple(x.shape)}"
        )
    check_tensor("expert_weights", weights, _EXPERT_WEIGHT_DTYPES, gate_up.device)
    check_shape("expert_weights", weights.shape, tuple(ids.shape))


def _check_projection(
    name: str,
    weight: PackedTensor,
    bias: torch.Tensor | None,
    scale: torch.Tensor | float | None,
    activations: str | None,
) -> None:
    experts, n, k = weight.shape
    if bias is not None:
        check_tensor(f"{name}_bias", bias, FLOAT_DTYPES, weight.device)
        check_shape(f"{name}_bias", bias.shape, (experts, n))
    if activations is not None and activations in FORMATS:
        check_whole_blocks(name, k, FORMATS[activations])
    if scale is None:
        return
    argument = f"{name}_input_scale"
    if activations != "nvfp4":
        raise ValueError(f"{argument} was given with activations={activations!r}; expected activations='nvfp4'")
    if isinstance(scale, torch.Tensor):
        check_tensor(argument, scale, (torch.float32,), weight.device)
        check_shape(argument, scale.shape, (), (1,), (experts,), (1, 1, 1), (experts, 1, 1))
    else:
        check_row_scale(argument, scale, (), weight.device)


def check_moe(operands: MoEOperands, gate: Gate, activations: str | None, backend: str | None) -> None:
    """The input scales may still be numbers."""
    check_gate(gate)
    _check_experts(operands.gate_up, operands.down, gate)
    _check_tokens(operands)
    if activations is not None:
        check_choice("activations", activations, ACTIVATIONS)
    _check_projection("gate_up", operands.gate_up, operands.gate_up_bias, operands.gate_up_input_scale, activations)
    _check_projection("down", operands.down, operands.down_bias, operands.down_input_scale, activations)
    if backend is not None:
        check_choice("backend", backend, BACKENDS)
