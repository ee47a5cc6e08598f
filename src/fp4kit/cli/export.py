"""`fp4kit export`"""

import enum
import sys
from typing import Annotated

import typer

from fp4kit.cli.architectures import ArchOption, target_named
from fp4kit.tasks.export import entry


class TaskChoice(enum.Enum):
    MXFP4_MM = "mxfp4-mm"
    NVFP4_GEMV = "nvfp4-gemv"


def export(task: Annotated[TaskChoice, typer.Argument(help="The leaderboard problem.")], arch: ArchOption) -> None:
    """Print a leaderboard entry: one Python file that defines custom_kernel and needs no fp4kit."""
    target = target_named(arch)
    backends = ["triton"] if target.is_amd else ["cuda", "triton"] if target.is_blackwell else ["cuda"]
    # Python reads source as UTF-8, whatever the locale of this terminal.
    sys.stdout.buffer.write(entry(task.value, arch, backends).encode())
