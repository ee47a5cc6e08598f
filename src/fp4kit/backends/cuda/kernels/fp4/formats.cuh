// The two block-scaled formats, and their E2M1 elements.
#pragma once
#include "common/floats.cuh"

struct Mxfp4 {
  static constexpr int kBlockSize = 32;
  static constexpr int kChunkBlocks = 1;

  DEVICE static float2 unpack_scales(u32 bytes) {
    const float scale = E8m0::to_float(bytes);
    return make_float2(scale, scale);
  }
};

struct Nvfp4 {
  static constexpr int kBlockSize = 16;
  static constexpr int kChunkBlocks = 2;

  DEVICE static float2 unpack_scales(u32 bytes) {
    return E4m3::unpack(bytes);
  }
};

struct PackedChunk {
  u32 words[kChunkWords];
  u32 scales;  // It has one byte for each block.
};

struct E2m1 {
  static constexpr float kMax = 6.0f;
  static constexpr u32 kSigns = 0x88888888;  // These are the sign bits of a word of codes.

  // Encodes eight values, rounded to nearest even and saturated.
  //
  // The code is the least of three lines in the magnitude, one for each spacing of the grid. Adding 2^23 rounds a
  // line to an integer in the low bits. The bits of 2^23 itself pile up to a constant, which is taken off once.
  DEVICE static u32 encode(const float* values) {
    constexpr float kRounder = 0x1p23f;
    constexpr u32 kRounderBits = 0x4b000000;
    u32 word = 0;
    UNROLL
    for (int i = 7; i >= 0; i--) {
      const float magnitude = fabsf(values[i]);
      const float by_halves = fmaf(magnitude, 2.0f, kRounder);
      const float by_ones = magnitude + (kRounder + 2.0f);
      const float by_twos = fmaf(magnitude, 0.5f, kRounder + 4.0f);
      const float code = fminf(fminf(by_halves, by_ones), fminf(by_twos, kRounder + 7.0f));
      word = __funnelshift_l(__float_as_uint(values[i]), word, 1) * 8 + __float_as_uint(code);
    }
    return word - kRounderBits * 0x11111111u;
  }

  // Returns nibbles j and j + 4 as a pair of Type, too small by the difference of the exponent biases: 2^126 or 2^14.
  //
  // The three magnitude bits straddle the exponent's low end, so that 0.5 lands on a subnormal and needs no special
  // case. That leaves a gap below the sign. In bf16 one select from two shifted copies opens it for two neighbouring
  // nibbles, and the compiler shares that between their calls, so a word takes 11 instructions. In fp16 neighbours
  // would collide, and sharing between others takes too many registers.
  template <typename Type>
  DEVICE static u32 widen(u32 word, int j) {
    if constexpr (kSame<Type, Bf16>) {
      const u32 signs = j < 2 ? word << 8 : word;
      const u32 spread = select_bits(0x88008800, signs, j < 2 ? word << 2 : word >> 6);
      return (j % 2 ? spread : spread << 4) & 0x81c081c0;
    } else {
      const int shift = j % 2 * 4;
      const u32 nibbles = (j < 2 ? word : word >> 8) & (0x000f000f << shift);
      return (nibbles * (0x0200 >> shift) + 0x70007000) & 0x8e008e00;  // A carry moves the sign to the top.
    }
  }

 private:
  // As plain C++, the compiler would merge this mask with the later ones and lose the sharing.
  DEVICE static u32 select_bits(u32 mask, u32 where_set, u32 where_clear) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0xe2;" : "=r"(result) : "r"(where_set), "r"(mask), "r"(where_clear));
    return result;
  }
};
