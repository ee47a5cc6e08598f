"""The host side of kernels/convert/convert_x.cu, which quantizes and arranges the activations ahead of a GEMM."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from fp4kit.backends.cuda.gemm import DENSE, Grouping, Quantization, x_operand, x_tensor_scale
from fp4kit.backends.cuda.jit.config import KERNELS, Config, CppType
from fp4kit.backends.cuda.jit.launch import Launch
from fp4kit.backends.cuda.jit.params import Pointer
from fp4kit.backends.cuda.operands import (
    CHUNK_SIZE,
    FLOAT_TYPES,
    FP8,
    VECTOR_BYTES,
    Arithmetic,
    PackedArgs,
    Parts,
    View,
    view,
)
from fp4kit.backends.cuda.plan import fitted
from fp4kit.backends.cuda.plan.chip import WARP_SIZE
from fp4kit.backends.interface import Dense, LinearProblem
from fp4kit.formats.layouts import ceil_div, round_up

_MOST_THREADS = 512
_SPARE_TOKENS = 256  # The GEMM reads the factors of a whole tile of tokens, present or not.


@dataclass(frozen=True)
class ConvertXConfig(Config):
    path = KERNELS / "convert/convert_x.cu"

    x: CppType
    operand: CppType
    nibbles: CppType
    quantization: Quantization
    terms: int
    is_grouped: bool
    sorts_x: bool
    threads: int


class ConvertXParams(NamedTuple):
    x: View | PackedArgs | Parts
    given_scale: View
    converted: Pointer
    token_factors: Pointer
    chunk_factors: Pointer
    sources: Pointer | None
    tokens: int


@dataclass(frozen=True)
class ConvertX:
    """Its scratch holds the activations, then a float for each token, and then for FP8 a bf16 for each chunk."""

    problem: LinearProblem
    arithmetic: Arithmetic
    for_plain_nibbles: bool  # Otherwise the activations keep their natural order.
    grouping: Grouping = DENSE

    @property
    def chunks(self) -> int:
        return ceil_div(self.problem.k, CHUNK_SIZE)

    @property
    def converted(self) -> Dense:
        """The activations as the GEMM finds them, at the start of the scratch. Each term counts as a matrix."""
        row = self.chunks * CHUNK_SIZE
        return Dense(self.arithmetic.dtype, (self.problem.m * row, row, 1), aligned=True)

    @property
    def token_factors(self) -> Pointer:
        return self.grouping.pointers.scratch + self._token_factors_offset

    @property
    def chunk_factors(self) -> Pointer:
        return self.grouping.pointers.scratch + self._chunk_factors_offset

    @property
    def found_scale(self) -> View | None:
        """The token factors, if they are NVFP4 tensor scales, which the GEMM's epilogue must then apply."""
        problem = self.problem
        if isinstance(problem.x, Dense) and problem.activations == "nvfp4" and not problem.input_scale_strides:
            return view(self.token_factors, (problem.m if problem.batch > 1 else 0, 1, 0))
        return None

    @property
    def scratch_bytes(self) -> int:
        if self.arithmetic != FP8:
            return self._chunk_factors_offset
        # The padding serves overruns of the token factors too, hence the extra chunk.
        return self._chunk_factors_offset + 2 * (self._tokens + _SPARE_TOKENS) * (self.chunks + 1)

    @property
    def _tokens(self) -> int:
        return self.problem.batch * self.problem.m

    @property
    def _token_factors_offset(self) -> int:
        matrices = self.problem.batch * self.arithmetic.terms
        return matrices * self.converted.strides[0] * self.arithmetic.dtype.itemsize

    @property
    def _chunk_factors_offset(self) -> int:
        return self._token_factors_offset + round_up(4 * self._tokens, VECTOR_BYTES)

    def launch(self) -> Launch:
        problem, grouping = self.problem, self.grouping
        x_type, x = x_operand(problem, grouping)
        config = ConvertXConfig(
            x=x_type,
            operand=FLOAT_TYPES[self.arithmetic.dtype],
            nibbles=CppType("PlainNibbles" if self.for_plain_nibbles else "RepackedNibbles"),
            quantization=Quantization.of(problem),
            terms=self.arithmetic.terms,
            is_grouped=grouping.sources is not None,
            sorts_x=grouping.needs_x_sorted(problem),
            threads=min(round_up(self.chunks, WARP_SIZE), _MOST_THREADS),
        )
        params = ConvertXParams(
            x=x,
            given_scale=x_tensor_scale(problem, grouping.pointers),
            converted=grouping.pointers.scratch,
            token_factors=self.token_factors,
            chunk_factors=self.chunk_factors,
            sources=grouping.sources,
            tokens=problem.m,
        )
        ctas = sum(group.tokens for group in grouping.groups) or self._tokens  # Listed groups leave padding unwritten.
        return Launch(config, params, ctas, config.threads, shares_sms=True)


def converting_cost(problem: LinearProblem, written_bytes: int) -> float:
    read_bytes = 2 * problem.batch * problem.m * problem.k
    return fitted.ConvertX.fixed + (read_bytes + written_bytes) / fitted.ConvertX.bytes_per_us
