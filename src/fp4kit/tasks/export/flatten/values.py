"""What is known of a value before an entry runs: a constant, a tuple or dataclass of values, or next to nothing."""

from __future__ import annotations

import ast
import contextlib
import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

UNKNOWN: Any = object()
PRESENT: Any = object()  # Unknown, but not None.

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


@dataclass(frozen=True)
class Instance:
    kind: ast.ClassDef
    fields: tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class Table:
    """A constant dictionary. It stands for all of its values at once."""

    any_value: Any


def fields_of(kind: ast.ClassDef) -> dict[str, ast.AnnAssign]:
    """Empty for anything but a dataclass that stands alone."""
    if kind.bases or not any("dataclass" in ast.unparse(each) for each in kind.decorator_list):
        return {}
    return {ast.unparse(each.target): each for each in kind.body if isinstance(each, ast.AnnAssign)}


def either(first: Any, second: Any) -> Any:
    """What is known of a value that may be either."""
    if type(first) is type(second) and first == second:
        return first
    if isinstance(first, tuple) and isinstance(second, tuple) and len(first) == len(second):
        return tuple(map(either, first, second))
    if isinstance(first, Instance) and isinstance(second, Instance) and first.kind is second.kind:
        return Instance(first.kind, either(first.fields, second.fields))
    return UNKNOWN if any(each is None or each is UNKNOWN for each in (first, second)) else PRESENT


def truth_of(value: Any) -> bool | None:
    return None if value is UNKNOWN or value is PRESENT or isinstance(value, Table) else bool(value)


def any_of(values: Iterable[Any]) -> Any:
    return functools.reduce(either, list(values) or [UNKNOWN])


def apply(operation: ast.AST, left: Any, right: Any) -> Any:
    if left is UNKNOWN or right is UNKNOWN:
        return UNKNOWN
    if isinstance(operation, (ast.Is, ast.IsNot)) and right is None:
        return (left is None) == isinstance(operation, ast.Is)
    if all(isinstance(each, (int, float, str)) for each in (left, right)):
        with contextlib.suppress(KeyError, ArithmeticError, TypeError):
            return _OPERATORS[type(operation)](left, right)
    return UNKNOWN
