// Staging x as the float32 values that enter the product, in the order in which `decode_chunk` gives the weights, and
// padded with zeros to whole chunks.
//
// The result is [batch][tile][chunk][token of the tile][kChunk], and the last tile of a matrix may have fewer tokens.
// A kernel then reads a tile as one stream, at constant offsets. With tiles of one token it is an ordinary matrix.
#pragma once
#include "tokens.h"

typedef struct {
  const Linear* problem;
  const LinearData* data;
  float* staged;
  int tile_tokens;
} Staging;

INLINE int64_t padded(int64_t k) {
  return ceil_div(k, kChunk) * kChunk;
}

INLINE void reorder_chunk(const float* restrict values, float* restrict staged) {
  UNROLL
  for (int i = 0; i < kChunk; i++) {
    staged[i] = values[element_at(i)];
  }
}

static void stage_token(const void* context, int64_t index, uint8_t* scratch) {
  const Staging* job = context;
  const Linear* problem = job->problem;
  const Token token = open_token(problem, job->data, index, scratch);
  const int place = token.at.first % job->tile_tokens;
  const int tile_tokens = least(job->tile_tokens, problem->m - (token.at.first - place));
  float* staged = job->staged + (index - place) * padded(problem->k) + place * kChunk;
  for (int64_t column = 0; column < problem->k; column += kSegment) {
    float values[kSegment];
    const int count = read_floats(&token, column, values);
    memset(values + count, 0, (padded(count) - count) * sizeof *values);
    for (int start = 0; start < count; start += kChunk) {
      reorder_chunk(values + start, staged + (column + start) * tile_tokens);
    }
  }
}

static Status stage_tiles(const Linear* problem, const LinearData* data, float* staged, int tile_tokens, int threads) {
  const Staging job = {problem, data, staged, tile_tokens};
  return token_loop(problem, data, stage_token, &job, threads);
}
