"""The scalar unit. `HANDLERS` maps an opcode to a function of the wave and the instruction."""

import operator
from functools import partial

from support.gfx950.wave import EXEC_MASK, VCC_MASK, WORD, sign_extend

int32, int16 = partial(sign_extend, width=32), partial(sign_extend, width=16)

BRANCHES = {
    "s_branch": lambda wave: True,
    "s_cbranch_scc0": lambda wave: not wave.scc,
    "s_cbranch_scc1": lambda wave: wave.scc,
    "s_cbranch_vccz": lambda wave: wave.scalar(VCC_MASK) == 0,
    "s_cbranch_vccnz": lambda wave: wave.scalar(VCC_MASK) != 0,
    "s_cbranch_execz": lambda wave: not wave.active.any(),
    "s_cbranch_execnz": lambda wave: wave.active.any(),
}
_LOGIC = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
}
_RELATIONS = {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")} | {"lg": operator.ne}


def _field(value, control, *, is_signed):
    start, width = control & 63, control >> 16 & 127
    return sign_extend(value >> start, width) if is_signed else value >> start & (1 << width) - 1


_KEEP_SCC = {
    "s_mov_b32": lambda a: a,
    "s_mov_b64": lambda a: a,
    "s_movk_i32": int16,
    "s_sext_i32_i16": int16,
    "s_sext_i32_i8": partial(sign_extend, width=8),
    "s_brev_b32": lambda a: int(f"{a:032b}"[::-1], 2),
    "s_mul_i32": operator.mul,
    "s_mul_hi_u32": lambda a, b: a * b >> 32,
    "s_mul_hi_i32": lambda a, b: int32(a) * int32(b) >> 32,
}
_SCC_IF_NONZERO = {
    **{f"s_{name}_b{width}": function for name, function in _LOGIC.items() for width in (32, 64)},
    "s_not_b32": operator.invert,
    "s_abs_i32": lambda a: abs(int32(a)),
    "s_lshl_b32": lambda a, b: a << b % 32,
    "s_lshl_b64": lambda a, b: a << b % 64,
    "s_lshr_b32": lambda a, b: a >> b % 32,
    "s_lshr_b64": lambda a, b: a >> b % 64,
    "s_ashr_i32": lambda a, b: int32(a) >> b % 32,
    "s_ashr_i64": lambda a, b: sign_extend(a, 64) >> b % 64,
    "s_bfe_u32": partial(_field, is_signed=False),
    "s_bfe_i32": partial(_field, is_signed=True),
    "s_bfe_i64": partial(_field, is_signed=True),
}


def _with_carry(value):
    return value, not 0 <= value <= WORD


def _with_overflow(value):
    return value, value != int32(value)


# These take SCC too, and return it after the result.
_THROUGH_SCC = {
    "s_add_u32": lambda a, b, scc: _with_carry(a + b),
    "s_addc_u32": lambda a, b, scc: _with_carry(a + b + scc),
    "s_sub_u32": lambda a, b, scc: _with_carry(a - b),
    "s_subb_u32": lambda a, b, scc: _with_carry(a - b - scc),
    "s_add_i32": lambda a, b, scc: _with_overflow(int32(a) + int32(b)),
    "s_sub_i32": lambda a, b, scc: _with_overflow(int32(a) - int32(b)),
    **{f"s_lshl{n}_add_u32": lambda a, b, scc, n=n: _with_carry((a << n) + b) for n in range(1, 5)},
    "s_min_i32": lambda a, b, scc: (min(a, b, key=int32), int32(a) < int32(b)),
    "s_max_i32": lambda a, b, scc: (max(a, b, key=int32), int32(a) > int32(b)),
    "s_min_u32": lambda a, b, scc: (min(a, b), a < b),
    "s_max_u32": lambda a, b, scc: (max(a, b), a > b),
    **dict.fromkeys(("s_cselect_b32", "s_cselect_b64"), lambda a, b, scc: (a if scc else b, scc)),
}
_TESTS = {
    "s_bitcmp0_b32": lambda a, b: not a >> b % 32 & 1,
    "s_bitcmp1_b32": lambda a, b: a >> b % 32 & 1,
}
for _name, _relation in _RELATIONS.items():
    _TESTS |= dict.fromkeys((f"s_cmp_{_name}_u32", f"s_cmp_{_name}_u64", f"s_cmpk_{_name}_u32"), _relation)
    _TESTS[f"s_cmp_{_name}_i32"] = lambda a, b, relation=_relation: relation(int32(a), int32(b))
    _TESTS[f"s_cmpk_{_name}_i32"] = lambda a, b, relation=_relation: relation(int32(a), int16(b))


def _values(wave, instruction):
    """Of all the operands, the destination included, as unsigned numbers."""
    modulus = 2**64 if instruction.opcode.endswith("64") else 2**32
    return [wave.scalar(operand) % modulus for operand in instruction.operands]


def _keep_scc(function, wave, instruction):
    wave.set_scalar(instruction.operands[0], function(*_values(wave, instruction)[1:]))


def _scc_if_nonzero(function, wave, instruction):
    _keep_scc(function, wave, instruction)
    wave.scc = wave.scalar(instruction.operands[0]) != 0


def _through_scc(function, wave, instruction):
    result, wave.scc = function(*_values(wave, instruction)[1:], wave.scc)
    wave.set_scalar(instruction.operands[0], result)


def _test(function, wave, instruction):
    wave.scc = bool(function(*_values(wave, instruction)))


def _save_exec(function, wave, instruction):
    before, source = wave.scalar(EXEC_MASK), _values(wave, instruction)[1]
    wave.set_scalar(instruction.operands[0], before)
    wave.set_scalar(EXEC_MASK, function(source, before))
    wave.scc = bool(wave.active.any())


def _add_immediate(wave, instruction):
    own, immediate = _values(wave, instruction)
    result, wave.scc = _with_overflow(int32(own) + int16(immediate))
    wave.set_scalar(instruction.operands[0], result)


def _multiply_immediate(wave, instruction):
    own, immediate = _values(wave, instruction)
    wave.set_scalar(instruction.operands[0], own * int16(immediate))


HANDLERS = {
    **dict.fromkeys(("s_nop", "s_waitcnt", "s_setprio"), lambda wave, instruction: None),  # They only affect timing.
    **{opcode: partial(_keep_scc, function) for opcode, function in _KEEP_SCC.items()},
    **{opcode: partial(_scc_if_nonzero, function) for opcode, function in _SCC_IF_NONZERO.items()},
    **{opcode: partial(_through_scc, function) for opcode, function in _THROUGH_SCC.items()},
    **{opcode: partial(_test, function) for opcode, function in _TESTS.items()},
    **{f"s_{name}_saveexec_b64": partial(_save_exec, function) for name, function in _LOGIC.items()},
    "s_addk_i32": _add_immediate,
    "s_mulk_i32": _multiply_immediate,
}
