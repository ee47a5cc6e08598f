"""Turning sources that are spread over files into one text, without what a task does not reach.

Python goes through `link`, `prune` and `layout`, and CUDA through `cuda`. All of them only read text.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping

from fp4kit.tasks.export.flatten.layout import lay_out
from fp4kit.tasks.export.flatten.link import Linked, Origin, link
from fp4kit.tasks.export.flatten.prune import prune
from fp4kit.tasks.export.flatten.source import Edit, Source, callee

_TOKENS = "m"  # Every launcher passes the count of tokens under this name.


def _unspecialized_tokens(source: Source) -> Iterator[Edit]:
    """The library compiles a kernel for any M. Triton's JIT would make a constant of M = 1, which has no `.to`."""
    for launch in source.find(ast.Call):
        kernel = source.definitions.get(getattr(callee(launch), "id", ""))
        if isinstance(launch.func, ast.Subscript) and isinstance(kernel, ast.FunctionDef):
            (decorator,), given = kernel.decorator_list, zip(kernel.args.args, launch.args, strict=False)
            names = [f'"{parameter.arg}"' for parameter, value in given if ast.unparse(value) == _TOKENS]
            jit = source.text_of(decorator).partition("(")[0]
            yield source.replace(decorator, f"{jit}(do_not_specialize=[{', '.join(names)}])" if names else jit)


def _with_own_names(source: Source, linked: Linked) -> Source:
    """A definition that linking had to rename gets its name back, if what clashed with it is gone."""
    for name in source.definitions:
        origin = linked.origins[name]
        if name != origin.name and origin.name not in set(source.definitions).union(*source.variables.values()):
            source = Source(re.sub(rf"(?<![\w.]){name}\b", origin.name, source.text))
            linked.origins[origin.name] = origin
    return source


def flatten(module: str, function: str, values: Mapping[str, str]) -> str:
    """Python that defines `function` and imports nothing of this package. `values` fills in the sources' blanks."""
    linked = link(Origin(module, function), values)
    source = _with_own_names(prune(linked.text, function), linked)
    return lay_out(Source(source.edited(_unspecialized_tokens(source))), linked)
