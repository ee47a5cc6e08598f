"""Keeping keys and values from one reply to the next, where that cannot change the reply."""

from __future__ import annotations

import inspect
from typing import Any

from fp4kit.integrations.transformers.extras import import_transformers

# With these rotary embeddings, a token's key depends on how long the text was when it was computed.
_LENGTH_DEPENDENT_ROPES = ("dynamic", "longrope")
# These generation settings fill the cache by paths of their own, which need not start where it ends.
_OTHER_PREFILLS = ("cache_implementation", "prefill_chunk_size", "prompt_lookup_num_tokens")


class PrefixCache:
    """The cache that the last `generate` left, and the tokens that it holds.

    Tokens are compared, not messages: a template may rewrite earlier turns, and a reply's text may encode to other
    tokens than those that were generated.
    """

    def __init__(self, model: Any) -> None:
        fills_as_usual = not any(getattr(model.generation_config, name, None) for name in _OTHER_PREFILLS)
        self._is_safe = fills_as_usual and runs_in_parts(model)
        self._argument = cache_argument(model)
        self._cache: Any = None
        self._tokens: list[int] = []

    def take(self, tokens: list[int]) -> dict[str, Any]:
        """The arguments with which `generate` skips the known start of `tokens`. None of it is kept here."""
        cache, held = self._cache, self._tokens
        self._cache, self._tokens = None, []
        shared = reusable_tokens(held, tokens)
        if shared == 0:
            return {}
        if shared < len(held):
            if any(cache.is_sliding):
                return {}  # A window has lost the keys that it would have to go back to.
            cache.crop(shared - len(held))
        return {self._argument: cache}

    def keep(self, output: Any) -> None:
        """Takes what `generate` returns with `return_dict_in_generate`."""
        cache = output.get(self._argument)
        if self._is_safe and _holds_only_keys_and_values(cache):
            self._cache, self._tokens = cache, output.sequences[0, : cache.get_seq_length()].tolist()


def cache_argument(model: Any) -> str:
    """transformers has renamed it."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def reusable_tokens(held: list[int], tokens: list[int]) -> int:
    """The last token always runs, because its logits choose the first of the reply."""
    pairs = list(zip(held, tokens[:-1], strict=False))
    return next((i for i, (old, new) in enumerate(pairs) if old != new), len(pairs))


def runs_in_parts(model: Any) -> bool:
    """Whether running a text in two parts is known to give what running it whole does."""
    usual = import_transformers().GenerationMixin.prepare_inputs_for_generation
    return (
        type(model).prepare_inputs_for_generation is usual
        and _is_causal(model)
        and not any(map(_has_shifting_positions, model.modules()))
        and not has_stray_window(model.config.get_text_config())
    )


def has_stray_window(config: Any) -> bool:
    """transformers' cache follows these settings even in an architecture that lacks them, whose masks do not."""
    window, context = getattr(config, "sliding_window", None), getattr(config, "max_position_embeddings", None)
    if not isinstance(window, int) or (context is not None and window >= context):
        return False
    names = "sliding_window", "layer_types"
    return any(getattr(config, name, None) and not hasattr(type(config), name) for name in names)


def _is_causal(model: Any) -> bool:
    config = model.config.get_text_config()
    # Encoders such as RoFormer can be loaded to generate, and their earlier tokens then see the later ones.
    may_be_an_encoder = hasattr(type(config), "is_decoder")
    parts = config, *model.get_decoder().modules()
    return not may_be_an_encoder and all(getattr(part, "is_causal", True) for part in parts)


def _has_shifting_positions(module: Any) -> bool:
    ropes = str(getattr(module, "rope_type", ""))  # It is one name, or a name for each type of layer.
    # Models with `rope_deltas` keep offsets of positions from one call to the next, outside the cache.
    return any(name in ropes for name in _LENGTH_DEPENDENT_ROPES) or hasattr(module, "rope_deltas")


def _holds_only_keys_and_values(cache: Any) -> bool:
    """Subclasses add recurrent or compressed states, which some models can only advance by one token at a time."""
    caches = import_transformers().cache_utils
    plain = caches.DynamicLayer, caches.DynamicSlidingWindowLayer
    return type(cache) is caches.DynamicCache and all(
        type(layer) in plain and layer.get_seq_length() == cache.get_seq_length() for layer in cache.layers
    )
