// Warp-level matrix instructions: acc[16 rows, 8 tokens] += weights * activations.
//
// Lane t of quad g holds rows g and g + 8 of the weights, token g of the activations, and the accumulators of those two
// rows for tokens 2t and 2t + 1.
#pragma once
#include "common/floats.cuh"

#define MMA(shape_and_types)                                                                                     \
  asm("mma.sync.aligned." shape_and_types ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])                                                   \
      : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "r"(x0), "r"(x1))

template <typename Operand>
DEVICE void mma(float (&acc)[4], const u32 (&weights)[4], u32 x0, u32 x1) {
  if constexpr (kSame<Operand, Bf16>) {
    MMA("m16n8k16.row.col.f32.bf16.bf16");
  } else if constexpr (kSame<Operand, Fp16>) {
    MMA("m16n8k16.row.col.f32.f16.f16");
  } else {
    MMA("m16n8k32.row.col.f32.e4m3.e4m3");
  }
}

#undef MMA

// Loads four matrices of 8 rows by 16 bytes. Lane l gives the address of row l % 8 of matrix l / 8, and lane t of quad
// g receives word t of row g of each.
DEVICE void load_matrices(u32 (&words)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

// This is the reverse of load_matrices, and needs sm_90.
DEVICE void store_matrices(u32 address, const u32* words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}
