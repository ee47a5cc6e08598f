"""A kernel launch, described without a GPU."""

from __future__ import annotations

from dataclasses import dataclass

from fp4kit.backends.cuda.compiler import Source

WARP_SIZE = 32
CHUNK_SIZE = 32
STEP_SIZE = 128
TILE_ROWS = 16
PANEL_ROWS = 64
TOKEN_GROUP = 8

POINTER = None
"""Stands for a field that each call supplies."""

Fields = tuple[int | None, ...]


@dataclass(frozen=True)
class Box:
    """A `[matrices, rows, columns]` array, and the swizzled lines that the copy engine takes from it at once."""

    element_bytes: int
    shape: tuple[int, int, int]
    strides: tuple[int, int]  # Elements between matrices and between rows.
    lines: int


@dataclass(frozen=True)
class Launch:
    """`fields` is the kernel's `Params` struct, in which every member takes 64 bits."""

    source: Source
    fields: Fields
    blocks: int
    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    overlaps: bool = True  # The kernel calls `await_previous_kernel`, so it may start early.
    shares_sms: bool = False  # With a GEMM, whose blocks would otherwise avoid this kernel's SMs and crowd the rest.
    registers: int = 0  # Warps that trade registers wait for ever unless the kernel was allotted this many.
    box: Box | None = None  # For a second argument, a tensor map.
