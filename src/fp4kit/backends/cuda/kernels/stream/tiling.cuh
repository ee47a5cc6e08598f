// The streaming GEMMs' tiling, arguments and ring of stages. stream/stream.cuh has the overview.
#pragma once
#include "epilogue/row_pair.cuh"
#include "epilogue/split_k.cuh"
#include "scheduler/row_order.cuh"
#include "scheduler/schedule.cuh"

using Weight = Config::Weight;
using Operand = Config::Operand;
using Out = Config::Out;
constexpr int kTileM = Config::kTileM;
constexpr int kTileN = Config::kTileN;
constexpr int kCtaSplitK = Config::kCtaSplitK;  // This many slices, each with a warp for every strip, take turns.
constexpr int kSplitK = Config::kSplitK;
constexpr int kPasses = Config::kPasses;  // A CTA computes this many tiles, one below the other.
constexpr int kStages = Config::kStages;
static_assert(Weight::kRepacked);
static_assert(kPasses == 1 || kCtaSplitK * kSplitK == 1);
static_assert(kStages % kCtaSplitK == 0, "a slice must see every lap of the stages that it waits on");

using Decode = Decoder<Weight::Format, Operand, Weight::kNarrow>;
using Order = RowOrder<Config::kGateRows, kTileN>;
using Scheduler = Schedule<Config::kSchedule, kPasses * kTileN, kTileM, Weight::kKTiles, kSplitK>;

constexpr int kStrips = kTileN / kMmaRows;
constexpr int kRuns = Order::kAlternates ? 2 : 1;  // A tile's strips are one run, or one in each half of the weight.
constexpr int kRunStrips = kStrips / kRuns;
static_assert(kRuns * kRunStrips * kMmaRows == kTileN && Config::kGateRows % kMmaRows == 0);
constexpr int kTileScales = kTileChunks * Weight::Format::kChunkBlocks;
constexpr int kTokenBytes = kTileK * sizeof(Operand::Storage);  // One token has this many in a K tile.
constexpr int kMostSteps = kPasses * Scheduler::kMostKTiles;    // A step is one K tile of one pass.
constexpr bool kReusesStages = kMostSteps > kStages;

enum Producer { kCodeProducer, kScaleProducer, kXProducer, kRowProducer, kProducers };
constexpr int kSliceThreads = kStrips * kWarpSize;
constexpr int kConsumerThreads = kCtaSplitK * kSliceThreads;
constexpr int kThreads = kProducers * kWarpSize + kConsumerThreads;

// At the end a thread holds kUnitRows rows, for every kTokenLanes-th token.
constexpr int kUnitRows = 4;
constexpr int kTokenLanes = Config::kTokenLanes;
constexpr int kRowUnits = kTileN / kUnitRows;
constexpr int kFinishingThreads = kTokenLanes * kRowUnits;
constexpr int kThreadTokens = kTileM / kTokenLanes;
static_assert(kFinishingThreads <= kConsumerThreads && kTileM % kTokenLanes == 0);
using Reduction = SplitKReduction<kFinishingThreads, kThreadTokens, kUnitRows, kSplitK>;

// What the first copy needs lies in one line of the constant cache: the end of `output`, and the start of `weight`.
struct Params {
  OutputArgs output;
  Weight::Args weight;
  RoutingArgs routing;
  View x;
  i64 prefetch_k_tiles;
  i64 eager_k_tiles;
};

struct StageWeights {
  uint4 codes[kStrips][kTileChunks][kMmaRows];
  u8 scales[kStrips][kMmaRows][kTileScales];
};

struct Stages {
  u8 x[kStages][Config::kStageXBytes];
  StageWeights weights[kStages];
};

constexpr int kFinishingBuffers = smaller(kPasses, 2);  // A warp may end a pass while others finish the one before.

// The slices' accumulators. The padding spreads a quad's tokens over the banks.
struct alignas(16) Partials {
  float acc[kCtaSplitK][kTileM][kTileN + 4];
};

// Small partials have a place of their own, which spares a barrier. Large ones take that of the stages.
constexpr bool kPartialsInStages = Config::kPartialsInStages;
constexpr int kPartialsOffset = kPartialsInStages ? 0 : sizeof(Stages);
static_assert(kPasses == 1 || !kPartialsInStages);

struct Shared {
  union {
    Stages stages;
    u8 partials_storage[kPartialsOffset + kFinishingBuffers * sizeof(Partials)];
  };
  RowEpilogue rows[kFinishingBuffers][kTileN];
  Reduction reduction;
  Barrier filled[kStages];
  Barrier drained[kStages];
  Barrier received;
  Barrier started;  // The code producer arrives when its copies begin.
  View out;         // Reading the strides from Params at the end would miss the constant cache.
  float slot_weight;

  DEVICE Partials& partials(u32 pass) {
    return reinterpret_cast<Partials*>(partials_storage + kPartialsOffset)[pass % kFinishingBuffers];
  }
};

// Returns the row of the tile, as Order numbers them, for a row of one of its strips.
DEVICE int tile_row(int strip, int row_in_strip) {
  return (u32(strip) % kRunStrips * kMmaRows + row_in_strip) * kRuns + u32(strip) / kRunStrips;
}

DEVICE int k_tiles_of(const Work& work) {
  constexpr bool kAllAlike = !Scheduler::kSumsSlots && Weight::kKTiles % kSplitK == 0;
  return kAllAlike ? Scheduler::kMostKTiles : work.end_k_tile - work.first_k_tile;
}

DEVICE int passes_of(const Params& params, const Work& work) {
  return kPasses == 1 ? 1 : min(ceil_div(int(params.output.rows) - work.first_row, kTileN), kPasses);
}

DEVICE Work in_pass(Work work, int pass) {
  work.first_row += pass * kTileN;
  return work;
}

// The consumers meet here when they have written their partials, and the row producer when it has written the rows.
constexpr int kFinishingBarrier = 1;
constexpr int kMeetingThreads = kConsumerThreads + kWarpSize;

DEVICE void sync_before_finishing() {
  asm volatile("barrier.sync %0, %1;" ::"n"(kFinishingBarrier), "n"(kMeetingThreads) : "memory");
}

DEVICE void arrive_before_finishing() {
  asm volatile("barrier.arrive %0, %1;" ::"n"(kFinishingBarrier), "n"(kMeetingThreads) : "memory");
}
