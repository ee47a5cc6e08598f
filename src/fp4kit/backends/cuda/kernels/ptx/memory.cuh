// Global loads and stores at whatever alignment the caller's tensors have.
#pragma once
#include "common/common.cuh"

// Weights are read once. Their codes bypass L1, which also makes them the first to leave L2. Their scales, of which a
// load takes only part of a sector, stay in L1 and have to ask for that.
enum class Reuse { Once, Often };

// This is the policy that `createpolicy.fractional.L2::evict_first` makes. Bytes that are read once should leave L2
// before the activations, the code and the launches of the kernels around them do.
constexpr u64 kEvictFirst = 0x12f0000000000000;

// Loads kBytes bytes, kStride apart, into little-endian words, by the widest access that kAlignment allows.
template <int kBytes, int kAlignment, i64 kStride = 1, Reuse kReuse = Reuse::Often>
DEVICE void load_bytes(u32* words, const u8* source) {
  constexpr int kWidth = kStride == 1 ? smaller(kBytes, kAlignment) : 1;
  UNROLL
  for (int byte = 0; byte < kBytes; byte += kWidth) {
    const u8* from = source + byte * kStride;
    u32* to = words + byte / 4;
    if constexpr (kWidth == 16 && kReuse == Reuse::Once) {
      asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "l"(from));
    } else if constexpr (kWidth == 16) {
      asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "l"(from));
    } else if constexpr (kWidth == 8) {
      asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(from));
    } else if constexpr (kWidth == 4) {
      asm volatile("ld.global.u32 %0, [%1];" : "=r"(to[0]) : "l"(from));
    } else {
      u32 part;
      if constexpr (kWidth == 2 && kReuse == Reuse::Once) {
        asm volatile("ld.global.L2::cache_hint.u16 %0, [%1], %2;" : "=r"(part) : "l"(from), "l"(kEvictFirst));
      } else if constexpr (kReuse == Reuse::Once) {
        asm volatile("ld.global.L2::cache_hint.u8 %0, [%1], %2;" : "=r"(part) : "l"(from), "l"(kEvictFirst));
      } else if constexpr (kWidth == 2) {
        asm volatile("ld.global.u16 %0, [%1];" : "=r"(part) : "l"(from));
      } else {
        asm volatile("ld.global.u8 %0, [%1];" : "=r"(part) : "l"(from));
      }
      *to = byte % 4 == 0 ? part : *to | part << (byte % 4 * 8);
    }
  }
}

// Stores kWords words to an address that is aligned to their size, or to 16 bytes.
template <int kWords>
DEVICE void store_words(void* destination, const u32* words) {
  if constexpr (kWords == 2) {
    *static_cast<uint2*>(destination) = make_uint2(words[0], words[1]);
  } else {
    UNROLL
    for (int i = 0; i < kWords; i += 4) {
      static_cast<uint4*>(destination)[i / 4] = make_uint4(words[i], words[i + 1], words[i + 2], words[i + 3]);
    }
  }
}

DEVICE void store_vector(void* destination, uint4 vector, bool present) {
  asm volatile(IF_PRESENT("st.global.v4.b32 [%1], {%2, %3, %4, %5};")::"r"(u32(present)), "l"(destination),
               "r"(vector.x), "r"(vector.y), "r"(vector.z), "r"(vector.w));
}

// Stores kWords words of each lane of a warp, where neighbouring lanes' words are neighbours in memory. They pass
// through shared memory, so that each instruction writes whole lines and not a half sector for each lane.
template <int kWords>
struct WarpStore {
  static constexpr int kVectors = kWords / 4;
  uint4 vectors[kWarpSize][kVectors + 1];  // The padding spreads a column over the banks.

  // `destination(lane, vector)` is where that lane's vector goes, or null.
  template <typename Destination>
  DEVICE void store(const u32* words, Destination destination) {
    store_words<kWords>(vectors[lane_index()], words);
    __syncwarp();
    UNROLL
    for (int i = 0; i < kVectors; i++) {
      const int lane = (i * kWarpSize + lane_index()) / kVectors;
      const int vector = lane_index() % kVectors;
      const uint4 value = vectors[lane][vector];
      if (uint4* to = destination(lane, vector)) {
        *to = value;
      }
    }
    __syncwarp();
  }
};

// All writes go through L2, so this is safe even while an earlier kernel is still producing the bytes.
DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

template <int kWords>
DEVICE void load_shared(u32* words, u32 address) {
  if constexpr (kWords == 1) {
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(words[0]) : "r"(address) : "memory");
  } else if constexpr (kWords == 2) {
    asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "r"(address) : "memory");
  } else {
    static_assert(kWords == 4);
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  }
}

DEVICE u32 shared_address(const void* pointer) {
  return u32(__cvta_generic_to_shared(pointer));
}
