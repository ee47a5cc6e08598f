"""`FP4Config`, and the quantizer that carries it out.

This module imports transformers, so it is itself imported on first use.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from fp4kit.checkpoint.tensor_files import read_header
from fp4kit.formats.checks import check_choice
from fp4kit.formats.spec import FORMATS
from fp4kit.integrations.transformers.placement import DISK, attach_hook, detach_hook
from fp4kit.integrations.transformers.quantizer import METHOD, PackedModelQuantizer
from fp4kit.integrations.transformers.skeleton import put
from fp4kit.ops.linear.checks import ACTIVATIONS
from fp4kit.ops.tensor import FP4Tensor
from fp4kit.quantization.layers import aliases_in, weights_of
from fp4kit.quantization.model import (
    DEFAULT_SKIP,
    choose_recipe,
    default_format,
    install_siblings,
    layers_to_quantize,
    packed_layer,
    skip_patterns,
)
from fp4kit.quantization.siblings import sibling_groups
from fp4kit.quantization.stacks import stacks_in
from fp4kit.quantization.weights import quantize_weights


@register_quantization_config(METHOD)
class FP4Config(QuantizationConfigMixin):
    """A `quantization_config` with which `from_pretrained` quantizes a dense checkpoint while it loads.

    The arguments and the result are those of `fp4kit.quantize_model`.
    """

    def __init__(
        self,
        format: str | None = None,
        *,
        recipe: str | None = None,
        activations: str | None = None,
        skip: Iterable[str] = DEFAULT_SKIP,
    ) -> None:
        if format is not None:
            choose_recipe(format, recipe)
        elif recipe is not None:
            check_choice("recipe", recipe, [each for spec in FORMATS.values() for each in spec.recipes])
        if activations is not None:
            check_choice("activations", activations, ACTIVATIONS)
        self.quant_method = METHOD
        self.format, self.recipe, self.activations, self.skip = format, recipe, activations, skip_patterns(skip)

    def __eq__(self, other: object) -> bool:
        """The base class compares only the method."""
        return isinstance(other, FP4Config) and vars(self) == vars(other)

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, Any], *arguments: Any, **options: Any) -> Any:
        settings = {key: value for key, value in config_dict.items() if key != "quant_method"}
        return super().from_dict(settings, *arguments, **options)


FP4Config.__module__ = "fp4kit"


@register_quantizer(METHOD)
class LoadingQuantizer(PackedModelQuantizer):
    """Quantizes each weight as `from_pretrained` reads it, or with the last of its siblings.

    transformers then initialises and dispatches the model, by code that expects dense layers. So those stay until the
    end, with empty weights.
    """

    def __init__(self, quantization_config: FP4Config, pre_quantized: bool = False) -> None:
        if pre_quantized:
            raise ValueError(f"config.json has the quant_method {METHOD!r}, in which no checkpoint is stored")
        super().__init__()
        self.quantization_config, self.pre_quantized = quantization_config, False
        # All of these are by the keys of the dense model's state dict.
        self._placeholders: dict[str, torch.nn.Parameter] = {}
        self._quantized_with: dict[str, list[str]] = {}
        self._waiting: dict[str, torch.Tensor] = {}
        self._packed: dict[str, FP4Tensor] = {}
        self._missing: set[str] = set()

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        if isinstance(device_map, dict) and DISK in device_map.values():
            remedy = "run `fp4kit quantize`, and give the device_map to fp4kit.load"
            raise ValueError(f"offloading to the disk while quantizing is not supported; {remedy}")

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            remedy = "run `fp4kit quantize`, and give a device_mesh to fp4kit.load"
            raise ValueError(f"sharding while quantizing is not supported; {remedy}")
        _refuse_quantized(checkpoint_files or ())
        config = self.quantization_config
        self._format, self._recipe = choose_recipe(config.format or default_format(model), config.recipe)
        # transformers ties only after loading, and a tied weight must stay dense.
        for target, source in model.all_tied_weights_keys.items():
            put(model, target, model.get_parameter_or_buffer(source))
        chosen = layers_to_quantize(model, self._format, config.activations, config.skip)
        self._weights = {name: weights_of(model.get_submodule(name)) for name in chosen}
        self._stacks = stacks_in(model)
        for group in sibling_groups(model, chosen):
            keys = self._keys(group)
            self._quantized_with |= {key: [key] if group[0] in self._stacks else keys for key in keys}
        self._placeholders = {key: model.get_parameter(key) for key in self._quantized_with}
        self._formats = dict.fromkeys(self._placeholders, self._format)

    def _keys(self, names: Iterable[str]) -> list[str]:
        return [f"{name}.{own}" for name in names for own in self._weights[name]]

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self._placeholders

    def get_quantize_ops(self) -> LoadingQuantizer:
        return self

    def convert(self, tensors: Mapping[str, Any], missing_keys: set[str], **_: Any) -> dict[str, Any]:
        """The last step of a weight's conversion. It gets several tensors if the files store them joined."""
        self._missing = missing_keys  # transformers keeps this set up to date.
        results = dict(tensors)
        for key in tensors.keys() & self._placeholders.keys():
            dense = tensors[key][0] if isinstance(tensors[key], list) else tensors[key]
            if dense.shape != (shape := self._placeholders[key].shape):
                raise ValueError(f"{key} has shape {tuple(dense.shape)}; expected {tuple(shape)}, or its name in skip")
            self._waiting[key], results[key] = dense, dense.new_empty(0)
            if all(each in self._waiting for each in self._quantized_with[key]):
                self._quantize(self._quantized_with[key])
        return results

    def _quantize(self, keys: list[str]) -> None:
        stack = self._stacks.get(keys[0].rpartition(".")[0])
        dense = [self._waiting.pop(key) for key in keys]
        self._packed.update(zip(keys, quantize_weights(dense, stack, self._format, self._recipe), strict=True))

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        # A layer that the files lack is new, as a classifier's head is, and stays dense so that it can be trained.
        loaded = [name for name in self._weights if not self._missing.issuperset(self._keys([name]))]
        aliases = aliases_in(model)
        for group in sibling_groups(model, loaded):
            for name in group:
                detach_hook(model.get_submodule(name))
            # These lack a sibling, or were split off a tensor whose first part stays dense.
            if late := [key for key in self._keys(group) if key not in self._packed]:
                self._waiting = {key: model.get_parameter(key) for key in late} | self._waiting
                self._quantize(late)
            install_siblings(model, {name: self._packed_layer(model, name) for name in group}, aliases)
            for name in group:
                attach_hook(model, name)
        self._placeholders, self._formats = {}, {}
        if not loaded:
            self.remove_quantization_config(model)

    def _packed_layer(self, model: Any, name: str) -> torch.nn.Module:
        dense, weights = model.get_submodule(name), {}
        for own in self._weights[name]:
            dense.register_parameter(own, self._placeholders[f"{name}.{own}"])  # Its shape describes a stack.
            weights[own] = self._packed.pop(f"{name}.{own}")
        return packed_layer(dense, weights, {}, self.quantization_config.activations)


def _refuse_quantized(files: Iterable[str]) -> None:
    """transformers passes over a `quant_method` that it does not know, and would take codes for values."""
    for path in (Path(file) for file in files if str(file).endswith(".safetensors")):
        for tensor in read_header(path).values():
            if tensor.dtype.itemsize == 1 and len(tensor.shape) > 1 and tensor.name.endswith(("weight", "_proj")):
                raise tensor.error(f"has dtype {tensor.dtype}, so it is quantized already; open it with fp4kit.load")
