"""Checks a contender's result, and times it."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import torch

import fp4kit
from fp4kit.bench.harness.results import Case, Comparison, Timing
from fp4kit.bench.harness.timing import Clock, time_calls, using

T = TypeVar("T")
Name = TypeVar("Name")

Check = Callable[[torch.Tensor], float]
"""A result's error, as a fraction of what is allowed."""

ROUNDING_ALLOWANCE = 1.25
CPU_CLOCK = "wall"

progress = logging.getLogger("fp4kit.bench")


def truth(x: torch.Tensor | fp4kit.FP4Tensor, weight: fp4kit.FP4Tensor, activations: str | None = None) -> torch.Tensor:
    """Runs the GEMM on the reference back end, which shares no kernel with a tuned path."""
    return fp4kit.linear(x, weight, activations=activations, out_dtype=torch.float32, backend="reference")


def each_element_within(expected: torch.Tensor, tolerance: float) -> Check:
    """The tasks' check: `tolerance` is both absolute and relative."""

    def check(result: torch.Tensor) -> float:
        return float(((result - expected).abs() / (tolerance + tolerance * expected.abs())).max())

    return check


def each_row_within(expected: torch.Tensor, bound: float) -> Check:
    """The numerical contract's check: relative L2 error per row, with room for a short row's own rounding."""

    def check(result: torch.Tensor) -> float:
        rounding = (expected.to(result.dtype) - expected).norm(dim=-1)
        allowed = torch.maximum(bound * expected.norm(dim=-1), ROUNDING_ALLOWANCE * rounding)
        return float(((result - expected).norm(dim=-1) / allowed.clamp_min(torch.finfo().tiny)).max())

    return check


def measure(
    make_calls: Callable[[], Iterable[Callable[[], T]]],
    device: torch.device,
    check: Callable[[T], float] | None = None,
) -> Timing:
    """Checks an eager call, times the calls, and checks the last timed one: a race may show only in a graph."""

    def run() -> Timing:
        calls = list(make_calls())
        if check is None:
            return Timing(time_calls(calls, device)[0])
        eager_error = check(calls[0]())
        us, result = time_calls(calls, device)
        return _judge(us, [eager_error, check(result)])

    return attempt(run)


def in_turn(contenders: Mapping[Name, Callable[[], T]], turn: int) -> dict[Name, T]:
    """Times each contender, last to first in an odd turn, so that none always finds the chip cool or always hot."""
    names = list(contenders)
    found = {name: contenders[name]() for name in (reversed(names) if turn % 2 else names)}
    return {name: found[name] for name in names}


def rehearse(contenders: Mapping[Name, Callable[[], object]], device: torch.device) -> None:
    """Runs a weight's first case for nothing. On a GPU, whoever follows another weight is up to a fifth too slow."""
    if device.type == "cuda":
        in_turn(contenders, 0)


def by_each_clock(
    clocks: Iterable[Clock], device: torch.device, run: Callable[[], Iterable[Comparison]]
) -> list[Comparison]:
    """Runs a suite once for each clock, and names the clock in its comparisons. Its seeds give it the same data."""
    comparisons = []
    for clock in clocks:
        name = clock.value if device.type == "cuda" else CPU_CLOCK
        progress.info("Timing by the %s clock", name)
        with using(clock):
            comparisons += [replace(comparison, clock=name) for comparison in run()]
    return comparisons


def attempt(run: Callable[[], Timing]) -> Timing:
    """A contender that fails is reported, and does not cost the user the rest of the run."""
    try:
        return run()
    except Exception as error:
        return Timing(problem=describe(error))


def describe(error: Exception) -> str:
    return " ".join([f"{type(error).__name__}:", *str(error).split()])


def finish_case(name: str, shape: dict[str, int], timings: dict[str, Timing]) -> Case:
    """Also reports the times as progress, so that an interrupted run has not been in vain."""
    case = Case(shape, timings)
    found = (
        f"{who} failed ({timing.problem})" if timing.problem else f"{who} {timing.us:.2f} µs"
        for who, timing in timings.items()
    )
    progress.info("%s %s: %s", name, case.label, ", ".join(found))
    return case


def _judge(us: float, errors: Sequence[float]) -> Timing:
    if not all(map(math.isfinite, errors)):
        return Timing(us, problem="the result is not finite")
    error = max(errors)
    return Timing(us, error, f"the error is {error:.3g} times what is allowed" if error > 1 else None)
