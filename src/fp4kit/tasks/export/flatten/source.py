"""Editing Python as text, at the positions of its syntax tree. Unlike `ast.unparse`, that keeps comments and layout."""

from __future__ import annotations

import ast
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

Node = ast.stmt | ast.expr | ast.arg | ast.keyword
_T = TypeVar("_T")


class Edit(NamedTuple):
    start: int
    end: int
    text: str = ""


def defined_name(statement: ast.stmt) -> str | None:
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return name
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return None


def bound_names(node: ast.AST) -> set[str]:
    """Every parameter and variable within `node`."""
    nodes = list(ast.walk(node))
    stored = {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
    return stored | {each.arg for each in nodes if isinstance(each, ast.arg)}


def callee(call: ast.Call) -> ast.expr:
    """A launch, `kernel[grid](...)`, calls its kernel."""
    return call.func.value if isinstance(call.func, ast.Subscript) else call.func


class Source:
    def __init__(self, text: str) -> None:
        self.text, self.tree, self.lines = text, ast.parse(text), text.splitlines(keepends=True)
        self._line_starts = [0, *itertools.accumulate(map(len, self.lines))]

    @functools.cached_property
    def definitions(self) -> dict[str, ast.stmt]:
        return {name: statement for statement in self.tree.body if (name := defined_name(statement))}

    @functools.cached_property
    def nodes(self) -> dict[ast.stmt, list[ast.AST]]:
        """All that each top-level statement holds."""
        return {statement: list(ast.walk(statement)) for statement in self.tree.body}

    @functools.cached_property
    def variables(self) -> dict[ast.stmt, set[str]]:
        """The names that hide top-level ones within each top-level statement."""
        return {each: bound_names(each) if isinstance(each, ast.FunctionDef) else set() for each in self.tree.body}

    def find(self, kind: type[_T]) -> list[_T]:
        return [node for nodes in self.nodes.values() for node in nodes if isinstance(node, kind)]

    def _offset(self, line: int | None, column: int | None) -> int:
        assert line is not None
        return self._line_starts[line - 1] + len(self.lines[line - 1].encode()[:column].decode())

    def start(self, node: Node) -> int:
        return self._offset(node.lineno, node.col_offset)

    def end(self, node: Node) -> int:
        return self._offset(node.end_lineno, node.end_col_offset)

    def text_of(self, node: Node) -> str:
        return self.text[self.start(node) : self.end(node)]

    def replace(self, node: Node, text: str) -> Edit:
        return Edit(self.start(node), self.end(node), text)

    def line_start(self, node: Node) -> int:
        return self._line_starts[node.lineno - 1]

    def span(self, statements: Sequence[ast.stmt]) -> tuple[int, int]:
        """Their whole lines, with the decorators and comments above them."""
        first = min(each.lineno for each in (statements[0], *getattr(statements[0], "decorator_list", ()))) - 1
        while first and self.lines[first - 1].lstrip().startswith("#"):
            first -= 1
        return self._line_starts[first], self._line_starts[statements[-1].end_lineno or 0]

    def lines_of(self, statements: Sequence[ast.stmt]) -> str:
        return self.text[slice(*self.span(statements))]

    def remove(self, statement: ast.stmt) -> Edit:
        return Edit(*self.span([statement]))

    def remove_items(self, items: Sequence[Node], unwanted: Collection[Node]) -> Iterator[Edit]:
        """From a list that commas separate."""
        last_kept = max((index for index, item in enumerate(items) if item not in unwanted), default=None)
        for item, following in itertools.pairwise(items[: (last_kept or 0) + 1]):
            if item in unwanted:
                yield Edit(self.start(item), self.start(following))
        if items and last_kept is None:
            yield Edit(self.start(items[0]), self.end(items[-1]) + self.text.startswith(",", self.end(items[-1])))
        elif items and last_kept is not None and last_kept < len(items) - 1:
            yield Edit(self.end(items[last_kept]), self.end(items[-1]))

    def edited(self, edits: Iterable[Edit], span: tuple[int, int] | None = None) -> str:
        """The text, or a span of it, with the edits made. One that starts within another is left out."""
        pieces: list[str] = []
        position, end = span or (0, len(self.text))
        for edit in sorted(edits, key=lambda edit: (edit.start, -edit.end)):
            if edit.start >= position:
                pieces += self.text[position : edit.start], edit.text
                position = edit.end
        return "".join((*pieces, self.text[position:end]))
