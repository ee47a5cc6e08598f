// Quantizing a chunk. Each float operation is the reference's, in the reference's order, so the bits agree.
#pragma once
#include "fp4/formats.cuh"

enum class Recipe { Even, Floor, Ceil, Rceil, Nearest, Search };

constexpr int kHighestMxScale = 252;  // 6 * 2^125 is finite in fp32 and bf16; one binade more is not.

// Returns the E8M0 byte, before clamping, for a block whose amax is finite.
template <Recipe kRecipe>
DEVICE int mx_scale(float amax) {
  constexpr u32 kQuarterBinade = 0x200000;
  constexpr u32 kAlmostBinade = 0x7fffff;
  const u32 bits = __float_as_uint(amax);
  if constexpr (kRecipe == Recipe::Even) {
    return int((bits + kQuarterBinade) >> 23) - 2;
  } else if constexpr (kRecipe == Recipe::Floor) {
    return int(bits >> 23) - 2;
  } else if constexpr (kRecipe == Recipe::Ceil) {
    return int((bits + kAlmostBinade) >> 23) - 2;
  } else {
    return (__float_as_uint(__fdiv_rn(amax, E2m1::kMax)) + kAlmostBinade) >> 23;
  }
}

template <Recipe kRecipe>
DEVICE PackedChunk quantize_mxfp4(const Floats& x) {
  const float amax = amax_of<kChunkSize>(x.value);
  const int scale = max(min(mx_scale<kRecipe>(amax), kHighestMxScale), 0);
  Floats scaled;
  UNROLL
  for (int i = 0; i < kChunkSize; i++) {
    scaled.value[i] = __fmul_rn(x.value[i], power_of_two(127 - scale));
  }
  PackedChunk chunk;
  UNROLL
  for (int i = 0; i < kChunkWords; i++) {
    chunk.words[i] = is_finite(amax) ? E2m1::encode(scaled.value + 8 * i) : 0;
  }
  chunk.scales = is_finite(amax) ? scale : E8m0::kNan;
  return chunk;
}

DEVICE float nvfp4_tensor_scale(float amax) {
  const float scale = __fdiv_rn(amax, E2m1::kMax * E4m3::kMax);
  return scale == 0.0f ? 1.0f : scale;
}

// Divides by one divisor, closely enough that each quotient gets the code of the correctly rounded one. A dividend of
// -0 gives +0, as the recipe wants.
template <int kCount>
DEVICE void divide_all(float* quotients, const float* dividends, float amax, float divisor) {
  if (divisor > 0x1p-90f && divisor < 0x1p90f && amax < 0x1p30f * divisor) {
    // This is one Newton iteration on a shared reciprocal. An exhaustive search over the divisor's mantissa finds no
    // quotient that it leaves on the wrong side of a boundary between codes.
    const float reciprocal = __frcp_rn(divisor);
    UNROLL
    for (int i = 0; i < kCount; i++) {
      const float estimate = dividends[i] * reciprocal;
      quotients[i] = fmaf(fmaf(-estimate, divisor, dividends[i]), reciprocal, estimate);
    }
  } else {
    UNROLL
    for (int i = 0; i < kCount; i++) {
      quotients[i] = dividends[i] == 0.0f ? 0.0f : copysignf(__fdiv_rn(dividends[i], divisor), dividends[i]);
    }
  }
}

// Rounds a magnitude to E2M1, and saturates. Around 1.5 * 2^22 times its binade, fp32 has the spacing that E2M1 has
// within that binade, so adding and subtracting that much rounds it, ties to even.
DEVICE float round_to_e2m1(float magnitude) {
  constexpr float kOffset = 0x1.8p22f;
  const float saturated = fminf(magnitude, E2m1::kMax);
  const float binade = fmaxf(__uint_as_float(__float_as_uint(saturated) & kInfinityBits), 1.0f);
  return fmaf(binade, -kOffset, fmaf(binade, kOffset, saturated));
}

// The sum is in fp64 and by pairs, with no fused operation, because a near tie must fall as it does in the reference.
template <int kCount>
DEVICE double squared_error(const float* values, const float* quotients, float factor) {
  if constexpr (kCount == 1) {
    const float decoded = __fmul_rn(round_to_e2m1(fabsf(*quotients)), factor);
    const double error = __dsub_rn(decoded, fabsf(*values));
    return __dmul_rn(error, error);
  } else {
    constexpr int kHalf = kCount / 2;
    return __dadd_rn(squared_error<kHalf>(values, quotients, factor),
                     squared_error<kHalf>(values + kHalf, quotients + kHalf, factor));
  }
}

DEVICE float nvfp4_factor(u32 scale, float tensor_scale) {
  return __fmul_rn(E4m3::unpack(scale).x, tensor_scale);
}

// Returns the scale byte around `nearest` under which a block has the least squared error. On a tie `nearest` wins, and
// after it the lowest.
DEVICE u32 search_scale(const float* values, float amax, int nearest, float tensor_scale) {
  constexpr int kBlock = Nvfp4::kBlockSize;
  constexpr int kBelow = 2;
  constexpr int kAbove = 8;
  constexpr int kHighestScale = E4m3::kNan - 1;

  int best = nearest;
  double least_error = 0.0;
  ROLLED
  for (int turn = 0; turn <= kBelow + kAbove; turn++) {
    const int offset = turn == 0 ? 0 : turn - kBelow - (turn <= kBelow);  // 0, -2, -1, 1, 2, and so on.
    const int scale = max(min(nearest + offset, kHighestScale), 1);
    const float factor = nvfp4_factor(scale, tensor_scale);
    float quotients[kBlock];
    divide_all<kBlock>(quotients, values, amax, factor);
    const double error = squared_error<kBlock>(values, quotients, factor);
    if (turn == 0 || error < least_error) {
      best = scale;
      least_error = error;
    }
  }
  return best;
}

template <Recipe kRecipe = Recipe::Nearest>
DEVICE PackedChunk quantize_nvfp4(const Floats& x, float tensor_scale) {
  constexpr int kBlock = Nvfp4::kBlockSize;
  PackedChunk chunk{};
  UNROLL
  for (int block = 0; block < Nvfp4::kChunkBlocks; block++) {
    const float* values = x.value + block * kBlock;
    const float amax = amax_of<kBlock>(values);
    const float wanted = __fdiv_rn(amax, __fmul_rn(E2m1::kMax, tensor_scale));
    const u32 nearest = E4m3::pack(wanted == 0.0f ? 1.0f : max_or_nan(wanted, E4m3::kMin), 0.0f);
    const u32 scale = kRecipe == Recipe::Search ? search_scale(values, amax, nearest, tensor_scale) : nearest;

    float scaled[kBlock];
    divide_all<kBlock>(scaled, values, amax, nvfp4_factor(scale, tensor_scale));
    UNROLL
    for (int i = 0; i < 2; i++) {
      chunk.words[2 * block + i] = is_finite(amax) ? E2m1::encode(scaled + 8 * i) : 0;
    }
    chunk.scales |= (is_finite(amax) ? scale : E4m3::kNan) << (8 * block);
  }
  return chunk;
}

// Returns the smallest power of two, down to 2^-126, that brings `amax` to 448 or less, or NaN unless `amax` is finite.
DEVICE float fp8_scale(float amax) {
  constexpr u32 kAboveSevenFourths = 0x1fffff;  // 448 is 1.75 * 2^8.
  const int exponent = int((__float_as_uint(amax) + kAboveSevenFourths) >> 23) - 8;
  return is_finite(amax) ? __uint_as_float(max(exponent, 1) << 23) : not_a_number();
}

// Returns the reciprocal of a power of two.
DEVICE float invert_power(float power) {
  return __uint_as_float((254u << 23) - __float_as_uint(power));
}

// Quantizes bf16 values by recipe "even" and decodes them again, in place, without ever forming the codes.
//
// With t the larger of a value's binade and the block's scale, E2M1's spacing there is t / 2. That is also the
// spacing of bf16 around 96 t, so adding and subtracting 96 t rounds to it, ties to even: four instructions a pair.
DEVICE void fake_quantize_mxfp4(Pairs& x) {
  constexpr u32 kExponents = 0x7f80 * kBothHalves;
  constexpr u32 kSigns = 0x8000 * kBothHalves;
  constexpr u32 kNinetySix = 0x42c0 * kBothHalves;
  constexpr u32 kLargestValue = 0x7f40 * kBothHalves;  // 6 * 2^125
  constexpr int kHeadroom = 16;                        // This many binades keep 96 t finite.

  u32 amax_pairs[2] = {x.pair[0], x.pair[1]};
  UNROLL
  for (int i = 2; i < kChunkPairs; i++) {
    amax_pairs[i % 2] = Bf16::larger_magnitude(amax_pairs[i % 2], x.pair[i]);
  }
  const float2 halves = Bf16::unpack(Bf16::larger_magnitude(amax_pairs[0], amax_pairs[1]));
  const float amax = max_or_nan(fabsf(halves.x), fabsf(halves.y));
  const int scale = mx_scale<Recipe::Even>(amax);

  auto round_to_scale = [&x](int scale_byte) {
    const u32 scale_pair = Bf16::broadcast(E8m0::to_float(scale_byte));
    UNROLL
    for (int i = 0; i < kChunkPairs; i++) {
      const u32 binade = Bf16::max_or_nan(x.pair[i] & kExponents, scale_pair);
      x.pair[i] = Bf16::fma(binade, kNinetySix | kSigns, Bf16::fma(binade, kNinetySix, x.pair[i]));
    }
  };
  if (__builtin_expect(scale <= kHighestMxScale - kHeadroom, true)) {
    round_to_scale(max(scale, 0));
  } else {
    UNROLL
    for (int i = 0; i < kChunkPairs; i++) {
      x.pair[i] = Bf16::max_or_nan(Bf16::min_or_nan(x.pair[i], kLargestValue), kLargestValue | kSigns);
    }
    multiply_bf16(x, is_finite(amax) ? Bf16::power_of_two(-kHeadroom) : ~kSigns);
    round_to_scale(min(scale, kHighestMxScale) - kHeadroom);
    multiply_bf16(x, Bf16::power_of_two(kHeadroom));
  }
}
