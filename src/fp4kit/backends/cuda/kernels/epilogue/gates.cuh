// The gates of `linear` and `moe`, in fp32. backends/gates.py defines them. Each passes a NaN on.
//
// No tensor core works during an epilogue, so every instruction here shows in the time of a large GEMM.
#pragma once
#include "common/floats.cuh"

// These two are one instruction each, as they flush subnormals to zero.
DEVICE float fast_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

DEVICE float fast_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

constexpr float kLog2OfE = 1.44269504f;

// The template's parameters are the bits of floats, and kLimit is infinite if there is no limit.
template <u32 kAlpha, u32 kLimit, u32 kUpOffset>
struct SwiGlu {
  DEVICE static float apply(float gate, float up) {
    if constexpr (kLimit != kInfinityBits) {
      const float limit = __uint_as_float(kLimit);
      gate = min_or_nan(gate, limit);
      up = max_or_nan(min_or_nan(up, limit), -limit);
    }
    const float exponent = gate * (-kLog2OfE * __uint_as_float(kAlpha));
    return (up + __uint_as_float(kUpOffset)) * (gate * fast_reciprocal(1.0f + fast_exp2(exponent)));
  }
};

// (1 + tanh(z)) / 2 is sigmoid(2z), which does not cancel for a negative gate as the tanh instruction would.
struct GeGluTanh {
  DEVICE static float apply(float gate, float up) {
    constexpr float kLinear = -kLog2OfE * 1.59576912f;  // The number is 2 * sqrt(2 / pi).
    constexpr float kCubic = kLinear * 0.044715f;
    const float exponent = gate * fmaf(gate * gate, kCubic, kLinear);
    return up * (gate * fast_reciprocal(1.0f + fast_exp2(exponent)));
  }
};

// The normal distribution's tail beyond t is exp(-t^2 / 2) times a slowly falling function, for which a polynomial in
// 1 / (1 + 5t / 16) stands. It is a minimax fit for t up to 13.3, where the tail underflows, with a relative error of
// 6e-6. erff would take twice the instructions, and cancel for a negative gate.
struct GeGluErf {
  DEVICE static float tail(float t) {
    constexpr int kDegree = 6;
    constexpr float kCoefficients[kDegree] = {-0.071976684f, 0.169165775f, 0.0258272327f,
                                              0.129901439f,  0.12228477f,  0.124794565f};
    const float s = fast_reciprocal(fmaf(t, 0.3125f, 1.0f));
    float polynomial = kCoefficients[0];
    UNROLL
    for (int i = 1; i < kDegree; i++) {
      polynomial = fmaf(polynomial, s, kCoefficients[i]);
    }
    return polynomial * s * fast_exp2(t * t * (-kLog2OfE / 2));
  }

  DEVICE static float apply(float gate, float up) {
    return up * fmaf(-fabsf(gate), tail(fabsf(gate)), fmaxf(gate, 0.0f));
  }
};

DEVICE float squared_relu(float value) {
  const float positive = max_or_nan(value, 0.0f);
  return positive * positive;
}
