"""The host side of kernels/tma_gemm.py: the problems that it serves, its tilings, and its descriptors."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from fp4kit.backends.interface import LinearProblem, Packed
from fp4kit.backends.operands import ALIGNMENT
from fp4kit.backends.triton.launch import Descriptor, Extent
from fp4kit.backends.triton.plans import Plan
from fp4kit.backends.triton.targets import Target
from fp4kit.formats.layouts import NVIDIA_SCALES, PLAIN, ceil_div
from fp4kit.formats.spec import NVFP4, Format

TILE_ROWS = NVIDIA_SCALES.tile_rows
_TILE_SCALES = 4  # A tile of the 128x4 layout has this many scales of each row.
_TILE_LINES = (2, 256)  # Its bytes, as lines that are no longer than the side of a box may be.
_STRIDE_LIMIT = 1 << 40
_SMALL_ARRAY_BYTES = 128 * 1024
_OLDEST_CAPABILITY = 90
_BARRIER_BYTES = 2048
_FEWEST_STAGES = 3  # With fewer, loads would hardly overlap the multiply.


@dataclass(frozen=True)
class TmaLoop:
    """All that the loop over K is compiled with."""

    plan: Plan
    k_tiles: int
    block: int
    signed_scales: bool  # A scale may be negative.
    warp_specialized: bool


def loop_of(plan: Plan, k: int, format: Format, target: Target) -> TmaLoop:
    return TmaLoop(plan, plan.k_tiles(k), format.block, format == NVFP4, plan.native and target.has_tensor_memory)


def plain_extent(batch: int, rows: int, width: int, batch_stride: int, row_stride: int) -> Extent:
    """Of codes, or of plain scales. TMA wants a batch stride even for one matrix."""
    return Extent((batch, rows, width), (batch_stride if batch > 1 else row_stride * rows, row_stride, 1))


def nvidia_extent(batch: int, rows: int, width: int, batch_stride: int) -> Extent:
    """Of scales in the 128x4 layout."""
    down, across, tile = ceil_div(rows, TILE_ROWS), width // _TILE_SCALES, TILE_ROWS * _TILE_SCALES
    strides = (batch_stride if batch > 1 else down * across * tile, across * tile, tile, _TILE_LINES[1], 1)
    return Extent((batch, down, across, *_TILE_LINES), strides)


def extents(operand: Packed, batch: int, rows: int, k: int) -> tuple[Extent, Extent]:
    """Of an operand's codes and its scales."""
    codes, blocks = plain_extent(batch, rows, k // 2, *operand.code_strides[:2]), k // operand.format.block
    if operand.scale_layout.is_plain:
        return codes, plain_extent(batch, rows, blocks, *operand.scale_strides[:2])
    return codes, nvidia_extent(batch, rows, blocks, operand.scale_strides[0])


def descriptors(codes: str, scales: str, operand: Packed, tile_k: int) -> tuple[Descriptor, Descriptor]:
    """For the codes and the scales that a call gives under these names."""
    blocks = tile_k // operand.format.block
    box = (1, TILE_ROWS, blocks) if operand.scale_layout.is_plain else (1, 1, blocks // _TILE_SCALES, *_TILE_LINES)
    # Triton tells the formats apart by the type of their scales.
    dtype = torch.float8_e4m3fn if operand.format == NVFP4 else torch.uint8
    return Descriptor(codes, torch.uint8, box=(1, TILE_ROWS, tile_k // 2)), Descriptor(scales, dtype, box=box)


def x_of(problem: LinearProblem) -> Packed:
    """x as the kernel gets it. Floats are quantized first, with their scales in the layout of tcgen05.cp."""
    if isinstance(problem.x, Packed):
        return problem.x
    format, m, k = problem.weight.format, problem.m, problem.k
    (scale_bytes,) = NVIDIA_SCALES.stored_shape(m, k // format.block, format)
    return Packed(format, PLAIN, NVIDIA_SCALES, (m * k // 2, k // 2, 1), (scale_bytes, 0, 1), None, aligned=True)


def operand_extents(problem: LinearProblem) -> tuple[Extent, ...]:
    """In the order of the kernel's descriptors."""
    of_weight = extents(problem.weight, problem.batch, problem.stored_rows, problem.k)
    return extents(x_of(problem), problem.batch, problem.m, problem.k) + of_weight * (2 if problem.separate_up else 1)


def may_fault(problem: LinearProblem) -> bool:
    """NVIDIA's driver can encode a faulty descriptor on Blackwell, for a small array that has gaps or overlaps."""
    for extent in operand_extents(problem):
        spanned = 1 + sum((size - 1) * stride for size, stride in zip(extent.shape, extent.strides, strict=True))
        if spanned < _SMALL_ARRAY_BYTES and spanned != math.prod(extent.shape):
            return True
    return False


def _has_addressable_layout(operand: Packed, k: int) -> bool:
    if not (operand.aligned and operand.code_layout.is_plain and operand.scale_layout in (PLAIN, NVIDIA_SCALES)):
        return False
    if operand.code_strides[-1] != 1 or operand.scale_strides[-1] != 1:
        return False
    # The layout's padding along K may hold NaN, which the zero codes beside it would not cancel.
    return operand.scale_layout.is_plain or k // operand.format.block % _TILE_SCALES == 0


def _serves(problem: LinearProblem, target: Target) -> bool:
    weight, gate = problem.weight, problem.gate
    if target.is_amd or target.capability < _OLDEST_CAPABILITY or problem.activation_format != weight.format:
        return False
    shares_a_tensor = gate is not None and gate._has_halves and not problem.separate_up
    if shares_a_tensor and weight.scale_layout == NVIDIA_SCALES and problem.columns % TILE_ROWS:
        return False  # The up rows start inside a tile of scales.
    if not all(_has_addressable_layout(operand, problem.k) for operand in (x_of(problem), weight)):
        return False
    strides = [stride for extent in operand_extents(problem) for stride in extent.strides[:-1]]
    return all(0 < stride < _STRIDE_LIMIT and stride % ALIGNMENT == 0 for stride in strides)


def _tile_k(problem: LinearProblem, target: Target) -> int:
    if x_of(problem).scale_layout.is_plain or problem.weight.scale_layout.is_plain:
        return ALIGNMENT * problem.weight.format.block  # No box is narrower than 16 bytes.
    # Where mma.sync takes the operands from registers, a longer tile would spill.
    return 128 if target.native_formats and not target.has_tensor_memory else 256


def tilings(problem: LinearProblem, target: Target) -> tuple[Plan, ...]:
    """There are none if the kernel cannot serve."""
    if not _serves(problem, target):
        return ()
    native, tile_k = bool(target.native_formats), _tile_k(problem, target)
    tile_n = 2 * TILE_ROWS if problem.gate and problem.gate._has_halves else TILE_ROWS
    stage_bytes = 2 * TILE_ROWS * (tile_k // 2 + tile_k // problem.weight.format.block)
    decoded_bytes = 0 if native else 2 * TILE_ROWS * tile_k * torch.bfloat16.itemsize
    stages = max(1, (target.shared_bytes - _BARRIER_BYTES - decoded_bytes) // stage_bytes)
    if native and stages < _FEWEST_STAGES:
        return ()
    return (Plan(native, TILE_ROWS, tile_n, tile_k, warps=8, stages=stages, tma=True),)
