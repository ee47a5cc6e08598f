// The residual addition and the RMS norm that follows it, for the few rows of a decoding step.
//
// A CTA takes one row, and each thread kVectors vectors of it, which stay in registers. The sum is rounded and stored,
// as the residual stream is. Its norm is computed in fp32 and rounded once.
#include "decoding/vector.cuh"

using Data = Vector<Config::Type>;
using Element = Data::Element;

constexpr int kThreads = Config::kWarps * kWarpSize;

struct Params {
  const Element* x;
  const Element* addend;  // If it is null, the norm is that of x, and no sum is stored.
  const Element* weight;
  Element* sum;
  Element* normed;
  i64 width;
  i64 epsilon_bits;
  i64 weight_offset;  // Gemma stores its weights less one.
};

DEVICE float cta_sum(float value) {
  __shared__ float per_warp[Config::kWarps];
  value = sum_over_lanes<kWarpSize>(value);
  if (lane_index() == 0) {
    per_warp[threadIdx.x / kWarpSize] = value;
  }
  __syncthreads();
  return sum_over_lanes<kWarpSize>(lane_index() < Config::kWarps ? per_warp[lane_index()] : 0.0f);
}

DEVICE int column_of(int vector) {
  return (vector * kThreads + threadIdx.x) * kVectorSize;
}

DEVICE Data added(const Data& a, const Data& b) {
  FloatVector sum = a.floats();
  const FloatVector other = b.floats();
  UNROLL
  for (int i = 0; i < kVectorSize; i++) {
    sum.value[i] += other.value[i];
  }
  return Data::rounded(sum);
}

extern "C" __global__ void __launch_bounds__(kThreads) add_norm(const Params params) {
  const int width = params.width;
  const i64 row = blockIdx.x * params.width;
  UNROLL
  for (int vector = 0; vector < Config::kVectors; vector++) {
    if (column_of(vector) < width) {
      prefetch_to_l2(params.weight + column_of(vector));
    }
  }
  await_previous_kernel();

  Data sums[Config::kVectors];
  Data weights[Config::kVectors];
  float squares = 0.0f;
  UNROLL
  for (int vector = 0; vector < Config::kVectors; vector++) {
    const int column = column_of(vector);
    if (column < width) {
      sums[vector] = Data::load(params.x + row + column);
      weights[vector] = Data::load(params.weight + column);
      if (params.addend) {
        sums[vector] = added(sums[vector], Data::load(params.addend + row + column));
        sums[vector].store(params.sum + row + column);
      }
      squares += dot(sums[vector].floats(), sums[vector].floats());
    }
  }

  const float factor = rsqrtf(cta_sum(squares) / width + __uint_as_float(params.epsilon_bits));
  const float offset = int(params.weight_offset);
  UNROLL
  for (int vector = 0; vector < Config::kVectors; vector++) {
    if (column_of(vector) < width) {
      FloatVector normed = sums[vector].floats();
      const FloatVector weight = weights[vector].floats();
      UNROLL
      for (int i = 0; i < kVectorSize; i++) {
        normed.value[i] = normed.value[i] * factor * (weight.value[i] + offset);
      }
      Data::rounded(normed).store(params.normed + row + column_of(vector));
    }
  }
}
