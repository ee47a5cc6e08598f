"""Checking the entries of a task's `data`, and seeing them as `linear`'s operands."""

from __future__ import annotations

import torch

from fp4kit.formats.checks import check_shape
from fp4kit.formats.layouts import ceil_div
from fp4kit.formats.spec import NVFP4
from fp4kit.ops.tensor import FP4Tensor


def check_entries(name: str, data: object, entries: tuple[str, ...]) -> None:
    if not isinstance(data, (tuple, list)):
        raise TypeError(f"{name} is a {type(data).__name__}; expected the tuple ({', '.join(entries)})")
    if len(data) != len(entries):
        raise ValueError(f"{name} has {len(data)} entries; expected ({', '.join(entries)})")


def _check_is_tensor(name: str, tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; expected a torch.Tensor")


def batch_first(name: str, tensor: torch.Tensor) -> torch.Tensor:
    _check_is_tensor(name, tensor)
    if tensor.ndim != 3:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected [rows, columns, L]")
    return tensor.permute(2, 0, 1)


def with_permuted_scales(name: str, codes: torch.Tensor, scales: torch.Tensor) -> FP4Tensor:
    """An `[L, rows, K]` operand of the GEMM tasks. In memory their permuted scales are the "nvidia" layout."""
    codes = batch_first(name, codes)
    batch, rows, columns = codes.shape[0], codes.shape[1], 2 * codes.shape[2] // NVFP4.block
    _check_is_tensor(f"sf{name}_permuted", scales)
    check_shape(f"sf{name}_permuted", scales.shape, (32, 4, ceil_div(rows, 128), 4, ceil_div(columns, 4), batch))
    return FP4Tensor.from_packed(codes, scales.permute(5, 2, 4, 0, 1, 3).flatten(1), "nvfp4", scale_layout="nvidia")
