"""Moving the gate of an MLP into the GEMM of its gate and up rows."""

from __future__ import annotations

from typing import Any

import torch
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.linear import MergedColumnParallelLinear
from vllm.model_executor.models.transformers.fusers.glu import ActAndMulQuant

from fp4kit.backends.gates import Gate, GeGLU, SwiGLU
from fp4kit.backends.torch_private import has_forward_hooks
from fp4kit.formats.layouts import TILE_ROWS
from fp4kit.integrations.vllm.method import Method
from fp4kit.nn.fusion import defined_name
from fp4kit.quantization.siblings import is_known_parent

# Each forward has been read: the result of `gate_up_proj` goes to `act_fn` and nowhere else, and nothing else does.
KNOWN_MLPS = {
    "commandr": "CohereMLP",
    "deepseek_v2": "DeepseekV2MLP",
    "gemma2": "Gemma2MLP",
    "gemma3": "Gemma3MLP",
    "gemma4": "Gemma4MLP",
    "glm4_moe": "Glm4MoeMLP",
    "granite": "GraniteMLP",
    "llama": "LlamaMLP",
    "mistral": "MistralMLP",
    "qwen3": "Qwen3MLP",
    "qwen3_moe": "Qwen3MoeMLP",
}
_KNOWN_FORWARDS = {f"vllm.model_executor.models.{module}.{name}.forward" for module, name in KNOWN_MLPS.items()}


def _is_known(mlp: Any) -> bool:
    """vLLM runs Llama and Qwen2 on transformers' modules, and rewrites the forward of their MLPs to that same form."""
    if not hasattr(mlp, "gate_up_proj"):
        return False
    if is_known_parent(mlp):
        return getattr(mlp.forward, "__globals__", None) is type(mlp).forward.__globals__
    return defined_name(mlp.forward) in _KNOWN_FORWARDS


def _gate_of(activation: Any) -> Gate | None:
    if type(activation) is GeluAndMul:
        return GeGLU(activation.approximate)
    return SwiGLU() if type(activation) is SiluAndMul else None


def _can_gate(layer: Any) -> bool:
    """Each rank holds its share of the gate rows, and then the same share of the up rows."""
    if type(layer) is not MergedColumnParallelLinear or not isinstance(layer.quant_method, Method):
        return False
    gate_rows, up_rows = layer.output_partition_sizes
    return (
        gate_rows == up_rows
        and gate_rows % TILE_ROWS == 0
        and not (layer.gather_output or layer.skip_bias_add)
        # A gated GEMM cannot use the FP8 tensor cores, which are what "fp8" activations are for.
        and layer.quant_method.packed.activations is None
    )


def fuse_gates(model: torch.nn.Module, config: Any) -> None:
    """It must come before the model is compiled. Parameters stay as they are, so weights can still be reloaded."""
    if config.lora_config is not None:  # An adapter adds to gate and up before the gate.
        return
    mlps: list[Any] = list(filter(_is_known, model.modules()))
    for mlp in mlps:
        # The activation itself is shared by all layers, and so is replaced and not changed.
        owner, name = (mlp.act_fn, "act") if type(mlp.act_fn) is ActAndMulQuant else (mlp, "act_fn")
        layer, activation = mlp.gate_up_proj, getattr(owner, name)
        is_watched = any(map(has_forward_hooks, (layer, mlp.act_fn, activation)))
        if (gate := _gate_of(activation)) is not None and _can_gate(layer) and not is_watched:
            layer.quant_method.packed._gate = gate
            setattr(owner, name, torch.nn.Identity())
