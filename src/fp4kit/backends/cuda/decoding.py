"""The host side of kernels/decoding/: what runs between the GEMMs of a decoding step."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fp4kit.backends.cuda.jit.config import KERNELS, Config, CppType
from fp4kit.backends.cuda.jit.launch import Launch
from fp4kit.backends.cuda.jit.launcher import Launcher, pointer_of
from fp4kit.backends.cuda.jit.params import Pointer
from fp4kit.backends.cuda.operands import FLOAT_TYPES, VECTOR_BYTES
from fp4kit.backends.cuda.plan.chip import WARP_SIZE, Chip, chip_of
from fp4kit.formats.layouts import ceil_div

VECTOR_SIZE = 8  # kernels/decoding/vector.cuh has it too.
_MOST_NORM_WARPS = 16
_MOST_NORM_VECTORS = 8
_ATTENTION_WARPS = 8
_TURN_KEYS = 8
_SPLIT_KEYS = 256  # Merging splits takes about as long as so many keys do.
_CTAS_PER_SM = 2
_PARTIAL_BYTES = 48


@dataclass(frozen=True)
class AddNormConfig(Config):
    path = KERNELS / "decoding/add_norm.cu"
    type: CppType
    warps: int
    vectors: int


class AddNormParams(NamedTuple):
    x: Pointer
    addend: Pointer
    weight: Pointer
    sum: Pointer
    normed: Pointer
    width: int
    epsilon_bits: int
    weight_offset: int


@dataclass(frozen=True)
class AttentionConfig(Config):
    path = KERNELS / "decoding/attention.cu"
    type: CppType
    head_size: int
    key_lanes: int
    rotates: bool
    caps_scores: bool
    warps: int
    turn_keys: int
    split_keys: int
    partial_bytes: int


class AttentionParams(NamedTuple):
    query: Pointer
    key: Pointer
    value: Pointer
    cos: Pointer
    sin: Pointer
    sinks: Pointer
    keys: Pointer
    values: Pointer
    position: Pointer
    out: Pointer
    partials: Pointer
    arrivals: Pointer
    heads: int
    group: int
    capacity: int
    window: int
    splits: int
    scale_bits: int
    softcap_bits: int


_NORM_POINTERS = AddNormParams._fields[: AddNormParams._fields.index("width")]
_ATTENTION_POINTERS = AttentionParams._fields[: AttentionParams._fields.index("heads")]


class AttentionProblem(NamedTuple):
    dtype: torch.dtype
    heads: int
    cache_shape: tuple[int, ...]  # Key heads, capacity and head size.
    window: int
    rotates: bool
    scale: float
    softcap: float


def _bits(number: float) -> int:
    return int.from_bytes(struct.pack("<f", number), "little")


def reads(tensors: Sequence[torch.Tensor | None]) -> bool:
    """Whether the kernels can load these tensors by vectors of one type."""
    present = [each for each in tensors if each is not None]
    return all(
        each.dtype == present[0].dtype and each.is_contiguous() and each.data_ptr() % VECTOR_BYTES == 0
        for each in present
    )


def serves_width(width: int) -> bool:
    return width % VECTOR_SIZE == 0 and width <= _MOST_NORM_VECTORS * _MOST_NORM_WARPS * WARP_SIZE * VECTOR_SIZE


def serves_head_size(size: int) -> bool:
    return size % (2 * VECTOR_SIZE) == 0 and size <= WARP_SIZE * VECTOR_SIZE


def add_norm_launch(dtype: torch.dtype, rows: int, width: int, epsilon: float, weight_offset: int) -> Launch:
    warp_vectors = ceil_div(width, WARP_SIZE * VECTOR_SIZE)
    vectors = ceil_div(warp_vectors, _MOST_NORM_WARPS)
    config = AddNormConfig(FLOAT_TYPES[dtype], ceil_div(warp_vectors, vectors), vectors)
    params = AddNormParams._make((*map(Pointer, _NORM_POINTERS), width, _bits(epsilon), weight_offset))
    return Launch(config, params, rows, config.warps * WARP_SIZE)


def attention_launch(problem: AttentionProblem, chip: Chip) -> Launch:
    heads, (key_heads, capacity, head_size) = problem.heads, problem.cache_shape
    key_lanes = 1 << (head_size // VECTOR_SIZE - 1).bit_length()
    turn_keys = _TURN_KEYS * 2 // problem.dtype.itemsize  # So many loads in flight fill half of the registers.
    kind = FLOAT_TYPES[problem.dtype], head_size, key_lanes, problem.rotates, problem.softcap > 0
    config = AttentionConfig(*kind, _ATTENTION_WARPS, turn_keys, _SPLIT_KEYS, _PARTIAL_BYTES)
    splits = max(1, min(ceil_div(problem.window, _SPLIT_KEYS), _CTAS_PER_SM * chip.sms // heads))
    sizes = heads, heads // key_heads, capacity, problem.window, splits
    pointers = map(Pointer, _ATTENTION_POINTERS)
    params = AttentionParams._make((*pointers, *sizes, _bits(problem.scale), _bits(problem.softcap)))
    return Launch(config, params, heads * splits, config.warps * WARP_SIZE)


@functools.lru_cache(64)
def _add_norm_launcher(device: torch.device, dtype: torch.dtype, rows: int, width: int, *numbers: float) -> Launcher:
    epsilon, weight_offset = numbers
    return Launcher(add_norm_launch(dtype, rows, width, epsilon, int(weight_offset)), _NORM_POINTERS, device)


@functools.lru_cache(64)
def _attention_launcher(device: torch.device, problem: AttentionProblem) -> tuple[Launcher, int]:
    launch = attention_launch(problem, chip_of(device))
    return Launcher(launch, _ATTENTION_POINTERS, device), launch.ctas * WARP_SIZE * _PARTIAL_BYTES


def add_norm(
    x: torch.Tensor, addend: torch.Tensor | None, weight: torch.Tensor, epsilon: float, weight_offset: int
) -> tuple[torch.Tensor, torch.Tensor]:
    width, normed = x.shape[-1], torch.empty_like(x)
    total = x if addend is None else torch.empty_like(x)
    launcher = _add_norm_launcher(x.device, x.dtype, x.numel() // width, width, epsilon, weight_offset)
    launcher(*map(pointer_of, (x, addend, weight, total, normed)))
    return total, normed


def attention(
    problem: AttentionProblem, operands: Sequence[torch.Tensor | None], position: torch.Tensor, arrivals: torch.Tensor
) -> torch.Tensor:
    """`operands` are the first members of `AttentionParams`, up to the position."""
    launcher, scratch_bytes = _attention_launcher(position.device, problem)
    out = position.new_empty((problem.heads, problem.cache_shape[-1]), dtype=problem.dtype)
    partials = position.new_empty(scratch_bytes, dtype=torch.uint8)
    launcher(*map(pointer_of, (*operands, position, out, partials, arrivals)))
    return out
