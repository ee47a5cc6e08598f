"""Loads and stores. Each completes at once."""

import re
from functools import partial

import numpy as np

from support.gfx950.assembly import M0, EmulationError
from support.gfx950.wave import LANE, LANES, WORD

_WORDS = {"dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}
_LOADS = {"ubyte": 1, "sbyte": 1, "ushort": 2, "sshort": 2} | _WORDS
# The bytes of the register that a store takes.
_STORES = {"byte": (0, 1), "short": (0, 2), "byte_d16_hi": (2, 3), "short_d16_hi": (2, 4)}
_STORES |= {name: (0, size) for name, size in _WORDS.items()}
_LDS_WORDS = {"b32": 4, "b64": 8, "b96": 12, "b128": 16}
_LDS_READS = {"u8": 1, "u16": 2} | _LDS_WORDS
_LDS_WRITES = {"b8": (0, 1), "b16": (0, 2), "b8_d16_hi": (2, 3), "b16_d16_hi": (2, 4)}
_LDS_WRITES |= {name: (0, size) for name, size in _LDS_WORDS.items()}


def _spans(starts, size):
    return starts.astype(np.int64)[:, None] + np.arange(size)


def _offset(instruction):
    return instruction.modifiers.get("offset", 0)


def _scalar_load(wave, instruction):
    destination, base, offset = instruction.operands
    start = wave.scalar(base) + wave.scalar(offset) + _offset(instruction)
    wave.set_scalar(destination, int.from_bytes(wave.memory.read(start + np.arange(4 * destination.words)), "little"))


def _global_addresses(wave, instruction, address, size):
    """Each lane's first byte, and the lanes that reach memory."""
    base = instruction.operands[-1]
    starts = wave.read_wide(address) if base.kind == "off" else wave.read(address).astype(np.int64) + wave.scalar(base)
    return starts.astype(np.int64) + _offset(instruction), wave.active


def _buffer_addresses(wave, instruction, address, size):
    """Lanes past the descriptor's range load zeros and store nothing, which is how Triton masks them."""
    descriptor, shift = (wave.scalar(operand) for operand in instruction.operands[-2:])
    base, stride, limit = descriptor % 2**48, descriptor >> 48 & 0xFFFF, descriptor >> 64 & WORD
    if stride:
        raise EmulationError("only raw buffers are modelled")
    offsets = wave.read(address).astype(np.int64) if "offen" in instruction.modifiers else np.zeros(LANES, np.int64)
    offsets += _offset(instruction)
    return base + shift + offsets, wave.active & (offsets + size <= limit)


def _load(locate, size, wave, instruction):
    into_lds = "lds" in instruction.modifiers or "_lds_" in instruction.opcode
    starts, reaching = locate(wave, instruction, instruction.operands[0 if into_lds else 1], size)
    data = np.zeros((LANES, size), np.uint8)
    data[reaching] = wave.memory.read(_spans(starts[reaching], size))
    if instruction.opcode.endswith(("sbyte", "sshort")):
        data = data.view(f"i{size}").astype(np.int32).view(np.uint8)
    if into_lds:
        targets = wave.scalars[M0] + _offset(instruction) + LANE * size
        wave.lds.write(_spans(targets[wave.active], size), data[wave.active])
    else:
        wave.write_bytes(instruction.operands[0], data[wave.active])


def _store(locate, data_position, start, stop, wave, instruction):
    starts, reaching = locate(wave, instruction, instruction.operands[1 - data_position], stop - start)
    data = wave.read_bytes(instruction.operands[data_position])
    wave.memory.write(_spans(starts[reaching], stop - start), data[reaching, start:stop])


def _lds_spans(wave, instruction, address, size):
    """One array of addresses, or two for the instructions that reach two places."""
    offsets = [_offset(instruction)]
    if instruction.opcode.startswith(("ds_read2", "ds_write2")):
        unit = size * (64 if "st64" in instruction.opcode else 1)
        offsets = [instruction.modifiers.get(name, 0) * unit for name in ("offset0", "offset1")]
    return [_spans(wave.read(address)[wave.active] + np.uint32(offset), size) for offset in offsets]


def _lds_read(size, wave, instruction):
    destination, address = instruction.operands
    wave.write_bytes(destination, wave.lds.read(np.hstack(_lds_spans(wave, instruction, address, size))))


def _lds_read_transposed(element_bytes, wave, instruction):
    """Each 16 lanes read a matrix of 16 columns, 8 bytes a lane in row-major order. Each lane keeps one column."""
    destination, address = instruction.operands
    data = wave.lds.read(*_lds_spans(wave, instruction, address, 8))
    wave.write_bytes(destination, data.reshape(LANES // 16, -1, 16, element_bytes).swapaxes(1, 2).reshape(LANES, 8))


def _lds_write(start, stop, wave, instruction):
    address, *sources = instruction.operands
    for spans, source in zip(_lds_spans(wave, instruction, address, stop - start), sources, strict=True):
        wave.lds.write(spans, wave.read_bytes(source)[wave.active, start:stop])


def _gather_lanes(wave, instruction):
    destination, address, source = instruction.operands
    lanes = (wave.read(address) + _offset(instruction)) // 4 % LANES
    wave.write(destination, np.where(wave.active, wave.read(source), 0)[lanes])


def _swap_lanes(wave, instruction):
    """The one swizzle that the kernels use: neighbouring groups of lanes change places."""
    destination, source = instruction.operands
    swap = re.fullmatch(r"swizzle\(SWAP,(\d+)\)", instruction.text.rpartition("offset:")[2])
    if swap is None:
        raise EmulationError(f"unknown swizzle in {instruction.text!r}")
    wave.write(destination, np.where(wave.active, wave.read(source), 0)[LANE ^ int(swap[1])])


HANDLERS = {
    **{f"s_load_dword{suffix}": _scalar_load for suffix in ("", "x2", "x4", "x8", "x16")},
    **{f"global_load_{name}": partial(_load, _global_addresses, size) for name, size in _LOADS.items()},
    **{f"global_load_lds_{name}": partial(_load, _global_addresses, _WORDS[name]) for name in ("dword", "dwordx4")},
    **{f"buffer_load_{name}": partial(_load, _buffer_addresses, size) for name, size in _LOADS.items()},
    **{f"global_store_{name}": partial(_store, _global_addresses, 1, *part) for name, part in _STORES.items()},
    **{f"buffer_store_{name}": partial(_store, _buffer_addresses, 0, *part) for name, part in _STORES.items()},
    **{f"ds_read_{name}": partial(_lds_read, size) for name, size in _LDS_READS.items()},
    **{f"ds_write_{name}": partial(_lds_write, *part) for name, part in _LDS_WRITES.items()},
    **{f"ds_read{pair}_b{8 * size}": partial(_lds_read, size) for pair in ("2", "2st64") for size in (4, 8)},
    **{f"ds_write{pair}_b{8 * size}": partial(_lds_write, 0, size) for pair in ("2", "2st64") for size in (4, 8)},
    "ds_read_b64_tr_b8": partial(_lds_read_transposed, 1),
    "ds_read_b64_tr_b16": partial(_lds_read_transposed, 2),
    "ds_bpermute_b32": _gather_lanes,
    "ds_swizzle_b32": _swap_lanes,
}
