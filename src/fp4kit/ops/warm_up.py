"""Having the back ends compile all that some calls can need, for any number of tokens."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

import torch

from fp4kit.backends.interface import Backend, LinearProblem, MoEProblem
from fp4kit.ops import dispatch

Problem = LinearProblem | MoEProblem
Call = Callable[[int], Problem]
"""Describes a call with so many tokens."""


def _backend(problem: Problem) -> Backend:
    return (
        dispatch.choose_for_linear(problem) if isinstance(problem, LinearProblem) else dispatch.choose(problem.device)
    )


def warm_up_calls(calls: Iterable[tuple[Call, str | None]], token_counts: int | Collection[int]) -> None:
    """Each call comes with the name of its back end, or None. One count stands for all from 1 up to it."""
    max_tokens = token_counts if isinstance(token_counts, int) else max(token_counts)
    wanted: dict[tuple[Backend, torch.device], list[Problem]] = {}
    # A model's layers repeat a few kinds of call.
    for (largest, name), call in {(call(max_tokens), name): call for call, name in calls}.items():
        device = largest.device
        named = None if name is None else dispatch.choose(device, name)
        counts = token_counts
        if isinstance(counts, int):
            counts = (named or _backend(largest)).token_counts(largest, counts)
        for tokens in sorted(counts):
            problem = call(tokens)
            wanted.setdefault((named or _backend(problem), device), []).append(problem)
    for (backend, _), problems in wanted.items():
        backend.warm_up(problems)
