"""Operands as the kernels see them: a C++ type for what is compiled in, and an argument struct for the rest."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fp4kit.backends.cuda.jit.config import CppType
from fp4kit.backends.cuda.jit.params import Params, Pointer
from fp4kit.backends.interface import Dense, LinearProblem, Packed, Strides
from fp4kit.formats.spec import NVFP4

# kernels/common/common.cuh defines these sizes too, and explains them.
CHUNK_SIZE = 32
TILE_K = 128
MMA_ROWS = 16
MMA_TOKENS = 8
WGMMA_ROWS = 64
MOST_GROUPS = 16  # This one is in kernels/scheduler/group_list.cuh.
PAST_ANY_INDEX = 2**31 - 1

VECTOR_BYTES = 16
_WORD_BYTES = 4
FLOAT_TYPES = {
    torch.bfloat16: CppType("Bf16"),
    torch.float16: CppType("Fp16"),
    torch.float32: CppType("Fp32"),
    torch.float8_e4m3fn: CppType("E4m3"),
}


@dataclass(frozen=True)
class Arithmetic:
    """What the tensor cores multiply. The activations are a sum of `terms` matrices of `dtype`."""

    dtype: torch.dtype
    terms: int = 1

    def __str__(self) -> str:
        return f"{self.terms}x{FLOAT_TYPES[self.dtype].lower()}"


FP8 = Arithmetic(torch.float8_e4m3fn)


def exact_arithmetic(problem: LinearProblem) -> Arithmetic:
    """The cheapest 16-bit arithmetic that holds both operands."""
    x, weight = problem.x, problem.weight
    if not isinstance(x, Dense) or problem.activations or x.dtype == torch.bfloat16:
        return Arithmetic(torch.bfloat16)
    if x.dtype == torch.float16 and (weight.format == NVFP4 or math.isfinite(scale_spread(weight))):
        return Arithmetic(torch.float16)
    return Arithmetic(torch.bfloat16, terms=2)


def float_type_code(dtype: torch.dtype) -> int:
    """The value of `FloatType` in kernels/common/floats.cuh."""
    return (torch.bfloat16, torch.float16, torch.float32).index(dtype)


def is_repacked(operand: Packed) -> bool:
    """Whether `prepare` has put it in the kernels' own layout."""
    return operand.code_layout.key == "tiled"


def scale_spread(operand: Packed) -> float:
    """How many binades `prepare` promises that each row's scales lie within."""
    return operand.scale_layout.spread


def has_vectors(operand: Dense) -> bool:
    """Whether every row is contiguous and starts on a 16-byte boundary."""
    *outer, column = operand.strides
    return operand.aligned and column == 1 and all(s * operand.dtype.itemsize % VECTOR_BYTES == 0 for s in outer)


def _alignment(operand: Packed, *strides: int) -> int:
    return math.gcd(VECTOR_BYTES, *strides) if operand.aligned else 1


def has_code_vectors(operand: Packed) -> bool:
    """Whether each chunk's codes are one aligned vector."""
    *outer, column = operand.code_strides
    return column == 1 and _alignment(operand, *outer) == VECTOR_BYTES


def has_copyable_rows(operand: Packed) -> bool:
    """Whether a row's codes are aligned vectors, one after the other, and its scales aligned words."""
    *outer, column = operand.scale_strides
    has_scale_words = operand.scale_layout.key in ("plain", "nvidia") and column == 1
    has_code_rows = operand.code_layout.is_plain and has_code_vectors(operand)
    return has_code_rows and has_scale_words and _alignment(operand, *outer) >= _WORD_BYTES


def _strided(operand: Packed, strides: Strides, widest: int) -> str:
    batch, row, column = strides
    return f"Strided<{row}, {column}, {min(_alignment(operand, batch, row), widest) if column == 1 else 1}>"


def _code_layout(operand: Packed, k: int) -> str:
    if is_repacked(operand):
        return f"RepackedCodes<{k // 2}>"
    if operand.code_layout.key == "aiter":
        return f"AiterCodes<{k // 2}, {_alignment(operand, operand.code_strides[0])}>"
    return _strided(operand, operand.code_strides, VECTOR_BYTES)


def _scale_layout(operand: Packed, k: int) -> str:
    columns, key = k // operand.format.block, operand.scale_layout.key
    if is_repacked(operand):
        return f"RepackedScales<{columns}, {TILE_K // operand.format.block}>"
    if key == "aiter":
        return f"AiterScales<{columns}>"
    if key == "nvidia":
        return f"NvidiaScales<{columns}, {_alignment(operand, operand.scale_strides[0])}>"
    return _strided(operand, operand.scale_strides, widest=2)


def operand_type(operand: Dense | Packed, k: int, args: str | None = None) -> CppType:
    """`args` names a struct of kernels/fp4/tensor_lists.cuh, for an operand that is several allocations."""
    if isinstance(operand, Dense):
        return CppType(f"Dense<{FLOAT_TYPES[operand.dtype]}, {k}, {str(has_vectors(operand)).lower()}>")
    narrow = str(math.isfinite(scale_spread(operand))).lower()
    format = operand.format.name.capitalize()
    layouts = f"{_code_layout(operand, k)}, {_scale_layout(operand, k)}"
    return CppType(f"Packed<{format}, {layouts}, {k}, {narrow}{f', {args}' if args else ''}>")


class View(NamedTuple):
    data: Pointer
    batch_stride: int
    row_stride: int
    column_stride: int


class PackedArgs(NamedTuple):
    codes: Pointer | None
    scales: Pointer | None
    code_batch_stride: int
    scale_batch_stride: int


class StackedPart(NamedTuple):
    tensor: PackedArgs
    first_row: int


NO_TENSOR = PackedArgs(None, None, 0, 0)


@dataclass(frozen=True)
class Parts:
    """A struct whose only member is the array `parts`."""

    parts: tuple[Params, ...]

    @staticmethod
    def padded(groups: Sequence[Params], unused: Params) -> Parts:
        """One kernel serves any number of groups."""
        return Parts((*groups, *[unused] * (MOST_GROUPS - len(groups))))

    def _asdict(self) -> dict[str, Params]:
        return {f"parts[{i}]": part for i, part in enumerate(self.parts)}


def view(data: Pointer, strides: Strides | None) -> View:
    """An operand without strides is absent, and each call gives a null pointer for it."""
    return View(data, *(strides or (0, 0, 0)))


def packed_args(operand: Packed, codes: Pointer, scales: Pointer) -> PackedArgs:
    return PackedArgs(codes, scales, operand.code_strides[0], operand.scale_strides[0])
