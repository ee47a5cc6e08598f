"""Finding the conditions that come out the same way whatever data an entry gets.

This interprets the entry from its root with unknown arguments. Constants, tuples and dataclasses are followed through
calls and launches, a table stands for all of its values at once, and everything else is unknown. So a condition is
only ever settled by what the text itself fixes, and never by a sample of shapes.
"""

from __future__ import annotations

import ast
import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from fp4kit.tasks.export.flatten.source import Source, bound_names, callee
from fp4kit.tasks.export.flatten.values import (
    PRESENT,
    UNKNOWN,
    Instance,
    Table,
    any_of,
    apply,
    either,
    fields_of,
    truth_of,
)

Scope = dict[str, Any]


class _Interpreter:
    def __init__(self, source: Source) -> None:
        self.outcomes: dict[ast.expr, set[bool | None]] = defaultdict(set)
        self.called: set[ast.FunctionDef] = set()
        self._definitions = source.definitions
        self._results: dict[tuple[ast.AST, tuple[Any, ...]], Any] = {}
        self._methods: dict[str, list[ast.FunctionDef]] = defaultdict(list)
        for member in (member for kind in source.find(ast.ClassDef) for member in kind.body):
            if isinstance(member, ast.FunctionDef):
                self._methods[member.name].append(member)
        for name in self._methods:
            if name.startswith("__"):
                self._attribute(UNKNOWN, name)

    def _truth(self, node: ast.expr, value: Any) -> bool | None:
        truth = truth_of(value)
        self.outcomes[node].add(truth)
        return truth

    def _test(self, node: ast.expr, scope: Scope) -> bool | None:
        if not isinstance(node, ast.BoolOp):
            return self._truth(node, self._value(node, scope))
        # Only its truth matters here, so one operand can settle it although an earlier one is unknown.
        decisive = isinstance(node.op, ast.Or)
        truths = [self._test(each, scope) for each in node.values]
        return self._truth(node, decisive if decisive in truths else UNKNOWN if None in truths else not decisive)

    def global_value(self, name: str) -> Any:
        match self._definitions.get(name):
            case ast.FunctionDef() as function:  # It is passed on, so anything may call it.
                self._call(function, None)
            case ast.Assign(value=value) | ast.AnnAssign(value=value) if value:
                if (value, ()) not in self._results:
                    is_table = isinstance(value, ast.Dict)
                    values = [self._value(each, {}) for each in getattr(value, "values", ())] if is_table else []
                    self._results[value, ()] = Table(any_of(values)) if is_table else self._value(value, {})
                return self._results[value, ()]
        return UNKNOWN

    def _attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Instance) and name in dict(owner.fields):
            return dict(owner.fields)[name]
        methods = self._methods.get(name, [])
        own = [method for method in methods if isinstance(owner, Instance) and method in owner.kind.body]
        for method in own or methods:
            if own and any(ast.unparse(each) == "property" for each in method.decorator_list):
                return self._call(method, {method.args.args[0].arg: owner})
            self._call(method, None)
        return UNKNOWN

    def _value(self, node: ast.AST, scope: Scope) -> Any:
        match node:
            case ast.Constant(value=value):
                return value
            case ast.Name(id=name):
                return scope[name] if name in scope else self.global_value(name)
            case ast.Attribute(value=owner, attr=name):
                return self._attribute(self._value(owner, scope), name)
            case ast.Tuple(elts=items) if not any(isinstance(each, ast.Starred) for each in items):
                return tuple(self._value(each, scope) for each in items)
            case ast.Subscript(value=owner, slice=index):
                whole, position = self._value(owner, scope), self._value(index, scope)
                return whole[position] if isinstance(whole, tuple) and isinstance(position, int) else UNKNOWN
            case ast.BinOp(left=left, op=op, right=right) | ast.Compare(left=left, ops=[op], comparators=[right]):
                return apply(op, self._value(left, scope), self._value(right, scope))
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                truth = self._test(operand, scope)
                return UNKNOWN if truth is None else not truth
            case ast.BoolOp(op=op, values=operands):
                possible = []
                for operand in operands:
                    value = self._value(operand, scope)
                    ends = self._truth(operand, value) == isinstance(op, ast.Or) or operand is operands[-1]
                    possible += [value] if ends or truth_of(value) is None else []
                    if ends:
                        break
                return any_of(possible)
            case ast.IfExp(test=test, body=body, orelse=orelse):
                truth = self._test(test, scope)
                branches = (body, orelse) if truth is None else (body if truth else orelse,)
                return any_of(self._value(each, scope) for each in branches)
            case ast.Call():
                return self._result_of(node, scope)
            case ast.NamedExpr(target=target):
                scope[target.id] = UNKNOWN
            case (
                ast.Lambda() | ast.FunctionDef() | ast.GeneratorExp() | ast.ListComp() | ast.SetComp() | ast.DictComp()
            ):
                scope = dict.fromkeys((*scope, *bound_names(node)), UNKNOWN)  # These may run later, or many times.
        for child in ast.iter_child_nodes(node):
            self._value(child, scope)
        return UNKNOWN

    def _items(self, node: ast.expr, scope: Scope) -> list[Any] | None:
        """What an argument adds to a call's, or None if not even their number is known."""
        match node:
            case ast.Starred(value=ast.GeneratorExp(elt=item, generators=[ast.comprehension(ifs=[]) as loop])):
                if isinstance(values := self._value(loop.iter, scope), tuple) and isinstance(loop.target, ast.Name):
                    return [self._value(item, {**scope, loop.target.id: value}) for value in values]
        value = self._value(node, scope)
        return None if isinstance(node, ast.Starred) else [value]

    def _result_of(self, call: ast.Call, scope: Scope) -> Any:
        items = [self._items(each, scope) for each in call.args]
        positional = [value for each in items for value in each or ()]
        named = {each.arg or "**": self._value(each.value, scope) for each in call.keywords}
        is_plain = "**" not in named and None not in items
        name = getattr(callee(call), "id", "")
        match None if name in scope else self._definitions.get(name):
            case ast.FunctionDef(args=parameters) as function:
                if isinstance(call.func, ast.Subscript):
                    self._value(call.func.slice, scope)
                given = dict(zip((each.arg for each in parameters.args), positional, strict=False)) | named
                return self._call(function, None if None in items else given)
            case ast.ClassDef() as kind if is_plain and (fields := fields_of(kind)):
                defaults = {key: self._value(each.value, {}) for key, each in fields.items() if each.value}
                given = defaults | dict(zip(fields, positional, strict=False)) | named
                return Instance(kind, tuple((key, given[key]) for key in fields))
        if getattr(call.func, "attr", "") == "constexpr":
            return positional[0]
        if name == "replace" and is_plain and isinstance(original := positional[0], Instance):
            return Instance(original.kind, tuple((dict(original.fields) | named).items()))
        if isinstance(call.func, ast.Attribute) and call.func.attr == "get" and len(positional) == 2:
            table = self._value(call.func.value, scope)
            if isinstance(table, Table):
                return either(table.any_value, positional[1])
        self._value(call.func, scope)
        return UNKNOWN

    def _call(self, function: ast.FunctionDef, given: Scope | None) -> Any:
        """`given` is None if nothing is known of the arguments, not even which take their defaults."""
        self.called.add(function)
        parameters, scope = function.args, dict.fromkeys(bound_names(function), UNKNOWN)
        defaults = [
            *zip(reversed(parameters.args), reversed(parameters.defaults), strict=False),
            *zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True),
        ]
        values = {parameter.arg: self._value(default, {}) for parameter, default in defaults if default}
        if given is not None:
            scope |= {} if "**" in given else values
            scope |= {name: value for name, value in given.items() if name in scope}
        key = function, tuple(sorted(scope.items()))
        if key not in self._results:
            self._results[key], returned = UNKNOWN, list[Any]()
            falls_through = self._run(function.body, scope, returned)
            self._results[key] = UNKNOWN if falls_through else any_of(returned)
        # mypy holds a plain function to its annotation. A kernel's `tl.tensor` may well be None.
        is_tensor = function.returns and ast.unparse(function.returns) in ("torch.Tensor", "TensorDescriptor")
        return PRESENT if is_tensor else self._results[key]

    def _assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        if isinstance(target, ast.Name):
            scope[target.id] = value
        elif isinstance(target, ast.Tuple) and isinstance(value, tuple) and len(value) == len(target.elts):
            for each, item in zip(target.elts, value, strict=True):
                self._assign(each, item, scope)
        else:
            scope |= dict.fromkeys(bound_names(target), UNKNOWN)
            self._value(target, scope)

    def _run(self, block: Sequence[ast.AST], scope: Scope, returned: list[Any]) -> bool:
        """Whether control can reach the end of the block."""
        for statement in block:
            match statement:
                case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=value) if value:
                    self._assign(target, self._value(value, scope), scope)
                case ast.Return(value=value):
                    returned.append(value and self._value(value, scope))
                    return False
                case ast.If(test=test, body=body, orelse=orelse):
                    truth = self._test(test, scope)
                    blocks = (body, orelse) if truth is None else (body if truth else orelse,)
                    ends = [end for each in blocks if self._run(each, end := dict(scope), returned)]
                    if not ends:
                        return False
                    scope |= {name: any_of(end[name] for end in ends) for name in scope}
                case ast.expr() | ast.FunctionDef():
                    self._value(statement, scope)
                case _:  # Each part of a loop, or of any other statement, may run any number of times.
                    changed = dict.fromkeys(bound_names(statement), UNKNOWN)
                    scope |= changed
                    self._run(list(ast.iter_child_nodes(statement)), dict(scope), returned)
                    for rest in ("orelse", "handlers", "finalbody"):
                        self._run(getattr(statement, rest, ()), dict(scope), returned)
        return True


class Findings(NamedTuple):
    settled: dict[ast.expr, bool]  # The conditions that always come out the same way.
    called: set[ast.FunctionDef]  # The functions and methods that can run.


@functools.lru_cache(1)
def evaluate(source: Source, root: str) -> Findings:
    interpreter = _Interpreter(source)
    interpreter.global_value(root)
    settled = {node: True in seen for node, seen in interpreter.outcomes.items() if seen in ({True}, {False})}
    return Findings(settled, interpreter.called)
