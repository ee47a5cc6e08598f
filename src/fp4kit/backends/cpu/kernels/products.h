// `linear` for a few tokens: the weight is decoded in registers and multiplied at once.
//
// A panel meets the staged tokens a tile at a time. K is cut into spans, so that a tile's part of x stays in the L1
// cache while the panel's rows stream past it.
//
// The file that includes this one, for an instruction set, first defines:
//
//   Floats, kLanes            a vector of floats, and how many it holds
//   multiply_add, sum_lanes   arithmetic on those
//   kChunk, decode_chunk      how many weights are decoded together, and their exact values as vectors
//   element_at                which element of a chunk lands at each position of those vectors
//   kTileTokens               how many tokens share one decoding
#pragma once
#include "panels.h"
#include "staging.h"

enum { kSpanFloats = 4096, kChunkVectors = kChunk / kLanes, kMostSums = 8 };

INLINE Floats load_vector(const float* values) {
  Floats vector;
  memcpy(&vector, values, sizeof vector);
  return vector;
}

// Independent sums for each token: enough in all to hide the latency of an addition, and few enough for the registers.
INLINE int chains(int tokens) {
  return tokens == 1 ? 4 : 2 * tokens <= kMostSums ? 2 : 1;
}

INLINE void add_chunk(Format format, int tokens, PlainRow row, const float* x, Floats* sums) {
  Floats weights[kChunkVectors];
  decode_chunk(format, row.codes, row.scales, weights);
  UNROLL
  for (int i = 0; i < kChunkVectors; i++) {
    UNROLL
    for (int token = 0; token < tokens; token++) {
      Floats* sum = sums + token * chains(tokens) + i % chains(tokens);
      *sum = multiply_add(weights[i], load_vector(x + token * kChunk + i * kLanes), *sum);
    }
  }
}

// Adds the products of `columns` columns to `totals`, which holds a token every kPanelRows.
INLINE void add_row(Format format, int tokens, PlainRow row, const float* x, int columns, Lead lead, float* totals) {
  Floats sums[kMostSums] = {0};
  for (; columns >= kChunk; columns -= kChunk, x += tokens * kChunk, row = from_column(format, row, kChunk)) {
    prefetch(row, lead);
    add_chunk(format, tokens, row, x, sums);
  }
  if (columns) {
    RowEnd end;
    add_chunk(format, tokens, pad_row_end(format, row, columns, &end), x, sums);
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

INLINE void add_spans(Format format, int tokens, const Panel* panel, const float* x, int64_t k, float* totals) {
  const int span = least(kSpanFloats / tokens / kChunk * kChunk, k);
  const Lead lead = lead_for(panel->rows, span);
  for (int64_t column = 0; column < k; column += span) {
    for (int i = 0; i < panel->range.count; i++) {
      const PlainRow row = from_column(format, row_at(panel->rows, i), column);
      add_row(format, tokens, row, x + column * tokens, least(span, k - column), lead, totals + i);
    }
  }
}

// The number of tokens must be a constant, for the sums to live in registers.
INLINE void add_tile(Format format, int tokens, const Panel* panel, const float* x, int64_t k, float* totals) {
  UNROLL
  for (int constant = 1; constant <= kTileTokens; constant++) {
    if (tokens == constant) {
      add_spans(format, constant, panel, x, k, totals);
    }
  }
}

static void multiply_panel(const void* context, int64_t index, uint8_t* scratch) {
  const Product* job = context;
  const Linear* problem = job->problem;
  const Panel panel = open_panel(job, index, scratch);
  for (int64_t token = 0; token < problem->m; token += kTileTokens) {
    const float* x = (const float*)job->staged + (panel.range.matrix * problem->m + token) * padded(problem->k);
    const int tokens = least(kTileTokens, problem->m - token);
    float totals[kTileTokens * kPanelRows] = {0};
    if (problem->weight.format == kMxfp4) {
      add_tile(kMxfp4, tokens, &panel, x, problem->k, totals);
    } else {
      add_tile(kNvfp4, tokens, &panel, x, problem->k, totals);
    }
    for (int i = 0; i < tokens; i++) {
      finish(problem, job->data, panel.range, token + i, totals + i * kPanelRows);
    }
  }
}

static Status linear(const Linear* problem, const LinearData* data, int threads) {
  float* staged = aligned_alloc(kCacheLine, problem->batch * problem->m * padded(problem->k) * sizeof *staged);
  Status status = staged ? stage_tiles(problem, data, staged, kTileTokens, threads) : kOutOfMemory;
  if (status == kDone) {
    status = panel_loop(&(Product){problem, data, staged}, multiply_panel, threads);
  }
  free(staged);
  return status;
}
