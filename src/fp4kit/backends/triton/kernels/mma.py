"""The ways to add the product of two tiles to a tile of float32 accumulators.

Each takes `left[rows, K]` and `right[columns, K]`. With `SWAP_AB` the accumulators are transposed, which puts the
weight on the side of the matrix instruction that needs many rows.
"""

import triton
import triton.language as tl

from fp4kit.backends.triton.kernels.floats import MXFP4_BLOCK, bits_of, decode_in_bfloat16, decode_scales, float_of

_BFLOAT16_FIELDS = tl.constexpr(-(1 << 16))


@triton.jit
def multiply_packed(
    acc: tl.tensor, left: tl.tuple, right: tl.tuple, BLOCK: tl.constexpr, SWAP_AB: tl.constexpr
) -> tl.tensor:
    """Codes and scales go to the matrix unit as they are: scaled MFMA on gfx950, block-scaled MMA on Blackwell.

    No E4M3 scale may be negative. signs.py says how the callers see to that.
    """
    if BLOCK != MXFP4_BLOCK:
        left = left[0], left[1].to(tl.float8e4nv, bitcast=True)
        right = right[0], right[1].to(tl.float8e4nv, bitcast=True)
    if SWAP_AB:
        acc = tl.dot_scaled(right[0], right[1], "e2m1", left[0].T, left[1], "e2m1", acc)
    else:
        acc = tl.dot_scaled(left[0], left[1], "e2m1", right[0].T, right[1], "e2m1", acc)
    return acc


@triton.jit
def decoded(packed: tl.tuple, BLOCK: tl.constexpr) -> tl.tensor:
    """An element times its block scale has at most six significant bits, so bfloat16 holds it exactly."""
    return decode_in_bfloat16(packed[0], decode_scales(packed[1], BLOCK))


@triton.jit
def _dot(acc: tl.tensor, left: tl.tensor, right: tl.tensor, SWAP_AB: tl.constexpr) -> tl.tensor:
    return tl.dot(right, left.T, acc) if SWAP_AB else tl.dot(left, right.T, acc)


@triton.jit
def multiply_floats(acc: tl.tensor, left: tl.tensor, right: tl.tensor, SWAP_AB: tl.constexpr) -> tl.tensor:
    """This is the portable path. `right` is bfloat16, and a `left` of any other type becomes two bfloat16 terms."""
    if left.dtype != tl.bfloat16:
        whole = left.to(tl.float32)
        head = float_of(bits_of(whole) & _BFLOAT16_FIELDS)  # Rounding instead could overflow.
        acc = _dot(acc, tl.where(whole == head, 0.0, whole - head).to(tl.bfloat16), right, SWAP_AB)
        left = head.to(tl.bfloat16)
    return _dot(acc, left, right, SWAP_AB)
