"""With `FP4KIT_DEBUG` set, each call prints its back end and its plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ParamSpec

from fp4kit.backends import debug
from fp4kit.backends.interface import Backend, BoundGroups, JoinsGroups, LinearProblem, MoEProblem
from fp4kit.formats.spec import Format

_Operands = ParamSpec("_Operands")


def _name(backend: Backend | JoinsGroups) -> str:
    return backend.__name__.rpartition(".")[2]


def _call(problem: LinearProblem | MoEProblem) -> str:
    if isinstance(problem, LinearProblem):
        sizes, weight = f"linear L={problem.batch} M={problem.m} N={problem.n} K={problem.k}", problem.weight
        if problem.gate:
            sizes += f" gate={problem.gate._name}"
    else:
        sizes = f"moe T={problem.tokens} top_k={problem.top_k} E={problem.experts} "
        sizes, weight = f"{sizes}H={problem.hidden} I={problem.intermediate}", problem.gate_up.weight
    return f"{sizes} {weight.format.name} {weight.code_layout.name} activations={problem.activations}"


def announce(backend: Backend, conversion: str, shape: Sequence[int], format: Format) -> None:
    if debug.folder() is not None:
        debug.say(f"{conversion} {tuple(shape)} {format.name} on {_name(backend)}")


def announced(
    backend: Backend, problem: LinearProblem | MoEProblem, run: Callable[_Operands, None]
) -> Callable[_Operands, None]:
    """`run` itself while debugging is off, so that a call pays nothing."""
    if debug.folder() is None:
        return run
    return _aloud(f"{_call(problem)} on {_name(backend)}: {backend.describe_plan(problem)}", run)


def announced_groups(backend: JoinsGroups, problems: Sequence[LinearProblem], run: BoundGroups) -> BoundGroups:
    if debug.folder() is None:
        return run
    return _aloud(f"{', '.join(map(_call, problems))} on {_name(backend)}: {backend.describe_groups(problems)}", run)


def _aloud(message: str, run: Callable[_Operands, None]) -> Callable[_Operands, None]:
    def run_aloud(*operands: _Operands.args, **keywords: _Operands.kwargs) -> None:
        debug.say(message)
        run(*operands, **keywords)

    return run_aloud
