"""Moving tiles between memory and registers, in any layout.

A tile is `ROWS` rows from `first_row` by `COLUMNS` columns from `first_column`, of one matrix of a `views.View`. Both
sizes are powers of two, and divide their starts. Every radix of a layout is a power of two too, so a tile's offsets are
those of its corner plus those of a tile at the origin: one 64-bit scalar, and 32-bit vectors that a loop can reuse.
"""

import triton
import triton.language as tl


@triton.jit
def _offset(index: tl.tensor, DIGITS: tl.constexpr, MULTIPLE: tl.constexpr) -> tl.tensor:
    """`MULTIPLE` divides `index`. The digits that this makes zero are left out, or they would hide the alignment."""
    offset = index * 0
    for i in tl.static_range(len(DIGITS)):
        if DIGITS[i].radix == 0:
            offset += index // DIGITS[i].divisor * DIGITS[i].stride
        elif DIGITS[i].divisor * DIGITS[i].radix > MULTIPLE:
            offset += index // DIGITS[i].divisor % DIGITS[i].radix * DIGITS[i].stride
    return offset


@triton.jit
def tile_addresses(
    base: tl.tensor, VIEW: tl.constexpr, place: tl.tuple, first_column: tl.tensor, row: tl.tensor, column: tl.tensor
) -> tl.tensor:
    OF_ROWS: tl.constexpr = tl.constexpr(VIEW.row_digits)
    OF_COLUMNS: tl.constexpr = tl.constexpr(VIEW.column_digits)
    matrix, first_row, rows = place
    if VIEW.batch_stride is None:
        base += _offset(matrix.to(tl.int64) * rows, OF_ROWS, 1)
    else:
        base += matrix.to(tl.int64) * VIEW.batch_stride
    base += _offset(first_row.to(tl.int64), OF_ROWS, row.shape[0])
    if VIEW.needs_wide_offsets:
        first_column, row, column = first_column.to(tl.int64), row.to(tl.int64), column.to(tl.int64)
    base += _offset(first_column, OF_COLUMNS, column.shape[0])
    return base + (_offset(row, OF_ROWS, 1)[:, None] + _offset(column, OF_COLUMNS, 1)[None, :])


@triton.jit
def row_starts(base: tl.tensor, VIEW: tl.constexpr, rows: tl.tuple) -> tl.tensor:
    """A column of pointers. `rows` is (matrix or column of matrices, indices of the rows, rows in a matrix)."""
    matrix, indices, count = rows
    zero = tl.zeros((), tl.int32)
    if VIEW is None:
        starts = zero  # A Triton function cannot return None, and this value is never read.
    else:
        starts = tile_addresses(base, VIEW, (matrix, zero, count), zero, indices.to(tl.int64), tl.arange(0, 1))
    return starts


@triton.jit
def operand_starts(values: tl.tensor, scales: tl.tensor, OPERAND: tl.constexpr, rows: tl.tuple) -> tl.tuple:
    of_values = row_starts(values, tl.constexpr(OPERAND.values), rows)
    return of_values, row_starts(scales, tl.constexpr(OPERAND.scales), rows)


@triton.jit
def load_tile(
    base: tl.tensor,
    VIEW: tl.constexpr,
    place: tl.tuple,
    first_column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RAGGED_ROWS: tl.constexpr,
    RAGGED_COLUMNS: tl.constexpr,
) -> tl.tensor:
    """`place` is (matrix, first row, rows in the matrix). Columns past the end are zero.

    Rows past the end repeat the last one. Their results are never stored, and this needs no branch around a load.
    """
    row, column = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    if RAGGED_ROWS:
        row = tl.minimum(row, place[2] - 1 - place[1])
    addresses = tile_addresses(base, VIEW, place, first_column, row, column)
    if RAGGED_COLUMNS:
        tile = tl.load(addresses, (first_column + column < VIEW.width)[None, :], other=0)
    else:
        tile = tl.load(addresses)
    return tile


@triton.jit
def store_tile(
    base: tl.tensor,
    VIEW: tl.constexpr,
    place: tl.tuple,
    first_column: tl.tensor,
    tile: tl.tensor,
    RAGGED_ROWS: tl.constexpr,
) -> None:
    """Rounds `tile` to the type of `base`."""
    row, column = tl.arange(0, tile.shape[0]), tl.arange(0, tile.shape[1])
    inside = tl.full(tile.shape, True, tl.int1)
    if RAGGED_ROWS:
        inside &= (row < place[2] - place[1])[:, None]
    if VIEW.width % tile.shape[1] != 0:
        inside &= (first_column + column < VIEW.width)[None, :]
    tl.store(tile_addresses(base, VIEW, place, first_column, row, column), tile.to(base.dtype.element_ty), inside)


@triton.jit
def load_row_values(base: tl.tensor, VIEW: tl.constexpr, place: tl.tuple, ROWS: tl.constexpr) -> tl.tensor:
    """One float for each row, as `[ROWS, 1]`."""
    return load_tile(base, VIEW, place, tl.zeros((), tl.int32), ROWS, 1, True, False).to(tl.float32)


@triton.jit
def _in_plain_order(tiled: tl.tensor) -> tl.tensor:
    """Undoes the order within the chunks of `layouts.TILED_CODES`, whose digits these are."""
    rows: tl.constexpr = tiled.shape[0]
    chunks: tl.constexpr = tiled.shape[1] // 16
    # The stored digits (c4, c3, c2) are put in the order (c2, c4), and c3 picks one of the two halves.
    low, high = tiled.reshape(rows, chunks, 4, 2, 2).permute(0, 1, 4, 2, 3).split()
    pairs = tl.join((low & 0x0F) | (high << 4), (low >> 4) | (high & 0xF0))
    return pairs.permute(0, 1, 2, 4, 3).reshape(rows, chunks * 16)


@triton.jit
def load_packed(
    codes: tl.tensor,
    scales: tl.tensor,
    OPERAND: tl.constexpr,
    place: tl.tuple,
    k_tile: tl.tensor,
    ROWS: tl.constexpr,
    TILE_K: tl.constexpr,
    RAGGED_ROWS: tl.constexpr,
    RAGGED_K: tl.constexpr,
) -> tl.tuple:
    """Plain code and scale bytes of the `TILE_K` elements from `k_tile * TILE_K`."""
    BYTES: tl.constexpr = TILE_K // 2
    BLOCKS: tl.constexpr = TILE_K // OPERAND.block
    code_tile = load_tile(
        codes, tl.constexpr(OPERAND.values), place, k_tile * BYTES, ROWS, BYTES, RAGGED_ROWS, RAGGED_K
    )
    scale_tile = load_tile(
        scales, tl.constexpr(OPERAND.scales), place, k_tile * BLOCKS, ROWS, BLOCKS, RAGGED_ROWS, RAGGED_K
    )
    if OPERAND.is_tiled:
        code_tile = _in_plain_order(code_tile)
    return code_tile, scale_tile


@triton.jit
def locate_tile(
    index: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """The place of tile number `index` of a `[batch, rows, WIDTH]` array, and its position along the row."""
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    down, strip = tl.cdiv(rows, ROWS), index // ACROSS
    return (strip // down, strip % down * ROWS, rows), index % ACROSS
