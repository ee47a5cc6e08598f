"""Fused projections for the dense model of `bench decode`, so that it runs as few GEMMs as the packed one."""

from __future__ import annotations

from typing import Any

import torch

from fp4kit.nn.linear import Linear


class _Part(torch.nn.Module):
    """One of the siblings, which a Llama calls in order and on one input. The first multiplies for all."""

    def __init__(self, results: list[torch.Tensor], weight: torch.Tensor | None, rows: list[int]) -> None:
        super().__init__()
        self._results, self._weight, self._rows = results, weight, rows

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self._weight is not None:
            self._results[:] = torch.nn.functional.linear(x, self._weight).split(self._rows, -1)
        return self._results.pop(0)


def fuse_like(dense: Any, packed: Any) -> None:
    """Joins the layers of `dense` whose twins in `packed` are siblings. None of them has a bias."""
    for path, twin in packed.named_modules():
        names = [name for name, child in twin.named_children() if isinstance(child, Linear) and child._fusion]
        if names:
            parent = dense.get_submodule(path)
            weights = [parent.get_submodule(name).weight for name in names]
            results: list[torch.Tensor] = []
            for name in names:
                joined = torch.cat(weights) if name == names[0] else None
                setattr(parent, name, _Part(results, joined, [len(weight) for weight in weights]))
