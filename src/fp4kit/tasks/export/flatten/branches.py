"""Replacing each branch whose condition is settled by the side that is taken."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from fp4kit.tasks.export.flatten.evaluate import evaluate
from fp4kit.tasks.export.flatten.source import Edit, Source

_INDENT = "    "


def _is_elif(source: Source, node: ast.stmt) -> bool:
    return source.text.startswith("elif ", source.start(node))


def _statement(source: Source, node: ast.If, truth: bool) -> Edit:
    start, end = source.line_start(node), source.span([node])[1]
    taken = node.body if truth else node.orelse
    if taken and _is_elif(source, taken[0]):
        return Edit(source.start(node), source.start(taken[0]) + (0 if _is_elif(source, node) else len("el")))
    indent = " " * node.col_offset
    if _is_elif(source, node):
        return Edit(start, end, f"{indent}else:\n{source.lines_of(taken)}" if taken else "")
    if not taken:
        return Edit(*source.span([node]), f"{indent}pass\n")
    return Edit(start, end, re.sub(f"(?m)^{_INDENT}", "", source.lines_of(taken)))


def _expression(source: Source, node: ast.expr, taken: ast.expr) -> Edit:
    start, end = source.start(node), source.end(node)
    is_grouped = re.fullmatch(r"[ (]\(\)", source.text[start - 2 : start] + source.text[end])
    if is_grouped and isinstance(taken, (ast.Name, ast.Constant, ast.Attribute, ast.Call, ast.Subscript)):
        start, end = start - 1, end + 1
    text = source.text_of(taken)
    # A side that needed brackets of its own still does.
    needs_brackets = isinstance(taken, (ast.IfExp, ast.Lambda)) or (isinstance(taken, ast.BoolOp) and not is_grouped)
    return Edit(start, end, f"({text})" if needs_brackets and isinstance(node, ast.BoolOp) else text)


def settled_branches(source: Source, root: str) -> Iterator[Edit]:
    settled = evaluate(source, root).settled
    statements, expressions = source.find(ast.If), source.find(ast.IfExp)
    yield from (_statement(source, node, settled[node.test]) for node in statements if node.test in settled)
    for choice in expressions:
        if choice.test in settled:
            yield _expression(source, choice, choice.body if settled[choice.test] else choice.orelse)
    for negation in source.find(ast.UnaryOp):
        if isinstance(negation.op, ast.Not) and negation.operand in settled:
            yield source.replace(negation, str(not settled[negation.operand]))
    tests = {node.test for node in statements} | {node.test for node in expressions}
    for pair in source.find(ast.BoolOp):
        first, second, *others = pair.values
        decisive = isinstance(pair.op, ast.Or)
        if first in settled and (settled[first] == decisive or not others):
            yield _expression(source, pair, first if settled[first] == decisive else second)
        elif pair in tests and not others and settled.get(second) == (not decisive):
            yield _expression(source, pair, first)
