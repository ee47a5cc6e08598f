"""Removing from a linked text all that its root cannot reach, and then what that leaves without a purpose.

Each pass yields edits, and the passes repeat until none has any.
"""

from __future__ import annotations

import ast
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator

from fp4kit.tasks.export.flatten.branches import settled_branches
from fp4kit.tasks.export.flatten.evaluate import evaluate
from fp4kit.tasks.export.flatten.source import Edit, Source, callee
from fp4kit.tasks.export.flatten.values import fields_of


def _reads(nodes: list[ast.AST]) -> Counter[str]:
    return Counter(node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load))


@functools.lru_cache(1)
def _calls(source: Source) -> dict[str, list[ast.Call]]:
    """The calls of each function or class that is only ever called, and with arguments that can be told apart."""
    calls, uses = defaultdict[str, list[ast.Call]](list), Counter[str]()
    for statement, nodes in source.nodes.items():
        own = source.variables[statement]
        uses.update({name: count for name, count in _reads(nodes).items() if name not in own})
        for node in nodes:
            if annotation := getattr(node, "annotation", None) or getattr(node, "returns", None):
                uses.subtract(_reads(list(ast.walk(annotation))))
            if isinstance(node, ast.Call) and (name := getattr(callee(node), "id", None)) and name not in own:
                starred = any(isinstance(each, ast.Starred) for each in node.args)
                calls[name] += [] if starred else [node]
    return {name: found for name, found in calls.items() if len(found) == uses[name]}


def _arguments(call: ast.Call, names: list[str]) -> dict[str, ast.expr | ast.keyword]:
    return {**dict(zip(names, call.args, strict=False)), **{each.arg or "**": each for each in call.keywords}}


def _has_no_effect(source: Source, node: ast.AST) -> bool:
    """In these sources an effect is an atomic, a `raise`, or a call that stands as a statement, such as a store."""
    reached = [node]
    for each in (each for whole in reached for each in ast.walk(whole)):
        match each:
            case ast.Raise() | ast.Expr(value=ast.Call()):
                return False
            case ast.Attribute(attr=name) if "atomic" in name:
                return False
            case ast.Name(id=name) if name in source.definitions and source.definitions[name] not in reached:
                reached.append(source.definitions[name])
    return True


def _without_arguments(
    source: Source, calls: list[ast.Call], names: list[str], unread: set[str]
) -> tuple[set[str], list[Edit]]:
    """Those of `unread` that all the calls can do without, and the edits that take them out."""
    given = [_arguments(call, names) for call in calls]
    needed = {name for each in given for name, value in each.items() if not _has_no_effect(source, value)}
    if any("**" in each for each in given):  # That may hold any argument which is not given by itself.
        needed |= {name for each in given for name in unread if name not in each}
    dropped, edits = unread - needed, list[Edit]()
    for call, each in zip(calls, given, strict=True):
        edits += source.remove_items([*call.args, *call.keywords], [each[name] for name in dropped & set(each)])
    return dropped, edits


def _unreached_definitions(source: Source, root: str) -> Iterator[Edit]:
    reached = [root]
    for name in reached:
        statement = source.definitions[name]
        used = set(_reads(source.nodes[statement])) - source.variables[statement]
        reached += (used & set(source.definitions)) - set(reached)
    yield from (source.remove(statement) for name, statement in source.definitions.items() if name not in reached)


def _uncalled_methods(source: Source, root: str) -> Iterator[Edit]:
    called = evaluate(source, root).called
    members = (member for kind in source.find(ast.ClassDef) for member in kind.body)
    yield from (source.remove(each) for each in members if isinstance(each, ast.FunctionDef) and each not in called)


def _unread_fields(source: Source, root: str) -> Iterator[Edit]:
    replacing = (call for call in source.find(ast.Call) if getattr(call.func, "id", "") == "replace")
    read = {node.attr for node in source.find(ast.Attribute)} | {key.arg for call in replacing for key in call.keywords}
    calls = _calls(source)
    for kind in source.find(ast.ClassDef):
        fields = fields_of(kind)
        if kind.name in calls and set(fields) & read:
            dropped, edits = _without_arguments(source, calls[kind.name], list(fields), set(fields) - read)
            yield from edits
            yield from (source.remove(fields[name]) for name in dropped)


def _is_idle(source: Source, statement: ast.stmt, reads: Counter[str]) -> bool:
    match statement:
        case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=value) if value:
            names = [getattr(each, "id", None) for each in getattr(target, "elts", [target])]
            own = _reads(list(ast.walk(value)))
            if all(name and reads[name] == own[name] for name in names):
                return _has_no_effect(source, value)
            return isinstance(target, ast.Name) and ast.unparse(value) == target.id
    return isinstance(statement, ast.Pass)


def _idle_statements(source: Source, root: str) -> Iterator[Edit]:
    for function, nodes in source.nodes.items():
        updated = [node.target for node in nodes if isinstance(node, ast.AugAssign)]
        reads = _reads(nodes) + Counter(ast.unparse(target) for target in updated)
        for node, part in itertools.product(nodes if isinstance(function, ast.FunctionDef) else (), ("body", "orelse")):
            block = getattr(node, part, None)
            if not isinstance(block, list) or not block:
                continue
            end = next((i for i, each in enumerate(block) if isinstance(each, (ast.Return, ast.Raise))), len(block))
            idle = [each for i, each in enumerate(block) if i > end or _is_idle(source, each, reads)]
            if len(idle) < len(block):
                yield from map(source.remove, idle)
            elif isinstance(node, ast.If) and part == "orelse":
                yield Edit(source.span(node.body)[1], source.span(block)[1])
            elif isinstance(node, ast.If) and not node.orelse and source.text.startswith("if ", source.start(node)):
                yield from [source.replace(node, "pass")] if _has_no_effect(source, node.test) else []


def _returned_variables(source: Source, root: str) -> Iterator[Edit]:
    """Triton has no early return, so a function with branches sets a variable. One without can do as Python does."""
    for function in source.find(ast.FunctionDef):
        match function.body[-2:]:
            case [ast.Assign(targets=[ast.Name() as target]) as last, ast.Return(value=ast.Name(id=name)) as end]:
                if target.id == name:
                    yield Edit(source.start(last), source.end(target) + len(" ="), "return")
                    yield source.remove(end)


def _called_functions(source: Source) -> Iterator[tuple[ast.FunctionDef, list[str], list[ast.Call]]]:
    for name, calls in _calls(source).items():
        if isinstance(function := source.definitions.get(name), ast.FunctionDef):
            yield function, [each.arg for each in function.args.args], calls


def _forwarding_calls(source: Source, root: str) -> Iterator[Edit]:
    """Those of a function that has been left with nothing to do but return its argument, or pass them all on."""
    for function, names, calls in _called_functions(source):
        plain = [call for call in calls if len(call.args) == len(names) and isinstance(call.func, ast.Name)]
        match function.body[bool(ast.get_docstring(function)) :]:
            case [ast.Return(value=ast.Name(id=name))] if names == [name]:
                yield from (source.replace(call, source.text_of(call.args[0])) for call in plain)
            case [ast.Return(value=ast.Call(func=ast.Name(id=name), args=passed, keywords=[]))]:
                is_hidden = any(name in variables for variables in source.variables.values())
                if list(map(ast.unparse, passed)) == names and not is_hidden:
                    yield from (source.replace(call.func, name) for call in plain)


def _unread_parameters(source: Source, root: str) -> Iterator[Edit]:
    for function, names, calls in _called_functions(source):
        if unread := set(names) - set(_reads(source.nodes[function])):
            dropped, edits = _without_arguments(source, calls, names, unread)
            parameters = function.args.args
            if not function.args.defaults:
                yield from edits
                yield from source.remove_items(parameters, [each for each in parameters if each.arg in dropped])


def _unpackings(function: ast.FunctionDef) -> Iterator[tuple[ast.stmt, ast.arg, list[str]]]:
    parameters = {each.arg: each for each in function.args.args}
    for statement in function.body:
        match statement:
            case ast.Assign(targets=[ast.Tuple(elts=items)], value=ast.Name(id=name)) if name in parameters:
                yield statement, parameters[name], [ast.unparse(each) for each in items]


def _partly_read_tuples(source: Source, root: str) -> Iterator[Edit]:
    """A tuple that a function only unpacks becomes separate parameters, so that the unread ones can go."""
    for function, names, calls in _called_functions(source):
        for statement, parameter, parts in _unpackings(function):
            reads = _reads(source.nodes[function])
            given = [_arguments(call, names).get(parameter.arg) for call in calls]
            tuples = [each for each in given if isinstance(each, ast.Tuple) and len(each.elts) == len(parts)]
            can_split = len(tuples) == len(calls) and reads[parameter.arg] == 1 and not set(parts) & set(names)
            if can_split and not all(map(reads.get, parts)):
                annotation = source.text_of(parameter).removeprefix(parameter.arg).replace("tuple", "tensor")
                separator = ",\n    " if source.text.startswith(",\n", source.end(parameter)) else ", "
                yield source.replace(parameter, separator.join(part + annotation for part in parts))
                yield source.remove(statement)
                yield from (source.replace(each, ", ".join(map(source.text_of, each.elts))) for each in tuples)
                return


_PASSES = (
    settled_branches,
    _uncalled_methods,
    _unreached_definitions,
    _idle_statements,
    _unread_fields,
    _partly_read_tuples,
    _unread_parameters,
    _forwarding_calls,
    _returned_variables,
)


def prune(text: str, root: str) -> Source:
    source, quiet = Source(text), 0
    for each in itertools.cycle(_PASSES):
        edits = list(each(source, root))
        source, quiet = (Source(source.edited(edits)), 0) if edits else (source, quiet + 1)
        if quiet == len(_PASSES):
            break
    return source
