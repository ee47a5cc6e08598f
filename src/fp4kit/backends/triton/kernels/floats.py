"""E2M1, E8M0 and E4M3 to and from float32, by integer and float32 arithmetic that every GPU has.

A small float whose bits are moved to the bottom of float32's exponent and the top of its mantissa reads as its value
times a power of two, subnormals included. Both directions rest on that.
"""

import triton
import triton.language as tl

MXFP4_BLOCK = tl.constexpr(32)
MANTISSA_BITS = tl.constexpr(23)
INFINITY_BITS = tl.constexpr(0x7F800000)
NAN_BITS = tl.constexpr(0x7FC00000)
E8M0_NAN = tl.constexpr(0xFF)
E4M3_NAN = tl.constexpr(0x7F)
_E2M1_FIELDS = tl.constexpr(0x81C00000 - (1 << 32))
_E4M3_FIELDS = tl.constexpr(0x87F00000 - (1 << 32))
_BFLOAT16_SIGNS = tl.constexpr(0x80008000 - (1 << 32))
_SMALLEST_E8M0_BITS = tl.constexpr(0x00400000)  # 2^-127 is subnormal.


@triton.jit
def bits_of(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def float_of(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def magnitude_bits(values: tl.tensor) -> tl.tensor:
    """As integers these sort like the magnitudes, with NaN on top, where a float maximum would drop it."""
    return bits_of(values.to(tl.float32)) & 0x7FFFFFFF


@triton.jit
def power_of_two(biased_exponent: tl.tensor) -> tl.tensor:
    return float_of(biased_exponent << MANTISSA_BITS)


@triton.jit
def _encode(magnitude: tl.tensor, MANTISSA: tl.constexpr, BIAS: tl.constexpr) -> tl.tensor:
    """The nearest code, ties to even. Adding a float whose last place is the code's makes the adder round."""
    exponent = tl.maximum(bits_of(magnitude) >> MANTISSA_BITS, 128 - BIAS)
    rounder = power_of_two(exponent + (MANTISSA_BITS - MANTISSA))
    steps = bits_of(magnitude + rounder) - bits_of(rounder)
    return steps + ((exponent - (128 - BIAS)) << MANTISSA)


@triton.jit
def encode_e2m1(scaled: tl.tensor, negative: tl.tensor) -> tl.tensor:
    """Saturates. NaN has magnitude 0."""
    magnitude = tl.where(scaled == scaled, tl.minimum(tl.abs(scaled), 6.0), 0.0)
    return _encode(magnitude, 1, 1) | tl.where(negative, 8, 0)


@triton.jit
def encode_e4m3(magnitude: tl.tensor) -> tl.tensor:
    """For values from 0 to 448."""
    return _encode(magnitude, 3, 7)


@triton.jit
def decode_e4m3(codes: tl.tensor) -> tl.tensor:
    codes = codes.to(tl.int32)
    bits = tl.where((codes & E4M3_NAN) == E4M3_NAN, NAN_BITS, (codes << 24 >> 4) & _E4M3_FIELDS)
    return float_of(bits) * 2.0**120


@triton.jit
def decode_scales(scales: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    if BLOCK == MXFP4_BLOCK:
        bits = tl.maximum(scales.to(tl.int32) << MANTISSA_BITS, _SMALLEST_E8M0_BITS)
        factors = float_of(tl.where(scales == E8M0_NAN, NAN_BITS, bits))
    else:
        factors = decode_e4m3(scales)
    return factors


@triton.jit
def decode(codes: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """The float32 values of plain `codes[rows, bytes]`, times `factors[rows, blocks]`."""
    rows: tl.constexpr = codes.shape[0]
    blocks: tl.constexpr = factors.shape[1]
    pairs = codes.reshape(rows, blocks, codes.shape[1] // blocks).to(tl.int32)
    # The arithmetic shift leaves the sign in place, and takes the other three bits to their fields.
    low = float_of((pairs << 28 >> 6) & _E2M1_FIELDS) * 2.0**126 * factors[:, :, None]
    high = float_of((pairs << 24 >> 6) & _E2M1_FIELDS) * 2.0**126 * factors[:, :, None]
    return tl.join(low, high).reshape(rows, 2 * codes.shape[1])


@triton.jit
def decode_in_bfloat16(codes: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """`decode`, for factors that bfloat16 holds. Both codes of a byte stay in one register, which halves the work."""
    SHAPE: tl.constexpr = (codes.shape[0], 2 * codes.shape[1])
    pairs = codes.to(tl.int32)
    # One multiply takes both magnitudes to their fields, and another both signs.
    fields = (pairs * 0x00040040 & 0x01C001C0) | (pairs * 0x01001000 & _BFLOAT16_SIGNS)
    tiny = tl.join(fields.to(tl.int16), (fields >> 16).to(tl.int16)).to(tl.bfloat16, bitcast=True).reshape(SHAPE)
    # Triton 3.6 fails on some operands of `dot` that a reshape made last, so the multiply comes after it.
    spread = factors.to(tl.bfloat16)[:, :, None].broadcast_to(SHAPE[0], factors.shape[1], SHAPE[1] // factors.shape[1])
    return tiny * tl.full((), 2.0**126, tl.bfloat16) * spread.reshape(SHAPE)
