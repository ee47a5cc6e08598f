"""Keys and values at fixed addresses, as a CUDA graph needs them. Importing this imports transformers."""

from __future__ import annotations

from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer

from fp4kit.formats.layouts import round_up
from fp4kit.ops.decoding import LayerCache

# Growing costs a copy and a new capture, which together take about as long as ten tokens.
GROWTH = 1024


class _Layer(DynamicLayer):  # type: ignore[misc]
    """To the model's own attention it looks like a dynamic layer, whose tensors are views of the storage.

    A layer with a sliding window keeps every token too, so any prefix can be taken up again. Masks apply the window.
    """

    def __init__(self) -> None:
        super().__init__()
        self.length = self.capacity = 0
        self.storage: list[torch.Tensor] = []

    def get_seq_length(self) -> int:
        return self.length

    def grow(self, capacity: int) -> None:
        self.capacity = capacity
        self.storage = [torch.nn.functional.pad(each, (0, 0, 0, capacity - each.shape[1])) for each in self.storage]

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: object, **__: object) -> tuple[torch.Tensor, ...]:
        if not self.storage:
            self.storage = [each.new_zeros(each.shape[1], self.capacity, each.shape[3]) for each in (keys, values)]
        start, self.length = self.length, self.length + keys.shape[2]
        for stored, new in zip(self.storage, (keys, values), strict=True):
            stored[:, start : self.length] = new[0]
        return tuple(stored[None, :, : self.length] for stored in self.storage)


class StaticCache:
    """A prompt fills it through transformers' `Cache`, and a step through `layer`.

    transformers' own static cache would have attention read all of its capacity in each step.
    """

    def __init__(self, config: Any, device: torch.device) -> None:
        self._windows = [getattr(layer, "sliding_window", None) for layer in DynamicCache(config=config).layers]
        self._layers = [_Layer() for _ in self._windows]
        self._arrivals = torch.zeros(config.num_attention_heads, dtype=torch.int32, device=device)
        self.position = torch.zeros(1, dtype=torch.int64, device=device)  # Where a step stores its token.
        self.capacity = 0

    def reserve(self, tokens: int) -> bool:
        """Makes room for so many tokens, and says whether that has moved the storage."""
        if tokens <= self.capacity:
            return False
        self.capacity = round_up(tokens + GROWTH // 2, GROWTH)
        for layer in self._layers:
            layer.grow(self.capacity)
        return True

    def after(self, tokens: int) -> Any:
        """What the model's forward takes, to go on after the first so many tokens."""
        for layer in self._layers:
            layer.length = tokens
        return Cache(layers=self._layers)

    def layer(self, index: int) -> LayerCache:
        keys, values = self._layers[index].storage
        return LayerCache(keys, values, self.position, self._arrivals, self._windows[index])
