"""How commands talk: results on stdout, and everything else on stderr."""

from __future__ import annotations

import contextlib
import json
import logging
import sys
from collections.abc import Iterator, Mapping
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]

UNLIMITED_WIDTH = 1000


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
