"""The vector unit: how instructions pick their sources' lanes and bytes, and where their results go."""

import operator
from functools import partial

import numpy as np

from support.gfx950.arithmetic import OPERATIONS, bit_operation, halves, to_e2m1
from support.gfx950.assembly import EmulationError
from support.gfx950.wave import LANE, LANES, SIGN, WORD, floats, sign_extend, signed

_FIELDS = (
    {"DWORD": (0, 32)} | {f"WORD_{i}": (16 * i, 16) for i in range(2)} | {f"BYTE_{i}": (8 * i, 8) for i in range(4)}
)
_ROW = 16
_RELATIONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")} | {
    "neq": operator.ne,
    "lg": lambda a, b: (a < b) | (a > b),
    "o": lambda a, b: ~np.isnan(a) & ~np.isnan(b),
    "u": lambda a, b: np.isnan(a) | np.isnan(b),
    "nlt": lambda a, b: ~(a < b),
    "ngt": lambda a, b: ~(a > b),
}
_COMPARED_AS = {
    "u32": lambda words: words,
    "i32": signed,
    "f32": floats,
    "u16": lambda words: words.astype(np.uint16),
    "i16": lambda words: words.astype(np.int16),
    "f16": halves,
}


def _sources(wave, instruction, first=1):
    """After the choice of a byte or a half (SDWA), and the modifiers of the sign."""
    if instruction.is_plain:
        return [wave.read(operand) for operand in instruction.operands[first:]]
    if any(instruction.modifiers.get("op_sel", ())):
        raise EmulationError("op_sel is not modelled for this instruction")
    sources = []
    for position, operand in enumerate(instruction.operands[first:]):
        words = wave.read(operand)
        if field := instruction.modifiers.get(f"src{position}_sel"):
            start, width = _FIELDS[field]
            part = words.astype(np.int64) >> start
            words = (sign_extend(part, width) if operand.sign_extended else part % 2**width).astype(np.uint32)
        if operand.absolute or operand.negated:
            sign = SIGN >> np.uint32(16) if instruction.opcode.endswith("_f16") else SIGN
            words = words & ~sign if operand.absolute else words
            words = words ^ sign if operand.negated else words
        sources.append(words)
    return sources


def _source_lanes(modifiers):
    """The lane from which each lane takes its first source (DPP), or -1."""
    row, position = LANE // _ROW, LANE % _ROW
    if "quad_perm" in modifiers:
        return LANE // 4 * 4 + np.array(modifiers["quad_perm"])[LANE % 4]
    if "row_bcast" in modifiers:
        return np.where(row >= 2, 31, -1) if modifiers["row_bcast"] == 31 else row * _ROW - 1
    if "row_mirror" in modifiers or "row_half_mirror" in modifiers:
        return LANE ^ (_ROW - 1 if "row_mirror" in modifiers else _ROW // 2 - 1)
    if "row_ror" in modifiers:
        return row * _ROW + (position - modifiers["row_ror"]) % _ROW
    position = position + modifiers.get("row_shl", 0) - modifiers.get("row_shr", 0)
    return np.where((position >= 0) & (position < _ROW), row * _ROW + position, -1)


def _lanewise(function, wave, instruction):
    destination, modifiers, sources = instruction.operands[0], instruction.modifiers, _sources(wave, instruction)
    if "row_mask" in modifiers:
        lanes = _source_lanes(modifiers)
        valid = (lanes >= 0) & wave.active[lanes]
        enabled = (modifiers["row_mask"] >> LANE // _ROW) & (modifiers["bank_mask"] >> LANE // 4 % 4) & 1 == 1
        result = function(np.where(valid, sources[0][lanes], np.uint32(0)), *sources[1:])
        result = np.where(enabled & (valid | ("bound_ctrl" in modifiers)), result, wave.read(destination))
    else:
        result = function(*sources)
    if "dst_sel" in modifiers:
        if modifiers["dst_unused"] != "UNUSED_PAD":
            raise EmulationError(f"{modifiers['dst_unused']} is not modelled")
        start, width = _FIELDS[modifiers["dst_sel"]]
        result = result.astype(np.int64) % 2**width << start
    wave.write(destination, result)


def _packed(function, width, wave, instruction):
    """Two results at once, each from the halves of the sources that `op_sel` or `op_sel_hi` picks."""
    destination, *operands = instruction.operands
    results = []
    for selector, default, negator in (("op_sel", 0, "neg_lo"), ("op_sel_hi", 1, "neg_hi")):
        picks = instruction.modifiers.get(selector, [default] * 3)
        negations = instruction.modifiers.get(negator, [0] * 3)
        sources = [
            (wave.read(operand, picks[i]) if width == 32 else wave.read(operand) >> 16 * picks[i] & 0xFFFF)
            ^ np.uint32(negations[i] << width - 1)
            for i, operand in enumerate(operands)
        ]
        results.append(function(*sources))
    for word, result in enumerate(results if width == 32 else [results[0] | results[1] << 16]):
        wave.write(destination, result, word)


def _move_pair(wave, instruction):
    destination, *operands = instruction.operands
    picks = instruction.modifiers.get("op_sel", [0, 0])
    for word, words in enumerate([wave.read(operand, pick) for operand, pick in zip(operands, picks, strict=True)]):
        wave.write(destination, words, word)


def _compare(relation, view, wave, instruction):
    wave.set_mask(instruction.operands[0], relation(*map(view, _sources(wave, instruction))))


def _compare_wide(relation, dtype, wave, instruction):
    destination, *operands = instruction.operands
    wave.set_mask(destination, relation(*(wave.read_wide(operand).view(dtype) for operand in operands)))


def _select(wave, instruction):
    chosen = wave.mask(instruction.operands[3])
    _lanewise(lambda if_clear, if_set, _: np.where(chosen, if_set, if_clear), wave, instruction)


def _bit_operation(written, wave, instruction):
    result = bit_operation(instruction.modifiers.get("bitop3", 0), *_sources(wave, instruction))
    wave.write(instruction.operands[0], result & written | wave.read(instruction.operands[0]) & (WORD ^ written))


def _accumulate(wave, instruction):
    destination = instruction.operands[0]
    wave.write(destination, OPERATIONS["fma_f32"](*_sources(wave, instruction), wave.read(destination)))


def _start_division(wave, instruction):
    """See `div_fixup_f32`: no operand needs rescaling here."""
    wave.write(instruction.operands[0], _sources(wave, instruction, first=2)[0])
    wave.set_scalar(instruction.operands[1], 0)


def _pack_fp4(wave, instruction):
    """Two codes go to the byte that the last two bits of `op_sel` number. The other three bytes stay."""
    destination, *operands = instruction.operands
    *sources, scale = (wave.read(operand) for operand in operands)
    low, high = sources if instruction.opcode.endswith("_f32") else (sources[0] << 16, sources[0] & 0xFFFF0000)
    *of_sources, low_bit, high_bit = instruction.modifiers.get("op_sel", [0] * 4)
    if any(of_sources) or any(operand.absolute or operand.negated for operand in operands):
        raise EmulationError("modifiers of the sources are not modelled for this instruction")
    shift = 8 * (2 * high_bit + low_bit)
    codes = to_e2m1(low, scale) | to_e2m1(high, scale) << 4
    wave.write(destination, wave.read(destination) & (WORD ^ 0xFF << shift) | codes << shift)


def _add_with_carry(wave, instruction):
    destination, carry, a, b, *carry_in = instruction.operands
    total = wave.read(a).astype(np.int64) + wave.read(b) + sum(map(wave.mask, carry_in))
    wave.write(destination, total)
    wave.set_mask(carry, total > WORD)


def _subtract_reversed_with_borrow(wave, instruction):
    destination, borrow, a, b = instruction.operands
    difference = wave.read(b).astype(np.int64) - wave.read(a)
    wave.write(destination, difference)
    wave.set_mask(borrow, difference < 0)


def _multiply_add_wide(view, wave, instruction):
    destination, carry, a, b, addend = instruction.operands
    a, b = (view(wave.read(operand)).astype(np.int64).view(np.uint64) for operand in (a, b))
    total = a * b + wave.read_wide(addend)
    wave.write_wide(destination, total)
    wave.set_mask(carry, total < a * b)


def _wide(function, wave, instruction):
    destination, *operands = instruction.operands
    sources = [wave.read(x) if x.words == 1 and x.kind != "constant" else wave.read_wide(x) for x in operands]
    wave.write_wide(destination, function(*(source.astype(np.uint64) for source in sources)))


def _read_lane(wave, instruction):
    destination, source, *lane = instruction.operands
    wave.set_scalar(destination, wave.read(source)[wave.scalar(lane[0]) % LANES if lane else wave.active.argmax()])


def _write_lane(wave, instruction):
    destination, source, lane = instruction.operands
    wave.vectors[destination.value, wave.scalar(lane) % LANES] = wave.scalar(source) & WORD


def _swap_groups(size, wave, instruction):
    """The odd groups of `size` lanes of the first operand change places with the even groups of the second."""
    first, second = (wave.read(operand).reshape(-1, 2, size) for operand in instruction.operands)
    first[:, 1], second[:, 0] = second[:, 0].copy(), first[:, 1].copy()
    for operand, words in zip(instruction.operands, (first, second), strict=True):
        wave.write(operand, words.ravel())


HANDLERS = {
    **{f"v_{name}": partial(_lanewise, function) for name, function in OPERATIONS.items()},
    **{f"v_pk_{name}": partial(_packed, OPERATIONS[name], 32) for name in ("add_f32", "mul_f32", "fma_f32")},
    **{f"v_pk_{name}": partial(_packed, OPERATIONS[name], 16) for name in ("lshlrev_b16", "lshrrev_b16", "add_u16")},
    **{
        f"v_cmp_{name}_{type}": partial(_compare, relation, view)
        for name, relation in _RELATIONS.items()
        for type, view in _COMPARED_AS.items()
    },
    **{f"v_cmp_{name}_u64": partial(_compare_wide, relation, np.uint64) for name, relation in _RELATIONS.items()},
    **{f"v_cmp_{name}_i64": partial(_compare_wide, relation, np.int64) for name, relation in _RELATIONS.items()},
    "v_pk_mov_b32": _move_pair,
    "v_cndmask_b32": _select,
    "v_bitop3_b32": partial(_bit_operation, WORD),
    "v_bitop3_b16": partial(_bit_operation, 0xFFFF),
    "v_fmac_f32": _accumulate,
    "v_div_scale_f32": _start_division,
    "v_cvt_scalef32_pk_fp4_f32": _pack_fp4,
    "v_cvt_scalef32_pk_fp4_bf16": _pack_fp4,
    "v_add_co_u32": _add_with_carry,
    "v_addc_co_u32": _add_with_carry,
    "v_subrev_co_u32": _subtract_reversed_with_borrow,
    "v_mad_u64_u32": partial(_multiply_add_wide, _COMPARED_AS["u32"]),
    "v_mad_i64_i32": partial(_multiply_add_wide, signed),
    "v_mov_b64": partial(_wide, lambda a: a),
    "v_lshl_add_u64": partial(_wide, lambda a, count, c: (a << count % 8) + c),
    "v_lshlrev_b64": partial(_wide, lambda count, a: a << count % 64),
    "v_lshrrev_b64": partial(_wide, lambda count, a: a >> count % 64),
    "v_readlane_b32": _read_lane,
    "v_readfirstlane_b32": _read_lane,
    "v_writelane_b32": _write_lane,
    "v_permlane16_swap_b32": partial(_swap_groups, 16),
    "v_permlane32_swap_b32": partial(_swap_groups, 32),
}
