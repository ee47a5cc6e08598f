// The second accumulator of the FP8 main loop.
#pragma once
#include "gemm_tiling.cuh"

// The FP8 tensor cores truncate each product to about 14 bits of the running sum, so the sum must not grow for long.
// Every few steps it moves to these totals, which overflow into shared memory where registers run out.
struct Totals {
  static constexpr int kInRegisters = kThreadSums - kSharedTotals;

  float in_registers[kInRegisters];
  u32 first_address;

  DEVICE explicit Totals(Shared& shared) : first_address(shared_address(shared.totals + threadIdx.x - kWarpgroupSize)) {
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
    // The loop's fragments are dead by now, which leaves registers for this many loads in flight.
    constexpr int kAhead = 4;
    float4 loaded[kAhead];
    UNROLL
    for (int i = 0; i < kAhead; i++) {
      loaded[i] = load(kInRegisters + 4 * i);
    }
    UNROLL
    for (int i = 0; i < kInRegisters; i++) {
      in_registers[i] += sums[i];
    }
    UNROLL
    for (int i = kInRegisters; i < kThreadSums; i += 4) {
      float4& total = loaded[(i - kInRegisters) / 4 % kAhead];
      store(i, make_float4(total.x + sums[i], total.y + sums[i + 1], total.z + sums[i + 2], total.w + sums[i + 3]));
      total = load(i + 4 * kAhead);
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
    return first_address + (i - kInRegisters) / 4 * kTeamThreads * u32(sizeof(float4));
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
