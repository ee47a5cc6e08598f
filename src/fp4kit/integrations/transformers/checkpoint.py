"""Matching a folder's tensors to the model that its config describes, before any of them is read."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fp4kit.checkpoint.documents import FileError, Section, printable, read_json, shown_bytes
from fp4kit.checkpoint.kv_cache import KV_CACHE_SCALE
from fp4kit.checkpoint.quantized_files import QuantizedFiles
from fp4kit.checkpoint.schemes import find_family
from fp4kit.checkpoint.schemes.interface import Family
from fp4kit.checkpoint.sources import CONFIG
from fp4kit.checkpoint.stored_experts import StoredWeight
from fp4kit.checkpoint.stored_fp8 import FP8_DTYPES
from fp4kit.checkpoint.tensor_files import OPAQUE, LazyTensor
from fp4kit.checkpoint.weight_files import Weights, find_weights
from fp4kit.formats.checks import FLOAT_DTYPES
from fp4kit.integrations.transformers.dense_weights import DenseWeightFinder
from fp4kit.integrations.transformers.packed_weights import PackedWeightFinder
from fp4kit.integrations.transformers.skeleton import build_skeleton, put
from fp4kit.integrations.transformers.stored_names import StoredNames, module_of
from fp4kit.quantization.layers import summary

_OBSOLETE_BUFFERS = (r"rotary_emb\.inv_freq$", r"position_ids$", r"\.(attn|attention)\.(masked_)?bias$")


@dataclass(frozen=True)
class Checkpoint:
    config: Section
    weights: Weights
    family: Family | None
    skeleton: Any  # This is the dense model, on the meta device.
    # Both have the keys of the dense model's state dict. A tied dense key is present only if the files store it.
    packed: dict[str, StoredWeight]
    dense: dict[str, LazyTensor]
    # These have their stored names. The model has no place for them, as for a draft head or the KV cache's scales.
    unplaced: dict[str, LazyTensor]


def open_checkpoint(folder: Path, dtype: torch.dtype | None = None, attn_implementation: Any = None) -> Checkpoint:
    """Every weight of the model is in the result, with the right dtype and shape, or this raises."""
    config = read_json(folder / CONFIG)
    family, settings = find_family(config) or (None, config)
    weights = find_weights(folder)
    dtype = dtype or _stored_dtype(config, weights)
    skeleton = build_skeleton(config, len(weights.tensors), dtype, attn_implementation)
    files = QuantizedFiles(weights, family, settings) if family else None
    names = StoredNames.find(skeleton, weights, files)

    packed = PackedWeightFinder(files, skeleton, names).find() if files else {}
    _untie(skeleton, packed)
    finder = DenseWeightFinder(weights, files, skeleton, names, dtype)
    dense = finder.find(packed)
    decoded = {
        each.name: each.nbytes for source in dense.values() for each in source.tensors if each.dtype in FP8_DTYPES
    }
    if family is not None and not packed and not decoded:
        raise FileError(settings.path, f"it describes a {family.name} checkpoint, and no layer is stored in FP4 or FP8")

    sources: list[StoredWeight | LazyTensor] = [*packed.values(), *dense.values()]
    used = {tensor.name for source in sources for tensor in source.tensors}
    rest = [name for name in weights.tensors if name not in used]
    _account_for_the_rest(rest, skeleton, weights, names)
    if decoded:
        added = sum(decoded.values()) * (dtype.itemsize - 1)
        notice = f"{len(decoded)} FP8 weights are decoded to {dtype}, which adds {shown_bytes(added)}"
        warnings.warn(f"{weights.listing}: {notice}: {printable(summary(list(decoded)))}", stacklevel=3)
    return Checkpoint(config, weights, family, skeleton, packed, dense, _unplaced(rest, finder))


@contextlib.contextmanager
def without_notes_on_running() -> Iterator[None]:
    """They mislead whoever only converts a checkpoint, whose report says what becomes of such tensors."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(FP8 weights are decoded|has no place for|KV cache is not quantized)")
        yield


def is_obsolete(name: str) -> bool:
    return any(re.search(pattern, name) for pattern in _OBSOLETE_BUFFERS)


def _stored_dtype(config: Section, weights: Weights) -> torch.dtype:
    declared = [each.get(key) for each in (config, config.section("text_config")) for key in ("dtype", "torch_dtype")]
    # Scales are often wider than the model.
    matrices = [each.dtype for name, each in weights.tensors.items() if len(each.shape) > 1 and "scale" not in name]
    candidates = [dtype for name in declared for dtype in FLOAT_DTYPES if str(dtype) == f"torch.{name}"] + matrices
    return next((dtype for dtype in candidates if dtype in FLOAT_DTYPES), torch.float32)


def _untie(skeleton: Any, packed: Container[str]) -> None:
    """Packed weights are never tied, as a head needs another layout than a table. `tie_weights` must know that."""
    ties = skeleton.all_tied_weights_keys
    broken = [target for target, source in ties.items() if target in packed or source in packed]
    for target in broken:
        like = skeleton.get_parameter(target)
        put(skeleton, target, torch.nn.Parameter(torch.empty_like(like), like.requires_grad))
        del ties[target]
    if broken and not ties:
        for config in (skeleton.config, skeleton.config.get_text_config()):
            config.tie_word_embeddings = False


def _account_for_the_rest(rest: Iterable[str], skeleton: Any, weights: Weights, names: StoredNames) -> None:
    within_stacks = tuple(f"{experts.prefix}." for experts in names.experts.values())
    harmless = (*_OBSOLETE_BUFFERS, *(skeleton._keys_to_ignore_on_load_unexpected or ()))
    layers = {
        module_of(stored)
        for name, module in skeleton.named_modules()
        if isinstance(module, (torch.nn.Linear, torch.nn.Embedding))
        for stored in names.sources(f"{name}.weight")
    }
    kv_scales, unused = [], []
    for name in rest:
        if any(re.search(pattern, name) for pattern in harmless):
            continue
        if KV_CACHE_SCALE.search(name):
            kv_scales.append(name)
        elif module_of(name) in layers or name.startswith(within_stacks):
            # It may be a zero point, a smoothing factor or another expert, and ignoring it would change the result.
            problem = f"is no part of the layer that {CONFIG} describes, and applying it is not supported"
            raise weights.tensors[name].error(problem)
        else:
            unused.append(name)
    if kv_scales:
        notice = f"the KV cache is not quantized, so its scales are ignored: {printable(summary(kv_scales))}"
        warnings.warn(f"{weights.listing}: {notice}", stacklevel=4)
    if unused:
        warnings.warn(f"{weights.listing}: the model has no place for {printable(summary(unused))}", stacklevel=4)


def _unplaced(rest: Iterable[str], finder: DenseWeightFinder) -> dict[str, LazyTensor]:
    """FP8 weights come decoded, as whoever copies them cannot describe their scales. No fault here blocks the model."""
    unplaced: dict[str, LazyTensor] = {name: finder.weights.tensors[name] for name in rest}
    for name, stored in list(unplaced.items()):
        if stored.dtype in FP8_DTYPES and name.endswith(".weight"):
            with contextlib.suppress(FileError):
                unplaced[name] = finder.tensor(name)
                for part in unplaced[name].tensors[1:]:
                    unplaced.pop(part.name, None)
    if opaque := [name for name, tensor in unplaced.items() if tensor.dtype == OPAQUE]:
        notice = f"torch has no dtype for {printable(summary(opaque))}, which a saved copy will therefore lack"
        warnings.warn(f"{finder.weights.listing}: {notice}", stacklevel=4)
    return {name: tensor for name, tensor in unplaced.items() if tensor.dtype != OPAQUE}
