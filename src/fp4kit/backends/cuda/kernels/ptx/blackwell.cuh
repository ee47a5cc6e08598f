// Blackwell's E2M1 conversion and 256-bit loads. A caller tests the constant before it uses the function.
#pragma once
#include "ptx/memory.cuh"

// The conversion needs a target with the suffix "a". NVRTC 12.8 has a macro for each of those, and no general one.
#if __CUDA_ARCH__ >= 1000 && \
    (defined(__CUDA_ARCH_SPECIFIC__) || defined(__CUDA_ARCH_FEAT_SM100_ALL) || defined(__CUDA_ARCH_FEAT_SM120_ALL))
constexpr bool kHasE2m1Conversion = true;
#else
constexpr bool kHasE2m1Conversion = false;
#endif

#if __CUDA_ARCH__ >= 1000 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1209
constexpr bool kHasWideLoads = true;
#else
constexpr bool kHasWideLoads = false;
#endif

constexpr int kWideLoadBytes = 32;

// Converts each byte of a word to a pair of fp16 values.
DEVICE void convert_e2m1(u32* pairs, u32 word) {
  asm("{ .reg .b8 byte<4>; mov.b32 {byte0, byte1, byte2, byte3}, %4;"
      "  cvt.rn.f16x2.e2m1x2 %0, byte0;"
      "  cvt.rn.f16x2.e2m1x2 %1, byte1;"
      "  cvt.rn.f16x2.e2m1x2 %2, byte2;"
      "  cvt.rn.f16x2.e2m1x2 %3, byte3; }"
      : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
      : "r"(word));
}

// Loads eight words from a multiple of kWideLoadBytes. What is read once is the first to leave L2, and what is read
// often is the last to leave L1.
template <Reuse kReuse>
DEVICE void load_wide(u32* to, const u8* source) {
  if constexpr (kReuse == Reuse::Once) {
    asm volatile("ld.global.L1::no_allocate.L2::evict_first.v8.u32 {%0, %1, %2, %3, %4, %5, %6, %7}, [%8];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]), "=r"(to[4]), "=r"(to[5]), "=r"(to[6]),
                   "=r"(to[7])
                 : "l"(source));
  } else {
    asm volatile("ld.global.L1::evict_last.v8.u32 {%0, %1, %2, %3, %4, %5, %6, %7}, [%8];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]), "=r"(to[4]), "=r"(to[5]), "=r"(to[6]),
                   "=r"(to[7])
                 : "l"(source));
  }
}
