"""Calls whose operands the previous kernel has only just written."""

import torch

from support.contract import assert_same_bits
from support.makers import stored


def hold_stream():
    """Keeps the current stream busy for about 30 ms, in which the host queues work that then runs back to back."""
    torch.cuda._sleep(60_000_000)


def _tensors(operands):
    return [part for operand in operands for part in stored(operand)]


def _copy_by_kernel(target, source):
    """A contiguous `copy_` is a memcpy, which is ordered differently from a kernel."""
    torch.mul(source, 1, out=target)


def assert_reads_what_was_just_written(run, operands, two_sources, two_results):
    """Fills the operands from each source in turn, with each of their tensors last in turn, and then calls `run`."""
    targets, results = _tensors(operands), []
    hold_stream()
    for copy in (_copy_by_kernel, torch.Tensor.copy_):
        for turn in range(2 * len(targets)):
            pairs = list(zip(targets, _tensors(two_sources[turn % 2]), strict=True))
            pairs.append(pairs.pop(turn // 2))
            for target, source in pairs:
                copy(target, source)
            results.append(run())
    for result, wanted in zip(results, two_results * 2 * len(targets), strict=True):
        assert_same_bits(result.cpu(), wanted.cpu())
