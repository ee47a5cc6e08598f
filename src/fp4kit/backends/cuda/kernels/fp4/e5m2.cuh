// MXFP4 blocks as E5M2 operands, with their scales applied.
//
// E5M2 spans enough binades to hold the blocks of ordinary weights and activations exactly, under one fixed power of
// two. So unlike E4M3 it needs no pass over a row to find that power. A block's eight magnitudes are a table of bytes,
// in which `permute` looks up four codes at once. The caller must take another path for a block outside the window.
#pragma once
#include "fp4/formats.cuh"

struct E5m2Window {
  // At the lowest scale 0.5 is the least normal number, and at the highest 6 is in the last finite binade.
  static constexpr u32 kLowestScale = 110;
  static constexpr u32 kSpread = 26;
  static constexpr float kUnit = 0x1p-4f;  // An operand times this is the true value.

  DEVICE static bool holds(u32 scale) {
    return scale - kLowestScale <= kSpread;
  }

  // Returns the magnitudes' bytes, each shifted right by kShift and plus kOffset. Entry 0 does not depend on the scale,
  // so an all-zero block may have any.
  template <int kShift = 0, u32 kOffset = 0>
  DEVICE static uint2 table(u32 scale) {
    constexpr u32 kSmall = (0x0a080400 >> kShift) + kOffset * 0x01010101;  // 0, 0.5, 1, 1.5
    constexpr u32 kLarge = (0x12100e0c >> kShift) + kOffset * 0x01010101;  // 2, 3, 4, 6
    constexpr u32 kSmallStep = 0x04040400 >> kShift;
    constexpr u32 kLargeStep = 0x04040404 >> kShift;
    return {kSmall - kLowestScale * kSmallStep + scale * kSmallStep,
            kLarge - kLowestScale * kLargeStep + scale * kLargeStep};
  }
};

// A chunk's elements, in their natural order.
struct E5m2Chunk {
  u32 words[2 * kChunkWords];
};

// `permute` gives 0 for a negative code, since it then spreads the top bit of a table's byte. The negative codes are
// looked up in a second table with their signs flipped. Its bytes are halved so that their top bits are clear too.
DEVICE E5m2Chunk decode_to_e5m2(const u32 (&codes)[kChunkWords], u32 scale) {
  const uint2 positives = E5m2Window::table(scale);
  const uint2 halved_negatives = E5m2Window::table<1, 0x40>(scale);
  auto look_up = [](uint2 table, u32 word, int half) {
    return permute(table.x, table.y, half ? high_half(word) : word);
  };
  E5m2Chunk chunk;
  UNROLL
  for (int i = 0; i < 2 * kChunkWords; i++) {
    const u32 word = codes[i / 2];
    chunk.words[i] = look_up(positives, word, i % 2) + 2 * look_up(halved_negatives, word ^ E2m1::kSigns, i % 2);
  }
  return chunk;
}

// These two compare pairs of 16-bit floats that are not negative. NaN is above all.
DEVICE u32 larger_halves(u32 a, u32 b) {
  asm("max.u16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE u32 smaller_halves(u32 a, u32 b) {
  asm("min.u16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Returns 128 plus the code of each magnitude times `inverse`, by the three lines of E2m1::encode. A bf16 from 128 to
// 256 has a last place of 1, so each line is rounded once, to an integer.
DEVICE u32 offset_codes(u32 magnitudes, u32 inverse) {
  constexpr u32 kBinade = kBothHalves << Bf16::kMantissaBits;
  constexpr u32 kRounder = Bf16::power_of_two(7);
  const u32 by_halves = Bf16::fma(magnitudes, inverse + kBinade, kRounder);
  const u32 by_ones = Bf16::fma(magnitudes, inverse, kRounder + 2 * kBothHalves);
  const u32 by_twos = Bf16::fma(magnitudes, inverse - kBinade, kRounder + 4 * kBothHalves);
  return smaller_halves(smaller_halves(by_halves, by_ones), by_twos);
}

// Gathers two results of `offset_codes` into the four nibbles of a selector. The offsets add up to a constant.
DEVICE u32 gather_codes(u32 first, u32 second) {
  constexpr u32 kOffset = Bf16::power_of_two(7) & 0xffff;
  return __dp2a_lo(first + (second << 8), 0x1001u, -(kOffset + 16 * (kOffset + (kOffset >> 8))));
}

// Quantizes a block of bf16 values by recipe "even", and returns whether the window holds it.
DEVICE bool quantize_to_e5m2(E5m2Chunk& chunk, const Pairs& x) {
  Pairs magnitudes;
  u32 amaxes[2] = {};
  UNROLL
  for (int i = 0; i < kChunkPairs; i++) {
    magnitudes.pair[i] = x.pair[i] & 0x7fff * kBothHalves;
    u32& amax = amaxes[i / 2 % 2];  // Neighbours share an instruction of three inputs.
    amax = i == 0 || i == 2 ? magnitudes.pair[i] : larger_halves(amax, magnitudes.pair[i]);
  }
  const u32 either = larger_halves(amaxes[0], amaxes[1]);
  const u32 amax = larger_halves(either, permute(either, 0, 0x1032));

  // This is mx_scale<Recipe::Even> in both halves. A NaN may wrap around to 0, which is outside the window too.
  const u32 binade = (amax + 0x0020 * kBothHalves) & 0x7f80 * kBothHalves;
  const u32 scale = (binade >> 23) - 2;
  const u32 inverse = (256u << Bf16::kMantissaBits) * kBothHalves - binade;
  const uint2 table = E5m2Window::table(scale);
  UNROLL
  for (int i = 0; i < kChunkPairs; i += 2) {
    const u32 codes =
        gather_codes(offset_codes(magnitudes.pair[i], inverse), offset_codes(magnitudes.pair[i + 1], inverse));
    chunk.words[i / 2] = permute(table.x, table.y, codes) | (permute(x.pair[i], x.pair[i + 1], 0x7531) & 0x80808080);
  }
  return E5m2Window::holds(scale) || amax == 0;
}
