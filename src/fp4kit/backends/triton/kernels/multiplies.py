"""The ways to add the product of two tiles to a tile of float32 sums.

Each takes `left[rows, K]` and `right[columns, K]`. With `SWAP` the sums are kept transposed, which puts the weight on
the side of the matrix instruction that needs many rows.
"""

import triton
import triton.language as tl

from fp4kit.backends.triton.kernels.floats import MXFP4_BLOCK, bits_of, decode_in_bfloat16, decode_scales, float_of

_BFLOAT16_FIELDS = tl.constexpr(-(1 << 16))


@triton.jit
def with_unsigned_scales(codes: tl.tensor, scales: tl.tensor) -> tl.tuple:
    """Blackwell's E4M3 scales have no sign, so that of a negative one moves to its block's codes."""
    blocks = codes.reshape(scales.shape[0], scales.shape[1], codes.shape[1] // scales.shape[1])
    blocks ^= ((scales >> 7) * 0x88)[:, :, None]
    return blocks.reshape(codes.shape), (scales & 0x7F).to(tl.float8e4nv, bitcast=True)


@triton.jit
def multiply_packed(
    sums: tl.tensor, left: tl.tuple, right: tl.tuple, BLOCK: tl.constexpr, SWAP: tl.constexpr
) -> tl.tensor:
    """Codes and scales go to the matrix unit as they are: scaled MFMA on gfx950, block-scaled MMA on Blackwell."""
    if BLOCK != MXFP4_BLOCK:
        left, right = with_unsigned_scales(left[0], left[1]), with_unsigned_scales(right[0], right[1])
    if SWAP:
        sums = tl.dot_scaled(right[0], right[1], "e2m1", left[0].T, left[1], "e2m1", sums)
    else:
        sums = tl.dot_scaled(left[0], left[1], "e2m1", right[0].T, right[1], "e2m1", sums)
    return sums


@triton.jit
def decoded(packed: tl.tuple, BLOCK: tl.constexpr) -> tl.tensor:
    """An element times its block scale has at most six significant bits, so bfloat16 holds it exactly."""
    return decode_in_bfloat16(packed[0], decode_scales(packed[1], BLOCK))


@triton.jit
def _dot(sums: tl.tensor, left: tl.tensor, right: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    return tl.dot(right, left.T, sums) if SWAP else tl.dot(left, right.T, sums)


@triton.jit
def multiply_floats(sums: tl.tensor, left: tl.tensor, right: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    """The portable way. `right` is bfloat16. Any other type of `left` becomes a sum of two bfloat16 terms."""
    if left.dtype != tl.bfloat16:
        whole = left.to(tl.float32)
        head = float_of(bits_of(whole) & _BFLOAT16_FIELDS)  # Rounding instead could overflow.
        sums = _dot(sums, tl.where(whole == head, 0.0, whole - head).to(tl.bfloat16), right, SWAP)
        left = head.to(tl.bfloat16)
    return _dot(sums, left, right, SWAP)
