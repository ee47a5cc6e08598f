// The largest finite magnitude of each matrix, from which NVFP4 takes its tensor scale.
//
// Magnitudes order as their bits do, so blocks combine by an integer atomic, whose result no timing can change.
#include "operands.cuh"
#include "reduce.cuh"

using X = X_OPERAND;
constexpr int kThreads = THREADS;

struct Params {
  View x;
  u32* largest;  // Zeroed.
  i64 rows;
  i64 blocks_per_matrix;
};

extern "C" __global__ void __launch_bounds__(kThreads) largest_finite(const Params params) {
  const u32 blocks = params.blocks_per_matrix;
  const int batch = blockIdx.x / blocks;
  await_previous_kernel();

  float largest = 0.0f;
  for (u64 index = blockIdx.x % blocks * kThreads + threadIdx.x; index < params.rows * X::kChunks;
       index += blocks * kThreads) {
    const Floats x = X::floats(X::row(params.x, batch, index / X::kChunks).load(index % X::kChunks));
    UNROLL
    for (int i = 0; i < kChunkSize; i++) {
      const float value = x.value[i];
      largest = fmaxf(largest, fabsf(fmaf(value, 0.0f, value)));  // Infinity becomes NaN, which fmaxf ignores.
    }
  }
  largest = block_max<kThreads / kWarpSize>(largest);
  if (threadIdx.x == 0) {
    atomicMax(params.largest + batch, __float_as_uint(largest));
  }
}
