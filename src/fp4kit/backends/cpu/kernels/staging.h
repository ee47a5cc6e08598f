// Turning each row of x into the float32 values that enter the product: rounded as the call asks, in the order in
// which `decode_chunk` gives the weights, and padded with zeros to whole chunks.
#pragma once
#include "conversions.h"

typedef struct {
  const Linear* problem;
  const LinearData* data;
  float* staged;  // [batch, m, padded k]
} Staging;

INLINE int64_t padded(int64_t k) {
  return ceil_div(k, kChunk) * kChunk;
}

// Pads `values` in place.
static void store_in_chunk_order(float* restrict values, int count, float* restrict staged) {
  memset(values + count, 0, (padded(count) - count) * sizeof *values);
  for (int column = 0; column < count; column += kChunk) {
    _Pragma("GCC unroll 64") for (int i = 0; i < kChunk; i++) {
      staged[column + i] = values[column + element_at(i)];
    }
  }
}

static int load_x(const Staging* job, RowRange token, int64_t column, float* values) {
  const Dense* x = &job->problem->x;
  const int count = segment_size(job->problem->k, column);
  load_floats(x, job->data->x, offset_of(x->strides, token.matrix, token.first, column), count, values);
  return count;
}

static int32_t row_maximum(const Staging* job, RowRange token, bool finite_only) {
  int32_t found = 0;
  for (int64_t column = 0; column < job->problem->k; column += kSegment) {
    float values[kSegment];
    const int count = load_x(job, token, column, values);
    found = larger(found, finite_only ? largest_finite(values, count) : largest(values, count));
  }
  return found;
}

static float token_scale(const Staging* job, RowRange token) {
  const float* given = job->data->packed_x.tensor_scale;
  if (!given && job->problem->rounding == kToNvfp4) {
    return nvfp4_tensor_scale(row_maximum(job, token, true));
  }
  return tensor_scale_of(job->problem->input_scale, given, token.matrix, token.first);
}

static void round_to_fp4(Format format, float* values, int count, float tensor_scale) {
  uint8_t codes[kSegment / 2];
  uint8_t scales[kMostBlocks];
  encode(format, format == kMxfp4 ? kEven : kNearest, values, count, tensor_scale, codes, scales);
  decode(format, (PlainRow){codes, scales}, count, tensor_scale, values);
}

static void stage_float_row(const Staging* job, RowRange token, float* staged) {
  const Rounding rounding = job->problem->rounding;
  const float tensor_scale = token_scale(job, token);
  const int32_t maximum = rounding == kToFp8 ? row_maximum(job, token, false) : 0;
  for (int64_t column = 0; column < job->problem->k; column += kSegment) {
    float values[kSegment];
    const int count = load_x(job, token, column, values);
    if (rounding == kToFp8) {
      round_to_fp8(values, count, maximum);
    } else if (rounding != kAsGiven) {
      round_to_fp4(rounding == kToMxfp4 ? kMxfp4 : kNvfp4, values, count, tensor_scale);
    }
    store_in_chunk_order(values, count, staged + column);
  }
}

static void stage_packed_row(const Staging* job, RowRange token, uint8_t* scratch, float* staged) {
  const Packed* x = &job->problem->packed_x;
  const PackedData* data = &job->data->packed_x;
  const PlainRow row = row_at(plain_rows(x, data, token, job->problem->k, scratch), 0);
  const float tensor_scale = tensor_scale_of(x->tensor_scale, data->tensor_scale, token.matrix, token.first);
  for (int64_t column = 0; column < job->problem->k; column += kSegment) {
    float values[kSegment];
    const int count = segment_size(job->problem->k, column);
    decode(x->format, from_column(x->format, row, column), count, tensor_scale, values);
    store_in_chunk_order(values, count, staged + column);
  }
}

static void stage_row(const void* context, int64_t item, uint8_t* scratch) {
  const Staging* job = context;
  const RowRange token = {item / job->problem->m, item % job->problem->m, 1};
  float* staged = job->staged + item * padded(job->problem->k);
  if (job->problem->rounding == kAlreadyPacked) {
    stage_packed_row(job, token, scratch, staged);
  } else {
    stage_float_row(job, token, staged);
  }
}

// Every product starts here, so this is also where tensors without memory, such as torch's fake ones, are refused.
static Status stage(const Linear* problem, const LinearData* data, float* staged, int threads) {
  if (!(data->x || data->packed_x.codes) || !data->weight.codes || !data->out) {
    return kNoStorage;
  }
  const Staging job = {problem, data, staged};
  const int64_t rows = problem->batch * problem->m;
  const int64_t scratch_bytes = gather_bytes(&problem->packed_x, 1, problem->k);
  return run_loop((Loop){stage_row, &job, rows, rows * problem->k, scratch_bytes}, threads);
}
