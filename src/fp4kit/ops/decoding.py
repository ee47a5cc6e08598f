"""What runs between the GEMMs when a model decodes one token: attention, residual additions and norms.

As separate torch kernels these take longer than the GEMMs do. Each function here is one kernel on the cuda back end,
and else its definition in torch. Neither waits for the device, so both can be captured. They serve the decoding loop
alone, which vouches for the shapes.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from types import ModuleType

import torch

from fp4kit.ops import dispatch

Rotation = tuple[torch.Tensor, torch.Tensor]
"""Cosines and sines, `[head_size / 2]`, by which element i of a head turns with element i + head_size / 2."""


@functools.cache
def _kernels(device: torch.device) -> ModuleType | None:
    if device.type != "cuda" or dispatch.backend_names(device)["linear"] != "cuda":
        return None
    from fp4kit.backends.cuda import decoding

    return decoding


def add_norm(
    x: torch.Tensor, addend: torch.Tensor | None, weight: torch.Tensor, epsilon: float, weight_offset: int = 0
) -> tuple[torch.Tensor, torch.Tensor]:
    """`x + addend`, and its RMS norm times `weight + weight_offset`, which is computed in float32 and rounded once."""
    kernels = _kernels(x.device)
    if kernels and kernels.serves_width(x.shape[-1]) and kernels.reads((x, addend, weight)):
        results: tuple[torch.Tensor, torch.Tensor] = kernels.add_norm(x, addend, weight, epsilon, weight_offset)
        return results
    total = x if addend is None else x + addend
    normed = torch.nn.functional.rms_norm(total.float(), weight.shape, weight.float() + weight_offset, epsilon)
    return total, normed.to(total.dtype)


@dataclass(frozen=True)
class LayerCache:
    """One layer's keys and values, `[key_heads, capacity, head_size]`. Those from `position` on may be anything."""

    keys: torch.Tensor
    values: torch.Tensor
    position: torch.Tensor  # One int64, below the capacity.
    arrivals: torch.Tensor  # An int32 zero for each query head. The kernel counts in it, and leaves it zero.
    window: int | None = None  # A token sees so many keys at most, with its own.


def _rotated(heads: torch.Tensor, rotation: Rotation | None) -> torch.Tensor:
    if rotation is None:
        return heads
    (cos, sin), (low, high) = rotation, heads.float().chunk(2, -1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), -1).to(heads.dtype)


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cache: LayerCache,
    scale: float,
    rotation: Rotation | None = None,
    sinks: torch.Tensor | None = None,
    softcap: float | None = None,
) -> torch.Tensor:
    """Stores a token's key and value in the cache, and returns what it attends to. All are `[heads, head_size]`."""
    key_heads, capacity, head_size = cache.keys.shape
    window = min(cache.window or capacity, capacity)
    operands = query, key, value, *(rotation or (None, None)), sinks, cache.keys, cache.values
    kernels = _kernels(query.device)
    if kernels and kernels.serves_head_size(head_size) and kernels.reads(operands):
        shape, rotates = tuple(cache.keys.shape), rotation is not None
        problem = kernels.AttentionProblem(query.dtype, len(query), shape, window, rotates, scale, softcap or 0.0)
        result: torch.Tensor = kernels.attention(problem, operands, cache.position, cache.arrivals)
        return result

    cache.keys.index_copy_(1, cache.position, _rotated(key, rotation)[:, None])
    cache.values.index_copy_(1, cache.position, value[:, None])
    age = cache.position - torch.arange(capacity, device=query.device)
    is_hidden = (age < 0) | (age >= window)
    scores = _rotated(query, rotation).float().view(key_heads, -1, head_size) @ cache.keys.float().mT * scale
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    scores = scores.masked_fill(is_hidden, -torch.inf)
    if sinks is not None:
        scores = torch.cat((scores, sinks.float().view(key_heads, -1, 1)), -1)
    values = cache.values.float().masked_fill(is_hidden[:, None], 0)
    return (scores.softmax(-1)[..., :capacity] @ values).view(query.shape).to(query.dtype)
