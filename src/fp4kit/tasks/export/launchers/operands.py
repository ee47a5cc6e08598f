"""Checking a task's tensors. The kernels trust their sizes, so a wrong one must stop here."""

from __future__ import annotations

import torch

from fp4kit.formats.layouts import ceil_div, round_up

Shape = tuple[int, int, int]
Bytes = tuple[torch.Tensor, torch.Tensor]  # An operand's codes and scales.

ALIGNMENT = 32  # The widest load of any kernel takes this many bytes.


def checked(name: str, tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Contiguous and aligned. The task's own tensors are both already, so none of them is copied."""
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)} in memory; expected {shape}")
    if tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def check_multiple(name: str, size: int, multiple: int) -> None:
    if size % multiple:
        raise ValueError(f"{name} is {size}; expected a multiple of {multiple}")


def shuffled_operands(a: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """aiter pads the scales to whole tiles of 256 rows by 8 blocks."""
    (m, k), n = a.shape, len(codes)
    check_multiple("N", n, 16)
    check_multiple("K", k, 64)
    if a.dtype != torch.bfloat16:
        raise TypeError(f"A is {a.dtype}; expected torch.bfloat16")
    return (
        checked("A", a, (m, k)),
        checked("B_shuffle", codes.view(torch.uint8), (n, k // 2)),
        checked("B_scale_sh", scales.view(torch.uint8).flatten(), (round_up(n, 256) * round_up(k // 32, 8),)),
    )


def batch_first(name: str, tensor: torch.Tensor, shape: Shape) -> torch.Tensor:
    """The bytes of a `[rows, columns, L]` operand as they lie in memory, `[L, rows, columns]`."""
    return checked(name, tensor.view(torch.uint8).permute(2, 0, 1), shape)


def result(c: torch.Tensor, shape: Shape) -> torch.Tensor:
    out = c.permute(2, 0, 1)
    if out.shape != shape or out.dtype != torch.float16 or not out.is_contiguous():
        raise ValueError(f"c must be a contiguous float16 array of shape {shape}, seen through permute(1, 2, 0)")
    return out


def gemv_operands(a: torch.Tensor, b: torch.Tensor, sfa: torch.Tensor, sfb: torch.Tensor) -> tuple[Bytes, Bytes]:
    """The codes and scales of the matrices, and of the vectors, each of which is row 0 of a matrix."""
    m, k, batch, padded = len(a), 2 * a.shape[1], a.shape[2], max(len(b), 1)
    check_multiple("K", k, 16)
    return (
        (batch_first("a", a, (batch, m, k // 2)), batch_first("sfa", sfa, (batch, m, k // 16))),
        (batch_first("b", b, (batch, padded, k // 2)), batch_first("sfb", sfb, (batch, padded, k // 16))),
    )


def with_permuted_scales(name: str, operand: Bytes, batch: int, rows: int, k: int) -> Bytes:
    """In memory the permuted scales are tiles of 128 rows by 4 blocks, which is how the tensor cores take them."""
    check_multiple("K", k, 64)
    tiles = operand[1].view(torch.uint8).permute(5, 2, 4, 0, 1, 3)
    return (
        batch_first(name, operand[0], (batch, rows, k // 2)),
        checked(f"sf{name}_permuted", tiles, (batch, ceil_div(rows, 128), k // 64, 32, 4, 4)),
    )
