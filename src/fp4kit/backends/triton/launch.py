"""Kernel launches, described without a GPU."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Pointer:
    """An argument that each call supplies, under this name."""

    name: str
    dtype: torch.dtype
    aligned: bool = False  # The address is a multiple of 16 bytes.


@dataclass(frozen=True)
class Descriptor(Pointer):
    """An argument that reaches the kernel as a TMA descriptor, from which each load takes one box."""

    box: tuple[int, ...] = ()


@dataclass(frozen=True)
class Extent:
    """The array that a descriptor covers. No binary depends on it."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Buffer:
    """Memory that each call allocates: scratch, or a result."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def pointer(self) -> Pointer:
        return Pointer(self.name, self.dtype, aligned=True)


@dataclass(frozen=True)
class Kernel:
    """All that one binary depends on. Its parameters are the pointers, then a count of rows, then the constants."""

    function: Any
    pointers: tuple[Pointer | None, ...]
    constants: tuple[tuple[str, Hashable], ...]
    warps: int = 4
    stages: int = 1  # The loop's software pipeline has this many stages.
    mfma_size: int = 0  # On AMD this sets the MFMA's rows, and 0 leaves it to the compiler.

    @property
    def name(self) -> str:
        return str(self.function.__name__)


def constants(**values: Hashable) -> tuple[tuple[str, Hashable], ...]:
    return tuple((name.upper(), value) for name, value in values.items())


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    workgroups: int
    rows: int
    extents: tuple[Extent, ...] = ()  # One for each descriptor. Those are the kernel's first parameters.


@dataclass(frozen=True)
class Program:
    launches: tuple[Launch, ...] = ()
    buffers: tuple[Buffer, ...] = ()

    def __add__(self, later: Program) -> Program:
        return Program(self.launches + later.launches, self.buffers + later.buffers)
