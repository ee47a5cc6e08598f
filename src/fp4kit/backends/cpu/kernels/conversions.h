// `quantize` and `dequantize`. Floats pass through the stack a segment at a time, whatever their dtype and strides.
#pragma once
#include <stdatomic.h>
#include <stdlib.h>

#include "layouts.h"
#include "recipes.h"
#include "threads.h"

typedef struct {
  const Conversion* problem;
  const ConversionData* data;
  _Atomic int32_t* maxima;  // The magnitude bits of each matrix's largest finite value.
} Converting;

typedef struct {
  int64_t matrix, row, column;
  int count;
} Segment;

INLINE int segment_size(int64_t k, int64_t column) {
  return least(kSegment, k - column);
}

static Segment load_segment(const Converting* job, int64_t item, float* values) {
  const Conversion* problem = job->problem;
  const int64_t in_a_row = ceil_div(problem->k, kSegment);
  const int64_t row = item / in_a_row;
  const int64_t column = item % in_a_row * kSegment;
  const Segment segment = {row / problem->rows, row % problem->rows, column, segment_size(problem->k, column)};
  const int64_t offset = offset_of(problem->dense.strides, segment.matrix, segment.row, column);
  load_floats(&problem->dense, job->data->dense, offset, segment.count, values);
  return segment;
}

static void measure_segment(const void* context, int64_t item, uint8_t* scratch) {
  const Converting* job = context;
  float values[kSegment];
  const Segment segment = load_segment(job, item, values);
  const int32_t found = largest_finite(values, segment.count);
  _Atomic int32_t* maximum = job->maxima + segment.matrix;
  int32_t known = atomic_load(maximum);
  while (found > known && !atomic_compare_exchange_weak(maximum, &known, found)) {
  }
}

static void quantize_segment(const void* context, int64_t item, uint8_t* scratch) {
  const Converting* job = context;
  const Conversion* problem = job->problem;
  const PackedData* out = &job->data->packed;
  const Format format = problem->packed.format;
  float values[kSegment];
  const Segment at = load_segment(job, item, values);
  const float tensor_scale = tensor_scale_of(problem->packed.tensor_scale, out->tensor_scale, at.matrix, at.row);
  const int64_t position = (at.matrix * problem->rows + at.row) * problem->k + at.column;
  uint8_t* scales = out->scales + blocks_in(format, position);
  encode(format, problem->recipe, values, at.count, tensor_scale, out->codes + position / 2, scales);
}

static Loop segment_loop(const Converting* job, void (*run)(const void*, int64_t, uint8_t*)) {
  const int64_t rows = job->problem->batch * job->problem->rows;
  return (Loop){run, job, rows * ceil_div(job->problem->k, kSegment), rows * job->problem->k, 0};
}

static Status derive_tensor_scales(const Conversion* problem, const ConversionData* data, int threads) {
  const Converting job = {problem, data, calloc(problem->batch, sizeof *job.maxima)};
  if (!job.maxima) {
    return kOutOfMemory;
  }
  const Status status = run_loop(segment_loop(&job, measure_segment), threads);
  for (int64_t matrix = 0; matrix < problem->batch; matrix++) {
    data->packed.tensor_scale[matrix] = nvfp4_tensor_scale(job.maxima[matrix]);
  }
  free(job.maxima);
  return status;
}

// The codes and scales that it writes are plain and contiguous.
static Status quantize(const Conversion* problem, const ConversionData* data, int threads) {
  if (!data->dense || !data->packed.codes) {
    return kNoStorage;
  }
  const Status status = problem->derives_tensor_scale ? derive_tensor_scales(problem, data, threads) : kDone;
  const Converting job = {problem, data, NULL};
  return status == kDone ? run_loop(segment_loop(&job, quantize_segment), threads) : status;
}

// E8M0 spans all of float32, so its product with the tensor scale could leave the range: MXFP4 applies that last.
INLINE void decode_as(Format format, PlainRow row, int count, float tensor_scale, float* restrict values) {
  for (int i = 0; i < count / 2; i++) {
    memcpy(values + 2 * i, tables.pairs[row.codes[i]], sizeof *tables.pairs);
  }
  for (int block = 0; block < blocks_in(format, count); block++) {
    const float scale = tables.scales[format][row.scales[block]];
    float* elements = values + block * block_size(format);
    KEEP_LOOP
    for (int i = 0; i < block_size(format); i++) {
      elements[i] = format == kMxfp4 ? elements[i] * scale * tensor_scale : elements[i] * (scale * tensor_scale);
    }
  }
}

// The values of whole blocks, in their own order.
static void decode(Format format, PlainRow row, int count, float tensor_scale, float* values) {
  if (format == kMxfp4) {
    decode_as(kMxfp4, row, count, tensor_scale, values);
  } else {
    decode_as(kNvfp4, row, count, tensor_scale, values);
  }
}

static void dequantize_row(const void* context, int64_t item, uint8_t* scratch) {
  const Converting* job = context;
  const Conversion* problem = job->problem;
  const Packed* packed = &problem->packed;
  const RowRange at = {item / problem->rows, item % problem->rows, 1};
  const PlainRow row = row_at(plain_rows(packed, &job->data->packed, at, problem->k, scratch), 0);
  const float tensor_scale = tensor_scale_of(packed->tensor_scale, job->data->packed.tensor_scale, at.matrix, at.first);
  for (int64_t column = 0; column < problem->k; column += kSegment) {
    float values[kSegment];
    const int count = segment_size(problem->k, column);
    decode(packed->format, from_column(packed->format, row, column), count, tensor_scale, values);
    const int64_t offset = offset_of(problem->dense.strides, at.matrix, at.first, column);
    store_floats(&problem->dense, job->data->dense, offset, count, values);
  }
}

static Status dequantize(const Conversion* problem, const ConversionData* data, int threads) {
  if (!data->dense || !data->packed.codes) {
    return kNoStorage;
  }
  const Converting job = {problem, data, NULL};
  const int64_t rows = problem->batch * problem->rows;
  const int64_t scratch_bytes = gather_bytes(&problem->packed, 1, problem->k);
  return run_loop((Loop){dequantize_row, &job, rows, rows * problem->k, scratch_bytes}, threads);
}
