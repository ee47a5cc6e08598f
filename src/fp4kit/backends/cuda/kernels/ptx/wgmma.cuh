// Hopper's asynchronous matrix instruction: acc[64 rows, kTileM] += weights (registers) * activations (shared).
//
// Each of a warpgroup's four warps holds kMmaRows rows, in the fragments of ptx/mma.cuh. Inline assembly cannot take a
// list of operands of variable length, so the host writes the instruction itself, as Config::wgmma.
#pragma once
#include "ptx/memory.cuh"

constexpr int kWarpgroupSize = 4 * kWarpSize;
constexpr int kSwizzleBytes = 128;  // Activations lie in shared memory as lines of this length, one for each token.
constexpr int kWgmmaBytes = 32;     // One instruction reads this much of each line.

// Returns the matrix descriptor of lines that TMA has swizzled. `lines` may point at any kWgmmaBytes of the first one.
DEVICE u64 describe_lines(u32 lines) {
  constexpr u64 kSwizzle128 = 1ull << 62;
  constexpr u64 kGroupStride = u64(kMmaTokens * kSwizzleBytes / 16) << 32;
  return kSwizzle128 | kGroupStride | (lines & 0x3ffff) / 16;
}

DEVICE u64 advance_lines(u64 descriptor, int bytes) {
  return descriptor + bytes / 16;
}

// Each warpgroup has the barrier of its number.
DEVICE void sync_warpgroup() {
  asm volatile("barrier.sync %0, %1;" ::"r"(threadIdx.x / kWarpgroupSize), "n"(kWarpgroupSize) : "memory");
}

// This must come between a copy_async or a plain store, and a wgmma or a bulk copy that then uses the same bytes.
DEVICE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// This must come between writing a register and a wgmma that reads it.
DEVICE void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kStillRunning>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}
