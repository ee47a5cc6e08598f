"""The registers of one wavefront. A scalar value is a Python integer, and a vector value is 64 uint32 lanes."""

import functools

import numpy as np

from support.gfx950.assembly import EXEC, VCC, Operand

LANES = 64
LANE = np.arange(LANES)
WORD = 0xFFFFFFFF
SIGN = np.uint32(1 << 31)
EXEC_MASK, VCC_MASK = Operand("scalar", EXEC, 2), Operand("scalar", VCC, 2)


def floats(words):
    return words.view(np.float32)


def signed(words):
    return words.view(np.int32)


def bits(values):
    return np.asarray(values, np.float32).view(np.uint32)


def sign_extend(value, width):
    half = 1 << (width - 1)
    return (value + half) % (2 * half) - half


@functools.lru_cache(4096)
def _in_every_lane(word):
    words = np.full(LANES, word, np.uint32)
    words.flags.writeable = False
    return words


class Wave:
    def __init__(self, memory, lds):
        self.memory, self.lds = memory, lds
        self.scalars = [WORD] * 128
        self.vectors = np.full((512, LANES), WORD, np.uint32)
        self.scc = False
        self.executed = []
        self.active, self._all_active = np.ones(LANES, bool), True

    def scalar(self, operand):
        if operand.kind == "constant":
            return operand.value
        if operand.words == 1:
            return self.scalars[operand.value]
        return sum(self.scalars[operand.value + i] << 32 * i for i in range(operand.words))

    def set_scalar(self, operand, value):
        for i in range(operand.words):
            self.scalars[operand.value + i] = int(value) >> 32 * i & WORD
        if operand.value == EXEC:
            self.active = self.mask(EXEC_MASK)
            self._all_active = self.active.all()

    def mask(self, operand):
        packed = (self.scalar(operand) % 2**LANES).to_bytes(LANES // 8, "little")
        return np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little").astype(bool)

    def set_mask(self, operand, lanes):
        self.set_scalar(operand, int.from_bytes(np.packbits(lanes & self.active, bitorder="little"), "little"))

    def read(self, operand, word=0):
        if operand.kind == "vector":
            return self.vectors[operand.value + word].copy()
        return _in_every_lane(self.scalar(operand) >> 32 * word & WORD)

    def write(self, operand, values, word=0):
        if self._all_active:
            self.vectors[operand.value + word] = values
        else:
            np.copyto(self.vectors[operand.value + word], values, casting="unsafe", where=self.active)

    def read_wide(self, operand):
        return self.read(operand).astype(np.uint64) | self.read(operand, 1).astype(np.uint64) << np.uint64(32)

    def write_wide(self, operand, values):
        self.write(operand, values)
        self.write(operand, values >> np.uint64(32), 1)

    def read_bytes(self, operand):
        """As `[lanes, bytes]`."""
        return self.vectors[operand.value : operand.value + operand.words].T.copy().view(np.uint8)

    def write_bytes(self, operand, data):
        """`data` has a row for each active lane, and is extended with zeros."""
        padded = np.zeros((len(data), 4 * operand.words), np.uint8)
        padded[:, : data.shape[1]] = data
        self.vectors[operand.value : operand.value + operand.words, self.active] = padded.view(np.uint32).T
