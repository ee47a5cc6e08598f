// Asynchronous copies from global to shared memory, by TMA and by cp.async. Each reports to a Barrier.
#pragma once
#include "ptx/barriers.cuh"

// Returns true in one lane. Unlike a test of the lane's number, it lets the compiler keep a copy's operands in the
// uniform registers that TMA reads, and not loop over the lanes to fetch them.
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred chosen; elect.sync _|chosen, 0xffffffff; selp.u32 %0, 1, 0, chosen; }" : "=r"(elected));
  return elected;
}

struct alignas(64) TensorMap {
  u64 opaque[16];

  DEVICE void prefetch() const {
    asm volatile("prefetch.tensormap [%0];" ::"l"(this));
  }

  // Copies the box at a coordinate, with zeros for what lies outside the tensor. If kCtas is above 1, the copy is
  // multicast to the first kCtas CTAs of the cluster.
  template <int kCtas>
  DEVICE void copy_box(void* destination, int column, int row, int matrix, Barrier& done) const {
    if constexpr (kCtas == 1) {
      asm volatile(
          "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
          " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(destination)),
          "l"(this), "r"(column), "r"(row), "r"(matrix), "r"(done.address())
          : "memory");
    } else {
      asm volatile(
          "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
          " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(destination)),
          "l"(this), "r"(column), "r"(row), "r"(matrix), "r"(done.address()), "h"(u16((1 << kCtas) - 1))
          : "memory");
    }
  }
};

DEVICE void copy_bulk(void* destination, const void* source, int bytes, Barrier& done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(destination)),
               "l"(source), "r"(bytes), "r"(done.address())
               : "memory");
}

// These two are for bytes that are read once.
DEVICE void stream_bulk(void* destination, const void* source, int bytes, Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(shared_address(destination)),
      "l"(source), "r"(bytes), "r"(done.address()), "l"(kEvictFirst)
      : "memory");
}

DEVICE void prefetch_stream(const void* source, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(source), "r"(bytes),
               "l"(kEvictFirst));
}

// Copies 16 bytes, or writes 16 zeros unless `present`. Barrier::include_async_copies waits for them.
DEVICE void copy_async(u32 destination, const void* source, bool present) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
               "r"(present ? 16 : 0)
               : "memory");
}

DEVICE void await_async_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

DEVICE void copy_word_async(u32 destination, const void* source) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4;" ::"r"(destination), "l"(source) : "memory");
}

// A warp can also wait for its own copy_async calls without a Barrier. Those since the last commit form a group.
DEVICE void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int kStillRunning>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillRunning) : "memory");
  __syncwarp();
}
