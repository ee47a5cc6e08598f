// The sizes, arguments and shared memory of quantize_gemm.
#pragma once
#include "epilogue/output.cuh"
#include "fp4/e5m2.cuh"
#include "ptx/mma.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

using Weight = Config::Weight;
using X = Dense<Bf16, Weight::kSize, true>;
using Out = Output<Bf16, true>;
constexpr int kTileM = Config::kTileM;
constexpr int kTileN = Config::kTileN;
constexpr int kSplitK = Config::kSplitK;
constexpr int kCtaSplitK = Config::kCtaSplitK;
constexpr int kQuantizers = Config::kQuantizers;  // These are warps, as are the consumers.
constexpr int kDepth = Config::kDepth;            // A consumer has the copies of this many turns in flight.

constexpr int kRowWarps = kTileN / kMmaRows;
constexpr int kConsumers = kRowWarps * kCtaSplitK;
constexpr int kThreads = (kConsumers + kQuantizers) * kWarpSize;
constexpr int kGroups = kTileM / kMmaTokens;  // A group is the tokens of one accumulator fragment.

constexpr int kTeams = kQuantizers / kGroups;  // This many quantizers share a group.
static_assert(kTeams * kGroups == kQuantizers);

// K is padded with zeros, so that every part has as many turns.
constexpr int kParts = kSplitK * kCtaSplitK;
constexpr int kTurns = ceil_div(Weight::kKTiles, kParts);
constexpr int kTurnChunks = kCtaSplitK * kTileChunks;
constexpr int kCtaKTiles = kTurns * kCtaSplitK;
constexpr int kOwnedWarps = ceil_div(kRowWarps, kSplitK);  // A CTA finishes the rows of this many warps.

using Accumulators = float[kTileM / 2];

struct Params {
  const u8* codes;
  const u8* scales;
  const u8* x;
  i64 x_row_bytes;  // It fits 32 bits, and so does the distance between the result's rows.
  i64 tiles_m;
  i64 tiles_m_reciprocal;  // This is 2^31 / tiles_m, rounded up. A division would delay the first loads.
  OutputArgs output;
};

struct Shared {
  // A K tile arrives as two lines of bf16 for each token, and its E5M2 values replace the first.
  u8 x[kCtaKTiles][2][kTileM][kSwizzleBytes];
  uint4 codes[kConsumers][kDepth][kMmaRows * kTileChunks];
  float4 inboxes[kOwnedWarps][kParts > 1 ? (kParts - 1) * kGroups : 1][kWarpSize];
  Barrier quantized[kCtaKTiles];
  Barrier received[kOwnedWarps];
  bool outside_window[kQuantizers];
};

// What a CTA computes. CTAs that read the same rows are neighbours.
struct Tile {
  u32 rank;
  u32 first_row;
  u32 first_token;

  DEVICE explicit Tile(const Params& params) : rank(blockIdx.x % kSplitK) {
    const u32 tile = blockIdx.x / kSplitK;
    const u32 tile_n = __umulhi(2 * tile, params.tiles_m_reciprocal);
    first_row = tile_n * kTileN;
    first_token = (tile - tile_n * u32(params.tiles_m)) * kTileM;
  }

  DEVICE u32 first_chunk() const {
    return rank * kCtaKTiles * kTileChunks;
  }

  // Tokens past the end repeat the last one.
  DEVICE const u8* x_row(const Params& params, u32 token) const {
    return params.x + u64(min(first_token + token, u32(params.output.tokens) - 1)) * u32(params.x_row_bytes);
  }

  // `chunk` must lie in the CTA's first `k_tiles`. That spares the test where no CTA can be past the end of K.
  DEVICE static bool has_chunk(u32 chunk, int k_tiles) {
    return ((kSplitK - 1) * kCtaKTiles + k_tiles) * kTileChunks <= Weight::kChunks || chunk < Weight::kChunks;
  }
};

// Every warp calls this once. The barriers are ready after it, and those of the cluster after a `cluster_wait`.
DEVICE void await_barrier_inits() {
  asm volatile("barrier.sync 0;" ::: "memory");
  if constexpr (kSplitK > 1) {
    cluster_arrive();
  }
}
