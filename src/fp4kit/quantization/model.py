"""`quantize_model`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from fp4kit.formats.checks import check_choice
from fp4kit.formats.spec import FORMATS, MXFP4, NVFP4, Format, format_named
from fp4kit.nn.linear import Linear
from fp4kit.nn.packed import PackedModule
from fp4kit.ops.linear.checks import ACTIVATIONS
from fp4kit.ops.tensor import FP4Tensor
from fp4kit.quantization.calibration.in_memory import calibrate_model
from fp4kit.quantization.calibration.results import CalibratedWeight
from fp4kit.quantization.layers import aliases_in, choose_layers, is_named_by, summary, weights_of
from fp4kit.quantization.siblings import finalize_siblings, sibling_groups
from fp4kit.quantization.stacks import is_gpt_oss, packed_experts, stack_of, stacks_in
from fp4kit.quantization.weights import quantize_weights
from fp4kit.quantization.wrappers import refuse_offloaded, replace_layer, unwrapped

Model = TypeVar("Model", bound=torch.nn.Module)

DEFAULT_SKIP = ("lm_head",)


def quantize_model(
    model: Model,
    format: str | None = None,
    *,
    recipe: str | None = None,
    activations: str | None = None,
    skip: Iterable[str] = DEFAULT_SKIP,
    calibration: Iterable[Any] | None = None,
) -> Model:
    """Replaces the linear layers and experts of `model` by those of `fp4kit.nn`, in place, and returns it.

    Layers that cannot be quantized stay dense, and one warning says which and why. PEFT's adapters stay dense too.

    Args:
        model: any module.
        format: "nvfp4" or "mxfp4". The default is NVFP4, and for gpt-oss MXFP4, in which only its experts are packed.
        recipe: as in `fp4kit.quantize`, except that NVFP4 defaults to "search".
        activations: how the layers quantize their input, as in `fp4kit.linear`.
        skip: layers to leave dense. Each entry is one or more whole parts of a dotted name, with shell wildcards.
        calibration: inputs for the model, each a tensor, a tuple of arguments or a mapping of keyword arguments. The
            weights are then chosen to keep its outputs on them, and "nvfp4" activations get static input scales.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")
    if isinstance(model, torch.nn.Linear):
        raise TypeError("model is a torch.nn.Linear, which cannot be replaced in place; use nn.Linear.from_dense")
    spec, recipe = choose_recipe(default_format(model) if format is None else format, recipe)
    if activations is not None:
        check_choice("activations", activations, ACTIVATIONS)
    refuse_offloaded(model, "quantize while loading, with fp4kit.FP4Config, or run `fp4kit quantize`")
    chosen = {unwrapped(model, name): name for name in layers_to_quantize(model, spec, activations, skip)}

    groups = [[chosen[name] for name in group] for group in sibling_groups(model, chosen)]
    calibrated = None if calibration is None else calibrate_model(model, groups, spec, recipe, calibration)

    aliases = aliases_in(model)
    for group in groups:
        dense = {name: model.get_submodule(name) for name in group}
        if calibrated is None:
            layers = _replacements(dense, spec, recipe, activations)
        else:
            layers = {name: _calibrated_layer(name, each, calibrated, activations) for name, each in dense.items()}
        install_siblings(model, layers, aliases)
        del dense  # Each dense weight is freed as soon as it is replaced.
    return model


def _calibrated_layer(
    name: str, dense: torch.nn.Module, calibrated: dict[str, CalibratedWeight], activations: str | None
) -> PackedModule:
    results = {own: calibrated.pop(f"{name}.{own}").to(dense.get_parameter(own).device) for own in weights_of(dense)}
    scales = {own: each.input_scale for own, each in results.items() if each.input_scale is not None}
    weights = {own: each.weight for own, each in results.items()}
    return packed_layer(dense, weights, scales if activations == NVFP4.name else {}, activations)


def _replacements(
    siblings: Mapping[str, torch.nn.Module], format: Format, recipe: str, activations: str | None
) -> dict[str, torch.nn.Module]:
    dense = [layer.get_parameter(own) for layer in siblings.values() for own in weights_of(layer)]
    packed = iter(quantize_weights(dense, stack_of(next(iter(siblings.values()))), format, recipe))
    return {
        name: packed_layer(layer, {own: next(packed) for own in weights_of(layer)}, {}, activations)
        for name, layer in siblings.items()
    }


def packed_layer(
    dense: torch.nn.Module,
    weights: Mapping[str, FP4Tensor],
    input_scales: Mapping[str, torch.Tensor],
    activations: str | None,
) -> PackedModule:
    """What stands in for `dense`, with its biases. The mappings are by `weights_of(dense)`."""
    if stack_of(dense):
        return packed_experts(dense, weights, input_scales, activations)
    layer = Linear._filled(weights["weight"], dense._parameters["bias"], activations, input_scales.get("weight"))
    return layer.train(dense.training)


def install_siblings(
    model: torch.nn.Module, layers: Mapping[str, torch.nn.Module], aliases: Mapping[str, Sequence[str]]
) -> None:
    """Puts one of `sibling_groups` in the place of the dense layers, under all their names, and finalizes it."""
    for name, layer in layers.items():
        for alias in aliases[name]:
            replace_layer(model, alias, layer)
    if all(len(aliases[name]) == 1 and name == unwrapped(model, name) for name in layers):
        finalize_siblings(model, layers)
    else:  # A layer that several parents share, or that an adapter wraps, is not its parent's to fuse.
        for name, layer in layers.items():
            finalize_siblings(model, {name: layer})


def default_format(model: torch.nn.Module) -> str:
    return MXFP4.name if is_gpt_oss(model) else NVFP4.name


def choose_recipe(format: str, recipe: str | None) -> tuple[Format, str]:
    spec = format_named(format)
    if recipe is None:
        # A weight is quantized once and used for long, so the slower recipe pays.
        recipe = "search" if spec == NVFP4 else spec.recipes[0]
    check_choice("recipe", recipe, spec.recipes)
    return spec, recipe


def skip_patterns(skip: Iterable[str]) -> list[str]:
    patterns = [skip] if isinstance(skip, str) else list(skip) if isinstance(skip, Iterable) else [skip]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"skip is {skip!r}; expected names of layers")
    return patterns


def layers_to_quantize(
    model: torch.nn.Module, format: Format, activations: str | None, skip: Iterable[str]
) -> list[str]:
    """Warns of the layers that have to stay dense, and of entries in `skip` that name nothing."""
    patterns = skip_patterns(skip)
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    names += [f"{name}.{own}" for name, stack in stacks_in(model).items() for own in stack.projections]
    for pattern in patterns:
        if pattern not in DEFAULT_SKIP and not any(is_named_by(name, pattern) for name in names):
            warnings.warn(f"skip has {pattern!r}, which names no layer", stacklevel=3)
    chosen, obstacles = choose_layers(model, {format, FORMATS.get(activations or "", format)}, patterns)
    if format == MXFP4 and is_gpt_oss(model):
        # Its own layout, which other engines read, can hold nothing else.
        chosen = [name for name in chosen if stack_of(model.get_submodule(name))]
    if obstacles:
        warnings.warn(_report(obstacles), stacklevel=3)
    return chosen


def _report(obstacles: Mapping[str, str]) -> str:
    by_reason: dict[str, list[str]] = {}
    for name, reason in obstacles.items():
        by_reason.setdefault(reason, []).append(name or "the model itself")
    return "some layers stay dense: " + "; ".join(f"{summary(names)} ({why})" for why, names in by_reason.items())
