"""Checks the benchmarks' options before any long work starts."""

from __future__ import annotations

import enum
import importlib.util
import re
from pathlib import Path
from typing import Annotated

import torch
import typer

from fp4kit.bench.harness.operands import size_refusal
from fp4kit.bench.harness.timing import Clock
from fp4kit.tasks.catalog import TASKS

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
SIZE = re.compile(r"\s*0*[1-9][0-9]{0,17}\s*")

PlotOption = Annotated[
    Path | None, typer.Option("--plot", metavar="FILE", help="Also draw the results, as .png, .svg or .pdf.")
]
ClockOption = Annotated[
    list[Clock] | None,
    typer.Option("--clock", help="How a GPU's calls are timed, instead of back-to-back. Repeatable."),
]


class FormatChoice(enum.Enum):
    MXFP4 = "mxfp4"
    NVFP4 = "nvfp4"


TaskChoice = enum.Enum("TaskChoice", {name: name for name in TASKS})  # type: ignore[misc]
TaskOption = Annotated[list[TaskChoice] | None, typer.Option("--task", help="Only this task. Repeatable.")]


def parse_shape(text: str, axes: str, block: int) -> tuple[int, ...]:
    """`axes` is the expected form, such as "N,K". K comes last, and must be a multiple of `block`."""
    parts = text.split(",")
    if len(parts) != len(axes.split(",")) or not all(map(SIZE.fullmatch, parts)):
        raise typer.BadParameter(f"expected {axes} as positive integers, got {text!r}", param_hint="--shape")
    sizes = tuple(map(int, parts))
    if sizes[-1] % block:
        raise typer.BadParameter(f"K must be a multiple of the block, {block}, got {sizes[-1]}", param_hint="--shape")
    return sizes


def chosen_clocks(asked: list[Clock] | None, device: torch.device) -> list[Clock]:
    """Keeps the order of `Clock`, so that adding a clock to the default one only appends to a report."""
    clocks = [clock for clock in Clock if clock in (asked or [Clock.BACK_TO_BACK])]
    if device.type != "cuda" and clocks != [Clock.BACK_TO_BACK]:
        raise typer.BadParameter(f"the {clocks[-1].value} clock needs a GPU", param_hint="--clock")
    return clocks


def require_feasible(m: int, n: int, k: int, device: torch.device) -> None:
    if refusal := size_refusal(m, n, k, device):
        raise typer.BadParameter(refusal)


def require_plottable(path: Path | None) -> None:
    if path is None:
        return
    if path.suffix.lower() not in PLOT_SUFFIXES:
        expected = ", ".join(PLOT_SUFFIXES)
        raise typer.BadParameter(f"expected a name ending in one of {expected}, got '{path}'", param_hint="--plot")
    if importlib.util.find_spec("matplotlib") is None:
        raise typer.BadParameter("plots need matplotlib: pip install matplotlib", param_hint="--plot")
    try:
        existed = path.exists() or path.is_symlink()
        path.open("ab").close()  # Appending leaves an earlier plot intact if this run fails.
        if not existed:
            path.unlink()
    except OSError as error:
        raise typer.BadParameter(f"cannot write '{path}': {error.strerror}", param_hint="--plot") from error
