"""Reading a cubin, with the cuobjdump in Triton's package."""

import importlib.util
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

_LINE = re.compile(r"^\s*/\*([0-9a-f]+)\*/\s+(@\S+\s+)?([A-Z][\w.]*)\s*(.*?)\s*(?: [&?].*?)?;", re.MULTILINE)
_REGISTER, _PREDICATE = re.compile(r"R(\d+)\b"), re.compile(r"P[\dT]$")
_NO_RESULT = ("BAR", "BRX", "CALL", "FCHK", "NANOSLEEP", "RET", "WARPSYNC")
_ENCODED = re.compile(r"^0x[0-9a-f]{5}([0-9a-f]{3})(?: 0x[0-9a-f]{8}){3}\s*$", re.MULTILINE)
# The low twelve bits of an instruction whose operands are all registers. They are the same from sm_80 to sm_121.
OPCODES = {"HFMA2": 0x231, "HMMA": 0x23C, "IDP": 0x226}
_FRAGMENT_REGISTERS = 4
_OLDEST = 8  # More groups than any wait leaves running.


class Instruction(NamedTuple):
    address: int
    predicated: bool
    name: str
    modifiers: list[str]
    operands: list[str]


def dump(cubin, option):
    triton = importlib.util.find_spec("triton")
    tools = triton and Path(triton.origin).parent / "backends" / "nvidia" / "bin"
    if not tools or not (tools / "cuobjdump").is_file():
        pytest.skip("needs the cuobjdump in Triton's package")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [tools / "cuobjdump", option, file.name]
        return subprocess.run(command, env={"PATH": str(tools)}, capture_output=True, text=True, check=True).stdout


def parameter_bytes(cubin):
    """The size of each of the kernel's arguments."""
    found = re.findall(r"Ordinal\s*: (\w+)\s+Offset\s*: \w+\s+Size\s*: (\w+)", dump(cubin, "-elf"))
    return [int(size, 16) for _, size in sorted(set(found))]


def opcodes(cubin):
    """The low twelve bits of each instruction. The disassembler takes longer to start than a small kernel to build."""
    section = re.search(r"^\.text\..*?\n\n", dump(cubin, "-elf"), re.MULTILINE | re.DOTALL)[0]
    return [int(opcode, 16) for opcode in _ENCODED.findall(section)]


def parse(sass):
    return [
        Instruction(int(address, 16), bool(guard), opcode.split(".")[0], opcode.split(".")[1:], operands.split(", "))
        for address, guard, opcode, operands in _LINE.findall(sass)
    ]


def loops(instructions):
    """The instructions from the target of each backward branch to that branch."""
    jumps = [(int(each.operands[-1], 16), each.address) for each in instructions if each.name == "BRA"]
    return [[each for each in instructions if start <= each.address <= end] for start, end in jumps if start < end]


def _is_wgmma(instruction):
    return instruction.name.endswith("GMMA")


def _registers(operand, count):
    first = _REGISTER.match(operand)
    return set(range(int(first[1]), int(first[1]) + count)) if first else set()


def _result_width(instruction):
    name, modifiers = instruction.name, instruction.modifiers
    if _is_wgmma(instruction):
        return int(modifiers[0].split("x")[1]) // 2
    if name == "LDSM":
        return int(modifiers[-1]) if modifiers[-1].isdigit() else 1
    if name.endswith("MMA") or "128" in modifiers:
        return 4
    return 2 if {"64", "WIDE"} & set(modifiers) or (name == "CS2R" and "32" not in modifiers) else 1


def _written(instruction):
    if instruction.name in _NO_RESULT:
        return set()
    first, *rest = instruction.operands
    return _registers(rest[0] if rest and _PREDICATE.match(first) else first, _result_width(instruction))


def _still_read(instruction, read):
    """`read` holds (register, age): the groups committed since the one that reads it began."""
    if _is_wgmma(instruction):
        read = read | {(register, 0) for register in _registers(instruction.operands[1], _FRAGMENT_REGISTERS)}
        if instruction.operands[-1] == "gsb0":
            committed = {(register, min(age + 1, _OLDEST)) for register, age in read}
            return committed | read if instruction.predicated else committed
    elif instruction.name == "WARPGROUP" and "DEPBAR" in instruction.modifiers and not instruction.predicated:
        return {(register, age) for register, age in read if age <= int(instruction.operands[1], 16)}
    return read


def _successors(instruction, following, everywhere):
    conditional = instruction.predicated or len(instruction.operands) > 1
    if instruction.name in ("BRX", "BRXU", "JMX", "JMXU"):
        yield from everywhere
    if instruction.name in ("BRA", "CALL"):
        yield int(instruction.operands[-1], 16)
    if following is not None and (conditional or instruction.name not in ("BRA", "EXIT", "RET")):
        yield following


def writes_under_running_wgmma(instructions):
    """The instructions that, on some path, overwrite the register operand of a wgmma that has not been waited for."""
    addresses = [instruction.address for instruction in instructions]
    at = dict(zip(addresses, instructions, strict=True))
    following = dict(zip(addresses, [*addresses[1:], None], strict=True))
    read_before, pending = {addresses[0]: set()}, [addresses[0]]
    while pending:
        address = pending.pop()
        read = _still_read(at[address], read_before[address])
        for successor in _successors(at[address], following[address], addresses):
            if successor not in read_before or not read <= read_before[successor]:
                read_before[successor] = read_before.get(successor, set()) | read
                pending.append(successor)
    assert all(each.address in read_before for each in instructions if _is_wgmma(each)), "a wgmma was never reached"
    return [
        at[address]
        for address, read in sorted(read_before.items())
        if read and _written(at[address]) & {register for register, _ in read}
    ]
