"""What the kernels' cost estimates share.

An estimate is in microseconds, and only the order of estimates matters. Each is a fixed part plus the slowest of
several resources.
"""

from __future__ import annotations

import math

from fp4kit.backends.cuda.operands import FP8, Arithmetic, scale_spread
from fp4kit.backends.cuda.plan.chip import H100, Chip
from fp4kit.backends.cuda.plan.fitted import Decoding
from fp4kit.backends.interface import LinearProblem
from fp4kit.formats.layouts import ceil_div
from fp4kit.formats.spec import NVFP4

MEMORY_BYTES_PER_US = 3.2e6
# Clusters cannot straddle the chip's GPCs, so those of more than two CTAs reach only so many of an H100's SMs.
_SMS_IN_CLUSTERS = {3: 117, 4: 120, 6: 102, 8: 120}


def slowest(sharpness: float, *times: float) -> float:
    """A maximum that also feels the others, since resources never overlap perfectly."""
    return float(sum(time**sharpness for time in times) ** (1 / sharpness))


def reading(problem: LinearProblem) -> float:
    """The time to read the weight from memory."""
    return problem.batch * problem.n * problem.k * (1 / 2 + 1 / problem.weight.format.block) / MEMORY_BYTES_PER_US


def decoding(problem: LinearProblem, arithmetic: Arithmetic) -> float:
    """The time to decode the weight, relative to narrow MXFP4."""
    if arithmetic == FP8:
        return Decoding.to_fp8
    if problem.weight.format == NVFP4:
        return Decoding.nvfp4
    return 1.0 if math.isfinite(scale_spread(problem.weight)) else Decoding.any_mxfp4


def _reachable_sms(cluster: int, chip: Chip) -> int:
    return max(chip.sms * _SMS_IN_CLUSTERS.get(cluster, H100.sms) // H100.sms, 1)


def cta_slots(cluster: int, ctas_per_sm: int, chip: Chip) -> int:
    """How many CTAs run at once."""
    return max(_reachable_sms(cluster, chip) * ctas_per_sm // cluster, 1) * cluster


def residency(ctas: int, cluster: int, ctas_per_sm: int, chip: Chip) -> tuple[int, int]:
    """How many waves the CTAs take, and how many of them share the busiest SM in one wave."""
    slots = cta_slots(cluster, ctas_per_sm, chip)
    return ceil_div(ctas, slots), ceil_div(min(ctas, slots), _reachable_sms(cluster, chip))
