// Float32 to and from the narrower types. Nothing here branches on a value, so loops over it are vectorised.
#pragma once
#include "common.h"

enum { kMantissaBits = 23, kBias = 127, kBfloat16Shift = 16 };
enum { kMagnitudeMask = 0x7fffffff, kInfinityBits = 0x7f800000, kNanBits = 0x7fc00000 };
enum { kHalfMantissaBits = 10, kHalfBias = 15, kHalfSign = 0x8000, kHalfInfinity = 0x7c00, kHalfNan = 0x7e00 };

// A tensor that wraps foreign memory may start at any byte.
typedef float LooseFloat __attribute__((aligned(1)));
typedef uint16_t LooseHalf __attribute__((aligned(1)));

INLINE uint32_t bits_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

INLINE float float_of(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// These order as the magnitudes do, with Inf above all finite values and NaN above Inf.
INLINE int32_t magnitude_bits(float value) {
  return bits_of(value) & kMagnitudeMask;
}

INLINE float power_of_two(int exponent) {
  return float_of((uint32_t)(exponent + kBias) << kMantissaBits);
}

// Drops the low bits, rounding to nearest with ties to even.
INLINE uint32_t shift_rounding(uint32_t bits, int shift) {
  return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

// A small magnitude in units of 2^exponent, with ties to even. That is the anchor's last place, so the sum rounds to
// it.
INLINE int32_t nearest_multiple(float magnitude, int exponent) {
  const float anchor = power_of_two(exponent + kMantissaBits);
  return bits_of(magnitude + anchor) - bits_of(anchor);
}

// The exponent and mantissa fields nearest to a magnitude, in a type with subnormals and no upper limit.
INLINE uint32_t narrow(float magnitude, int mantissa_bits, int bias) {
  const uint32_t subnormal = nearest_multiple(magnitude, 1 - bias - mantissa_bits);
  const uint32_t rebiased = bits_of(magnitude) - ((uint32_t)(kBias - bias) << kMantissaBits);
  return magnitude < power_of_two(1 - bias) ? subnormal : shift_rounding(rebiased, kMantissaBits - mantissa_bits);
}

// The inverse of `narrow`.
INLINE float widen(int32_t fields, int mantissa_bits, int bias) {
  const float subnormal = (float)fields * power_of_two(1 - bias - mantissa_bits);
  const uint32_t normal = (fields << (kMantissaBits - mantissa_bits)) + ((kBias - bias) << kMantissaBits);
  return fields < 1 << mantissa_bits ? subnormal : float_of(normal);
}

INLINE float from_bfloat16(uint16_t value) {
  return float_of((uint32_t)value << kBfloat16Shift);
}

INLINE uint16_t to_bfloat16(float value) {
  return shift_rounding(magnitude_bits(value) > kInfinityBits ? kNanBits : bits_of(value), kBfloat16Shift);
}

INLINE float from_float16(uint16_t value) {
  const int32_t fields = value & ~kHalfSign;
  const uint32_t finite = bits_of(widen(fields, kHalfMantissaBits, kHalfBias));
  const uint32_t sign = (uint32_t)(value & kHalfSign) << 16;
  return float_of(finite | (fields >= kHalfInfinity ? kInfinityBits : 0) | sign);
}

INLINE uint16_t to_float16(float value) {
  const int32_t magnitude = magnitude_bits(value);
  const int32_t fields = narrow(float_of(magnitude), kHalfMantissaBits, kHalfBias);
  const int32_t saturated = smaller(fields, kHalfInfinity);
  return (magnitude > kInfinityBits ? kHalfNan : saturated) | (bits_of(value) >> 16 & kHalfSign);
}

INLINE float load_float(Dtype dtype, const void* data, int64_t offset) {
  if (dtype == kFloat32) {
    return ((const LooseFloat*)data)[offset];
  }
  const uint16_t half = ((const LooseHalf*)data)[offset];
  return dtype == kBfloat16 ? from_bfloat16(half) : from_float16(half);
}

INLINE void store_float(Dtype dtype, void* data, int64_t offset, float value) {
  if (dtype == kFloat32) {
    ((LooseFloat*)data)[offset] = value;
  } else {
    ((LooseHalf*)data)[offset] = dtype == kBfloat16 ? to_bfloat16(value) : to_float16(value);
  }
}

// `count` columns of one row, from the one at `offset`. The compiler makes a loop for each dtype, and for unit stride.
static inline void load_floats(const Dense* dense, const void* data, int64_t offset, int count,
                               float* restrict values) {
  const Dtype dtype = dense->dtype;
  const int64_t stride = dense->strides.column;
  for (int i = 0; i < count; i++) {
    values[i] = load_float(dtype, data, offset + i * stride);
  }
}

static inline void store_floats(const Dense* dense, void* data, int64_t offset, int count,
                                const float* restrict values) {
  const Dtype dtype = dense->dtype;
  const int64_t stride = dense->strides.column;
  for (int i = 0; i < count; i++) {
    store_float(dtype, data, offset + i * stride, values[i]);
  }
}
