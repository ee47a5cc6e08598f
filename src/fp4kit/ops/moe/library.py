"""`moe` and its backward pass as `torch.library` ops, for torch.compile and autograd.

Both take all the operands' tensors in one list, with the counts and kinds that put the operands together again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp4kit.backends.gates import Gate
from fp4kit.backends.interface import MoEOperands
from fp4kit.ops.moe import eager
from fp4kit.ops.moe.gradients import blank_gradients, moe_gradients
from fp4kit.ops.parts import flatten, flatten_gate, unflatten, unflatten_gate
from fp4kit.ops.raw_memory import check_memory, check_traceable

_DIFFERENTIABLE = ("x", "expert_weights", "gate_up_bias", "down_bias")  # In the order of their gradients.


def _flatten_operands(operands: MoEOperands) -> tuple[list[Tensor], list[int], str]:
    """The tensors, how many of them each operand has, and each operand's kind."""
    flat = [([], "") if operand is None else flatten(operand) for operand in operands]
    tensors = [tensor for parts, _ in flat for tensor in parts]
    return tensors, [len(parts) for parts, _ in flat], ",".join([kind for _, kind in flat])


def _operands(tensors: Sequence[Tensor], counts: Sequence[int], kinds: str) -> MoEOperands:
    remaining = iter(tensors)
    operands: list[Any] = [
        unflatten([next(remaining) for _ in range(count)], kind) if count else None
        for count, kind in zip(counts, kinds.split(","), strict=True)
    ]
    return MoEOperands(*operands)


@torch.library.custom_op("fp4kit::moe", mutates_args=())
def _moe(
    tensors: list[Tensor],
    counts: list[int],
    kinds: str,
    gate: list[float],
    activations: str | None,
    backend: str | None,
) -> Tensor:
    return eager.moe(_operands(tensors, counts, kinds), unflatten_gate(gate), activations, backend)


@_moe.register_fake
def _moe_fake(tensors: list[Tensor], *rest: Any) -> Tensor:
    return tensors[0].new_empty(tensors[0].shape)


def moe(operands: MoEOperands, gate: Gate, activations: str | None, backend: str | None) -> Tensor:
    result: Tensor = _moe(*_flatten_operands(operands), flatten_gate(gate), activations, backend)
    return result


@torch.library.custom_op("fp4kit::moe_gradients", mutates_args=())
def _gradients(
    gradient: Tensor, tensors: list[Tensor], counts: list[int], kinds: str, gate: list[float], activations: str | None
) -> list[Tensor]:
    operands = _operands(tensors, counts, kinds)
    check_memory(**operands._asdict())  # A storage may have been freed since the forward pass.
    return moe_gradients(gradient, operands, unflatten_gate(gate), activations)


@_gradients.register_fake
def _gradients_fake(gradient: Tensor, tensors: list[Tensor], counts: list[int], kinds: str, *rest: Any) -> list[Tensor]:
    return blank_gradients(_operands(tensors, counts, kinds))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    tensors, ctx.counts, ctx.kinds, ctx.gate, ctx.activations, _ = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    check_traceable("moe", gradient=gradient)
    tensors = list(ctx.saved_tensors)
    gradients = _gradients(gradient, tensors, ctx.counts, ctx.kinds, ctx.gate, ctx.activations)
    of_tensors: list[Tensor | None] = [None] * len(tensors)
    for name, of_operand in zip(_DIFFERENTIABLE, gradients, strict=True):
        operand = MoEOperands._fields.index(name)
        if ctx.counts[operand]:
            position = sum(ctx.counts[:operand])
            of_tensors[position] = of_operand.to(tensors[position].dtype)
    return of_tensors, None, None, None, None, None


def _refuse_second_derivatives(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    raise NotImplementedError("the gradients of fp4kit.moe cannot be differentiated again")


_moe.register_autograd(_backward, setup_context=_save)
_gradients.register_autograd(_refuse_second_derivatives)
