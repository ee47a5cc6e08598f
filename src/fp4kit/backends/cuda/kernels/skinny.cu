// The product for few tokens: weights stream from memory through registers into mma.sync, in one launch.
//
// The weight is the 16-row operand and the tokens the 8-wide one. In each step a lane loads one whole chunk of each of
// its rows and tokens. It therefore owns whole blocks, and decodes weights and rounds activations with no shuffle and
// no shared memory. kDepth steps are in flight at once.
//
// A block covers kTiles tiles by kGroups token groups, and its kWarps warps take turns along K. A cluster of kSplit
// blocks divides K further. Sums meet in shared memory at the end.
#include "mma.cuh"
#include "row_order.cuh"
#include "row_pair.cuh"
#include "schedule.cuh"
#include "split_sum.cuh"

using Weight = WEIGHT_OPERAND;
using X = X_OPERAND;
using Operand = OPERAND_TYPE;
using Out = OUTPUT;
constexpr Rounding kRounding = ROUNDING;
constexpr int kTerms = TERMS;
constexpr int kTiles = TILES;  // A power of two.
constexpr int kGroups = GROUPS;
constexpr int kWarps = WARPS;
constexpr int kSplit = SPLIT;
constexpr int kDepth = DEPTH;
constexpr bool kWholeBlocks = WHOLE_BLOCKS;

constexpr int kThreads = kWarps * kWarpSize;
constexpr int kRows = kTiles * kTileRows;
constexpr int kTokens = kGroups * kTokenGroup;
constexpr int kLaneRows = 2 * kTiles;

using Decode = Decoder<Weight::Format, Operand, Weight::kNarrow>;
using Order = RowOrder<GATE_ROWS, kRows>;
using Rows = LaneRows<Weight, Order, kLaneRows>;
using Blocks = SCHEDULE<kRows, kTokens, Weight::kSteps, kSplit>;

// At the end a thread holds a pair of rows, for every kTokenLanes-th token.
constexpr int kRowPairs = kRows / 2;
constexpr int kTokenLanes = smaller(kThreads / kRowPairs, kTokens);
constexpr int kFinishingThreads = kTokenLanes * kRowPairs;
constexpr int kThreadTokens = ceil_div(kTokens, kTokenLanes);
using Sum = SplitSum<kFinishingThreads, kThreadTokens, 2, kSplit>;

constexpr int kTurns = ceil_div(Blocks::kMostSteps, kWarps);
constexpr bool kWholeTurns = !Blocks::kSumsSlots && Weight::kSize % (kStepSize * kWarps * kSplit) == 0;

struct Params {
  PackedArgs weight;
  OutputArgs output;
  RoutingArgs routing;
  X::Args x;
  i64 prefetch_steps;
};

struct Shared {
  alignas(8) float partial[kWarps][kTokens][kRows + 4];  // The padding spreads a quad's tokens over the banks.
  Barrier received;
  Sum sum;
};

// What one lane loads for one step.
struct Step {
  PackedChunk weights[kLaneRows];
  X::Raw x[kGroups];
};

struct Lane {
  Rows rows;
  int first_step;
  int end_step;
  X x[kGroups];
  float x_scale[kGroups];
  Decode decoders[kLaneRows];
  float sums[kTiles][kGroups][4];

  DEVICE bool has_turn(int turn) const {
    return turn < kTurns && (kWholeTurns || first_step + turn * kWarps < end_step);
  }

  DEVICE int chunk_of(int turn) const {
    return (first_step + turn * kWarps) * kStepChunks + lane_in_quad();
  }

  DEVICE bool has_row(int r) const {
    return kWholeBlocks || rows.has(r);
  }

  DEVICE void prefetch(int steps) const {
    ROLLED
    for (int turn = 0; turn * kWarps < steps && has_turn(turn); turn++) {
      UNROLL
      for (int r = 0; r < kLaneRows; r++) {
        if (Weight::has_chunk_in_step(chunk_of(turn)) && has_row(r)) {
          rows[r].prefetch(chunk_of(turn));
        }
      }
    }
  }

  DEVICE void load(Step& step, int turn) const {
    if (!has_turn(turn)) {
      return;
    }
    const int chunk = chunk_of(turn);
    step = {};
    if (Weight::has_chunk_in_step(chunk)) {
      UNROLL
      for (int r = 0; r < kLaneRows; r++) {
        if (has_row(r)) {
          step.weights[r] = rows[r].load<Reuse::Once>(chunk);
        }
      }
      UNROLL
      for (int group = 0; group < kGroups; group++) {
        step.x[group] = x[group].load(chunk);
      }
    }
  }

  DEVICE void multiply(const Step& step) {
    Terms<kTerms> operands[kGroups];
    UNROLL
    for (int group = 0; group < kGroups; group++) {
      operands[group] = to_operand<X, kRounding, kTerms, DecodedOrder<Weight::Nibbles>>(step.x[group], x_scale[group]);
    }
    UNROLL
    for (int tile = 0; tile < kTiles; tile++) {
      const Pairs upper = decoders[2 * tile].decode<Weight::Nibbles>(step.weights[2 * tile]);
      const Pairs lower = decoders[2 * tile + 1].decode<Weight::Nibbles>(step.weights[2 * tile + 1]);
      UNROLL
      for (int i = 0; i < kChunkPairs; i += 2) {
        const u32 fragment[4] = {upper.pair[i], lower.pair[i], upper.pair[i + 1], lower.pair[i + 1]};
        UNROLL
        for (int group = 0; group < kGroups; group++) {
          UNROLL
          for (int t = 0; t < kTerms; t++) {
            const Pairs& term = operands[group].term[t];
            mma<Operand>(sums[tile][group], fragment, term.pair[i], term.pair[i + 1]);
          }
        }
      }
    }
  }

  DEVICE void write_sums(float (&partial)[kTokens][kRows + 4]) const {
    UNROLL
    for (int i = 0; i < kTiles * kGroups * 4; i++) {
      const int tile = i / 4 / kGroups;
      const int group = i / 4 % kGroups;
      const int token = group * kTokenGroup + 2 * lane_in_quad() + i % 2;
      const int image_row = tile * kTileRows + i % 4 / 2 * Rows::kSpacing;
      partial[token][Order::row_of_image(image_row) + Order::row_of_image(quad_index())] = sums[tile][group][i % 4];
    }
  }
};

DEVICE int finishing_token(int index) {
  return threadIdx.x / kRowPairs + index * kTokenLanes;
}

// Adds up the warps' sums, and then the cluster's. Few warps run this and nothing hides their latency, so it has no
// branch for each token.
DEVICE void finish(Shared& shared, const Work& work, const RowPair<Out>& rows, float slot_weight,
                   Out::Storage* destination) {
  float sums[2 * kThreadTokens] = {};
  UNROLL
  for (int i = 0; i < kThreadTokens * kWarps; i++) {
    const float* partial = shared.partial[i / kThreadTokens][min(finishing_token(i % kThreadTokens), kTokens - 1)];
    const float2 part = reinterpret_cast<const float2*>(partial)[threadIdx.x % kRowPairs];
    sums[i % kThreadTokens * 2] += part.x;
    sums[i % kThreadTokens * 2 + 1] += part.y;
  }
  if constexpr (Blocks::kSumsSlots) {
    const float2 results = rows.results(make_float2(sums[0], sums[1]));
    sums[0] = work.batch == kNoExpert ? 0.0f : slot_weight * results.x;
    sums[1] = work.batch == kNoExpert ? 0.0f : slot_weight * results.y;
  }
  if constexpr (kSplit > 1) {
    shared.sum.exchange(sums, &shared.received, work.rank, threadIdx.x);
  }
  if (rows.args.token_scale.data) {
    UNROLL
    for (int i = 0; i < 2 * kThreadTokens; i++) {
      sums[i] *= token_factor(rows.args, work.batch, work.first_token + finishing_token(i / 2));
    }
  }
  UNROLL
  for (int i = 0; i < kThreadTokens; i++) {
    const float2 pair = make_float2(sums[2 * i], sums[2 * i + 1]);
    rows.store(destination + i * kTokenLanes * rows.args.out.row_stride, Blocks::kSumsSlots ? pair : rows.results(pair),
               rows.exists() && finishing_token(i) < work.tokens && Sum::owner(i) == work.rank);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS_PER_SM) skinny(const Params params) {
  extern __shared__ Shared shared[];
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  Work work = Blocks::locate(params.output, params.routing, blockIdx.x);
  const int rows = params.output.rows;
  const int warp = warp_index();
  const int result_row = work.first_row + threadIdx.x % kRowPairs * 2;

  // As much as can be is worked out before the wait, while the previous kernel still runs.
  Lane lane{Rows(params.weight, work.batch, work.first_row, rows), work.first_step + warp, work.end_step};
  lane.rows.pin();
  int tokens[kGroups];
  Out::Storage* destination;
  auto find_tokens = [&] {
    UNROLL
    for (int group = 0; group < kGroups; group++) {
      // Spare lanes repeat the last token, which costs no traffic and no predicate.
      tokens[group] = Blocks::x_row(params.routing, work, min(group * kTokenGroup + quad_index(), work.tokens - 1));
      lane.x[group] = X::row(params.x, work.x_batch, tokens[group]);
      lane.x[group].pin();
    }
    const int token = work.first_token + finishing_token(0);
    destination = params.output.out.at<Out::Storage>(work.x_batch, token, Out::column(result_row));
    pin(destination);
  };
  if constexpr (!Blocks::kSorted) {
    find_tokens();
  }
  if (!Blocks::kAwaitsRouting && work.first_token == 0) {
    lane.prefetch(params.prefetch_steps);
  }
  if constexpr (kSplit > 1) {
    if (threadIdx.x == 0) {
      Sum::init(&shared->received, work.rank);
    }
    cluster_arrive();
  }
  await_previous_kernel();
  if constexpr (Blocks::kAwaitsRouting) {
    Blocks::look_up(params.routing, work);
    if (work.tokens == 0) {
      if constexpr (kSplit > 1) {
        cluster_wait();
      }
      return;
    }
    lane.rows.move_to(params.weight, work.batch);
  }
  if constexpr (Blocks::kSorted) {
    find_tokens();
  }

  Step steps[kDepth];
  UNROLL
  for (int turn = 0; turn < kDepth; turn++) {
    lane.load(steps[turn], turn);
  }
  UNROLL
  for (int group = 0; group < kGroups; group++) {
    lane.x_scale[group] = X::kPacked ? scale_or_one(params.output.token_scale, work.batch, tokens[group]) : 1.0f;
  }
  PendingRowPair<Out, Weight, Order, Decode> results{result_row};
  float slot_weight = 0.0f;
  if (!Blocks::kSumsSlots || work.batch != kNoExpert) {
    UNROLL
    for (int r = 0; r < kLaneRows; r++) {
      lane.decoders[r] = {Weight::highest_scale(params.weight, work.batch, rows, Order::stored(lane.rows.row(r)))};
    }
    results.load(params.output, params.weight, work.batch, result_row);
    if constexpr (Blocks::kSumsSlots) {
      slot_weight = params.routing.weight(tokens[0]);
    }
  }

  ROLLED
  for (int first_turn = 0; lane.has_turn(first_turn); first_turn += kDepth) {
    UNROLL
    for (int slot = 0; slot < kDepth; slot++) {
      // A guard on the first slot as well would make the second wait for the loads that the first has just issued.
      if (slot == 0 || (kWholeTurns && kTurns % kDepth == 0) || lane.has_turn(first_turn + slot)) {
        lane.multiply(steps[slot]);
        lane.load(steps[slot], first_turn + slot + kDepth);
      }
    }
  }

  lane.write_sums(shared->partial[warp]);
  __syncthreads();
  if constexpr (kSplit > 1) {
    cluster_wait();
  }
  if (threadIdx.x < kFinishingThreads) {
    finish(*shared, work, results.resolve(params.output), slot_weight, destination);
  }
}
