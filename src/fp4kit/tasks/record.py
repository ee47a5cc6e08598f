"""What `bench`, `compile` and `export` know of a task."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from fp4kit.backends.interface import LinearProblem, Packed
from fp4kit.formats.layouts import PLAIN
from fp4kit.formats.spec import Format

Shape = tuple[int, int, int]
Groups = tuple[Shape, ...]
_Shape = TypeVar("_Shape", bound=Shape | Groups)

GPU = torch.device("cuda", 0)


@dataclass(frozen=True, eq=False)
class Task(Generic[_Shape]):
    function: Callable[[Any], Any]
    board: str
    gpu: str  # The board's name for it.
    axes: str  # The names of a shape's three sizes.
    timed_shapes: tuple[_Shape, ...]
    checked_shapes: tuple[_Shape, ...]  # The board checks these too, and does not time them.
    tolerance: float  # For each element, both absolute and relative.
    problems: Callable[[_Shape], tuple[LinearProblem, ...]]  # What a call of that shape asks of a back end.
    is_grouped: bool = False  # The function hands them over together, by `grouped_linear`.

    @property
    def name(self) -> str:
        """On the command line."""
        return self.function.__name__.replace("_", "-")

    def label(self, shape: _Shape) -> str:
        """A shape as part of a file's name. Neighbouring groups that differ only in M list their Ms: 8+4x128x256."""
        runs = itertools.groupby(groups_of(shape), key=lambda sizes: sizes[1:])
        return "_".join(f"{'+'.join(str(sizes[0]) for sizes in run)}x{n}x{k}" for (n, k), run in runs)


def groups_of(shape: Shape | Groups) -> Groups:
    return shape if isinstance(shape[0], tuple) else (shape,)


def plain_operand(format: Format, k: int, rows_between_matrices: int = 0, *, has_tensor_scale: bool = False) -> Packed:
    codes, scales = ((rows_between_matrices * width, width, 1) for width in (k // 2, k // format.block))
    return Packed(format, PLAIN, PLAIN, codes, scales, (0, 0, 0) if has_tensor_scale else None, aligned=True)
