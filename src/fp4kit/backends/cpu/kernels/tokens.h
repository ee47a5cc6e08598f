// Reading one row of x a segment at a time, rounded as the call asks: as floats, or as FP4 codes and scales.
#pragma once
#include "conversions.h"

typedef struct {
  const Linear* problem;
  const LinearData* data;
  RowRange at;
  PlainRow packed;  // Under kAlreadyPacked.
  float tensor_scale;
  int32_t maximum;  // Under kToFp8.
} Token;

typedef struct {
  uint8_t codes[kSegment / 2];
  uint8_t scales[kMostBlocks];
} PackedSegment;

INLINE Format token_format(const Linear* problem) {
  if (problem->rounding == kAlreadyPacked) {
    return problem->packed_x.format;
  }
  return problem->rounding == kToMxfp4 ? kMxfp4 : kNvfp4;
}

static int load_unrounded(const Token* token, int64_t column, float* values) {
  const Dense* x = &token->problem->x;
  const int count = segment_size(token->problem->k, column);
  load_floats(x, token->data->x, offset_of(x->strides, token->at.matrix, token->at.first, column), count, values);
  return count;
}

static int32_t token_maximum(const Token* token, bool finite_only) {
  int32_t found = 0;
  for (int64_t column = 0; column < token->problem->k; column += kSegment) {
    float values[kSegment];
    const int count = load_unrounded(token, column, values);
    found = larger(found, finite_only ? largest_finite(values, count) : largest(values, count));
  }
  return found;
}

// `index` counts the rows of all matrices. `scratch` is that of `token_loop`.
static Token open_token(const Linear* problem, const LinearData* data, int64_t index, uint8_t* scratch) {
  Token token = {problem, data, {index / problem->m, index % problem->m, 1}};
  const float* given_scale = data->packed_x.tensor_scale;
  Strides scale_strides = problem->input_scale;
  if (problem->rounding == kAlreadyPacked) {
    token.packed = row_at(plain_rows(&problem->packed_x, &data->packed_x, token.at, problem->k, scratch), 0);
    scale_strides = problem->packed_x.tensor_scale;
  } else if (problem->rounding == kToFp8) {
    token.maximum = token_maximum(&token, false);
  }
  token.tensor_scale = problem->rounding == kToNvfp4 && !given_scale
                           ? nvfp4_tensor_scale(token_maximum(&token, true))
                           : tensor_scale_of(scale_strides, given_scale, token.at.matrix, token.at.first);
  return token;
}

// For a token that is FP4, or is rounded to it.
static PlainRow read_packed(const Token* token, int64_t column, PackedSegment* buffer) {
  const Format format = token_format(token->problem);
  if (token->problem->rounding == kAlreadyPacked) {
    return from_column(format, token->packed, column);
  }
  float values[kSegment];
  const int count = load_unrounded(token, column, values);
  const Recipe recipe = format == kMxfp4 ? kEven : kNearest;
  encode(format, recipe, values, count, token->tensor_scale, buffer->codes, buffer->scales);
  return (PlainRow){buffer->codes, buffer->scales};
}

// With the tensor scale applied.
static int read_floats(const Token* token, int64_t column, float* values) {
  const Linear* problem = token->problem;
  const int count = segment_size(problem->k, column);
  if (problem->rounding == kAsGiven) {
    load_unrounded(token, column, values);
  } else if (problem->rounding == kToFp8) {
    load_unrounded(token, column, values);
    round_to_fp8(values, count, token->maximum);
  } else {
    PackedSegment buffer;
    decode(token_format(problem), read_packed(token, column, &buffer), count, token->tensor_scale, values);
  }
  return count;
}

// Every product starts here, so this is also where tensors without memory, such as torch's fake ones, are refused.
static Status token_loop(const Linear* problem, const LinearData* data, Step step, const void* context, int threads) {
  if (!(data->x || data->packed_x.codes) || !data->weight.codes || !data->out) {
    return kNoStorage;
  }
  const int64_t tokens = problem->batch * problem->m;
  const int64_t scratch_bytes = gather_bytes(&problem->packed_x, 1, problem->k);
  return run_loop((Loop){step, context, tokens, tokens * problem->k, scratch_bytes}, threads);
}
