"""What a benchmark found, and the ratios and means that follow from it."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass

OURS = "fp4kit"
FLOOR = "read floor"
BF16 = "bf16"
FP16 = "fp16"
FP32 = "fp32"
CUBLAS_FP8 = "cuBLAS FP8"
HUMMING = "Humming"
HUMMING_FP8 = "Humming FP8"
BEST = "best"

CONTENDERS = (OURS, FLOOR, BF16, FP16, FP32, CUBLAS_FP8, HUMMING, HUMMING_FP8)


@dataclass(frozen=True)
class Timing:
    us: float | None = None
    error: float | None = None  # It is a fraction of what the check allows, or None for an unchecked result.
    problem: str | None = None  # Why the call failed, or why its result is wrong.


@dataclass(frozen=True)
class Case:
    """One shape, timed by every contender."""

    shape: dict[str, int]
    timings: dict[str, Timing]

    @property
    def label(self) -> str:
        return " ".join(f"{axis}={size}" for axis, size in self.shape.items())

    def times(self) -> dict[str, float]:
        """Microseconds by contender. The time of a wrong result does not count."""
        times = {name: timing.us for name, timing in self.timings.items() if timing.us and not timing.problem}
        dense = times.get(BF16) or times.get(FP16)
        rival = times.get(HUMMING) or times.get(FP32)  # Humming runs on a GPU, and fp32 on a CPU.
        if dense and rival:
            times[BEST] = min(dense, rival)
        return times


@dataclass(frozen=True)
class Comparison:
    """One operation over several shapes."""

    name: str
    title: str
    cases: list[Case]
    by_m: bool = False  # Take a mean for each M, and none over all cases.
    clock: str | None = None

    @property
    def caption(self) -> str:
        return self.title + self._clock_note

    @property
    def _clock_note(self) -> str:
        return f" ({self.clock} clock)" if self.clock else ""

    def groups(self) -> list[tuple[dict[str, int], list[Case]]]:
        """The cases that share a mean, with the sizes that they have in common."""
        if not self.by_m:
            return [({}, self.cases)]
        sizes = sorted({case.shape["M"] for case in self.cases})
        return [({"M": m}, [case for case in self.cases if case.shape["M"] == m]) for m in sizes]

    def problems(self, *, ours: bool) -> list[str]:
        return [
            f"{name}, {self.name} {case.label}: {timing.problem}{self._clock_note}"
            for case in self.cases
            for name, timing in case.timings.items()
            if timing.problem and (name == OURS) == ours
        ]

    def as_json(self) -> dict[str, object]:
        return {
            "name": self.name,
            "title": self.title,
            "clock": self.clock,
            "cases": [asdict(case) | _ratios_json(case.times()) for case in self.cases],
            "geometric_means": [
                {"shape": shape, "us": mean_times(cases)} | _ratios_json(mean_times(cases))
                for shape, cases in self.groups()
            ],
        }


def split_by_clock(comparisons: Sequence[Comparison]) -> list[list[Comparison]]:
    clocks = dict.fromkeys(comparison.clock for comparison in comparisons)
    return [[comparison for comparison in comparisons if comparison.clock == clock] for clock in clocks]


def mean_times(cases: Sequence[Case]) -> dict[str, float]:
    """Geometric means, for the contenders that have a time in every case: means over unlike sets do not compare."""
    times = [case.times() for case in cases]
    return {
        name: statistics.geometric_mean(each[name] for each in times)
        for name in times[0]
        if all(name in each for each in times)
    }


def speedups(times: dict[str, float]) -> dict[str, float]:
    """How many times faster fp4kit is than each peer."""
    if OURS not in times:
        return {}
    return {name: us / times[OURS] for name, us in times.items() if name not in (OURS, FLOOR)}


def over_floor(times: dict[str, float]) -> float | None:
    """fp4kit's time as a multiple of the read floor."""
    return times[OURS] / times[FLOOR] if OURS in times and FLOOR in times else None


def _ratios_json(times: dict[str, float]) -> dict[str, object]:
    return {"over_floor": over_floor(times), "speedup": speedups(times)}
