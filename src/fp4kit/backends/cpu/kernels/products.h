// `linear` for a few tokens: the weight is decoded in registers and multiplied at once.
//
// x is staged as floats. An item of work is a panel of kPanelRows weight rows, which meets the tokens kTileTokens at a
// time. K is cut into spans, so that a tile's part of x stays in the L1 cache while the panel's rows stream past it.
// One thread sums each output, in an order that the shape fixes, so the number of threads never changes a bit.
#pragma once
#include "staging.h"

enum { kPanelRows = 32, kSpanFloats = 4096, kPrefetchBytes = 4096, kCacheLine = 64 };
enum { kChunkVectors = kChunk / kLanes };

typedef struct {
  const Linear* problem;
  const LinearData* data;
  const float* staged;
} Product;

// Staged tokens, from some column on.
typedef struct {
  const float* values;
  int64_t stride;
} Tile;

// How far ahead of the bytes in use to prefetch.
typedef struct {
  int64_t codes, scales;
} Lead;

// The last chunk of a row that ends within it, padded with zeros.
typedef struct {
  uint8_t codes[kChunk / 2];
  uint8_t scales[kChunk / kNvfp4Block];
} ShortChunk;

static ShortChunk short_chunk(Format format, PlainRow row, int count) {
  ShortChunk chunk = {0};
  memcpy(chunk.codes, row.codes, count / 2);
  memcpy(chunk.scales, row.scales, blocks_in(format, count));
  return chunk;
}

INLINE PlainRow next_chunk(Format format, PlainRow row) {
  return from_column(format, row, kChunk);
}

INLINE Floats load_vector(const float* values) {
  Floats vector;
  memcpy(&vector, values, sizeof vector);
  return vector;
}

// The address may lie outside the weight, so it is not formed as a pointer into it.
INLINE void prefetch(const uint8_t* bytes, int64_t lead) {
  __builtin_prefetch((const void*)((uintptr_t)bytes + lead));
}

// Independent sums for each token: enough in all to hide the latency of an addition.
INLINE int chains(int tokens) {
  return tokens <= 2 ? 4 : 2;
}

INLINE void add_chunk(Format format, int tokens, PlainRow row, Tile x, Floats* sums) {
  Floats weights[kChunkVectors];
  decode_chunk(format, row.codes, row.scales, weights);
  UNROLL
  for (int i = 0; i < kChunkVectors; i++) {
    UNROLL
    for (int token = 0; token < tokens; token++) {
      Floats* sum = sums + token * chains(tokens) + i % chains(tokens);
      *sum = multiply_add(weights[i], load_vector(x.values + token * x.stride + i * kLanes), *sum);
    }
  }
}

// Adds the products of `count` columns to `totals`, which holds a token every kPanelRows.
INLINE void add_row(Format format, int tokens, PlainRow row, Tile x, int count, Lead lead, float* totals) {
  Floats sums[kTileTokens * 4] = {0};
  for (; count >= kChunk; count -= kChunk, x.values += kChunk, row = next_chunk(format, row)) {
    prefetch(row.codes, lead.codes);
    prefetch(row.scales, lead.scales);
    add_chunk(format, tokens, row, x, sums);
  }
  if (count) {
    const ShortChunk rest = short_chunk(format, row, count);
    add_chunk(format, tokens, (PlainRow){rest.codes, rest.scales}, x, sums);
  }
  UNROLL
  for (int token = 0; token < tokens; token++) {
    Floats sum = sums[token * chains(tokens)];
    UNROLL
    for (int i = 1; i < chains(tokens); i++) {
      sum += sums[token * chains(tokens) + i];
    }
    totals[token * kPanelRows] += sum_lanes(sum);
  }
}

INLINE void multiply_tile_as(Format format, int tokens, PlainRows panel, int rows, Tile x, int64_t k, float* totals) {
  const int span = least(kSpanFloats / tokens / kChunk * kChunk, k);
  const int rows_ahead = ceil_div(kPrefetchBytes, span / 2);
  const Lead lead = {rows_ahead * panel.codes.stride, rows_ahead * panel.scales.stride};
  for (int64_t column = 0; column < k; column += span) {
    const Tile part = {x.values + column, x.stride};
    for (int i = 0; i < rows; i++) {
      const PlainRow row = from_column(format, row_at(panel, i), column);
      add_row(format, tokens, row, part, least(span, k - column), lead, totals + i);
    }
  }
}

// The number of tokens must be a constant, for the sums to live in registers.
INLINE void multiply_tile(Format format, int tokens, PlainRows panel, int rows, Tile x, int64_t k, float* totals) {
  UNROLL
  for (int constant = 1; constant <= kTileTokens; constant++) {
    if (tokens == constant) {
      multiply_tile_as(format, constant, panel, rows, x, k, totals);
    }
  }
}

// Applies the tensor scale and the bias to one token's sums over at most kSegment rows, and stores them.
static void finish(const Linear* problem, const LinearData* data, RowRange rows, int64_t token, float* sums) {
  float operands[kSegment];
  if (data->weight.tensor_scale) {
    const Strides strides = problem->weight.tensor_scale;
    const Dense along_rows = {kFloat32, {.column = strides.row}};
    const int64_t offset = offset_of(strides, rows.matrix, rows.first, 0);
    load_floats(&along_rows, data->weight.tensor_scale, offset, rows.count, operands);
    for (int i = 0; i < rows.count; i++) {
      sums[i] *= operands[i];
    }
  }
  if (data->bias) {
    const int64_t offset = offset_of(problem->bias.strides, rows.matrix, 0, rows.first);
    load_floats(&problem->bias, data->bias, offset, rows.count, operands);
    for (int i = 0; i < rows.count; i++) {
      sums[i] += operands[i];
    }
  }
  const int64_t offset = offset_of(problem->out.strides, rows.matrix, token, rows.first);
  store_floats(&problem->out, data->out, offset, rows.count, sums);
}

static void multiply_panel(const void* context, int64_t item, uint8_t* scratch) {
  const Product* job = context;
  const Linear* problem = job->problem;
  const int64_t panels = ceil_div(problem->n, kPanelRows);
  const int64_t first = item % panels * kPanelRows;
  const RowRange rows = {item / panels, first, least(kPanelRows, problem->n - first)};
  const PlainRows panel = plain_rows(&problem->weight, &job->data->weight, rows, problem->k, scratch);
  const int64_t stride = padded(problem->k);
  for (int64_t token = 0; token < problem->m; token += kTileTokens) {
    const Tile x = {job->staged + (rows.matrix * problem->m + token) * stride, stride};
    const int tokens = least(kTileTokens, problem->m - token);
    float totals[kTileTokens * kPanelRows] = {0};
    if (problem->weight.format == kMxfp4) {
      multiply_tile(kMxfp4, tokens, panel, rows.count, x, problem->k, totals);
    } else {
      multiply_tile(kNvfp4, tokens, panel, rows.count, x, problem->k, totals);
    }
    for (int i = 0; i < tokens; i++) {
      finish(problem, job->data, rows, token + i, totals + i * kPanelRows);
    }
  }
}

static Status linear(const Linear* problem, const LinearData* data, int threads) {
  const int64_t tokens = problem->batch * problem->m;
  float* staged = aligned_alloc(kCacheLine, tokens * padded(problem->k) * sizeof *staged);
  if (!staged) {
    return kOutOfMemory;
  }
  Status status = stage(problem, data, staged, threads);
  if (status == kDone) {
    const Product job = {problem, data, staged};
    const int64_t panels = problem->batch * ceil_div(problem->n, kPanelRows);
    const int64_t scratch_bytes = gather_bytes(&problem->weight, least(kPanelRows, problem->n), problem->k);
    status = run_loop((Loop){multiply_panel, &job, panels, tokens * problem->n * problem->k, scratch_bytes}, threads);
  }
  free(staged);
  return status;
}
