"""Which models the loop can run, and what it may fuse in each."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fp4kit.integrations.transformers.parallel_layers import is_sharded
from fp4kit.integrations.transformers.prefix_cache import has_stray_window, runs_in_parts
from fp4kit.nn.packed import has_packed_layers


@dataclass(frozen=True)
class Architecture:
    # `model.norm` and all modules of its class are RMS norms, which add this to their weight. None leaves them alone.
    norm_offset: int | None = 0
    # `apply_rotary_pos_emb` turns the two halves of a whole head, and its results go straight to attention.
    fuses_rotation: bool = True
    # The results of attention and of the MLP go straight to the residual addition, and each sum to a norm.
    fuses_residuals: bool = True


# By `model_type`. Each forward has been read: its masks are causal, with or without a window, and it keeps no state
# outside the cache. The tests run them all.
ARCHITECTURES = {
    "cohere": Architecture(None, fuses_rotation=False, fuses_residuals=False),
    "gemma": Architecture(norm_offset=1),
    "gemma2": Architecture(norm_offset=1, fuses_residuals=False),
    "gemma3_text": Architecture(norm_offset=1, fuses_residuals=False),
    "glm4_moe": Architecture(fuses_rotation=False),
    "gpt_oss": Architecture(),
    "granite": Architecture(fuses_residuals=False),
    "llama": Architecture(),
    "mistral": Architecture(),
    "mixtral": Architecture(),
    "olmo2": Architecture(fuses_rotation=False, fuses_residuals=False),
    "qwen2": Architecture(),
    "qwen2_moe": Architecture(),
    "qwen3": Architecture(),
    "qwen3_moe": Architecture(),
    "smollm3": Architecture(),
}
_LAYER_TYPES = {"full_attention", "sliding_attention"}
_OTHER_LOOPS = ("prefill_chunk_size", "prompt_lookup_num_tokens")


def refusal(model: Any) -> str | None:
    """Why the model has to stay with transformers' own loop."""
    config, settings = model.config, model.generation_config
    if config.model_type not in ARCHITECTURES or not type(model).__module__.startswith("transformers."):
        return f"the step of a {config.model_type} model cannot be captured"
    asked = [name for name in _OTHER_LOOPS if getattr(settings, name, None)]
    experts = (module for name, module in model.named_modules() if name.endswith(".experts"))
    layer_types = set(getattr(config, "layer_types", None) or ())
    reasons = {
        "the model is shared among processes": is_sharded(model),
        "the generation config turns the cache off": settings.use_cache is False,
        f"the generation config sets {' and '.join(asked)}": asked,
        "its config sets a sliding window that the architecture follows only in part": has_stray_window(config),
        "its attention is not causal, or its rotary positions depend on the text's length": not runs_in_parts(model),
        "its attention is chunked": getattr(config, "attention_chunk_size", None) or layer_types - _LAYER_TYPES,
        "its experts are not packed": not all(map(has_packed_layers, experts)),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)
