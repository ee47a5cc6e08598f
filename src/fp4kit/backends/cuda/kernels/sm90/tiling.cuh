// The sm90 GEMM's tiling, its arguments and its pipeline's ring of stages. sm90/sm90_gemm.cu has the overview.
#pragma once
#include "epilogue/row_pair.cuh"
#include "epilogue/split_k.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"
#include "scheduler/row_order.cuh"
#include "scheduler/schedule.cuh"

using Weight = Config::Weight;
using Operand = Config::Operand;
using Out = Config::Out;
constexpr int kTerms = Config::kTerms;
constexpr int kTileM = Config::kTileM;
constexpr int kTileN = Config::kTileN;
constexpr int kCtaSplitK = Config::kCtaSplitK;  // This many slices, each of kWarpgroupsN consumers, take turns along K.
constexpr int kStages = Config::kStages;
constexpr int kSplitK = Config::kSplitK;
constexpr bool kWholeTiles = Config::kWholeTiles;
constexpr int kMulticast = Config::kMulticast;     // This many CTAs work on the same tokens, and load them once.
constexpr bool kCopiesRows = Config::kCopiesRows;  // See sm90/producer_copies.cuh.
constexpr bool kStoresThroughStage = Config::kStoresThroughStage;  // See sm90/results.cuh.
constexpr int kLeastWidth = Config::kLeastWidth;  // A tile with fewer tokens takes narrower wgmmas, down to this many.

constexpr int kRanks = kSplitK * kCtaSplitK;  // Each output has this many partial accumulators.
static_assert(kMulticast == 1 || (kMulticast == 2 && kRanks == 1));
static_assert((kRanks == 1 && !kSame<Operand, E4m3>) || (kLeastWidth == kTileM && !kStoresThroughStage));
static_assert(kStages % kCtaSplitK == 0, "a slice must see every lap of the stages that it waits on");

constexpr int kWarpgroupsN = kTileN / kWgmmaRows;
constexpr int kSliceThreads = kWarpgroupsN * kWarpgroupSize;
constexpr int kThreads = kWarpgroupSize + kCtaSplitK * kSliceThreads;
constexpr int kWarpgroupWarps = kWgmmaRows / kMmaRows;
constexpr int kThreadAccumulators = kTileM / 2;
constexpr int kThreadTokens = kThreadAccumulators / 2;
constexpr int kPromotedInShared = Config::kPromotedInShared;  // Each thread has this many; see fp8_promotion.cuh.
constexpr int kLineSize = kSwizzleBytes / sizeof(Operand::Storage);
constexpr int kTileLines = kTileK / kLineSize;
constexpr int kTileScales = kTileChunks * Weight::Format::kChunkBlocks;

using Order = RowOrder<Config::kGateRows, kWgmmaRows>;
using Scheduler = Schedule<Config::kSchedule, kTileN * kMulticast, kTileM, Weight::kKTiles, kSplitK>;
// The reduction's unit is a lane's four accumulators of one fragment.
using Reduction = SplitKReduction<kSliceThreads, kTileM / kMmaTokens, 4, kSplitK, kCtaSplitK>;
using Accumulators = float[kThreadAccumulators];

constexpr int kMostTurns = ceil_div(Scheduler::kMostKTiles, kCtaSplitK);

struct Params {
  Weight::Args weight;
  OutputArgs output;
  Scheduler::Args routing;
  const float* token_factors;  // convert_x writes these two with E4M3 activations. Reads may pass their ends.
  const u16* chunk_factors;
  const u8* x;  // Only a schedule that indexes x reads it here.
  i64 x_row_bytes;
  i64 box_tokens;  // One copy brings this many. A stage's other lines reach no result that is stored.
  i64 works;
  i64 prefetch_k_tiles;
};

struct StageActivations {
  u8 lines[kTerms][kTileLines][kTileM][kSwizzleBytes];
};

struct StageWeights {
  uint4 codes[kWarpgroupWarps][kTileChunks][kMmaRows];
  u8 scales[kWgmmaRows][kTileScales];

  // With kCopiesRows the codes lie row by row instead, so that a copy writes whole rows. Every second row swizzles its
  // chunks anew, which keeps ldmatrix free of bank conflicts.
  DEVICE const uint4* copied_chunk(u32 row, u32 chunk) const {
    return reinterpret_cast<const uint4*>(codes) + row * kTileChunks + (chunk ^ (row / 2 % kTileChunks));
  }
};

struct Stages {
  StageActivations x[kStages];
  StageWeights weights[kStages][kWarpgroupsN];
};

struct Shared {
  union {
    Stages stages;
    u8 reduction_storage[sizeof(Reduction)];  // With split-K a CTA computes one tile, so its stages are free by then.
  };
  // Only sm90/fp8_main_loop.cuh uses these two.
  float4 promoted[kPromotedInShared > 0 ? kPromotedInShared / 4 * kSliceThreads : 1];
  float2 token_factors[kSame<Operand, E4m3> ? 2 * kCtaSplitK * kWarpgroupsN * kTileM / 2 : 1];
  Barrier filled[kStages];
  Barrier drained[kStages];
  Barrier x_copied[kStages];  // See publish_indexed_x.
  Barrier received[kCtaSplitK];

  DEVICE Reduction& reduction() {
    return *reinterpret_cast<Reduction*>(reduction_storage);
  }
};

// A cursor is a position in the ring. Its parity flips on each lap.
struct Cursor {
  int stage = 0;
  u32 parity = 0;

  DEVICE void advance(int stages = 1) {
    stage += stages;
    if (stage >= kStages) {
      stage -= kStages;
      parity ^= 1;
    }
  }
};

DEVICE int multicast_rank() {
  return blockIdx.x % kMulticast;
}

DEVICE u32 first_work() {
  return blockIdx.x / kMulticast;
}

template <typename Kind = Scheduler>
DEVICE Work locate(const Params& params, u32 index) {
  Work work;
  if constexpr (Kind::kSorted) {
    work = Kind::locate(params.output, params.routing, index);
    Kind::look_up(params.routing, work);
  } else {
    work = Kind::locate(params.output, params.routing, index, params.box_tokens);
  }
  work.first_row += multicast_rank() * kTileN;
  return work;
}

// CTAs are persistent, so that one tile's loads overlap the epilogue of the one before.
struct Works {
  Work current;
  // The search of a list leaves no register to share this between the roles, and the shuffle gives each its own.
  u32 index = Scheduler::kListed ? warp_uniform(first_work()) : first_work();

  // Returns false if the CTA has no more work.
  DEVICE bool advance(const Params& params) {
    index += gridDim.x / kMulticast;
    if (kRanks > 1 || index >= u32(params.works)) {
      return false;
    }
    current = locate(params, index);
    return !Scheduler::kAwaitsRouting || current.tokens > 0;
  }
};

template <typename Body>
DEVICE void for_each_work(const Params& params, const Work& first, Body body) {
  Works works{first};
  do {
    body(works.current);
  } while (works.advance(params));
}

// Calls fill(stage, k_tile) for each of a work's K tiles, as soon as the consumers have drained the stage.
template <typename Fill>
DEVICE void fill_stages(Shared& shared, Cursor& cursor, const Work& work, Fill fill) {
  ROLLED
  for (int k_tile = work.first_k_tile; k_tile < work.end_k_tile; k_tile++) {
    shared.drained[cursor.stage].wait(cursor.parity ^ 1);
    fill(cursor.stage, k_tile);
    cursor.advance();
  }
}
