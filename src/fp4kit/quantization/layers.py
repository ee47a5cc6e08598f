"""Which of a model's layers can be packed."""

from __future__ import annotations

import collections
import dis
import functools
import inspect
import re
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from types import CodeType
from typing import Any

import torch

from fp4kit.formats.checks import FLOAT_DTYPES
from fp4kit.formats.spec import Format
from fp4kit.nn.packed import PackedModule
from fp4kit.quantization.stacks import Stack, gate_of, routers_in, stack_of
from fp4kit.quantization.wrappers import adapter_obstacle, adapters_in, saving_obstacle, unwrapped

_NAMES_SHOWN = 3
_INITIALISES = re.compile(r"(^|_)(re)?(init|initiali[sz]\w+|reset)(_|$)")


def summary(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def is_plain_linear(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Linear) and type(module).forward is torch.nn.Linear.forward


def weights_of(layer: torch.nn.Module) -> list[str]:
    """The parameters of a dense layer or a stack that packing replaces."""
    return list(stack.projections) if (stack := stack_of(layer)) else ["weight"]


def aliases_in(model: torch.nn.Module) -> dict[str, list[str]]:
    """All the names of each module, by the first of them."""
    aliases: dict[int, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        aliases.setdefault(id(module), []).append(name)
    return {names[0]: names for names in aliases.values()}


def is_named_by(name: str, pattern: str) -> bool:
    """`pattern` is one or more whole parts of the dotted name, with shell wildcards."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _weights_read_by(code: CodeType) -> Iterator[str]:
    """Yields ".a.b" for each `self.a.b.weight` in the code, and "*.a.b" if the chain starts at anything else.

    It reads bytecode because a class that was typed at a prompt, or shipped compiled, has no source.
    """
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _weights_read_by(constant)
    if "weight" not in code.co_names:
        return  # Disassembling every method of a model would take longer than quantizing it on a GPU.
    chain = "*"
    for instruction in dis.get_instructions(code):
        value = instruction.argval
        if instruction.opname == "LOAD_ATTR":
            if value == "weight" and "." in chain:
                yield chain
            chain += f".{value}"
        elif instruction.opname != "EXTENDED_ARG":
            # From Python 3.13 one instruction may load two variables.
            chain = "" if value == "self" or (isinstance(value, tuple) and value[-1:] == ("self",)) else "*"


def _getter(member: Any) -> Any:
    if isinstance(member, functools.cached_property):
        return member.func
    return member.fget if isinstance(member, property) else member


@functools.cache
def _weights_read_in(owner: type) -> frozenset[str]:
    """Collects such chains from the methods and properties that run after a module has been initialised."""
    members = (item for base in owner.__mro__ for item in vars(base).items())
    methods = filter(inspect.isroutine, (_getter(each) for name, each in members if not _INITIALISES.search(name)))
    functions = filter(inspect.isfunction, map(inspect.unwrap, methods))
    return frozenset(chain for function in functions for chain in _weights_read_by(function.__code__))


def _reading_obstacle(model: torch.nn.Module, name: str) -> str | None:
    """A packed layer has no dense weight for another module to read, as MultiheadAttention and RWKV's model do."""
    parts = name.split(".")
    for depth in reversed(range(len(parts))):
        owner: type = type(model.get_submodule(".".join(parts[:depth])))
        path = "".join(f".{part}" for part in parts[depth:])
        if any(fnmatchcase(path, chain) for chain in _weights_read_in(owner)):
            reader = "the parent module" if depth == len(parts) - 1 else f"the enclosing {owner.__name__}"
            return f"{reader} reads the weight itself"
    return None


def _weight_obstacle(weight: torch.Tensor, k: int, block: int) -> str | None:
    if weight.dtype not in FLOAT_DTYPES:
        return f"the weight is {weight.dtype}"
    return f"K = {k} is not a multiple of {block}" if k % block else None


def _stack_obstacle(name: str, module: torch.nn.Module, stack: Stack, block: int, skip: Collection[str]) -> str | None:
    if gate_of(module) is None:
        return f"a {type(module).__name__} computes something other than SwiGLU, GeGLU or squared ReLU"
    for projection in stack.projections:
        if any(is_named_by(f"{name}.{projection}", pattern) for pattern in skip):
            return f"skip names their {projection}, and experts are packed whole or not at all"
        if obstacle := _weight_obstacle(module.get_parameter(projection), stack.shape(projection)[2], block):
            return obstacle
    return None


def _obstacle(model: torch.nn.Module, name: str, block: int, skip: Collection[str]) -> str | None:
    module = model.get_submodule(name)
    if obstacle := adapter_obstacle(model, name) or saving_obstacle(model, name):
        return obstacle
    if name and (stack := stack_of(module)):
        return _stack_obstacle(name, module, stack, block, skip)
    if not is_plain_linear(module):
        return f"a {type(module).__name__} is not a plain linear layer"
    weight = module._parameters.get("weight")
    if weight is None:
        return "the weight is computed"
    return _reading_obstacle(model, unwrapped(model, name)) or _weight_obstacle(weight, weight.shape[1], block)


def choose_layers(
    model: torch.nn.Module, formats: Collection[Format], skip: Collection[str]
) -> tuple[list[str], dict[str, str]]:
    """Returns the layers and stacks to quantize, and why each other matrix stays dense. K must fit all `formats`."""
    owners = collections.Counter(id(each) for module in model.modules() for each in module.parameters(recurse=False))
    skipped = {
        module
        for name, module in model.named_modules(remove_duplicate=False)
        if any(is_named_by(name, pattern) for pattern in skip)
    }
    skipped |= {module for _, module in routers_in(model)} | set(adapters_in(model))
    chosen, obstacles = [], {}
    for name, module in model.named_modules():
        matrices = [each for each in module.parameters(recurse=False) if each.ndim > 1]
        if module in skipped or isinstance(module, (torch.nn.Embedding, PackedModule)):
            continue
        if not matrices and not is_plain_linear(module):
            continue
        if any(owners[id(each)] > 1 for each in matrices):
            obstacles[name] = "the weight is tied to another"
        elif obstacle := _obstacle(model, name, max(format.block for format in formats), skip):
            obstacles[name] = obstacle
        else:
            chosen.append(name)
    return chosen, obstacles
