"""A transformers model without its weights, built from a config that nobody has vouched for."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fp4kit.checkpoint.documents import FileError, Section, read_json
from fp4kit.checkpoint.schemes import SETTINGS_KEYS
from fp4kit.checkpoint.sources import GENERATION_CONFIG
from fp4kit.integrations.transformers.extras import import_transformers

# These would have transformers fetch and run code: a model's own, or an attention kernel from the Hub.
_NAMES_CODE = re.compile(r"auto_map|_?(attn|experts)_implementation\w*")
# Python objects are made for each of these things, even on the meta device.
_COUNTS_LAYERS = re.compile(r"(n|num|encoder|decoder)_(hidden_)?layers?")
_COUNTS_OBJECTS = re.compile(r"(n|num)_\w*(layers?|experts|labels)")
_MAX_OBJECTS = 1 << 16
_MAX_DEPTH = 64
_FLOAT32_MAX = torch.finfo(torch.float32).max
_GATE_SETTINGS = ("swiglu_alpha", "swiglu_limit")  # Not every release of transformers looks at them.
_SAME_ARCHITECTURE = {"kimi_k2": "deepseek_v3"}  # transformers makes this substitution only within Kimi-K2.5.


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and bool(0 < value <= _FLOAT32_MAX)


def _vetted(config: Section, tensor_count: int, depth: int = 0) -> dict[str, Any]:
    if depth > _MAX_DEPTH:
        raise FileError(config.path, f"its objects are nested more than {_MAX_DEPTH} deep")
    values = {}
    for key, value in config.values.items():
        if _NAMES_CODE.fullmatch(key) or key in SETTINGS_KEYS:
            continue
        if isinstance(value, int) and _COUNTS_LAYERS.fullmatch(key) and not 0 <= value <= tensor_count:
            raise config.error(key, f"a number of layers that the checkpoint's {tensor_count} tensors could fill")
        if isinstance(value, int) and _COUNTS_OBJECTS.fullmatch(key) and value > _MAX_OBJECTS:
            raise config.error(key, f"at most {_MAX_OBJECTS}")
        if key in _GATE_SETTINGS and config.get("model_type") == "gpt_oss" and not _is_positive(value):
            raise config.error(key, "a positive number")
        # Nemotron-3-Ultra writes "no limit" as 1e308, and torch refuses to clamp a float32 to that.
        if key == "time_step_limit" and isinstance(value, list):
            value = [torch.inf if isinstance(each, float) and each > _FLOAT32_MAX else each for each in value]
        values[key] = _vetted(config.section(key), tensor_count, depth + 1) if isinstance(value, dict) else value
    return values


def _model_class(config: Section, config_class: type) -> Any:
    transformers = import_transformers()
    for name in config.strings("architectures"):
        found = getattr(transformers, name, None) if name.isidentifier() else None
        if getattr(found, "config_class", None) is config_class and issubclass(found, torch.nn.Module):  # type: ignore[arg-type]
            return found
    # The name may be that of the publisher's own code. Its ending still says whether the model takes images.
    mappings = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING]
    if any(name.endswith("ForConditionalGeneration") for name in config.strings("architectures")):
        mappings.reverse()
    for mapping in mappings:
        if config_class in mapping:
            return mapping[config_class]
    raise config.unsupported("architectures", f"the models of transformers {transformers.__version__}")


def on_meta(model_class: Any, config: Any, dtype: torch.dtype, **options: Any) -> Any:
    from transformers.initialization import meta_device_safe_creation_ops

    with torch.device("meta"), meta_device_safe_creation_ops():
        return model_class._from_config(config, dtype=dtype, **options)


def build_skeleton(config: Section, tensor_count: int, dtype: torch.dtype, attn_implementation: Any = None) -> Any:
    transformers = import_transformers()
    model_type = config.get("model_type")
    if isinstance(model_type, str) and model_type not in transformers.CONFIG_MAPPING:
        model_type = _SAME_ARCHITECTURE.get(model_type)
        config = replace(config, values=config.values | {"model_type": model_type}) if model_type else config
    if not isinstance(model_type, str):
        known = f"those that transformers {transformers.__version__} knows, and never runs a checkpoint's own code"
        raise config.unsupported("model_type", known)
    config_class = transformers.CONFIG_MAPPING[model_type]
    model_class, values = _model_class(config, config_class), _vetted(config, tensor_count)
    try:
        values = config_class._decode_special_floats(values)  # JSON has no Inf, so transformers writes an object.
        return on_meta(model_class, config_class.from_dict(values), dtype, attn_implementation=attn_implementation)
    except Exception as error:  # A bad value fails wherever it is first used, with any kind of error.
        if isinstance(error, KeyError) and (key := next((key for key in values if (values[key],) == error.args), None)):
            raise config.error(key, "a name that transformers knows") from error
        if attn_implementation is not None:
            build_skeleton(config, tensor_count, dtype)  # This raises if the fault is the config's.
            raise ValueError(f"attn_implementation is {attn_implementation!r}: {error}") from error
        raise _cannot_build(config, error) from error


def _cannot_build(config: Section, error: Exception) -> FileError:
    reason = str(error).partition("\nException raised from")[0]
    return FileError(config.path, f"transformers cannot build this model: {type(error).__name__}: {reason}")


def require_language_model(model: Any, folder: Path) -> None:
    """Refuses any but a model that predicts the next token of a text, and has that return named outputs."""
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise FileError(folder, f"it holds a {type(model).__name__}; expected a causal language model")
    for module in model.modules():
        if hasattr(getattr(module, "config", None), "return_dict"):
            module.config.return_dict = True  # transformers' own models fail on the tuples that a config can ask for.


def read_generation_config(model: Any, config: Section) -> None:
    """As in transformers, a checkpoint without a file for these settings may have them in its config."""
    if not model.can_generate():
        return
    path, generation_config = config.path.with_name(GENERATION_CONFIG), import_transformers().GenerationConfig
    settings = read_json(path) if path.is_file() else config
    try:
        if settings is config:
            model.generation_config = generation_config.from_model_config(model.config.to_dict() | config.values)
        else:
            model.generation_config = generation_config.from_dict(settings.values)
    except ValueError as error:
        raise FileError(settings.path, str(error)) from error
    except (AttributeError, TypeError) as error:
        key = next((key for key in settings if _has_wrong_type(key, settings.get(key))), None)
        if key is None:
            raise FileError(settings.path, str(error)) from error
        raise settings.error(key, f"another type ({error})") from error


def _has_wrong_type(key: str, value: Any) -> bool:
    """Tries one generation setting by itself, because transformers' error does not say which is wrong."""
    try:
        import_transformers().GenerationConfig.from_dict({key: value})
    except (AttributeError, TypeError, ValueError) as error:
        return not isinstance(error, ValueError)
    return False


def computed_buffers(model: torch.nn.Module) -> list[str]:
    """Lists the buffers that no checkpoint holds, such as the rotary frequencies."""
    stored = model.state_dict().keys()
    return [name for name, _ in model.named_buffers(remove_duplicate=False) if name not in stored]


def put(model: torch.nn.Module, name: str, value: torch.Tensor | torch.nn.Module) -> None:
    parent, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(parent), attribute, value)


def compute_buffers(model: Any, config: Section, device: torch.device) -> None:
    """Has the model initialise itself while its parameters are on the meta device, where that costs nothing."""
    names = computed_buffers(model)
    for name in names:
        like = model.get_buffer(name)
        put(model, name, torch.full_like(like, torch.nan if like.is_floating_point() else 0, device="cpu"))
    try:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            model.initialize_weights()
    except Exception as error:  # Some settings are first used here.
        raise _cannot_build(config, error) from error
    for name in names:
        buffer = model.get_buffer(name)
        if buffer.is_meta or buffer.isnan().any():
            raise FileError(config.path, f"transformers did not compute the buffer {name} from it")
        put(model, name, buffer.to(device))
