// Decoding codes times their block scales, exactly, into 16-bit tensor-core operands.
//
// E2m1::widen leaves a code too small by a power of two. A decoder folds as much of that power into the block's
// multiplier as the type's range allows, and leaves the rest to `row_factor`, which multiplies the finished
// accumulator.
#pragma once
#include "fp4/formats.cuh"
#include "fp4/layouts.cuh"

struct Multipliers {
  u32 first_block;
  u32 second_block;
};

// kNarrow is what prepare() found: no scale byte above 128, and each row's scales within 24 binades of its highest.
template <typename Format, typename Operand, bool kNarrow>
struct Decoder {
  static constexpr bool kMx = kSame<Format, Mxfp4>;
  static constexpr bool kBf16 = kSame<Operand, Bf16>;
  static constexpr bool kRebased = kMx && !kBf16;
  static_assert(kNarrow || !kRebased, "fp16 cannot hold every MXFP4 scale");

  int highest_scale;  // This is the row's highest scale byte, which matters only if kRebased.

  DEVICE float row_factor() const {
    if constexpr (kRebased) {
      return 0.5f * E8m0::to_float(highest_scale);
    } else {
      return kMx ? 1.0f : 0x1p8f;
    }
  }

  DEVICE Multipliers multipliers(u32 scales) const {
    if constexpr (kMx) {
      const u32 multiplier = mx_multiplier(scales);
      return {multiplier, multiplier};
    } else if constexpr (kBf16) {
      const float2 scale = E4m3::unpack(scales);
      return {Bf16::broadcast(scale.x * 0x1p118f), Bf16::broadcast(scale.y * 0x1p118f)};
    } else {
      const u32 both = Fp16::multiply(E4m3::widen(scales), Fp16::power_of_two(6));
      return {permute(both, both, 0x1010), permute(both, both, 0x3232)};
    }
  }

  // Returns the same in one register, the first block's in the low half, for lanes to pass around.
  DEVICE u32 packed_multipliers(u32 scales) const {
    if constexpr (kMx) {
      return mx_multiplier(scales);
    } else if constexpr (kBf16) {
      const float2 scale = E4m3::unpack(scales);
      return permute(__float_as_uint(scale.x * 0x1p118f), __float_as_uint(scale.y * 0x1p118f), 0x7632);
    } else {
      return Fp16::multiply(E4m3::widen(scales), Fp16::power_of_two(6));
    }
  }

  // This costs no instruction, since a packed multiply can take either half of a register twice.
  DEVICE static Multipliers unpack(u32 packed) {
    Multipliers both{packed, packed};
    if constexpr (!kMx) {
      asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; mov.b32 %0, {low, low}; mov.b32 %1, {high, high}; }"
          : "=r"(both.first_block), "=r"(both.second_block)
          : "r"(packed));
    }
    return both;
  }

  // Decodes pair j of word `word_index` of a chunk.
  template <typename Nibbles>
  DEVICE static u32 pair(u32 word, int word_index, int j, Multipliers multipliers) {
    const bool first = Nibbles::element(word_index, j) < Format::kBlockSize;
    u32 values = E2m1::widen<Operand>(word, j);
    if constexpr (kMx && !kNarrow) {
      values = Bf16::multiply(values, Bf16::power_of_two(126));
    }
    return Operand::multiply(values, first ? multipliers.first_block : multipliers.second_block);
  }

  // Decodes a whole chunk, into DecodedOrder<Nibbles>.
  template <typename Nibbles>
  DEVICE Pairs decode(const PackedChunk& chunk) const {
    const Multipliers scales = multipliers(chunk.scales);
    Pairs pairs;
    UNROLL
    for (int i = 0; i < kChunkPairs; i++) {
      pairs.pair[i] = pair<Nibbles>(chunk.words[i % 4], i % 4, i / 4, scales);
    }
    return pairs;
  }

 private:
  DEVICE u32 mx_multiplier(u32 byte) const {
    constexpr u32 kExponentUnit = kBothHalves << Operand::kMantissaBits;
    if constexpr (kRebased) {
      // The row's highest scale becomes 2^15. Only all-zero blocks reach the clamp.
      constexpr int kTopExponent = 30;
      return max(min(int(byte) - highest_scale + kTopExponent, kTopExponent), 0) * kExponentUnit;
    } else if constexpr (kNarrow) {
      return (byte + 126) * kExponentUnit;  // An all-zero block may wrap into the sign, which is harmless.
    } else {
      const u32 scale = byte * kExponentUnit;
      return Bf16::fma(scale, 0, scale);  // Byte 255 has become infinity, and this makes it NaN.
    }
  }
};
