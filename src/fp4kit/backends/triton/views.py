"""Operands as the kernels see them: values that are compiled in, and that say where each element lies."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fp4kit.backends.interface import Dense, Packed, Strides
from fp4kit.formats.layouts import TILED_CODES, Digit, Digits, Layout
from fp4kit.formats.spec import Format

MOST_TILE_ROWS = 256
MOST_TILE_COLUMNS = 1024
_CHUNK_BYTES = 16


@dataclass(frozen=True)
class View:
    """A `[batch, rows, width]` array. An element's offset is the sum of what its three indices add."""

    width: int
    batch_stride: int | None  # None if each matrix follows the last. One kernel then serves any number of rows.
    row_digits: Digits
    column_digits: Digits

    @property
    def needs_wide_offsets(self) -> bool:
        """Whether byte offsets within one row of tiles can pass 31 bits, if the elements are float32."""
        extents = (self.row_digits, MOST_TILE_ROWS), (self.column_digits, self.width + MOST_TILE_COLUMNS)
        return sum((d.radix or size // d.divisor + 1) * d.stride for digits, size in extents for d in digits) >= 2**29

    @property
    def within_rows(self) -> View:
        """The view from a column of pointers, one to the start of each of a tile's rows, wherever those lie."""
        return View(self.width, 0, (), self.column_digits)


@dataclass(frozen=True)
class Operand:
    """An operand holds floats, or else codes and their scales."""

    values: View
    scales: View | None = None
    block: int = 0
    is_tiled: bool = False  # The codes of each 16 bytes are in the prepared order.

    @property
    def within_rows(self) -> Operand:
        return replace(self, values=self.values.within_rows, scales=self.scales and self.scales.within_rows)


@dataclass(frozen=True)
class Output:
    """A GEMM's result, and the values for each token or weight row that its epilogue applies."""

    out: View
    token_scale: View | None = None
    weight_scale: View | None = None
    bias: View | None = None

    @property
    def within_rows(self) -> Output:
        applied = (self.token_scale, self.weight_scale, self.bias)
        return Output(self.out.within_rows, *(view and view.within_rows for view in applied))

    @property
    def within_weight_rows(self) -> Output:
        return replace(self.within_rows, out=self.out, token_scale=self.token_scale)


def strided(strides: Strides, rows: int, width: int) -> View:
    batch, row, column = strides
    return View(width, None if batch and batch == rows * row else batch, (Digit(1, 0, row),), (Digit(1, 0, column),))


def contiguous(width: int) -> View:
    return strided((width, width, 1), 1, width)


def contiguous_packed(format: Format, k: int) -> Operand:
    return Operand(contiguous(k // 2), contiguous(k // format.block), format.block)


def _stored(layout: Layout, strides: Strides, rows: int, width: int, format: Format) -> View:
    if layout.is_plain:
        return strided(strides, rows, width)
    row_digits, column_digits = layout.addressing(width, format)
    if layout == TILED_CODES:
        # A chunk is loaded whole, as it lies, and put in order in registers.
        column_digits = (*(d for d in column_digits if d.divisor >= _CHUNK_BYTES), Digit(1, _CHUNK_BYTES, 1))
        width = -(-width // _CHUNK_BYTES) * _CHUNK_BYTES
    return View(width, strides[0], row_digits, column_digits)


def operand(described: Dense | Packed, rows: int, k: int) -> Operand:
    if isinstance(described, Dense):
        return Operand(strided(described.strides, rows, k))
    format = described.format
    return Operand(
        _stored(described.code_layout, described.code_strides, rows, k // 2, format),
        _stored(described.scale_layout, described.scale_strides, rows, k // format.block, format),
        format.block,
        described.code_layout == TILED_CODES,
    )
