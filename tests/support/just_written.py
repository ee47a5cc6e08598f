"""Calls whose operands the previous kernel has only just written."""

import torch

from support.contract import assert_same_bits
from support.makers import stored

# About 30 ms, in which the host queues the work that then runs back to back.
HOLD_CYCLES = 60_000_000


def _tensors(operands):
    return [part for operand in operands for part in stored(operand)]


def assert_reads_what_was_just_written(run, operands, two_sources, two_results):
    """Fills the operands from each source in turn, with each of their tensors last in turn, and then calls `run`."""
    targets, results = _tensors(operands), []
    torch.cuda._sleep(HOLD_CYCLES)
    for turn in range(2 * len(targets)):
        pairs = list(zip(targets, _tensors(two_sources[turn % 2]), strict=True))
        pairs.append(pairs.pop(turn // 2))
        for target, source in pairs:
            torch.mul(source, 1, out=target)  # A kernel, where `copy_` would be a memcpy.
        results.append(run())
    for result, wanted in zip(results, two_results * len(targets), strict=True):
        assert_same_bits(result.cpu(), wanted.cpu())
