"""Matching a folder's tensors to the model that its config describes, before any of them is read."""

from __future__ import annotations

import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fp4kit.formats.checks import FLOAT_DTYPES
from fp4kit.models import names
from fp4kit.models.documents import FileError, Section, read_json
from fp4kit.models.families import find_family
from fp4kit.models.families.interface import SCALES, Family
from fp4kit.models.layers import is_plain_linear, summary
from fp4kit.models.skeleton import build_skeleton
from fp4kit.models.sources import CONFIG
from fp4kit.models.stored_layers import StoredLinear, checked
from fp4kit.models.tensor_files import StoredTensor
from fp4kit.models.weight_files import Weights, find_weights

_DENSE_DTYPES = (*FLOAT_DTYPES, torch.float64)
_KV_CACHE_SCALE = re.compile(
    r"\.((q|k|v|kv|prob|prob_output|[qkv]_proj\.output)_(scale|global_scale|zero_point)|[kv]_proj\.[kv]_bias"
    r"|[qkv]_bmm_quantizer\.\w+)$"
)
_OBSOLETE_BUFFERS = (r"rotary_emb\.inv_freq$", r"position_ids$", r"\.(attn|attention)\.(masked_)?bias$")


@dataclass(frozen=True)
class Checkpoint:
    config: Section
    weights: Weights
    family: Family | None
    skeleton: Any  # The dense model, on the meta device.
    packed: dict[str, StoredLinear]  # By the name of the module that each replaces.
    dense: dict[str, StoredTensor]  # By state dict key. Of tied keys, those that are stored.


def open_checkpoint(folder: Path, dtype: torch.dtype | None = None) -> Checkpoint:
    """Every weight of the model is in the result, with the right dtype and shape, or this raises."""
    config = read_json(folder / CONFIG)
    family, settings = find_family(config) or (None, config)
    weights = find_weights(folder)
    skeleton = build_skeleton(config, len(weights.tensors), dtype or _stored_dtype(config, weights))
    # A packed layer may have no tensor called "weight", which is the name that the tables translate.
    weight_names = dict.fromkeys(f"{_module_of(name)}.weight" for name in weights.tensors)
    stored_as = names.names_in_files(skeleton, [*weight_names, *weights.tensors])
    _refuse_unjoined(skeleton, weights, stored_as)

    packed = {} if family is None else _find_packed(skeleton, weights, stored_as, family, settings)
    dense = _find_dense(skeleton, weights, stored_as, packed)
    if family is not None and not packed:
        raise FileError(settings.path, f"it describes a {family.name} checkpoint, and no layer is stored in FP4")
    checkpoint = Checkpoint(config, weights, family, skeleton, packed, dense)
    _account_for_the_rest(checkpoint, stored_as)
    return checkpoint


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _stored_dtype(config: Section, weights: Weights) -> torch.dtype:
    declared = config.get("dtype") or config.get("torch_dtype")
    matrices = [tensor.dtype for tensor in weights.tensors.values() if len(tensor.shape) > 1]
    candidates = [dtype for dtype in FLOAT_DTYPES if str(dtype) == f"torch.{declared}"] + matrices
    return next((dtype for dtype in candidates if dtype in FLOAT_DTYPES), torch.float32)


def _refuse_unjoined(skeleton: Any, weights: Weights, stored_as: dict[str, str]) -> None:
    matched = set(stored_as.values())
    unmatched = (
        name for name in weights.tensors if name not in matched and f"{_module_of(name)}.weight" not in matched
    )
    if len(stored_as) < len(skeleton.state_dict()) and (name := names.needs_conversion(skeleton, unmatched)):
        problem = "has to be joined with others or split, as separately stored experts do, which is not supported"
        raise weights.tensors[name].error(problem)


def _find_packed(
    skeleton: Any, weights: Weights, stored_as: dict[str, str], family: Family, settings: Section
) -> dict[str, StoredLinear]:
    packed, tied = {}, skeleton.all_tied_weights_keys
    for name, module in skeleton.named_modules():
        key = f"{name}.weight"
        if not is_plain_linear(module) or (key in tied and key not in stored_as):
            continue
        layer = _module_of(stored_as.get(key, key))
        try:
            scheme = family.scheme(settings, (layer, name))
        except FileError as error:
            raise FileError(error.args[0], f"{error.args[1]}, so layer {layer} cannot run") from None
        weight, has_scales = weights.tensors.get(f"{layer}.weight"), f"{layer}.{SCALES}" in weights.tensors
        if scheme is None and has_scales:
            raise weights.tensors[f"{layer}.{SCALES}"].error(f"is of a layer that {settings.path.name} leaves dense")
        # Writers differ in how their exclusions match, so a layer that is plainly dense is taken as dense.
        if scheme is not None and (has_scales or weight is None or weight.dtype not in _DENSE_DTYPES):
            packed[name] = StoredLinear.find(weights, layer, module.weight.shape, family, scheme)
    return packed


def _find_dense(
    skeleton: Any, weights: Weights, stored_as: dict[str, str], packed: dict[str, StoredLinear]
) -> dict[str, StoredTensor]:
    wanted = {
        key: like
        for key, like in skeleton.state_dict(keep_vars=True).items()
        if not (_module_of(key) in packed and key.endswith(".weight"))
    }
    dense = {}
    for key, like in wanted.items():
        if stored := weights.tensors.get(stored_as.get(key, key)):
            dense[key] = checked(
                stored, _DENSE_DTYPES if like.is_floating_point() else (like.dtype,), tuple(like.shape)
            )
    found = {id(wanted[key]) for key in dense}
    for key, like in wanted.items():
        if id(like) not in found:
            weights.require(stored_as.get(key, key))
    return dense


def _account_for_the_rest(checkpoint: Checkpoint, stored_as: dict[str, str]) -> None:
    skeleton, weights = checkpoint.skeleton, checkpoint.weights
    used = {tensor.name for layer in checkpoint.packed.values() for tensor in layer.tensors}
    used |= {tensor.name for tensor in checkpoint.dense.values()}
    harmless = (*_OBSOLETE_BUFFERS, *(skeleton._keys_to_ignore_on_load_unexpected or ()))
    linears = {
        _module_of(stored_as.get(f"{name}.weight", ""))
        for name, module in skeleton.named_modules()
        if isinstance(module, torch.nn.Linear)
    }
    kv_scales, unused = [], []
    for name, tensor in weights.tensors.items():
        if name in used or any(re.search(pattern, name) for pattern in harmless):
            continue
        if _KV_CACHE_SCALE.search(name):
            kv_scales.append(name)
        elif _module_of(name) in linears - {""}:
            # A zero point, a smoothing factor or a rotation: without it the layer would compute something else.
            raise tensor.error(f"is no part of the layer that {checkpoint.config.path.name} describes")
        else:
            unused.append(name)
    if kv_scales:
        notice = f"the KV cache is not quantized, so its scales are ignored: {summary(kv_scales)}"
        warnings.warn(f"{weights.listing}: {notice}", stacklevel=4)
    if unused:
        warnings.warn(f"{weights.listing}: the model has no place for {summary(unused)}", stacklevel=4)
