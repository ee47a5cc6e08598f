"""`save`."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from fp4kit.formats.spec import FORMATS, NVFP4
from fp4kit.models.documents import write_json
from fp4kit.models.extras import import_transformers
from fp4kit.models.families import compressed_tensors
from fp4kit.models.families.interface import Scheme
from fp4kit.models.names import names_to_write
from fp4kit.models.skeleton import on_meta
from fp4kit.models.sources import CONFIG, GENERATION_CONFIG, local_folder
from fp4kit.models.staging import staged
from fp4kit.models.tokenizer_files import copy_tokenizer
from fp4kit.models.weight_files import write_weights
from fp4kit.nn.linear import Linear
from fp4kit.nn.packed import zero_weight


def save(model: Any, folder: str | os.PathLike[str], *, tokenizer: Any = None, overwrite: bool = False) -> None:
    """Writes a transformers model with FP4 layers as a compressed-tensors checkpoint, whole or not at all.

    Args:
        model: from `fp4kit.load` or `fp4kit.quantize_model`.
        folder: a new or empty folder, unless `overwrite` is set.
        tokenizer: by default that of the checkpoint which the model came from, if it is on this machine.
        overwrite: replaces the checkpoint in `folder`. Other files there stay.
    """
    if not isinstance(model, import_transformers().PreTrainedModel):
        raise TypeError(f"model is a {type(model).__name__}; expected a transformers model, or use its state_dict")
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"tokenizer is a {type(tokenizer).__name__}; expected a transformers tokenizer")
    if not any(isinstance(module, Linear) for module in model.modules()):
        raise ValueError("model has no FP4 layer; expected one from fp4kit.quantize_model or fp4kit.load")
    skeleton = on_meta(type(model), copy.deepcopy(model.config), model.dtype)
    contents, names = _contents(model, skeleton), names_to_write(skeleton)

    with staged(Path(folder).expanduser(), overwrite) as stage:
        write_json(stage / CONFIG, _config(model, names))
        if model.can_generate():
            settings = model.generation_config.to_diff_dict()
            write_json(stage / GENERATION_CONFIG, {key: settings[key] for key in settings if key != "compile_config"})
        if tokenizer is not None:
            tokenizer.save_pretrained(stage)
        elif source := local_folder(model.name_or_path):
            copy_tokenizer(source, stage)
        write_weights(stage, dict(_tensors(contents, names, as_placeholders=True)), _tensors(contents, names))


def _contents(model: torch.nn.Module, skeleton: torch.nn.Module) -> dict[str, torch.Tensor | Linear]:
    """What stands for each key of the dense model, with tied tensors once. Anything else could not be loaded again."""
    held: dict[str, torch.Tensor | Linear] = dict(model.named_parameters(remove_duplicate=False))
    held |= {f"{name}.weight": module for name, module in model.named_modules() if isinstance(module, Linear)}
    wanted = skeleton.state_dict(keep_vars=True)
    if extra := next((key for key in held if key not in wanted), None):
        raise ValueError(f"model has {extra}, which its config does not describe; expected no adapter and no sharding")
    held |= dict(model.named_buffers(remove_duplicate=False))
    contents, seen = {}, set()
    for key, like in wanted.items():
        if key not in held:
            raise ValueError(f"model lacks {key}, which its config describes")
        value = held[key]
        shape = (value.out_features, value.in_features) if isinstance(value, Linear) else tuple(value.shape)
        if shape != tuple(like.shape):
            raise ValueError(f"{key} has shape {shape}; expected {tuple(like.shape)}, as the model's config says")
        if (value._device if isinstance(value, Linear) else value.device).type == "meta":
            raise ValueError(f"{key} is on the meta device; expected a model with its weights")
        if (id(like), id(value)) not in seen:
            seen.add((id(like), id(value)))
            contents[key] = value
    return contents


def _tensors(
    contents: dict[str, torch.Tensor | Linear], names: dict[str, str], *, as_placeholders: bool = False
) -> Iterator[tuple[str, torch.Tensor]]:
    """One layer at a time, as a prepared weight is copied to make it plain."""
    for key, value in contents.items():
        if not isinstance(value, Linear):
            yield names[key], value
            continue
        scale = value.input_scale
        if as_placeholders:
            weight = zero_weight((value.out_features, value.in_features), value._format, "meta")
            scale = None if scale is None else scale.to("meta")
        else:
            weight = value.weight
        yield from compressed_tensors.tensors_for(names[key].removesuffix(".weight"), weight, scale).items()


def _scheme(layer: Linear) -> Scheme:
    format = FORMATS[layer._format]
    # The format has no way to say that NVFP4 activations find their own tensor scale.
    return Scheme(format, layer.input_scale is not None if format == NVFP4 else layer._is_w4a4)


def _config(model: Any, names: dict[str, str]) -> dict[str, Any]:
    schemes: dict[str, Scheme | None] = {}
    for name, module in model.named_modules():
        if isinstance(module, (Linear, torch.nn.Linear)):
            # Some engines match the config against the names in the files, and transformers against its own.
            for alias in (names[f"{name}.weight"].removesuffix(".weight"), name):
                schemes[alias] = _scheme(module) if isinstance(module, Linear) else None
    config: dict[str, Any] = json.loads(model.config.to_json_string())
    return config | {
        "architectures": [type(model).__name__],
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantization_config": compressed_tensors.settings_for(schemes),
    }
