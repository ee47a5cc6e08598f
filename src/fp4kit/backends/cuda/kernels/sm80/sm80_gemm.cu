// The mma.sync GEMM, for few tokens, and for every M on chips without wgmma.
//
// Tiling: a CTA computes kTileM tokens by kTileN rows, which is kMmasM by kMmasN MMAs. With swap-AB the weight is the
// 16-row operand and the tokens the 8-wide one. Every warp computes the whole tile, and the kWarps warps take turns
// along K (intra-CTA split-K). A cluster of kSplitK CTAs splits K further.
//
// Data flow: global -> registers -> decode -> mma.sync -> shared memory across warps and CTAs -> epilogue. In each K
// tile a lane loads one whole chunk of each of its rows and tokens. It therefore owns whole blocks, and decodes weights
// and quantizes activations with no shuffle and no shared memory. The loads of kDepth K tiles are in flight at once.
#include "epilogue/row_pair.cuh"
#include "epilogue/split_k.cuh"
#include "ptx/mma.cuh"
#include "scheduler/row_order.cuh"
#include "scheduler/schedule.cuh"

using Weight = Config::Weight;
using X = Config::X;
using Operand = Config::Operand;
using Out = Config::Out;
constexpr Quantization kQuantization = Config::kQuantization;
constexpr int kTerms = Config::kTerms;
constexpr int kTileM = Config::kTileM;
constexpr int kTileN = Config::kTileN;  // It is a power of two.
constexpr int kWarps = Config::kWarps;
constexpr int kSplitK = Config::kSplitK;
constexpr int kDepth = Config::kDepth;
constexpr bool kWholeTiles = Config::kWholeTiles;

constexpr int kThreads = kWarps * kWarpSize;
constexpr int kMmasN = kTileN / kMmaRows;
constexpr int kMmasM = kTileM / kMmaTokens;
constexpr int kLaneRows = 2 * kMmasN;

using Decode = Decoder<Weight::Format, Operand, Weight::kNarrow>;
using Order = RowOrder<Config::kGateRows, kTileN>;
using Rows = LaneRows<Weight, Order, kLaneRows>;
using Scheduler = Schedule<Config::kSchedule, kTileN, kTileM, Weight::kKTiles, kSplitK>;

// At the end a thread holds a pair of rows, for every kTokenLanes-th token.
constexpr int kRowPairs = kTileN / 2;
constexpr int kTokenLanes = smaller(kThreads / kRowPairs, kTileM);
constexpr int kFinishingThreads = kTokenLanes * kRowPairs;
constexpr int kThreadTokens = ceil_div(kTileM, kTokenLanes);
using Reduction = SplitKReduction<kFinishingThreads, kThreadTokens, 2, kSplitK>;

constexpr int kTurns = ceil_div(Scheduler::kMostKTiles, kWarps);
constexpr bool kWholeTurns = !Scheduler::kSumsSlots && Weight::kSize % (kTileK * kWarps * kSplitK) == 0;

struct Params {
  Weight::Args weight;
  OutputArgs output;
  RoutingArgs routing;
  X::Args x;
  i64 prefetch_k_tiles;
};

struct Shared {
  alignas(8) float partial[kWarps][kTileM][kTileN + 4];  // The padding spreads a quad's tokens over the banks.
  Barrier received;
  Reduction reduction;
};

// One lane loads this for one K tile.
struct KTile {
  PackedChunk weights[kLaneRows];
  X::Raw x[kMmasM];
};

struct Lane {
  Rows rows;
  int first_k_tile;
  int end_k_tile;
  X x[kMmasM];
  float x_scale[kMmasM];
  Decode decoders[kLaneRows];
  float acc[kMmasN][kMmasM][4];

  DEVICE bool has_turn(int turn) const {
    return turn < kTurns && (kWholeTurns || first_k_tile + turn * kWarps < end_k_tile);
  }

  DEVICE int chunk_of(int turn) const {
    return (first_k_tile + turn * kWarps) * kTileChunks + lane_in_quad();
  }

  DEVICE bool has_row(int r) const {
    return kWholeTiles || rows.has(r);
  }

  DEVICE void prefetch(int k_tiles) const {
    ROLLED
    for (int turn = 0; turn * kWarps < k_tiles && has_turn(turn); turn++) {
      UNROLL
      for (int r = 0; r < kLaneRows; r++) {
        if (Weight::has_chunk_in_k_tile(chunk_of(turn)) && has_row(r)) {
          rows[r].prefetch(chunk_of(turn));
        }
      }
    }
  }

  DEVICE void load(KTile& k_tile, int turn) const {
    if (!has_turn(turn)) {
      return;
    }
    const int chunk = chunk_of(turn);
    k_tile = {};
    if (Weight::has_chunk_in_k_tile(chunk)) {
      UNROLL
      for (int r = 0; r < kLaneRows; r++) {
        if (has_row(r)) {
          k_tile.weights[r] = rows[r].load<Reuse::Once>(chunk);
        }
      }
      UNROLL
      for (int mma_m = 0; mma_m < kMmasM; mma_m++) {
        k_tile.x[mma_m] = x[mma_m].load(chunk);
      }
    }
  }

  DEVICE void multiply(const KTile& k_tile) {
    Terms<kTerms> operands[kMmasM];
    UNROLL
    for (int mma_m = 0; mma_m < kMmasM; mma_m++) {
      operands[mma_m] =
          to_operand<X, kQuantization, kTerms, DecodedOrder<Weight::Nibbles>>(k_tile.x[mma_m], x_scale[mma_m]);
    }
    UNROLL
    for (int mma_n = 0; mma_n < kMmasN; mma_n++) {
      const Pairs upper = decoders[2 * mma_n].decode<Weight::Nibbles>(k_tile.weights[2 * mma_n]);
      const Pairs lower = decoders[2 * mma_n + 1].decode<Weight::Nibbles>(k_tile.weights[2 * mma_n + 1]);
      UNROLL
      for (int i = 0; i < kChunkPairs; i += 2) {
        const u32 fragment[4] = {upper.pair[i], lower.pair[i], upper.pair[i + 1], lower.pair[i + 1]};
        UNROLL
        for (int mma_m = 0; mma_m < kMmasM; mma_m++) {
          UNROLL
          for (int t = 0; t < kTerms; t++) {
            const Pairs& term = operands[mma_m].term[t];
            mma<Operand>(acc[mma_n][mma_m], fragment, term.pair[i], term.pair[i + 1]);
          }
        }
      }
    }
  }

  DEVICE void write_partial(float (&partial)[kTileM][kTileN + 4]) const {
    UNROLL
    for (int i = 0; i < kMmasN * kMmasM * 4; i++) {
      const int mma_n = i / 4 / kMmasM;
      const int mma_m = i / 4 % kMmasM;
      const int token = mma_m * kMmaTokens + 2 * lane_in_quad() + i % 2;
      const int image_row = mma_n * kMmaRows + i % 4 / 2 * Rows::kSpacing;
      partial[token][Order::row_of_image(image_row) + Order::row_of_image(quad_index())] = acc[mma_n][mma_m][i % 4];
    }
  }
};

DEVICE int finishing_token(int index) {
  return threadIdx.x / kRowPairs + index * kTokenLanes;
}

// Adds up the warps' accumulators, and then the cluster's. Few warps run this and nothing hides their latency, so it
// has no branch for each token.
DEVICE void finish(Shared& shared, const Work& work, const RowPair<Out>& rows, float slot_weight,
                   Out::Storage* destination) {
  float acc[2 * kThreadTokens] = {};
  UNROLL
  for (int i = 0; i < kThreadTokens * kWarps; i++) {
    const float* partial = shared.partial[i / kThreadTokens][min(finishing_token(i % kThreadTokens), kTileM - 1)];
    const float2 part = reinterpret_cast<const float2*>(partial)[threadIdx.x % kRowPairs];
    acc[i % kThreadTokens * 2] += part.x;
    acc[i % kThreadTokens * 2 + 1] += part.y;
  }
  if constexpr (Scheduler::kSumsSlots) {
    const float2 results = rows.results(make_float2(acc[0], acc[1]));
    acc[0] = work.batch == kNoExpert ? 0.0f : slot_weight * results.x;
    acc[1] = work.batch == kNoExpert ? 0.0f : slot_weight * results.y;
  }
  if constexpr (kSplitK > 1) {
    shared.reduction.exchange(acc, &shared.received, work.rank, threadIdx.x);
  }
  if (rows.args.token_scale.data) {
    UNROLL
    for (int i = 0; i < 2 * kThreadTokens; i++) {
      acc[i] *= token_factor(rows.args, work.batch, work.first_token + finishing_token(i / 2));
    }
  }
  UNROLL
  for (int i = 0; i < kThreadTokens; i++) {
    const float2 pair = make_float2(acc[2 * i], acc[2 * i + 1]);
    rows.store(destination + i * kTokenLanes * rows.args.out.row_stride,
               Scheduler::kSumsSlots ? pair : rows.results(pair),
               rows.exists() && finishing_token(i) < work.tokens && Reduction::owner(i) == work.rank);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, Config::kCtasPerSm) sm80_gemm(const Params params) {
  extern __shared__ Shared shared[];
  static_assert(sizeof(Shared) <= Config::kSharedBytes);
  Work work = Scheduler::locate(params.output, params.routing, blockIdx.x);
  const int rows = params.output.rows;
  const int warp = warp_index();
  const int result_row = work.first_row + threadIdx.x % kRowPairs * 2;

  // Everything possible is worked out before the PDL wait, while the previous kernel still runs.
  Lane lane{Rows(params.weight, work.batch, work.first_row, rows), work.first_k_tile + warp, work.end_k_tile};
  lane.rows.pin();
  int tokens[kMmasM];
  Out::Storage* destination;
  auto find_tokens = [&] {
    UNROLL
    for (int mma_m = 0; mma_m < kMmasM; mma_m++) {
      // Spare lanes repeat the last token, which costs no traffic and no predicate.
      tokens[mma_m] = Scheduler::x_row(params.routing, work, min(mma_m * kMmaTokens + quad_index(), work.tokens - 1));
      lane.x[mma_m] = X::row(params.x, work.x_batch, tokens[mma_m]);
      lane.x[mma_m].pin();
    }
    const int token = work.first_token + finishing_token(0);
    destination = params.output.out.at<Out::Storage>(work.x_batch, token, Out::column(result_row));
    pin(destination);
  };
  if constexpr (!Scheduler::kSorted) {
    find_tokens();
  }
  if (!Scheduler::kAwaitsRouting && work.first_token == 0) {
    lane.prefetch(params.prefetch_k_tiles);
  }
  if constexpr (kSplitK > 1) {
    if (threadIdx.x == 0) {
      Reduction::init(&shared->received, work.rank);
    }
    cluster_arrive();
  }
  await_previous_kernel();
  if constexpr (Scheduler::kAwaitsRouting) {
    Scheduler::look_up(params.routing, work);
    if (work.tokens == 0) {
      if constexpr (kSplitK > 1) {
        cluster_wait();
      }
      return;
    }
    lane.rows.move_to(params.weight, work.batch);
  }
  if constexpr (Scheduler::kSorted) {
    find_tokens();
  }

  KTile k_tiles[kDepth];
  UNROLL
  for (int turn = 0; turn < kDepth; turn++) {
    lane.load(k_tiles[turn], turn);
  }
  UNROLL
  for (int mma_m = 0; mma_m < kMmasM; mma_m++) {
    lane.x_scale[mma_m] = X::kPacked ? scale_or_one(params.output.token_scale, work.batch, tokens[mma_m]) : 1.0f;
  }
  PendingRowPair<Out, Weight, Order, Decode> results{result_row};
  float slot_weight = 0.0f;
  if (!Scheduler::kSumsSlots || work.batch != kNoExpert) {
    UNROLL
    for (int r = 0; r < kLaneRows; r++) {
      lane.decoders[r] = {Weight::highest_scale(params.weight, work.batch, rows, Order::stored(lane.rows.row(r)))};
    }
    results.load(params.output, params.weight, work.batch, result_row);
    if constexpr (Scheduler::kSumsSlots) {
      slot_weight = params.routing.weight(tokens[0]);
    }
  }

  ROLLED
  for (int first_turn = 0; lane.has_turn(first_turn); first_turn += kDepth) {
    UNROLL
    for (int slot = 0; slot < kDepth; slot++) {
      // A guard on the first slot as well would make the second wait for the loads that the first has just issued.
      if (slot == 0 || (kWholeTurns && kTurns % kDepth == 0) || lane.has_turn(first_turn + slot)) {
        lane.multiply(k_tiles[slot]);
        lane.load(k_tiles[slot], first_turn + slot + kDepth);
      }
    }
  }

  lane.write_partial(shared->partial[warp]);
  __syncthreads();
  if constexpr (kSplitK > 1) {
    cluster_wait();
  }
  if (threadIdx.x < kFinishingThreads) {
    finish(*shared, work, results.resolve(params.output), slot_weight, destination);
  }
}
