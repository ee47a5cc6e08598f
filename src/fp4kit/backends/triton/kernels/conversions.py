"""The kernels that round and decode whole arrays."""

import triton
import triton.language as tl

from fp4kit.backends.triton.kernels.floats import (
    INFINITY_BITS,
    MXFP4_BLOCK,
    decode,
    decode_scales,
    float_of,
    magnitude_bits,
)
from fp4kit.backends.triton.kernels.recipes import nvfp4_tensor_scale, round_to_fp8, round_to_mxfp4, round_to_nvfp4
from fp4kit.backends.triton.kernels.tiles import load_packed, load_row_values, load_tile, locate_tile, store_tile


@triton.jit
def quantize(
    x: tl.tensor,
    tensor_scale: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    X: tl.constexpr,
    TENSOR_SCALE: tl.constexpr,
    RESULT: tl.constexpr,
    RECIPE: tl.constexpr,
    IN_HARDWARE: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A workgroup loads `ROWS` by `DEPTH` floats, rounds them in registers, and stores their codes and scales."""
    place, step = locate_tile(tl.program_id(0), rows, X.width, ROWS, DEPTH)
    tile = load_tile(x, X, place, step * DEPTH, ROWS, DEPTH, True, X.width % DEPTH != 0)
    if RESULT.block == MXFP4_BLOCK:
        code_tile, scale_tile = round_to_mxfp4(tile, RECIPE, IN_HARDWARE)
    else:
        code_tile, scale_tile = round_to_nvfp4(tile, load_row_values(tensor_scale, TENSOR_SCALE, place, ROWS))
    store_tile(codes, tl.constexpr(RESULT.values), place, step * code_tile.shape[1], code_tile, True)
    store_tile(scales, tl.constexpr(RESULT.scales), place, step * scale_tile.shape[1], scale_tile, True)


@triton.jit
def dequantize(
    codes: tl.tensor,
    scales: tl.tensor,
    tensor_scale: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    SOURCE: tl.constexpr,
    TENSOR_SCALE: tl.constexpr,
    OUT: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A workgroup loads the bytes of `ROWS` by `DEPTH` elements, decodes them in float32, and stores them."""
    place, step = locate_tile(tl.program_id(0), rows, OUT.width, ROWS, DEPTH)
    code_tile, scale_tile = load_packed(codes, scales, SOURCE, place, step, ROWS, DEPTH, True, OUT.width % DEPTH != 0)
    factors = decode_scales(scale_tile, SOURCE.block)
    if TENSOR_SCALE is None:
        values = decode(code_tile, factors)
    elif SOURCE.block == MXFP4_BLOCK:
        # E8M0 spans all of float32, so its product with the tensor scale could leave the range on its own.
        values = decode(code_tile, factors) * load_row_values(tensor_scale, TENSOR_SCALE, place, ROWS)
    else:
        values = decode(code_tile, factors * load_row_values(tensor_scale, TENSOR_SCALE, place, ROWS))
    store_tile(out, OUT, place, step * DEPTH, values, True)


@triton.jit
def _largest_bits(
    x: tl.tensor, X: tl.constexpr, place: tl.tuple, DEPTH: tl.constexpr, ONLY_FINITE: tl.constexpr
) -> tl.tensor:
    largest = tl.zeros((1, DEPTH), tl.int32)
    for step in range((X.width + DEPTH - 1) // DEPTH):
        bits = magnitude_bits(load_tile(x, X, place, step * DEPTH, 1, DEPTH, False, X.width % DEPTH != 0))
        if ONLY_FINITE:
            bits = tl.where(bits < INFINITY_BITS, bits, 0)
        largest = tl.maximum(largest, bits)
    return tl.max(largest)


@triton.jit
def row_maxima(
    x: tl.tensor, out: tl.tensor, rows: tl.tensor, X: tl.constexpr, AS_SCALE: tl.constexpr, DEPTH: tl.constexpr
) -> None:
    """A workgroup walks one row, `DEPTH` floats at a time, and stores one float.

    That is the row's largest finite magnitude, or with `AS_SCALE` the NVFP4 tensor scale that follows from it.
    """
    place, _ = locate_tile(tl.program_id(0), rows, 1, 1, 1)
    largest = float_of(_largest_bits(x, X, place, DEPTH, True))
    if AS_SCALE:
        largest = nvfp4_tensor_scale(largest)
    tl.store(out + tl.program_id(0), largest)


@triton.jit
def rows_to_fp8(
    x: tl.tensor, out: tl.tensor, rows: tl.tensor, X: tl.constexpr, OUT: tl.constexpr, DEPTH: tl.constexpr
) -> None:
    """A workgroup walks one row twice, `DEPTH` floats at a time: to find its scale, then to store it rounded."""
    place, _ = locate_tile(tl.program_id(0), rows, 1, 1, 1)
    largest = _largest_bits(x, X, place, DEPTH, False)
    for step in range((X.width + DEPTH - 1) // DEPTH):
        tile = load_tile(x, X, place, step * DEPTH, 1, DEPTH, False, X.width % DEPTH != 0)
        store_tile(out, OUT, place, step * DEPTH, round_to_fp8(tile, largest), False)
