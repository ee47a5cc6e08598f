// Eight consecutive elements, which is what one thread of these kernels holds of a row.
#pragma once
#include "common/floats.cuh"
#include "ptx/memory.cuh"

constexpr int kVectorSize = 8;
constexpr int kVectorAlignment = 16;
constexpr int kCacheLineBytes = 128;

struct FloatVector {
  float value[kVectorSize];
};

// The elements as they lie in memory. Loading is apart from converting, so that many loads can be in flight.
template <typename Type>
struct Vector {
  using Element = typename Type::Storage;
  static constexpr int kBytes = kVectorSize * sizeof(Element);
  static constexpr int kWords = kBytes / sizeof(u32);
  u32 words[kWords];

  DEVICE static Vector load(const Element* source) {
    Vector vector;
    load_bytes<kBytes, kVectorAlignment>(vector.words, reinterpret_cast<const u8*>(source));
    return vector;
  }

  DEVICE static Vector rounded(const FloatVector& floats) {
    Vector vector;
    UNROLL
    for (int i = 0; i < kWords; i++) {
      if constexpr (kSame<Type, Fp32>) {
        vector.words[i] = __float_as_uint(floats.value[i]);
      } else {
        vector.words[i] = Type::pack(floats.value[2 * i], floats.value[2 * i + 1]);
      }
    }
    return vector;
  }

  DEVICE FloatVector floats() const {
    FloatVector floats;
    UNROLL
    for (int i = 0; i < kWords; i++) {
      if constexpr (kSame<Type, Fp32>) {
        floats.value[i] = __uint_as_float(words[i]);
      } else {
        const float2 pair = Type::unpack(words[i]);
        floats.value[2 * i] = pair.x;
        floats.value[2 * i + 1] = pair.y;
      }
    }
    return floats;
  }

  DEVICE void store(Element* destination) const {
    store_words<kWords>(destination, words);
  }
};

DEVICE float dot(const FloatVector& a, const FloatVector& b) {
  float sum = 0.0f;
  UNROLL
  for (int i = 0; i < kVectorSize; i++) {
    sum = fmaf(a.value[i], b.value[i], sum);
  }
  return sum;
}

// Leaves each of kLanes neighbouring lanes with the sum of their values.
template <int kLanes>
DEVICE float sum_over_lanes(float value) {
  UNROLL
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}
