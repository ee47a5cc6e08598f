// The output of an expert's first product: each pair of rows is a gate and its up value, and makes one result.
#pragma once
#include "output.cuh"

// The parameters are the bits of floats. Without a limit it is infinite.
template <typename Type, u32 kAlpha, u32 kLimit, u32 kUpOffset>
struct GatedOutput {
  using Storage = typename Type::Storage;

  DEVICE static int column(int row) {
    return u32(row) / 2;
  }

  DEVICE static float swiglu(float gate, float up) {
    if constexpr (kLimit != kInfinityBits) {
      const float limit = __uint_as_float(kLimit);
      gate = min_or_nan(gate, limit);
      up = max_or_nan(min_or_nan(up, limit), -limit);
    }
    return (up + __uint_as_float(kUpOffset)) * __fdividef(gate, 1.0f + __expf(-__uint_as_float(kAlpha) * gate));
  }

  DEVICE static void store_pair(const OutputArgs&, Storage* destination, int, ResultPair pair, bool present) {
    const float2 values = pair.in_order();
    Output<Type, false>::store(destination, swiglu(values.x, values.y), present);
  }
};
