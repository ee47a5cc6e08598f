"""What the vector instructions compute in each lane: functions from uint32 sources to the result's bits."""

import operator
from functools import reduce

import numpy as np

from support.gfx950.wave import LANE, LANES, WORD, bits, floats, sign_extend, signed
from support.truth import E2M1

_HALF = 0xFFFF
_E2M1_MIDDLES = np.convolve(E2M1, [0.5, 0.5], "valid")
_LANE_OF_BYTE = LANE.repeat(4)


def halves(words):
    return words.astype(np.uint16).view(np.float16)


def _on_floats(function):
    """Computed in float64, and rounded to float32."""
    return lambda *sources: bits(function(*(floats(source).astype(np.float64) for source in sources)))


def _on_signed(function):
    return lambda *sources: function(*map(signed, sources))


def _low(words, width, *, is_signed=False):
    words = words.astype(np.int64)
    return sign_extend(words, width) if is_signed else words % 2**width


def _to_bfloat16(words):
    nearest = (words + 0x7FFF + (words >> 16 & 1)) >> 16
    return np.where(np.isnan(floats(words)), 0x7FC0, nearest)


def _to_float16(words):
    return floats(words).astype(np.float16).view(np.uint16).astype(np.uint32)


def to_e2m1(words, scale):
    """The nearest code to a value over a scale, of which only the exponent counts. Ties go to the even code."""
    magnitude = np.abs(floats(words).astype(np.float64)) * 2.0 ** (127 - _low(scale >> 23, 8))
    below, above = (_E2M1_MIDDLES.searchsorted(magnitude, side) for side in ("left", "right"))
    return np.where(below % 2 == 0, below, above) | words >> 31 << 3


def _permute_bytes(high, low, selectors):
    """The choices are the eight bytes, the signs of the four halves, zeros, and from 13 up ones."""
    words = np.empty((LANES, 4), np.uint32)
    words[:, 0], words[:, 1], words[:, 3] = low, high, 0xFF00
    pool = words.view(np.uint8)
    pool[:, 8:12] = pool[:, 1:8:2].view(np.int8) >> 7
    return pool[_LANE_OF_BYTE, np.minimum(selectors.view(np.uint8), 13)].view(np.uint32)


def _signed_field(words, start, width):
    return sign_extend(signed(words).astype(np.int64) >> (start & 31), _low(width, 5).clip(min=1)) * (width & 31 != 0)


def _count_lower_lanes(mask, first_lane):
    counted = np.arange(32) + first_lane < LANE[:, None]
    return (mask[:, None] >> np.arange(32) & counted).sum(axis=1)


def _median(a, b, c):
    return np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))


def bit_operation(table, *sources):
    """Bit number `4a + 2b + c` of `table` is the result for the input bits a, b and c."""
    result = np.zeros_like(sources[0])
    for row in range(8):
        if table >> row & 1:
            result |= reduce(operator.and_, (x if row & bit else ~x for x, bit in zip(sources, (4, 2, 1), strict=True)))
    return result


OPERATIONS = {
    **dict.fromkeys(("mov_b32", "accvgpr_read_b32", "accvgpr_write_b32", "accvgpr_mov_b32"), lambda a: a),
    # Bits.
    "not_b32": operator.invert,
    "and_b32": operator.and_,
    "or_b32": operator.or_,
    "xor_b32": operator.xor,
    "or3_b32": lambda a, b, c: a | b | c,
    "and_or_b32": lambda a, b, c: a & b | c,
    "bfi_b32": lambda mask, a, b: mask & a | ~mask & b,
    "bfe_u32": lambda a, start, width: a >> (start & 31) & (1 << _low(width, 5)) - 1,
    "bfe_i32": _signed_field,
    "bfrev_b32": lambda a: np.array([int(f"{word:032b}"[::-1], 2) for word in a]),
    "perm_b32": _permute_bytes,
    "mbcnt_lo_u32_b32": lambda mask, b: _count_lower_lanes(mask, 0) + b,
    "mbcnt_hi_u32_b32": lambda mask, b: _count_lower_lanes(mask, 32) + b,
    # Shifts. "rev" puts the count first.
    "lshlrev_b32": lambda count, a: a << (count & 31),
    "lshrrev_b32": lambda count, a: a >> (count & 31),
    "ashrrev_i32": _on_signed(lambda count, a: a >> (count & 31)),
    "lshl_or_b32": lambda a, count, c: a << (count & 31) | c,
    "lshl_add_u32": lambda a, count, c: (a << (count & 31)) + c,
    "add_lshl_u32": lambda a, b, count: (a + b) << (count & 31),
    "alignbit_b32": lambda high, low, count: (high.astype(np.uint64) << np.uint64(32) | low) >> (count & 31),
    # Integers.
    "add_u32": operator.add,
    "sub_u32": operator.sub,
    "sub_u32_clamp": lambda a, b: a - np.minimum(a, b),
    "subrev_u32": lambda a, b: b - a,
    "add3_u32": lambda a, b, c: a + b + c,
    "xad_u32": lambda a, b, c: (a ^ b) + c,
    "mul_lo_u32": operator.mul,
    "mul_hi_u32": lambda a, b: a.astype(np.uint64) * b >> np.uint64(32),
    "mul_u32_u24": lambda a, b: _low(a, 24) * _low(b, 24),
    "mad_u32_u24": lambda a, b, c: _low(a, 24) * _low(b, 24) + c,
    "mul_i32_i24": lambda a, b: _low(a, 24, is_signed=True) * _low(b, 24, is_signed=True),
    "mad_i32_i24": lambda a, b, c: _low(a, 24, is_signed=True) * _low(b, 24, is_signed=True) + c,
    # 16-bit integers. These clear the high half of the destination.
    "add_u16": lambda a, b: (a + b) & _HALF,
    "sub_u16": lambda a, b: (a - b) & _HALF,
    "mul_lo_u16": lambda a, b: a * b & _HALF,
    "max_u16": lambda a, b: np.maximum(a & _HALF, b & _HALF),
    "lshlrev_b16": lambda count, a: a << (count & 15) & _HALF,
    "lshrrev_b16": lambda count, a: (a & _HALF) >> (count & 15),
    "ashrrev_i16": lambda count, a: _low(a, 16, is_signed=True) >> (count & 15) & _HALF,
    # Floats.
    "add_f32": _on_floats(operator.add),
    "sub_f32": _on_floats(operator.sub),
    "mul_f32": _on_floats(operator.mul),
    "fma_f32": _on_floats(lambda a, b, c: a * b + c),
    "exp_f32": _on_floats(np.exp2),
    "ldexp_f32": lambda a, exponent: bits(np.ldexp(floats(a), signed(exponent))),
    "min_f32": _on_floats(np.fmin),
    "max_f32": _on_floats(np.fmax),
    "maximum3_f32": _on_floats(lambda *sources: reduce(np.maximum, sources)),  # Unlike the last, it keeps NaN.
    **dict.fromkeys(("rcp_f32", "rcp_iflag_f32"), _on_floats(np.reciprocal)),
    # A division is a fixed sequence that refines a reciprocal, and ends in the correctly rounded quotient. Only its
    # last instruction is modelled exactly, from the original operands.
    "div_fmas_f32": _on_floats(lambda a, b, c: a * b + c),
    "div_fixup_f32": _on_floats(lambda estimate, divisor, dividend: dividend / divisor),
    # Conversions.
    "cvt_f32_u32": bits,
    "cvt_u32_f32": lambda a: np.nan_to_num(floats(a).astype(np.float64)).clip(0, WORD).astype(np.int64),
    "cvt_f32_f16": lambda a: bits(halves(a)),
    "cvt_f16_f32": _to_float16,
    "pack_b32_f16": lambda a, b: a & _HALF | b << 16,
    "cvt_pk_f16_f32": lambda a, b: _to_float16(a) | _to_float16(b) << 16,
    "cvt_pk_bf16_f32": lambda a, b: _to_bfloat16(a) | _to_bfloat16(b) << 16,
}
for _name, _function in {
    "min": np.minimum,
    "max": np.maximum,
    "min3": lambda *sources: reduce(np.minimum, sources),
    "max3": lambda *sources: reduce(np.maximum, sources),
    "med3": _median,
}.items():
    OPERATIONS |= {f"{_name}_u32": _function, f"{_name}_i32": _on_signed(_function)}
