// Rows of a packed operand as plain bytes: in place if they are stored so, and otherwise gathered into scratch memory.
#pragma once
#include "formats.h"

enum { kTiledWord = 4, kCodeRun = 16 };

typedef struct {
  const uint8_t* bytes;
  int64_t stride;
} ByteRows;

typedef struct {
  ByteRows codes, scales;
} PlainRows;

typedef struct {
  const uint8_t* codes;
  const uint8_t* scales;
} PlainRow;

INLINE PlainRow row_at(PlainRows rows, int64_t row) {
  return (PlainRow){rows.codes.bytes + row * rows.codes.stride, rows.scales.bytes + row * rows.scales.stride};
}

INLINE PlainRow from_column(Format format, PlainRow row, int64_t column) {
  return (PlainRow){row.codes + column / 2, row.scales + blocks_in(format, column)};
}

INLINE float tensor_scale_of(Strides strides, const float* scales, int64_t matrix, int64_t row) {
  return scales ? load_float(kFloat32, scales, offset_of(strides, matrix, row, 0)) : 1.0f;
}

static int64_t gather_bytes(const Packed* packed, int64_t rows, int64_t k) {
  const bool in_place = !packed->codes.row_offsets && !packed->scales.row_offsets;
  return in_place ? 0 : rows * (k / 2 + blocks_in(packed->format, k));
}

INLINE void gather_row(const uint8_t* row, const int64_t* offsets, int64_t columns, int run, uint8_t* restrict plain) {
  for (int64_t column = 0; column < columns; column += run) {
    memcpy(plain + column, row + offsets[column], run);
  }
}

static ByteRows byte_rows(const Bytes* bytes, const uint8_t* data, RowRange rows, int64_t columns, uint8_t* scratch) {
  const uint8_t* matrix = data + rows.matrix * bytes->batch_stride;
  if (!bytes->row_offsets) {
    return (ByteRows){matrix + rows.first * bytes->row_stride, bytes->row_stride};
  }
  for (int64_t i = 0; i < rows.count; i++) {
    const uint8_t* row = matrix + bytes->row_offsets[rows.first + i];
    if (bytes->run % kCodeRun == 0) {
      gather_row(row, bytes->column_offsets, columns, kCodeRun, scratch + i * columns);
    } else {
      gather_row(row, bytes->column_offsets, columns, 1, scratch + i * columns);
    }
  }
  return (ByteRows){scratch, columns};
}

// In each pair of words, the high nibbles of the first change places with the low nibbles of the second.
static void untile_nibbles(uint8_t* codes, int64_t count) {
  for (uint8_t* pair = codes; pair < codes + count; pair += 2 * kTiledWord) {
    for (int i = 0; i < kTiledWord; i++) {
      const uint8_t difference = (pair[i] >> kCodeBits ^ pair[i + kTiledWord]) & kCodeMask;
      pair[i] ^= difference << kCodeBits;
      pair[i + kTiledWord] ^= difference;
    }
  }
}

// `scratch` holds `gather_bytes` for at least this many rows.
static PlainRows plain_rows(const Packed* packed, const PackedData* data, RowRange rows, int64_t k, uint8_t* scratch) {
  const int64_t code_bytes = rows.count * (k / 2);
  const ByteRows codes = byte_rows(&packed->codes, data->codes, rows, k / 2, scratch);
  if (packed->tiled) {
    untile_nibbles(scratch, code_bytes);
  }
  uint8_t* rest = scratch ? scratch + code_bytes : NULL;
  return (PlainRows){codes, byte_rows(&packed->scales, data->scales, rows, blocks_in(packed->format, k), rest)};
}
