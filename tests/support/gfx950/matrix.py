"""The matrix unit: `D = A @ B.T + C`, for square results of `size` 16 or 32.

Lane l holds row `l % size` of A and of B, and of that row the run of K numbered `l // size`. Of the result it holds
column `l % size`, and rows in runs of four that the groups of lanes take in turn.
"""

from functools import partial

import numpy as np

from support.gfx950.assembly import EmulationError
from support.gfx950.wave import LANE, LANES, bits, floats
from support.truth import ELEMENTS, SCALES

_ELEMENTS, _E8M0 = np.array(ELEMENTS), np.array(SCALES["mxfp4"])
_E2M1_FORMAT = 4
_RUN = 4


def _bfloat16_fragment(wave, instruction, side):
    return floats(wave.read_bytes(instruction.operands[1 + side]).view(np.uint16).astype(np.uint32) << 16)


def _fp4_fragment(wave, instruction, side):
    if instruction.modifiers.get(("cbsz", "blgp")[side]) != _E2M1_FORMAT:
        raise EmulationError("only E2M1 operands are modelled")
    pairs = wave.read_bytes(instruction.operands[1 + side])
    low, high = (instruction.modifiers.get(name, (0, 0))[side] for name in ("op_sel", "op_sel_hi"))
    scales = wave.read(instruction.operands[4 + side]) >> 8 * (2 * high + low) & 0xFF
    return _ELEMENTS[np.dstack((pairs % 16, pairs // 16)).reshape(LANES, -1)] * _E8M0[scales, None]


def _multiply(size, fragment, wave, instruction):
    a, b = (np.hstack(np.split(fragment(wave, instruction, side), LANES // size)) for side in range(2))
    product = a.astype(np.float64) @ b.T
    result, addend = instruction.operands[0], instruction.operands[3]
    run, within = np.divmod(np.arange(result.words)[:, None], _RUN)
    rows = (run * (LANES // size) + LANE // size) * _RUN + within
    before = wave.read_bytes(addend).view(np.float32).T if addend.kind == "vector" else floats(wave.read(addend))
    wave.vectors[result.value : result.value + result.words] = bits(before + product[rows, LANE % size])


HANDLERS = {
    "v_mfma_f32_16x16x32_bf16": partial(_multiply, 16, _bfloat16_fragment),
    "v_mfma_f32_32x32x16_bf16": partial(_multiply, 32, _bfloat16_fragment),
    "v_mfma_scale_f32_16x16x128_f8f6f4": partial(_multiply, 16, _fp4_fragment),
    "v_mfma_scale_f32_32x32x64_f8f6f4": partial(_multiply, 32, _fp4_fragment),
}
