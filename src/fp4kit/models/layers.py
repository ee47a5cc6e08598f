"""Which of a model's layers can be packed, which belong together, and putting packed ones in their place."""

from __future__ import annotations

import collections
import dis
import functools
import inspect
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NoReturn

import torch

from fp4kit.formats.checks import FLOAT_DTYPES
from fp4kit.formats.spec import Format
from fp4kit.nn.linear import Linear, fuse

# Layers of one parent that read the same input. Engines multiply by them as one matrix, with one tensor scale.
SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)
_FIRST_SIBLING = {name: names[0] for names in SIBLINGS for name in names}
_NAMES_SHOWN = 3


def summary(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def is_plain_linear(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Linear) and type(module).forward is torch.nn.Linear.forward


def is_named_by(name: str, pattern: str) -> bool:
    """`pattern` is one or more whole parts of the dotted name, with shell wildcards."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def sibling_groups(names: Iterable[str]) -> list[list[str]]:
    """Every name once, alone or with its siblings."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name in names:
        parent, _, own = name.rpartition(".")
        groups.setdefault((parent, _FIRST_SIBLING.get(own, own)), []).append(name)
    return list(groups.values())


@functools.cache
def _children_read_directly(parent: type) -> frozenset[str]:
    """Each `child` for which the running code of the class says `.child.weight`, as MultiheadAttention's does."""
    children = set()
    for base in parent.__mro__:
        for name, method in vars(base).items():
            if inspect.isfunction(method) and "init" not in name and "reset" not in name:
                for first, second in itertools.pairwise(dis.get_instructions(inspect.unwrap(method))):
                    if first.opname == second.opname == "LOAD_ATTR" and second.argval == "weight":
                        children.add(first.argval)
    return frozenset(children)


def _obstacle(model: torch.nn.Module, name: str, block: int, is_tied: bool) -> str | None:
    module, (parent, _, own) = model.get_submodule(name), name.rpartition(".")
    if not is_plain_linear(module):
        return f"a {type(module).__name__} is not a plain linear layer"
    weight = module._parameters.get("weight")
    if weight is None:
        return "the weight is computed"
    if is_tied:
        return "the weight is tied to another"
    if weight.dtype not in FLOAT_DTYPES:
        return f"the weight is {weight.dtype}"
    if weight.shape[1] % block:
        return f"K = {weight.shape[1]} is not a multiple of {block}"
    parent_class: type = type(model.get_submodule(parent))
    if own in _children_read_directly(parent_class):
        return "the parent module reads the weight itself"
    return None


def choose_layers(
    model: torch.nn.Module, formats: Collection[Format], skip: Collection[str]
) -> tuple[list[str], dict[str, str]]:
    """The layers to quantize, and why each other that holds a matrix cannot be. `formats` must all fit K."""
    owners = collections.Counter(id(each) for module in model.modules() for each in module.parameters(recurse=False))
    skipped = {
        module
        for name, module in model.named_modules(remove_duplicate=False)
        if any(is_named_by(name, pattern) for pattern in skip)
    }
    chosen, obstacles = [], {}
    for name, module in model.named_modules():
        matrices = [each for each in module.parameters(recurse=False) if each.ndim > 1]
        if module in skipped or isinstance(module, torch.nn.Embedding) or not (matrices or is_plain_linear(module)):
            continue
        is_tied = any(owners[id(each)] > 1 for each in matrices)
        if obstacle := _obstacle(model, name, max(format.block for format in formats), is_tied):
            obstacles[name] = obstacle
        else:
            chosen.append(name)
    return chosen, obstacles


def fuse_siblings(model: torch.nn.Module, layers: Mapping[str, torch.nn.Module]) -> None:
    """`layers` has the full names of one of `sibling_groups`."""
    packed = {name.rpartition(".")[2]: layer for name, layer in layers.items() if isinstance(layer, Linear)}
    parent = model.get_submodule(next(iter(layers)).rpartition(".")[0])
    # A container is never called, so its children could share nothing.
    if len(packed) > 1 and type(parent).forward is not torch.nn.Module.forward:
        fuse(parent, packed)


def _refuse_save_pretrained(*arguments: object, **keywords: object) -> NoReturn:
    raise TypeError(
        "save_pretrained would write FP4 layers in a form that nothing loads; use fp4kit.save(model, folder)"
    )


def guard_saving(model: torch.nn.Module) -> None:
    """transformers would later fill the layers of such a checkpoint with random weights."""
    if hasattr(type(model), "save_pretrained"):
        vars(model)["save_pretrained"] = _refuse_save_pretrained
