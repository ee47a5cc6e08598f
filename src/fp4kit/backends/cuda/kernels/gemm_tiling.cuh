// The GEMM's configuration, its arguments and its ring of stages. See gemm.cu.
#pragma once
#include "copies.cuh"
#include "row_order.cuh"
#include "row_pair.cuh"
#include "schedule.cuh"
#include "split_sum.cuh"
#include "wgmma.cuh"

using Weight = WEIGHT_OPERAND;
using Operand = OPERAND_TYPE;
using Out = OUTPUT;
constexpr int kTerms = TERMS;
constexpr int kPanels = PANELS;  // A consumer warpgroup takes each.
constexpr int kTeams = TEAMS;    // Of kPanels warpgroups. They take turns along K.
constexpr int kTokens = TOKENS;
constexpr int kStages = STAGES;
constexpr int kSplit = SPLIT;
constexpr bool kWholeBlocks = WHOLE_BLOCKS;
constexpr int kSharing = SHARING;  // Blocks of a cluster that work on the same tokens and load them once.

constexpr int kRanks = kSplit * kTeams;  // Partial sums of each output.
static_assert(kSharing == 1 || (kSharing == 2 && kRanks == 1));
static_assert(kStages % kTeams == 0, "a team must see every lap of the stages that it waits on");

constexpr int kTeamThreads = kPanels * kWarpgroupSize;
constexpr int kThreads = kWarpgroupSize + kTeams * kTeamThreads;
constexpr int kRows = kPanels * kPanelRows;
constexpr int kPanelTiles = kPanelRows / kTileRows;
constexpr int kThreadSums = kTokens / 2;
constexpr int kThreadTokens = kThreadSums / 2;
constexpr int kSharedTotals = SHARED_TOTALS;  // For each thread. See gemm_fp8_totals.cuh.
constexpr int kLineSize = kSwizzleBytes / sizeof(Operand::Storage);
constexpr int kStepLines = kStepSize / kLineSize;
constexpr int kStepScales = kStepChunks * Weight::Format::kChunkBlocks;

using Order = RowOrder<GATE_ROWS, kPanelRows>;
using Blocks = SCHEDULE<kRows * kSharing, kTokens, Weight::kSteps, kSplit>;
using Sum = SplitSum<kTeamThreads, kTokens / kTokenGroup, 4, kSplit, kTeams>;  // By accumulator fragments.
using Sums = float[kThreadSums];

constexpr int kMostTeamSteps = ceil_div(Blocks::kMostSteps, kTeams);

struct Params {
  PackedArgs weight;
  OutputArgs output;
  RoutingArgs routing;
  const float* token_factors;  // These two come with E4M3 activations (see stage.cu), and may be read past their ends.
  const u16* chunk_factors;
  const u8* x;  // For a schedule that gathers.
  i64 x_row_bytes;
  i64 box_tokens;  // Those that one copy brings. A stage's other lines reach no result that is stored.
  i64 works;
  i64 prefetch_steps;
};

struct StageActivations {
  u8 lines[kTerms][kStepLines][kTokens][kSwizzleBytes];
};

struct StagePanel {
  uint4 codes[kPanelTiles][kStepChunks][kTileRows];
  u8 scales[kPanelRows][kStepScales];
};

struct Shared {
  union {
    struct {
      StageActivations x[kStages];
      StagePanel weights[kStages][kPanels];
    };
    u8 sum_storage[sizeof(Sum)];  // A split block does one piece of work, so its stages are free then.
  };
  float4 totals[kSharedTotals > 0 ? kSharedTotals / 4 * kTeamThreads : 1];
  float2 token_factors[kSame<Operand, E4m3> ? 2 * kTeams * kPanels * kTokens / 2 : 1];  // See gemm_fp8.cuh.
  Barrier filled[kStages];
  Barrier drained[kStages];
  Barrier gathered[kStages];  // See publish_activations.
  Barrier received[kTeams];

  DEVICE Sum& sum() {
    return *reinterpret_cast<Sum*>(sum_storage);
  }
};

// A position in the ring. The parity flips on each lap.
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

DEVICE int sharing_rank() {
  return blockIdx.x % kSharing;
}

DEVICE u32 first_work() {
  return blockIdx.x / kSharing;
}

template <typename Schedule = Blocks>
DEVICE Work locate(const Params& params, u32 index) {
  Work work;
  if constexpr (Schedule::kSorted) {
    work = Schedule::locate(params.output, params.routing, index);
    Schedule::look_up(params.routing, work);
  } else {
    work = Schedule::locate(params.output, params.routing, index, params.box_tokens);
  }
  work.first_row += sharing_rank() * kRows;
  return work;
}

// Blocks are persistent, so that one rectangle's loads overlap the epilogue of the one before.
struct Works {
  Work current;
  u32 index = first_work();

  // False if the block has no more.
  DEVICE bool advance(const Params& params) {
    index += gridDim.x / kSharing;
    if (kRanks > 1 || index >= u32(params.works)) {
      return false;
    }
    current = locate(params, index);
    return !Blocks::kAwaitsRouting || current.tokens > 0;
  }
};

template <typename Body>
DEVICE void for_each_work(const Params& params, const Work& first, Body body) {
  Works works{first};
  do {
    body(works.current);
  } while (works.advance(params));
}

// Calls fill(stage, step) for each of a work's steps as the ring frees up.
template <typename Fill>
DEVICE void fill_stages(Shared& shared, Cursor& cursor, const Work& work, Fill fill) {
  ROLLED
  for (int step = work.first_step; step < work.end_step; step++) {
    shared.drained[cursor.stage].wait(cursor.parity ^ 1);
    fill(cursor.stage, step);
    cursor.advance();
  }
}
