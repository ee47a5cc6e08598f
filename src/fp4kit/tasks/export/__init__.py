"""A leaderboard entry: one flat file with the kernels that a task needs, their launcher, and a table of plans."""

from __future__ import annotations

import inspect
from dataclasses import fields
from typing import Any

from fp4kit.backends.triton.targets import Target
from fp4kit.tasks.export.choices import choose
from fp4kit.tasks.export.flatten import flatten
from fp4kit.tasks.record import Task

_HEADER = '''\
#!POPCORN leaderboard {task.board}
#!POPCORN gpu {task.gpu}
"""{summary}

The kernels, for {arch}, come first. The table of plans and `custom_kernel` are at the end.

Generated from fp4kit's sources, under the Apache-2.0 licence, by `fp4kit export {task.name} --arch {arch}`.
The code that this task cannot reach is left out, so a comment may describe more, or name a file of fp4kit's.
"""

'''


def _literal(plan: Any) -> str:
    chosen = (field.name for field in fields(plan) if getattr(plan, field.name) != field.default)
    return f"{type(plan).__name__}({', '.join(f'{name}={getattr(plan, name)!r}' for name in chosen)})"


def entry(task: Task[Any], target: Target) -> str:
    """The text of the file."""
    choice = choose(task, target)
    rows = "".join(f"    {shape}: {_literal(plan)},\n" for shape, plan in choice.plans.items())
    values = {"PLANS": f"{{\n{rows}}}", "FALLBACK": _literal(choice.fallback), **choice.values}
    code = flatten(f"{__name__}.launchers.{choice.launcher}", choice.function, values)
    header = _HEADER.format(task=task, arch=target.arch, summary=inspect.getdoc(task.function))
    return header + code.replace(f"def {choice.function}(", "def custom_kernel(")
