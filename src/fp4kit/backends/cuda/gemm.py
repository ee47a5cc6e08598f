"""What the host sides of the GEMV and the GEMMs share: their pointers, their schedule and their epilogue."""

from __future__ import annotations

import enum
import math
import struct
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fp4kit.backends.cuda.jit.config import CppType
from fp4kit.backends.cuda.jit.params import Pointer
from fp4kit.backends.cuda.operands import (
    FLOAT_TYPES,
    NO_TENSOR,
    PAST_ANY_INDEX,
    TILE_K,
    PackedArgs,
    Parts,
    StackedPart,
    View,
    float_type_code,
    operand_type,
    packed_args,
    view,
)
from fp4kit.backends.gates import GeGLU, SquaredReLU, SwiGLU
from fp4kit.backends.interface import Dense, LinearProblem, Packed, Strides
from fp4kit.formats.layouts import ceil_div

BARRIER_BYTES = 8
# Memory delivers this much between two kernels. More is evicted, or delays the kernel that is still running.
PREFETCH_BYTES = 3 << 20


class GemmPointers(NamedTuple):
    """Where a GEMM finds its operands among the pointers of a call. The defaults are those of `linear`."""

    x: Pointer = Pointer("x")  # For a packed x, these are its codes.
    x_scales: Pointer = Pointer("x_scales")
    x_tensor_scale: Pointer = Pointer("x_tensor_scale")
    codes: Pointer = Pointer("codes")
    scales: Pointer = Pointer("scales")
    tensor_scale: Pointer = Pointer("tensor_scale")
    bias: Pointer = Pointer("bias")
    out: Pointer = Pointer("out")
    scratch: Pointer = Pointer("scratch")


class RoutingArgs(NamedTuple):
    """A dense GEMM takes the defaults. kernels/moe/routing.cuh explains the members."""

    ids: Pointer | None = None
    weights: Pointer | None = None
    positions: Pointer | None = None
    sources: Pointer | None = None
    tiles: Pointer | None = None
    has_wide_ids: int = 0
    weight_type: int = 0
    top_k: int = 0
    experts: int = 0


class ScheduleKind(enum.Enum):
    """Which part of the output a CTA computes. kernels/scheduler/schedule.cuh explains each."""

    DENSE = "Dense"
    SORTED = "Sorted"
    INDEXED = "Indexed"
    SLOT = "Slot"
    SLOT_SUM = "SlotSum"
    LISTED = "Listed"


class Group(NamedTuple):
    """One product of a listed schedule. kernels/scheduler/group_list.cuh explains the members."""

    out: Pointer | None
    first_token: int
    tokens: int
    first_token_tile: int


@dataclass(frozen=True)
class Grouping:
    """What sets a grouped GEMM apart from a dense one: either of a mixture of experts, or that of a list of groups.

    A grouped GEMM's problem has a batch of one, and the tokens of all groups. A weight of experts keeps their stride.
    """

    schedule: ScheduleKind
    token_tiles: int = 0  # No routing can fill more tiles than this.
    routing: RoutingArgs | Parts = RoutingArgs()  # noqa: RUF009 (it is immutable)
    pointers: GemmPointers = GemmPointers()  # noqa: RUF009
    groups: tuple[Group, ...] = ()  # Those of a listed schedule. The names of each one's pointers end in its number.

    @property
    def is_dense(self) -> bool:
        return self.schedule == ScheduleKind.DENSE

    @property
    def sources(self) -> Pointer | None:
        """A mixture of experts' table of each position's token and expert."""
        return self.routing.sources if isinstance(self.routing, RoutingArgs) else None

    def needs_x_sorted(self, problem: LinearProblem) -> bool:
        """Whether `convert_x` must first copy the caller's tokens into the order of the positions."""
        return self.schedule == ScheduleKind.SORTED and problem.gate is not None

    def tiles_along_m(self, problem: LinearProblem, tile_m: int) -> int:
        return self.token_tiles or problem.batch * ceil_div(problem.m, tile_m)


DENSE = Grouping(ScheduleKind.DENSE)


class Quantization(enum.Enum):
    """The format that a kernel quantizes the activations to."""

    NONE = "None"
    MXFP4 = "Mxfp4"
    NVFP4 = "Nvfp4"
    FP8 = "Fp8"

    @staticmethod
    def of(problem: LinearProblem) -> Quantization:
        return Quantization[(problem.activations or "none").upper()]


def x_args(x: Dense | Packed, pointers: GemmPointers) -> View | PackedArgs:
    return view(pointers.x, x.strides) if isinstance(x, Dense) else packed_args(x, pointers.x, pointers.x_scales)


def _listed(operand: Packed, codes: Pointer, scales: Pointer, grouping: Grouping) -> list[PackedArgs]:
    numbers = range(len(grouping.groups))
    return [packed_args(operand, Pointer(f"{codes.name}_{i}"), Pointer(f"{scales.name}_{i}")) for i in numbers]


def x_operand(problem: LinearProblem, grouping: Grouping) -> tuple[CppType, View | PackedArgs | Parts]:
    x, pointers = problem.x, grouping.pointers
    if not grouping.groups:
        return operand_type(x, problem.k), x_args(x, pointers)
    assert isinstance(x, Packed)
    tensors = _listed(x, pointers.x, pointers.x_scales, grouping)
    parts = [StackedPart(tensor, group.first_token) for tensor, group in zip(tensors, grouping.groups, strict=True)]
    args = Parts.padded(parts, StackedPart(NO_TENSOR, PAST_ANY_INDEX))
    return operand_type(x, problem.k, "StackedRows<kMostGroups>"), args


def x_tensor_scale(problem: LinearProblem, pointers: GemmPointers) -> View:
    """The tensor scale that the caller gives with the activations."""
    strides = problem.x.tensor_scale_strides if isinstance(problem.x, Packed) else problem.input_scale_strides
    return view(pointers.x_tensor_scale, strides)


def weight_args(problem: LinearProblem, pointers: GemmPointers) -> PackedArgs:
    return packed_args(problem.weight, pointers.codes, pointers.scales)


def weight_operand(problem: LinearProblem, grouping: Grouping) -> tuple[CppType, PackedArgs | Parts]:
    weight, k, pointers = problem.weight, problem.k, grouping.pointers
    if grouping.groups:
        args = Parts.padded(_listed(weight, pointers.codes, pointers.scales, grouping), NO_TENSOR)
        return operand_type(weight, k, "ListedMatrices<kMostGroups>"), args
    if problem.separate_up:
        gates, ups = weight_args(problem, pointers), packed_args(weight, Pointer("up_codes"), Pointer("up_scales"))
        args = Parts((StackedPart(gates, 0), StackedPart(ups, problem.stored_rows)))
        return operand_type(weight, k, "StackedRows<2>"), args
    return operand_type(weight, k), weight_args(problem, pointers)


def gate_rows(problem: LinearProblem) -> int:
    """How many gate rows the weight stores ahead of its up rows."""
    return problem.n // 2 if problem.gate and problem.gate._has_halves else 0


class OutputArgs(NamedTuple):
    out: View
    bias: View
    row_scale: View
    token_scale: View
    bias_type: int
    tokens: int
    rows: int


def _gate_type(gate: SwiGLU | GeGLU) -> str:
    if isinstance(gate, GeGLU):
        return "GeGluTanh" if gate.approximate == "tanh" else "GeGluErf"
    numbers = gate.alpha, gate.limit or math.inf, gate.up_offset
    bits = ", ".join(f"0x{struct.pack('>f', number).hex()}u" for number in numbers)
    return f"SwiGlu<{bits}>"


def has_paired_results(problem: LinearProblem) -> bool:
    """Whether the results of an even row and the next are adjacent and aligned."""
    batch, row, column = problem.out.strides
    return problem.out.aligned and column == 1 and math.gcd(batch, row, problem.n) % 2 == 0


def output_type(problem: LinearProblem) -> CppType:
    element, gate = FLOAT_TYPES[problem.out.dtype], problem.gate
    if isinstance(gate, (SwiGLU, GeGLU)):
        return CppType(f"GatedOutput<{element}, {_gate_type(gate)}>")
    template = "SquaredReluOutput" if isinstance(gate, SquaredReLU) else "Output"
    return CppType(f"{template}<{element}, {str(has_paired_results(problem)).lower()}>")


def output_args(problem: LinearProblem, pointers: GemmPointers, found_scale: View | None = None) -> OutputArgs:
    """`found_scale` holds the tokens' tensor scales if `convert_x` has derived them."""
    bias = problem.bias
    bias_strides: Strides | None = bias.strides if bias else None
    return OutputArgs(
        out=view(pointers.out, problem.out.strides),
        bias=view(pointers.bias, bias_strides),
        row_scale=view(pointers.tensor_scale, problem.weight.tensor_scale_strides),
        token_scale=found_scale or x_tensor_scale(problem, pointers),
        bias_type=float_type_code(bias.dtype) if bias else 0,
        tokens=problem.m,
        rows=problem.n,
    )


def prefetch_k_tiles(problem: LinearProblem, tile_n: int, split_k: int, resident_ctas: int) -> int:
    """How much of its K each CTA fetches into L2 before it starts."""
    rows_in_flight = min(problem.batch * problem.n * split_k, resident_ctas * tile_n)
    return min(PREFETCH_BYTES // (rows_in_flight * TILE_K // 2), ceil_div(problem.k, TILE_K))


def split_k_bytes(threads: int, units: int, width: int, split_k: int) -> int:
    """The size of `SplitKReduction` in kernels/epilogue/split_k.cuh."""
    return max((split_k - 1) * ceil_div(units, split_k) * threads, 1) * width * torch.float32.itemsize
