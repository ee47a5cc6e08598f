"""Several GEMMs of packed operands that a back end can run as one. Only the tasks use these.

Each is defined by calls of `linear`, and makes those calls wherever the fused form does not apply: while torch traces,
for operands that differ or overlap, and for invalid ones, which `linear` then refuses.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch

from fp4kit.backends.gates import GeGLU, SwiGLU, gated
from fp4kit.backends.interface import JoinsGroups, LinearProblem
from fp4kit.backends.operands import NeedsCopyError, describe_linear
from fp4kit.backends.torch_private import is_watched
from fp4kit.ops import dispatch
from fp4kit.ops.announcements import announced_groups
from fp4kit.ops.call_keys import MAX_CALLS, packed_key, remember, tensor_key
from fp4kit.ops.linear import eager, linear, overlap
from fp4kit.ops.linear.checks import check_linear
from fp4kit.ops.raw_memory import NeedsDispatchError, check_memory
from fp4kit.ops.tensor import FP4Tensor

_Run = Callable[[Sequence[FP4Tensor], Sequence[torch.Tensor]], None]
"""`(operands, outs)`"""
_Group = tuple[FP4Tensor, FP4Tensor, torch.Tensor]

_calls: dict[Hashable, tuple[_Run | None, list[int]]] = {}


def _ran_fused(
    bind: Callable[..., _Run | None], operands: Sequence[FP4Tensor], outs: Sequence[torch.Tensor], *options: Any
) -> bool:
    """`bind(operands, outs, *options)` runs once for each kind of call, and gives None if that cannot be fused."""
    if is_watched() or any(out.requires_grad for out in outs):
        return False
    try:
        key = (bind, options, *map(packed_key, operands), *map(tensor_key, outs))
    except RuntimeError:  # A tensor has no address.
        return False
    tensors = [*outs, *(part for operand in operands for part in operand._parts)]
    call = _calls.get(key)
    if call is None:
        spans, run = [overlap.span(tensor) for tensor in tensors], None
        if all(spans) and not any(map(overlap.overlaps_itself, outs)):
            with contextlib.suppress(NeedsCopyError, NeedsDispatchError):
                run = bind(operands, outs, *options)
        call = run, spans
        remember(_calls, key, call, MAX_CALLS)
    run, spans = call
    if run is None or not overlap.are_apart(tensors, spans, written=len(outs)):
        return False
    run(operands, outs)
    torch.autograd.graph.increment_version(outs)
    return True


def _described(x: FP4Tensor, weight: FP4Tensor, out: torch.Tensor) -> LinearProblem:
    check_linear(x, weight, None, None, None, None, out, None)
    check_memory(x=x, weight=weight, out=out)
    return describe_linear(x, weight, None, None, None, out)


def _bind_dual(operands: Sequence[FP4Tensor], outs: Sequence[torch.Tensor], gate: SwiGLU | GeGLU) -> _Run | None:
    (x, gates, ups), (out,) = operands, outs
    half = _described(x, gates, out)
    if _described(x, ups, out) != half or gates.tensor_scale is not None:
        return None
    run = eager.bind_problem(replace(half, n=2 * half.n, gate=gate, separate_up=True), None)
    return lambda operands, outs: run(operands[0], operands[1], None, None, outs[0], operands[2])


def dual_linear(x: FP4Tensor, gates: FP4Tensor, ups: FP4Tensor, gate: SwiGLU | GeGLU, out: torch.Tensor) -> None:
    """`linear(x, FP4Tensor.cat([gates, ups], -2), gate=gate, out=out)`, without joining the weights."""
    assert gate._has_halves
    if not _ran_fused(_bind_dual, (x, gates, ups), (out,), gate):
        for weight in (gates, ups):
            check_linear(x, weight, None, None, None, None, out, None)
        projected = [linear(x, weight, out_dtype=torch.float32) for weight in (gates, ups)]
        out.copy_(gated(gate, torch.cat(projected, dim=-1)))


def _flat(groups: Sequence[_Group]) -> tuple[list[FP4Tensor], list[torch.Tensor]]:
    return [operand for group in groups for operand in group[:2]], [out for _, _, out in groups]


def _in_groups(operands: Sequence[FP4Tensor], outs: Sequence[torch.Tensor]) -> list[_Group]:
    return list(zip(operands[::2], operands[1::2], outs, strict=True))


def _bind_groups(operands: Sequence[FP4Tensor], outs: Sequence[torch.Tensor]) -> _Run | None:
    problems = [_described(*group) for group in _in_groups(operands, outs)]
    (backend, _), *others = {(dispatch.choose_for_linear(problem), problem.device) for problem in problems}
    if others or not isinstance(backend, JoinsGroups):
        return None
    run = announced_groups(backend, problems, backend.bind_groups(problems))
    return lambda operands, outs: run(_in_groups(operands, outs))


def grouped_linear(xs: Sequence[FP4Tensor], weights: Sequence[FP4Tensor], outs: Sequence[torch.Tensor]) -> None:
    """`linear(x, weight, out=out)` for each group."""
    groups = list(zip(xs, weights, outs, strict=True))
    for x, weight, out in groups:
        if not out.numel():
            linear(x, weight, out=out)  # This only checks the group, which then does not keep the others apart.
    groups = [group for group in groups if group[2].numel()]
    if groups and not _ran_fused(_bind_groups, *_flat(groups)):
        for x, weight, out in groups:
            check_linear(x, weight, None, None, None, None, out, None)
        for x, weight, out in groups:
            linear(x, weight, out=out)
