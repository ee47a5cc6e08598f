"""Siblings: the layers of one parent that read the same input, such as q, k and v."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from fp4kit.nn.fusion import fuse
from fp4kit.nn.linear import Linear
from fp4kit.nn.packed import PackedModule
from fp4kit.quantization.llama4 import route_to_packed_experts

QKV = ("q_proj", "k_proj", "v_proj")
# vLLM multiplies by each group as one matrix, with one tensor scale. These names mean the same in any parent.
SIBLINGS = (
    QKV,
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("fc1", "fc3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
# These are fused only under a parent of this class, as other architectures use the names for separate layers.
SIBLINGS_UNDER = {
    "BailingHybridDeltaAttention": (*QKV, "b_proj"),
    "BeamAttention": (*QKV, "gate_proj"),
    "BertSelfAttention": ("query", "key", "value"),
    "DeepseekV4Attention": ("q_a_proj", "kv_proj"),
    "DeepseekV4Compressor": ("kv_proj", "gate_proj"),
    "DeepseekV4Indexer": ("kv_proj", "gate_proj"),
    "Glm5NextTextLinearAttention": (*QKV, "b_proj", "forget_gate.f_a_proj", "g_a_proj"),
    "InklingAttention": (*QKV, "r_proj"),
    "KimiLinearDeltaAttention": (*QKV, "b_proj", "forget_gate.f_a_proj"),
    "MiniMaxM3VLAttention": (*QKV, "indexer.q_proj", "indexer.k_proj"),
    "MuseSparkTextAttention": (*QKV, "gate_proj"),
    "OlmoHybridGatedDeltaNet": (*QKV, "g_proj"),
    "Qwen4ExpTextPLELayer": ("key_proj", "value_proj"),
    "Qwen4MoeTextPLELayer": ("key_proj", "value_proj"),
    "RobertaSelfAttention": ("query", "key", "value"),
    "XLMRobertaSelfAttention": ("query", "key", "value"),
}
_FIRST_SIBLING = {name: names[0] for names in SIBLINGS for name in names}

# The parents in transformers whose forward has been read, and keeps to what `fuse` asks. The tests run each of them.
KNOWN_PARENTS = {
    "cohere": ("CohereAttention", "CohereMLP"),
    "deepseek_v3": ("DeepseekV3Attention", "DeepseekV3MLP"),
    "gemma": ("GemmaAttention", "GemmaMLP"),
    "gemma2": ("Gemma2Attention", "Gemma2MLP"),
    "gemma3": ("Gemma3Attention", "Gemma3MLP"),
    "glm4_moe": ("Glm4MoeAttention", "Glm4MoeMLP"),
    "gpt_oss": ("GptOssAttention",),
    "granite": ("GraniteAttention", "GraniteMLP"),
    "llama": ("LlamaAttention", "LlamaMLP"),
    "mistral": ("MistralAttention", "MistralMLP"),
    "mixtral": ("MixtralAttention",),
    "olmo2": ("Olmo2Attention", "Olmo2MLP"),
    "qwen2": ("Qwen2Attention", "Qwen2MLP"),
    "qwen2_moe": ("Qwen2MoeAttention", "Qwen2MoeMLP"),
    "qwen3": ("Qwen3Attention", "Qwen3MLP"),
    "qwen3_moe": ("Qwen3MoeAttention", "Qwen3MoeMLP"),
    "smollm3": ("SmolLM3Attention", "SmolLM3MLP"),
}
_KNOWN_FORWARDS = {
    f"transformers.models.{model}.modeling_{model}.{parent}.forward"
    for model, parents in KNOWN_PARENTS.items()
    for parent in parents
}


def sibling_groups(model: torch.nn.Module, names: Iterable[str]) -> list[list[str]]:
    """Every name once, alone or with its siblings."""
    special = {
        f"{parent}.{path}".lstrip("."): (parent, paths[0])
        for parent, module in model.named_modules()
        for paths in [SIBLINGS_UNDER.get(type(module).__name__, ())]
        for path in paths
    }
    groups: dict[tuple[str, str], list[str]] = {}
    for name in names:
        parent, _, own = name.rpartition(".")
        groups.setdefault(special.get(name, (parent, _FIRST_SIBLING.get(own, own))), []).append(name)
    return list(groups.values())


def is_known_parent(parent: torch.nn.Module) -> bool:
    """A patch that wraps a known forward takes over its name, so each wrapper must be transformers' own."""
    forward: Any = type(parent).forward
    if f"{forward.__module__}.{getattr(forward, '__qualname__', '')}" not in _KNOWN_FORWARDS:
        return False
    innermost = inspect.unwrap(forward, stop=lambda wrapper: not _is_of_transformers(wrapper))
    return _is_of_transformers(innermost)


def _is_of_transformers(function: object) -> bool:
    """Its `kernels` package wraps the forward of attention, to choose a rotary embedding."""
    module: str = getattr(function, "__globals__", {}).get("__name__", "")
    return module.startswith(("transformers.", "kernels."))


def finalize_siblings(model: torch.nn.Module, layers: Mapping[str, torch.nn.Module]) -> None:
    """`layers` has the full names of one of `sibling_groups`. Each is in the model under its name, or in a wrapper."""
    packed = [layer for layer in layers.values() if isinstance(layer, PackedModule)]
    parent = model.get_submodule(next(iter(layers)).rpartition(".")[0])
    route_to_packed_experts(parent)
    if len(packed) > 1 and is_known_parent(parent):
        linears = {path: each for path, each in parent.named_modules() if isinstance(each, Linear) and each in packed}
        fuse(parent, linears)
    else:
        for layer in packed:
            layer._finalize()
