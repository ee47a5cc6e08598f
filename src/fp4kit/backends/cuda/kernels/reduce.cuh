// Reductions over a whole thread block.
#pragma once
#include "common.cuh"

// Every thread gets the largest `value`. Each call site needs its own `per_warp` in shared memory.
template <int kWarps> DEVICE u32 block_max(u32 value, u32 (&per_warp)[kWarps]) {
  value = __reduce_max_sync(kAllLanes, value);
  if constexpr (kWarps > 1) {
    if (lane_index() == 0) {
      per_warp[threadIdx.x / kWarpSize] = value;
    }
    __syncthreads();
    value = __reduce_max_sync(kAllLanes, per_warp[lane_index() % kWarps]);
  }
  return value;
}
