"""How commands talk: results on stdout, and everything else on stderr."""

from __future__ import annotations

import contextlib
import json
import logging
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table

from fp4kit.checkpoint.documents import shown_bytes as shown_bytes

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]

UNLIMITED_WIDTH = 1000
LOGGED_STEPS = 10


class CommandError(Exception):
    """A command could not do its job. The message is all that the user sees."""


def print_json(document: Mapping[str, object]) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def print_table(table: Table) -> None:
    # Fitting a narrow terminal would cut digits off the numbers.
    console = Console(width=UNLIMITED_WIDTH, highlight=False, markup=False)
    with console.capture() as capture:
        console.print(table)
    for line in capture.get().splitlines():
        print(line.rstrip())


def print_rows(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A table with names in its first column, and figures in the others."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for i, heading in enumerate(headings):
        table.add_column(heading, justify="right" if i else "left", no_wrap=True)
    for row in rows:
        table.add_row(*row)
    print_table(table)


def shown_shape(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))


def note(message: str) -> None:
    print(message, file=sys.stderr)


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    """Shows fp4kit's progress messages on stderr, and keeps other libraries' chatter out of the results."""
    logger = logging.getLogger("fp4kit")
    handler = logging.StreamHandler(sys.stderr)
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float], None]]:
    """Gives a function that takes the fraction done. A log gets a line for every tenth in place of the bar.

    Nothing shows, and no time counts, until its first call.
    """
    console = Console(stderr=True)
    if console.is_terminal:
        columns = TextColumn(title), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
        # By default the estimate forgets steps that are half a minute old, and a large layer takes longer.
        progress = Progress(*columns, console=console, transient=True, speed_estimate_period=math.inf)
        task = progress.add_task(title, total=1)

        def show(fraction: float) -> None:
            progress.start()
            progress.update(task, completed=fraction)

        try:
            yield show
        finally:
            progress.live.stop()
        return
    logged, start = -1, 0.0

    def log(fraction: float) -> None:
        nonlocal logged, start
        start = start or time.monotonic()
        if int(fraction * LOGGED_STEPS) > logged:
            logged = int(fraction * LOGGED_STEPS)
            minutes = round((time.monotonic() - start) * (1 - fraction) / fraction / 60) if logged else 0
            note(f"{title}: {fraction:.0%}" + (f", about {minutes} min left" if minutes else ""))

    yield log
