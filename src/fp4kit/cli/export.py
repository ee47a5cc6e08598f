"""`fp4kit export`"""

import sys
from typing import Annotated

import typer

from fp4kit.cli.architectures import ArchOption, needing_compilers, target_named
from fp4kit.tasks.catalog import TASKS

TaskArgument = Annotated[str, typer.Argument(help=f"The leaderboard problem: {', '.join(TASKS)}.")]


def export(task: TaskArgument, arch: ArchOption) -> None:
    """Print a leaderboard entry: one Python file that defines custom_kernel and needs no fp4kit."""
    if task not in TASKS:
        raise typer.BadParameter(f"{task!r} is not one of {', '.join(map(repr, TASKS))}", param_hint="TASK")
    target = target_named(arch)
    with needing_compilers():
        from fp4kit.tasks.export import entry

        text = entry(TASKS[task], target)
    # Python reads source as UTF-8, whatever the locale of this terminal.
    sys.stdout.buffer.write(text.encode())
