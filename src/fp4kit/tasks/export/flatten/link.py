"""Gathering the definitions that a function reaches, from all over the package, into one namespace."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fp4kit.tasks.export.flatten.source import Edit, Source, bound_names

PACKAGE = Path(__file__).parents[3]


class Origin(NamedTuple):
    module: str
    name: str


def path_of(module: str) -> Path | None:
    """None for anything but a module of this package."""
    top, *parts = module.split(".")
    path = PACKAGE.joinpath(*parts)
    files = (path / "__init__.py", path.with_suffix(".py")) if top == PACKAGE.name else ()
    return next((file for file in files if file.is_file()), None)


@functools.cache
def source_of(module: str) -> Source:
    path = path_of(module)
    assert path is not None
    return Source(path.read_text(encoding="utf-8"))


@functools.cache
def _imports(module: str) -> dict[str, Origin]:
    """What each imported name stands for. A plain `import` has no module."""
    found: dict[str, Origin] = {}
    for node in source_of(module).tree.body:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            found |= {each.asname or each.name: Origin(getattr(node, "module", ""), each.name) for each in node.names}
    return found


def _resolve(module: str, name: str) -> Origin | None:
    if path_of(module) is None or path_of(f"{module}.{name}"):
        return Origin(module, name)
    if name in source_of(module).definitions:
        return Origin(module, name)
    return _resolve(*_imports(module)[name]) if name in _imports(module) else None


@functools.cache
def _references(origin: Origin) -> list[tuple[ast.expr, Origin]]:
    """Each place where a definition names another, or something from outside the package."""
    statement = source_of(origin.module).definitions[origin.name]

    def within(node: ast.AST, own: set[str]) -> Iterator[tuple[ast.expr, Origin]]:
        match node:
            case ast.Name(id=name) | ast.Attribute(value=ast.Name(id=name)) if name not in own:
                target = _resolve(origin.module, name)
                if isinstance(node, ast.Attribute) and target and path_of(".".join(target)):
                    yield node, _resolve(".".join(target), node.attr) or target
                elif target:
                    yield node.value if isinstance(node, ast.Attribute) else node, target
            case _:
                for child in ast.iter_child_nodes(node):
                    yield from within(child, own | bound_names(child) if isinstance(child, ast.FunctionDef) else own)

    return list(within(statement, source_of(origin.module).variables[statement]))


@dataclass
class Linked:
    text: str = ""
    origins: dict[str, Origin] = field(default_factory=dict)  # Of each name that the text defines.
    imports: dict[str, Origin] = field(default_factory=dict)  # Of each name that it needs from outside.


def _reached(root: Origin) -> list[Origin]:
    found = [root]
    for origin in found:
        targets = dict.fromkeys(target for _, target in _references(origin) if path_of(target.module))
        found += [target for target in targets if target not in found]
    return found


def part_of(module: str) -> int:
    """Where a module goes in an entry: 0 for kernels, 1 for the library's host code, and 2 for launchers."""
    return 0 if ".kernels." in module else 2 if ".launchers." in module else 1


def _in_order(origins: list[Origin]) -> list[Origin]:
    """Each module follows those that it uses, and keeps its own order."""
    modules: list[str] = []

    def visit(module: str, path: tuple[str, ...]) -> None:
        used = (target for each in origins if each.module == module for _, target in _references(each))
        for other in sorted({target.module for target in used if target in origins}):
            if other not in (*modules, *path, module):
                visit(other, (*path, module))
        modules.append(module)

    for module in sorted((origin.module for origin in origins), key=part_of):
        if module not in modules:
            visit(module, ())
    return [Origin(m, name) for m in modules for name in source_of(m).definitions if Origin(m, name) in origins]


def _names(origins: list[Origin]) -> dict[Origin, str]:
    """A definition takes its module's name too if another, or a variable where it is used, already has its own."""
    hidden = {
        target
        for origin in origins
        for node, target in _references(origin)
        if isinstance(node, ast.Attribute)
        and target.name in bound_names(source_of(origin.module).definitions[origin.name])
    }
    names: dict[Origin, str] = {}
    for origin in origins:
        name, parts = origin.name, origin.module.split(".")
        while name in names.values() or (origin in hidden and name == origin.name):
            name = f"{parts.pop()}_{name.lstrip('_')}"
        names[origin] = name
    return names


def link(root: Origin, values: Mapping[str, str]) -> Linked:
    """`values` has the text for each constant that the sources leave as `NotImplemented`."""
    names, linked = _names(_reached(root)), Linked()
    for origin in _in_order(list(names)):
        source = source_of(origin.module)
        statement, edits = source.definitions[origin.name], []
        for node, target in _references(origin):
            if target not in names:
                linked.imports[ast.unparse(node)] = target
            elif ast.unparse(node) != names[target]:
                edits.append(source.replace(node, names[target]))
        match statement:
            case ast.AnnAssign(value=ast.Name(id="NotImplemented") as blank):
                # A blank that was given no value must be one that pruning removes.
                edits.append(source.replace(blank, values.get(origin.name, blank.id)))
            case ast.FunctionDef() | ast.ClassDef():
                start = source.text.index(f" {origin.name}", source.start(statement)) + 1
                edits.append(Edit(start, start + len(origin.name), names[origin]))
        linked.text += source.edited(edits, source.span([statement])) + "\n"
        linked.origins[names[origin]] = origin
    return linked
