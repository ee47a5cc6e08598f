"""Running `linear` with little host time.

All that validation and planning depend on goes into a key. The first call with a key does that work, and later ones
only look it up, allocate the result and launch.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import torch

from fp4kit.backends.allocation import allocator
from fp4kit.backends.gates import Gate, gated
from fp4kit.backends.interface import BoundLinear, LinearProblem
from fp4kit.backends.operands import NeedsCopyError, describe_linear
from fp4kit.formats.checks import row_scale
from fp4kit.formats.packed import PackedTensor
from fp4kit.formats.slabs import as_batch
from fp4kit.ops import dispatch
from fp4kit.ops.announcements import announced
from fp4kit.ops.call_keys import MAX_CALLS, packed_key, remember, scale_key, tensor_key
from fp4kit.ops.linear import overlap
from fp4kit.ops.linear.checks import check_linear, result_shape
from fp4kit.ops.raw_memory import check_memory

_Operand = torch.Tensor | PackedTensor
_Run = Callable[[_Operand, PackedTensor, torch.Tensor | None, Any, torch.Tensor], None]
"""Like `BoundLinear`, but `input_scale` may also be a number."""
_Call = tuple[Callable[[], torch.Tensor], _Run]

_calls: dict[Hashable, _Call] = {}


def linear(
    x: _Operand,
    weight: PackedTensor,
    bias: torch.Tensor | None,
    activations: str | None,
    input_scale: torch.Tensor | float | None,
    out_dtype: torch.dtype | None,
    out: torch.Tensor | None,
    backend: str | None,
    gate: Gate | None,
) -> torch.Tensor:
    try:
        key = (
            packed_key(x) if isinstance(x, PackedTensor) else tensor_key(x),
            packed_key(weight),
            None if bias is None else tensor_key(bias),
            activations,
            input_scale if input_scale is None else scale_key(input_scale),
            out_dtype,
            None if out is None else tensor_key(out),
            backend,
            gate,
        )
        call = _calls.get(key)
    except (AttributeError, TypeError, RuntimeError):
        # Only an argument of the wrong kind has no key, and the checks can say which.
        check_linear(x, weight, bias, activations, input_scale, out_dtype, out, backend, gate)
        check_memory(x=x, weight=weight, bias=bias, input_scale=input_scale, out=out)
        raise
    if call is None:
        dtype = check_linear(x, weight, bias, activations, input_scale, out_dtype, out, backend, gate)
        check_memory(x=x, weight=weight, bias=bias, input_scale=input_scale, out=out)
        call = _bind(x, weight, bias, activations, input_scale, dtype, out, backend, gate)
        remember(_calls, key, call, MAX_CALLS)
    allocate, run = call
    if out is None:
        out = allocate()
    run(x, weight, bias, input_scale, out)
    return out


def _bind(
    x: _Operand,
    weight: PackedTensor,
    bias: torch.Tensor | None,
    activations: str | None,
    input_scale: torch.Tensor | float | None,
    dtype: torch.dtype,
    out: torch.Tensor | None,
    backend: str | None,
    gate: Gate | None,
) -> _Call:
    if out is not None and overlap.overlaps_itself(out):
        raise ValueError(
            f"out has shape {tuple(out.shape)} and strides {out.stride()}; expected no overlap with itself"
        )
    dispatch.choose(weight.device, backend)  # A named back end that cannot run is refused even for an empty product.
    if isinstance(x, PackedTensor):
        activations = None
    shape = result_shape(x, weight, gate)
    fresh = torch.empty(shape, dtype=dtype, device="meta")
    allocate = allocator(shape, dtype, weight.device)

    run: _Run
    if fresh.numel() == 0 or weight.shape[-1] == 0:
        run = functools.partial(_empty_sum, gate)
    elif input_scale is not None and not isinstance(input_scale, torch.Tensor):
        run = functools.partial(_with_number_scale, backend, gate)
    else:
        try:
            problem = describe_linear(x, weight, bias, activations, input_scale, fresh if out is None else out, gate)
            run = bind_problem(problem, backend)
        except NeedsCopyError:
            run = functools.partial(_with_copies, activations, backend, gate)
    if out is not None:
        spans = [overlap.span(tensor) for _, tensor in _memory_read(x, weight, bias, input_scale)]
        run = functools.partial(_into_callers_out, run, spans, overlap.span(out))
    return allocate, run


def bind_problem(problem: LinearProblem, backend: str | None) -> BoundLinear:
    chosen = dispatch.choose_for_linear(problem, backend)
    return announced(chosen, problem, chosen.bind_linear(problem))


def _empty_sum(
    gate: Gate | None, x: _Operand, weight: PackedTensor, bias: torch.Tensor | None, scale: object, out: torch.Tensor
) -> None:
    if bias is None:
        out.zero_()  # Every gate makes zero of zeros.
    elif out.numel():
        results = bias if gate is None else gated(gate, bias.float())
        out.copy_(results.unsqueeze(1) if bias.ndim == 2 else results)


def _with_number_scale(
    backend: str | None,
    gate: Gate | None,
    x: _Operand,
    weight: PackedTensor,
    bias: torch.Tensor | None,
    scale: float,
    out: torch.Tensor,
) -> None:
    linear(x, weight, bias, "nvfp4", row_scale("input_scale", scale, x.shape, out.device), None, out, backend, gate)


def _with_copies(
    activations: str | None,
    backend: str | None,
    gate: Gate | None,
    x: _Operand,
    weight: PackedTensor,
    bias: torch.Tensor | None,
    input_scale: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    """Gives every operand three axes, which copies those whose leading axes do not merge, and a shuffled `x`."""
    weight = as_batch(weight)
    rows = (weight.shape[0], math.prod(x.shape[:-1]) // weight.shape[0])

    def merged(tensor: torch.Tensor) -> torch.Tensor:
        columns = tensor.shape[-1] if tensor.ndim else 1
        return tensor.expand(*x.shape[:-1], columns).reshape(*rows, columns)

    source: _Operand
    if isinstance(x, PackedTensor):
        codes, scales = x.to_packed()
        scale = None if x._tensor_scale is None else merged(x._tensor_scale)
        source = x._with_plain(merged(codes), merged(scales), scale)
    else:
        source = merged(x)
    input_scale = None if input_scale is None else merged(input_scale)
    target = merged(out)
    linear(source, weight, bias, activations, input_scale, None, target, backend, gate)
    if target.data_ptr() != out.data_ptr():
        out.copy_(target.view(out.shape))


def _memory_read(
    x: _Operand, weight: PackedTensor, bias: torch.Tensor | None, input_scale: object
) -> list[tuple[str, torch.Tensor]]:
    read = [("weight", weight._codes), ("weight", weight._scales)]
    if weight._tensor_scale is not None:
        read.append(("weight", weight._tensor_scale))
    if isinstance(x, PackedTensor):
        read += ("x", x._codes), ("x", x._scales)
        if x._tensor_scale is not None:
            read.append(("x", x._tensor_scale))
    else:
        read.append(("x", x))
    if bias is not None:
        read.append(("bias", bias))
    if isinstance(input_scale, torch.Tensor):
        read.append(("input_scale", input_scale))
    return read


def _into_callers_out(
    run: _Run,
    spans: list[int],
    out_span: int,
    x: _Operand,
    weight: PackedTensor,
    bias: torch.Tensor | None,
    input_scale: object,
    out: torch.Tensor,
) -> None:
    # Addresses are not in the key, so this is checked on every call.
    start = out.data_ptr()
    for (name, tensor), span in zip(_memory_read(x, weight, bias, input_scale), spans, strict=True):
        if -span < tensor.data_ptr() - start < out_span and span and out_span and not overlap.interleave(out, tensor):
            raise ValueError(f"out overlaps {name}; expected memory that no input uses")
    run(x, weight, bias, input_scale, out)
    # A kernel writes behind autograd's back, which could otherwise use a saved tensor that has changed.
    torch.autograd.graph.increment_version(out)
