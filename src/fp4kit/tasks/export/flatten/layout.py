"""Laying out pruned definitions as one file: its imports, the kernels, and then the host's code."""

from __future__ import annotations

import ast
import itertools
import re
import sys
import textwrap
from collections.abc import Iterator, Mapping

from fp4kit.tasks.export.flatten.link import Linked, Origin, part_of, source_of
from fp4kit.tasks.export.flatten.source import Edit, Node, Source

_WIDTH = 120


def _import_lines(imports: Mapping[str, Origin]) -> str:
    def with_alias(name: str) -> str:
        return name if imports[name].name == name else f"{imports[name].name} as {name}"

    groups: dict[bool, list[str]] = {True: [], False: []}
    for module, found in itertools.groupby(sorted(imports, key=imports.__getitem__), lambda name: imports[name].module):
        names = list(found)
        for name in names[:1] if module else names:
            line = (
                f"from {module} import {', '.join(map(with_alias, names))}" if module else f"import {with_alias(name)}"
            )
            groups[(module or imports[name].name).partition(".")[0] in sys.stdlib_module_names].append(line + "\n")
    return "\n".join("".join(lines) for lines in (["from __future__ import annotations\n"], *groups.values()) if lines)


def _joined_lines(source: Source) -> Iterator[Edit]:
    """A list of parameters or arguments that has lost some may now fit on fewer lines."""
    nodes: list[Node] = [*source.find(ast.FunctionDef), *source.find(ast.Call)]
    for node in nodes:
        start = source.line_start(node)
        if isinstance(node, ast.FunctionDef):
            end = source.span(node.body)[0]
        else:
            end = source.text.index("\n", source.end(node)) + 1
        text = source.text[start:end]
        first, *inner, last = text.rstrip().splitlines() if text.count("\n") > 2 else ("", "")
        if first.endswith("(") and last.lstrip().startswith(")") and not re.search(r"#|[(\[{]\n", text[len(first) :]):
            items = " ".join(line.strip() for line in inner).removesuffix(",")
            indent = inner[0].removesuffix(inner[0].lstrip())
            for shorter in (f"{first}{items}{last.lstrip()}", f"{first}\n{indent}{items}\n{last}"):
                if max(map(len, shorter.splitlines())) <= _WIDTH:
                    yield Edit(start, end, shorter + "\n")
                    break


def _comment(paragraph: str) -> str:
    is_diagram = paragraph.startswith(" ") or "\n " in paragraph
    lines = paragraph.splitlines() if is_diagram else textwrap.wrap(paragraph, _WIDTH - 2, break_on_hyphens=False)
    return "".join(f"# {line}\n" for line in lines)


def _title(module: str) -> str:
    return (f"Kernels: {module.rpartition('.')[2]}", "Plans and layouts", "The launcher")[part_of(module)]


def _header(kept: list[Origin]) -> str:
    """That of a file of kernels explains their tiling. It would mislead above a few helpers from that file."""
    module = kept[0].module
    source, kernel = source_of(module), Origin(module, module.rpartition(".")[2])
    if part_of(module) != 0 or not (kernel in kept or 2 * len(kept) > len(source.definitions)):
        return ""
    return "#\n".join(map(_comment, (ast.get_docstring(source.tree) or "").split("\n\n")))


def _definitions(source: Source, statements: list[ast.stmt]) -> Iterator[str]:
    """Constants stay together, except that a comment or many lines set one apart."""
    for is_constant, run in itertools.groupby(statements, lambda each: isinstance(each, (ast.Assign, ast.AnnAssign))):
        texts = [re.sub(r"\n{3,}", "\n\n", source.lines_of([each])) for each in run]
        spaced = ("\n" + text if text.count("\n") > 1 else text for text in texts)
        yield from ["".join(spaced).lstrip("\n")] if is_constant else texts


def lay_out(pruned: Source, linked: Linked) -> str:
    source = Source(pruned.edited(_joined_lines(pruned)))
    used = {node.id for node in source.find(ast.Name)}
    blocks = [_import_lines({name: origin for name, origin in linked.imports.items() if name in used})]
    origins = {statement: linked.origins[name] for name, statement in source.definitions.items()}
    for title, section in itertools.groupby(origins, lambda each: _title(origins[each].module)):
        statements = list(section)
        first, *others = _definitions(source, statements)
        rule, header = f"# ---- {title} ".ljust(_WIDTH, "-"), _header([origins[each] for each in statements])
        blocks += [f"{rule}\n{header}\n{first}", *others]
    return "\n\n".join(blocks)
