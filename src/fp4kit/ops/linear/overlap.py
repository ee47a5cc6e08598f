"""Whether writing to one tensor could change another. Doubtful cases count as overlaps."""

from __future__ import annotations

from collections.abc import Sequence

import torch


def _byte_axes(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """(stride in bytes, size) of the axes that have a stride, innermost first."""
    axes = zip(tensor.stride(), tensor.shape, strict=True)
    return sorted((stride * tensor.itemsize, size) for stride, size in axes if size > 1)


def span(tensor: torch.Tensor) -> int:
    """Bytes from the start of the first element to the end of the last."""
    if tensor.numel() == 0:
        return 0
    return tensor.itemsize + sum(stride * (size - 1) for stride, size in _byte_axes(tensor))


def overlaps_itself(tensor: torch.Tensor) -> bool:
    reach = tensor.itemsize
    for stride, size in _byte_axes(tensor):
        if stride < reach:
            return tensor.numel() > 0
        reach += stride * (size - 1)
    return False


def are_apart(tensors: Sequence[torch.Tensor], spans: Sequence[int], written: int) -> bool:
    """Whether the span of each of the first `written` tensors meets no other's."""
    end_of_any = end_of_written = 0
    for start, i in sorted((tensor.data_ptr(), i) for i, tensor in enumerate(tensors)):
        if start < (end_of_any if i < written else end_of_written):
            return False
        end_of_any = max(end_of_any, start + spans[i])
        if i < written:
            end_of_written = end_of_any
    return True


def _span_within(tensor: torch.Tensor, period: int) -> int:
    return tensor.itemsize + sum(stride % period * (size - 1) for stride, size in _byte_axes(tensor))


def interleave(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether tensors whose spans meet still share no byte, as two column ranges of one buffer do."""
    offset = second.data_ptr() - first.data_ptr()
    periods = {stride for stride, _ in _byte_axes(first) + _byte_axes(second) if stride}
    return any(
        _span_within(first, period) <= offset % period <= period - _span_within(second, period) for period in periods
    )
