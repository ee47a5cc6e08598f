"""The launch that rounds and arranges activations, and the scratch memory that it fills."""

from __future__ import annotations

from dataclasses import dataclass

from fp4kit.backends.cuda.compiler import Source
from fp4kit.backends.cuda.device_types import FLOAT_TYPES, VECTOR_BYTES, operand_fields, operand_type, view_fields
from fp4kit.backends.cuda.grouping import DENSE, Grouping
from fp4kit.backends.cuda.launch import CHUNK_SIZE, POINTER, WARP_SIZE, Launch
from fp4kit.backends.cuda.plans import FP8, Arithmetic
from fp4kit.backends.interface import Dense, LinearProblem, Packed, Strides
from fp4kit.formats.layouts import ceil_div

_MOST_THREADS = 512
_SPARE_TOKENS = 256  # The GEMM reads the factors of a whole tile of tokens, present or not.


def rounding(problem: LinearProblem) -> str:
    return f"Rounding::{(problem.activations or 'none').capitalize()}"


def given_scale_strides(problem: LinearProblem) -> Strides | None:
    """Of the tensor scale that comes with the activations."""
    return problem.x.tensor_scale_strides if isinstance(problem.x, Packed) else problem.input_scale_strides


@dataclass(frozen=True)
class Staging:
    """Scratch holds the activations, then a float for each token, then for FP8 a bf16 for each chunk."""

    problem: LinearProblem
    arithmetic: Arithmetic
    for_plain_nibbles: bool  # Otherwise the activations keep their natural order.
    grouping: Grouping = DENSE

    @property
    def chunks(self) -> int:
        return ceil_div(self.problem.k, CHUNK_SIZE)

    @property
    def activations(self) -> Dense:
        """Each term counts as a matrix."""
        row = self.chunks * CHUNK_SIZE
        return Dense(self.arithmetic.dtype, (self.problem.m * row, row, 1), aligned=True)

    @property
    def token_factors_offset(self) -> int:
        matrices = self.problem.batch * self.arithmetic.terms
        return matrices * self.activations.strides[0] * self.arithmetic.dtype.itemsize

    @property
    def chunk_factors_offset(self) -> int:
        return self.token_factors_offset + ceil_div(4 * self._tokens, VECTOR_BYTES) * VECTOR_BYTES

    @property
    def scratch_bytes(self) -> int:
        if self.arithmetic != FP8:
            return self.chunk_factors_offset
        # The padding serves overruns of the token factors too, hence the extra chunk.
        return self.chunk_factors_offset + 2 * (self._tokens + _SPARE_TOKENS) * (self.chunks + 1)

    @property
    def finds_token_scales(self) -> bool:
        """Whether the token factors are NVFP4 tensor scales, which the product's epilogue must apply."""
        problem = self.problem
        return isinstance(problem.x, Dense) and problem.activations == "nvfp4" and not problem.input_scale_strides

    @property
    def _tokens(self) -> int:
        return self.problem.batch * self.problem.m

    def launch(self) -> Launch:
        """Takes the pointers of x, its given scale, the three parts of the scratch, and the routing's sources."""
        problem = self.problem
        threads = min(ceil_div(self.chunks, WARP_SIZE) * WARP_SIZE, _MOST_THREADS)
        source = Source.of(
            "stage",
            x_operand=operand_type(problem.x, problem.k),
            operand_type=FLOAT_TYPES[self.arithmetic.dtype],
            nibbles="PlainNibbles" if self.for_plain_nibbles else "TiledNibbles",
            rounding=rounding(problem),
            terms=self.arithmetic.terms,
            sorts=self.grouping != DENSE,
            gathers=self.grouping.stages_to_gather,
            threads=threads,
        )
        x_fields = (*operand_fields(problem.x), *view_fields(given_scale_strides(problem)))
        return Launch(source, (*x_fields, *[POINTER] * 4, problem.m), self._tokens, threads, shares_sms=True)
