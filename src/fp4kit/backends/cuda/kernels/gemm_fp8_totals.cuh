// The second accumulator of the FP8 main loop.
#pragma once
#include "gemm_tiling.cuh"

// The FP8 tensor cores truncate each product to about 14 bits of the running sum, so the sum must not grow for long.
// Every few steps it moves to these totals, which overflow into shared memory where registers run out.
struct Totals {
  static constexpr int kInRegisters = kThreadSums - kSharedTotals;

  float in_registers[kInRegisters];
  Shared& shared;

  DEVICE explicit Totals(Shared& shared) : shared(shared) {
    UNROLL
    for (int i = 0; i < kInRegisters; i++) {
      in_registers[i] = 0.0f;
    }
    UNROLL
    for (int i = kInRegisters; i < kThreadSums; i += 4) {
      store(i, float4{});
    }
  }

  DEVICE void add(const Sums& sums) {
    float4 next = load(kInRegisters);
    UNROLL
    for (int i = 0; i < kInRegisters; i++) {
      in_registers[i] += sums[i];
    }
    UNROLL
    for (int i = kInRegisters; i < kThreadSums; i += 4) {
      const float4 total = next;
      next = load(i + 4);
      store(i, make_float4(total.x + sums[i], total.y + sums[i + 1], total.z + sums[i + 2], total.w + sums[i + 3]));
    }
  }

  DEVICE void copy_to(Sums& sums) const {
    UNROLL
    for (int i = 0; i < kInRegisters; i++) {
      sums[i] = in_registers[i];
    }
    UNROLL
    for (int i = kInRegisters; i < kThreadSums; i += 4) {
      const float4 total = load(i);
      sums[i] = total.x;
      sums[i + 1] = total.y;
      sums[i + 2] = total.z;
      sums[i + 3] = total.w;
    }
  }

 private:
  DEVICE u32 address(int i) const {
    return shared_address(&shared.totals[(i - kInRegisters) / 4 * kTeamThreads + threadIdx.x - kWarpgroupSize]);
  }

  // Volatile, or the compiler would issue all the loads at once, and spill.
  DEVICE float4 load(int i) const {
    float4 four{};
    if (i < kThreadSums) {
      asm volatile("ld.volatile.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(four.x), "=f"(four.y), "=f"(four.z), "=f"(four.w)
                   : "r"(address(i)));
    }
    return four;
  }

  DEVICE void store(int i, float4 four) {
    asm volatile("st.volatile.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(address(i)), "f"(four.x), "f"(four.y),
                 "f"(four.z), "f"(four.w));
  }
};
