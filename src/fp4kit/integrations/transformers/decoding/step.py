"""One token through the model's own forward, with few kernels between the GEMMs.

While a step runs, four things stand in for transformers' own: the attention function, the rotary embedding, the RMS
norms and the residual additions. A rotation is put off until attention, and an addition also computes the norm that
follows. What is put off travels as an object that is no tensor, so a forward that used it in another way would fail,
and not compute something else.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from fp4kit.integrations.transformers.decoding.architectures import ARCHITECTURES
from fp4kit.integrations.transformers.extras import import_transformers
from fp4kit.integrations.transformers.prefix_cache import cache_argument
from fp4kit.ops.decoding import LayerCache, Rotation, add_norm, attention

if TYPE_CHECKING:
    from fp4kit.integrations.transformers.decoding.cache import StaticCache

# transformers makes no masks for an attention function that it does not know.
_ATTENTION = "fp4kit_step"


@dataclass(frozen=True)
class _Unrotated:
    heads: torch.Tensor
    rotation: Rotation


@dataclass(frozen=True)
class _Unstored:
    key: torch.Tensor | _Unrotated
    cache: LayerCache
    caps_scores: bool


@dataclass(frozen=True)
class _Unadded:
    add_to: Callable[[torch.Tensor], torch.Tensor]

    def __radd__(self, residual: torch.Tensor) -> torch.Tensor:
        return self.add_to(residual)


def _rotate_later(query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> tuple[Any, Any]:
    half = query.shape[-1] // 2  # Most models give the same angles twice.
    rotation = cos[0, 0, :half], sin[0, 0, :half]
    return _Unrotated(query, rotation), _Unrotated(key, rotation)


def _attend(
    module: torch.nn.Module,
    query: Any,
    unstored: _Unstored,
    value: torch.Tensor,
    attention_mask: None,
    *,
    scaling: float,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **_: object,
) -> tuple[torch.Tensor, None]:
    key: Any = unstored.key
    rotation = None
    if isinstance(query, _Unrotated):
        query, key, rotation = query.heads, key.heads, query.rotation
    query, key, value = (each[0, :, 0].contiguous() for each in (query, key, value))
    softcap = softcap if unstored.caps_scores else None
    return attention(query, key, value, unstored.cache, scaling, rotation, s_aux, softcap)[None, None], None


@contextlib.contextmanager
def _replaced(owner: object, name: str, replacement: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


class Step:
    """Stores a token at the cache's position, advances that, and gives the logits in float32. It never waits."""

    def __init__(self, model: Any, cache: StaticCache) -> None:
        import_transformers().AttentionInterface.register(_ATTENTION, _attend)
        self._model, self._cache = model, cache
        self._architecture = ARCHITECTURES[model.config.model_type]
        self._caps_scores = model.config._attn_implementation != "sdpa"  # That one passes over Gemma 2's cap.
        self._own_norm = type(model.model.norm).forward
        self._normed: tuple[Any, torch.Tensor, torch.Tensor] | None = None  # A norm, its input and its result.

    def __call__(self, token: torch.Tensor) -> torch.Tensor:
        inputs = {"input_ids": token, "position_ids": self._cache.position[None], cache_argument(self._model): self}
        with contextlib.ExitStack() as stack:
            for stand_in in self._stand_ins():
                stack.enter_context(stand_in)
            logits: torch.Tensor = self._model(**inputs, use_cache=True, return_dict=True).logits[:, -1].float()
        self._cache.position.add_(1)
        return logits

    def update(self, key: Any, value: torch.Tensor, layer: int, *_: object, **__: object) -> tuple[Any, torch.Tensor]:
        """The model takes this object for its cache. It is attention that stores the key and the value."""
        return _Unstored(key, self._cache.layer(layer), self._caps_scores), value

    def _stand_ins(self) -> Iterator[contextlib.AbstractContextManager[Any]]:
        model, architecture = self._model, self._architecture
        yield _replaced(model.config, "_attn_implementation", _ATTENTION)
        if architecture.fuses_rotation:
            yield _replaced(inspect.getmodule(type(model)), "apply_rotary_pos_emb", _rotate_later)
        if architecture.norm_offset is not None:
            # On the class, since a forward of its own on a child would keep siblings from sharing a GEMM.
            yield _replaced(type(model.model.norm), "forward", lambda norm, x: self._norm(norm, x))
        if architecture.fuses_residuals:
            layers = list(model.model.layers)
            following = [*(layer.input_layernorm for layer in layers[1:]), model.model.norm]
            for layer, last in zip(layers, following, strict=True):
                for branch, norm in ((layer.self_attn, layer.post_attention_layernorm), (layer.mlp, last)):
                    yield branch.register_forward_hook(functools.partial(self._add_later, norm))

    def _add_later(self, norm: Any, _branch: object, _inputs: object, output: Any) -> Any:
        if isinstance(output, tuple):
            return _Unadded(functools.partial(self._add, norm, output[0])), *output[1:]
        return _Unadded(functools.partial(self._add, norm, output))

    def _add_norm(self, norm: Any, x: torch.Tensor, addend: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        if norm.weight.dtype != x.dtype:  # Models differ in which of the two the result then has.
            total = x if addend is None else x + addend
            return total, self._own_norm(norm, total)
        epsilon = norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps
        return add_norm(x, addend, norm.weight, epsilon, self._architecture.norm_offset or 0)

    def _add(self, norm: Any, addend: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        total, normed = self._add_norm(norm, residual, addend)
        self._normed = norm, total, normed
        return total

    def _norm(self, norm: Any, x: torch.Tensor) -> torch.Tensor:
        ready, self._normed = self._normed, None
        if ready is not None and ready[0] is norm and ready[1] is x:
            return ready[2]
        return self._add_norm(norm, x, None)[1]
