"""Assembly text to instructions, and to what the kernel expects of its launch."""

import functools
import re
from dataclasses import dataclass

import numpy as np

VCC, M0, EXEC = 106, 124, 126
FIRST_ACCUMULATOR = 256  # The accumulation registers follow the vector registers.
_SPECIAL = {"vcc": (VCC, 2), "vcc_lo": (VCC, 1), "vcc_hi": (VCC + 1, 1), "m0": (M0, 1), "exec": (EXEC, 2)}
_REGISTER = re.compile(r"([sva])(?:(\d+)|\[(\d+):(\d+)\])")
_FLAGS = {"clamp", "offen", "lds", "row_mirror", "row_half_mirror"}
_MODIFIERS = _FLAGS | {
    *("offset", "offset0", "offset1", "op_sel", "op_sel_hi", "neg_lo", "neg_hi", "cbsz", "blgp", "bitop3"),
    *("dst_sel", "dst_unused", "src0_sel", "src1_sel"),
    *("quad_perm", "row_shl", "row_shr", "row_ror", "row_bcast", "row_mask", "bank_mask", "bound_ctrl"),
}


class EmulationError(Exception):
    pass


@dataclass(frozen=True)
class Operand:
    kind: str  # "scalar", "vector", "constant", "label" or "off".
    value: int | str = 0  # The first register, the constant's bits or the label's name.
    words: int = 1
    negated: bool = False
    absolute: bool = False
    sign_extended: bool = False


@dataclass(frozen=True)
class Instruction:
    opcode: str  # Without the suffix that names its encoding.
    operands: tuple[Operand, ...]
    modifiers: dict
    text: str

    @functools.cached_property
    def is_plain(self):
        """Whether it has no modifier, and none of a sign either."""
        return not self.modifiers and not any(operand.absolute or operand.negated for operand in self.operands)


@dataclass(frozen=True)
class Binary:
    instructions: list[Instruction]
    labels: dict[str, int]
    settings: dict[str, int]  # The kernel descriptor's.
    arguments: list[tuple[int, int]]  # The offset and size of each.


@functools.cache
def _operand(text, opcode):
    if text == "off":
        return Operand("off")
    if text.startswith(".L"):
        return Operand("label", text)
    if re.fullmatch(r"-?\d+\.\d+", text):
        is_half = opcode.endswith("_f16") and not opcode.startswith("v_mfma")
        return Operand(
            "constant", int(np.float16(text).view(np.uint16) if is_half else np.float32(text).view(np.uint32))
        )
    if re.fullmatch(r"-?(\d+|0x[0-9a-f]+)", text):
        return Operand("constant", int(text, 0))
    flags = {"negated": text.startswith("-"), "absolute": "|" in text, "sign_extended": text.startswith("sext(")}
    name = text.removeprefix("sext(").strip("-|)")
    if name in _SPECIAL:
        return Operand("scalar", *_SPECIAL[name], **flags)
    if not (match := _REGISTER.fullmatch(name)):
        raise EmulationError(f"unknown operand {text!r} of {opcode}")
    file, only, first, last = match.groups()
    start = int(only or first) + (FIRST_ACCUMULATOR if file == "a" else 0)
    return Operand("scalar" if file == "s" else "vector", start, 1 if only else int(last) - int(first) + 1, **flags)


def _modifier_value(text):
    if text.startswith("["):
        return [int(item) for item in text.strip("[]").split(",")]
    return int(text, 0) if text[0].isdigit() or text[0] == "-" else text


def parse_instruction(text):
    mnemonic, *words = text.split()
    opcode = re.sub(r"_(e32|e64|sdwa|dpp)$", "", mnemonic)
    operands, modifiers = [], {}
    for word in [] if opcode == "s_waitcnt" else words:
        if match := re.fullmatch(r"(\w+):(\S+)", word):
            modifiers[match[1]] = _modifier_value(match[2])
        elif word in _FLAGS:
            modifiers[word] = True
        else:
            operands.append(_operand(word.rstrip(","), opcode))
    if modifiers.pop("clamp", False):
        opcode += "_clamp"  # An instruction of its own, so that it is unknown wherever it is not modelled.
    if unknown := modifiers.keys() - _MODIFIERS:
        raise EmulationError(f"unknown modifier {unknown.pop()} in {text!r}")
    return Instruction(opcode, tuple(operands), modifiers, text)


def parse(assembly):
    code, _, description = assembly.partition(".amdhsa_kernel ")
    instructions, labels = [], {}
    for line in code.splitlines():
        line = line.partition(";")[0].strip()
        if line.endswith(":"):
            labels[line[:-1]] = len(instructions)
        elif line and not line.startswith("."):
            instructions.append(parse_instruction(line))
    settings = {name: int(value) for name, value in re.findall(r"\.amdhsa_(\w+) (\d+)\n", description)}
    arguments = [(int(at), int(size)) for at, size in re.findall(r"\.offset: +(\d+)\s+\.size: +(\d+)", description)]
    return Binary(instructions, labels, settings, arguments)
