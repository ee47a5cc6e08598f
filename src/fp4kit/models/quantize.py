"""`quantize_model`."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeVar

import torch

from fp4kit.formats import recipes
from fp4kit.formats.checks import check_choice
from fp4kit.formats.slabs import slab_elements
from fp4kit.formats.spec import FORMATS, NVFP4, Format, format_named
from fp4kit.formats.tensor import FP4Tensor
from fp4kit.models.layers import choose_layers, fuse_siblings, guard_saving, is_named_by, sibling_groups, summary
from fp4kit.models.skeleton import put
from fp4kit.nn.linear import Linear
from fp4kit.nn.packed import zero_weight
from fp4kit.ops.linear_checks import ACTIVATIONS
from fp4kit.ops.quantize import quantize

Model = TypeVar("Model", bound=torch.nn.Module)

DEFAULT_SKIP = ("lm_head",)


def quantize_model(
    model: Model,
    format: str | None = None,
    *,
    recipe: str | None = None,
    activations: str | None = None,
    skip: Iterable[str] = DEFAULT_SKIP,
) -> Model:
    """Replaces the linear layers of `model` by `fp4kit.nn.Linear`, in place, and returns it.

    Layers that cannot be quantized stay dense, and one warning says which and why.

    Args:
        model: any module.
        format: "nvfp4" (the default) or "mxfp4".
        recipe: as in `fp4kit.quantize`, except that NVFP4 defaults to "search".
        activations: how the layers round their input, as in `fp4kit.linear`.
        skip: layers to leave dense. Each entry is one or more whole parts of a dotted name, with shell wildcards.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")
    if isinstance(model, torch.nn.Linear):
        raise TypeError("model is a torch.nn.Linear, which cannot be replaced in place; use nn.Linear.from_dense")
    spec, recipe = choose_recipe(format, recipe)
    if activations is not None:
        check_choice("activations", activations, ACTIVATIONS)
    chosen = layers_to_quantize(model, {spec, FORMATS.get(activations or "", spec)}, skip)

    aliases: dict[int, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        aliases.setdefault(id(module), []).append(name)
    del module  # Each dense weight is freed as soon as it is replaced.
    for group in sibling_groups(chosen):
        dense = {name: model.get_submodule(name) for name in group}
        weights = quantize_siblings([layer.get_parameter("weight") for layer in dense.values()], spec, recipe)
        layers = {}
        for (name, old), weight in zip(dense.items(), weights, strict=True):
            layers[name] = Linear(weight, old._parameters["bias"], activations=activations).train(old.training)
            for alias in aliases[id(old)]:
                put(model, alias, layers[name])
        if all(len(aliases[id(old)]) == 1 for old in dense.values()):
            fuse_siblings(model, layers)
    if chosen:
        guard_saving(model)
    return model


def choose_recipe(format: str | None, recipe: str | None) -> tuple[Format, str]:
    spec = NVFP4 if format is None else format_named(format)
    if recipe is None:
        # A weight is quantized once and used for long, so the slower recipe pays.
        recipe = "search" if spec == NVFP4 else spec.recipes[0]
    check_choice("recipe", recipe, spec.recipes)
    return spec, recipe


def layers_to_quantize(model: torch.nn.Module, formats: Collection[Format], skip: Iterable[str]) -> list[str]:
    """Warns of the layers that have to stay dense, and of entries in `skip` that name nothing."""
    patterns = [skip] if isinstance(skip, str) else list(skip) if isinstance(skip, Iterable) else [skip]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"skip is {skip!r}; expected names of layers")
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    for pattern in patterns:
        if pattern not in DEFAULT_SKIP and not any(is_named_by(name, pattern) for name in names):
            warnings.warn(f"skip has {pattern!r}, which names no layer", stacklevel=3)
    chosen, obstacles = choose_layers(model, formats, patterns)
    if obstacles:
        warnings.warn(_report(obstacles), stacklevel=3)
    return chosen


def _report(obstacles: Mapping[str, str]) -> str:
    by_reason: dict[str, list[str]] = {}
    for name, reason in obstacles.items():
        by_reason.setdefault(reason, []).append(name or "the model itself")
    return "some layers stay dense: " + "; ".join(f"{summary(names)} ({why})" for why, names in by_reason.items())


def row_slabs(weight: torch.Tensor) -> list[slice]:
    step = max(1, slab_elements(weight.device) // max(1, weight.shape[1]))
    return [slice(start, start + step) for start in range(0, weight.shape[0], step)]


@torch.no_grad()
def quantize_siblings(weights: Sequence[torch.Tensor], format: Format, recipe: str) -> list[FP4Tensor]:
    """For NVFP4 they get one tensor scale: the one that they would get as a single matrix."""
    if any(weight.is_meta for weight in weights):
        return [zero_weight(weight.shape, format.name, weight.device) for weight in weights]
    if format != NVFP4 or len(weights) == 1 or not all(weight.numel() for weight in weights):
        return [quantize(weight, format.name, recipe=recipe) for weight in weights]
    maxima = [recipes.finite_row_maximum(weight[rows]).amax() for weight in weights for rows in row_slabs(weight)]
    scale = recipes.nvfp4_tensor_scale(torch.stack([each.to(weights[0].device) for each in maxima]).amax())
    return [quantize(weight, format.name, recipe=recipe, tensor_scale=scale.to(weight.device)) for weight in weights]
