// How a consumer of the sm90 GEMM stores its tile. Its kCount accumulators are two rows of kCount / 2 tokens.
#pragma once
#include "sm90/consumer.cuh"

template <int kCount>
DEVICE void apply_token_factors(float (&acc)[kCount], const OutputArgs& output, const Work& work) {
  // The warp loads each factor once. A load for each of a lane's tokens would run out of registers.
  float factors[ceil_div(2 * kCount, kWarpSize)];
  UNROLL
  for (int token = 0; token < 2 * kCount; token += kWarpSize) {
    factors[token / kWarpSize] = token_factor(output, work.batch, work.first_token + token + lane_index());
  }
  UNROLL
  for (int index = 0; index < kCount / 2; index++) {
    constexpr int kIndicesPerLoad = kWarpSize / kMmaTokens * 2;
    const float factor = __shfl_sync(kAllLanes, factors[index / kIndicesPerLoad], Consumer::token(index) % kWarpSize);
    acc[Consumer::acc_index(index, 0)] *= factor;
    acc[Consumer::acc_index(index, 1)] *= factor;
  }
}

DEVICE float2 pair_of(const float* acc, int index) {
  return make_float2(acc[Consumer::acc_index(index, 0)], acc[Consumer::acc_index(index, 1)]);
}

// Each rank stores the tokens that it owns after the split-K reduction.
template <int kCount>
DEVICE void store_from_registers(const float (&acc)[kCount], const RowPair<Out>& rows, const Work& work, int own_rank) {
  const OutputArgs& output = rows.args;
  Out::Storage* destination =
      output.out.at<Out::Storage>(work.x_batch, work.first_token + Consumer::token(0), Out::column(rows.row));
  int present = rows.exists() ? Consumer::tokens_among(work.tokens) : 0;
  UNROLL
  for (int rank = 0; rank < kRanks; rank++) {
    if (kRanks == 1 || rank == own_rank) {
      Out::Storage* to = destination + rank * Reduction::kShare * kMmaTokens * output.out.row_stride;
      UNROLL
      for (int index = 0; index < kCount / 2; index++) {
        if (Reduction::owner(index / 2) == rank) {
          rows.store(to, rows.results(pair_of(acc, index)), index < present);
          to += (Consumer::token(index + 1) - Consumer::token(index)) * output.out.row_stride;
        }
      }
    }
  }
}

// A gate leaves a warp only half a sector for each token. So the warpgroup gathers its results where its codes lay in
// the last stage, which the main loop has kept, and stores them as vectors. Passes take two buffers in turn, so that
// each needs one barrier.
template <int kCount, typename Gated>
DEVICE void store_through_stage(const float (&acc)[kCount], const RowPair<Gated>& rows, const Work& work,
                                Consumer& consumer) {
  constexpr int kPassTokens = kWarpgroupSize / kWarpgroupWarps;
  constexpr int kPassIndices = kPassTokens / kMmaTokens * 2;
  using Buffers = uint4[2 * kPassTokens][kWarpgroupWarps];  // A vector is one warp's results for one token.
  static_assert(sizeof(Buffers) <= sizeof(StageWeights::codes));
  const int stage = consumer.last_stage();
  Buffers& buffers = reinterpret_cast<Buffers&>(consumer.shared.stages.weights[stage][consumer.warpgroup_n].codes);

  // Each of a quad's tokens has the warps in another order, which spreads them over the banks.
  auto gather = [&](int pass) {
    u16* first = reinterpret_cast<u16*>(&buffers[Consumer::token(0)][consumer.warp_n ^ lane_in_quad()]) + quad_index();
    UNROLL
    for (int index = pass * kPassIndices; index < smaller((pass + 1) * kPassIndices, kCount / 2); index++) {
      const int further = (index / 2 * kMmaTokens + index % 2) % (2 * kPassTokens);
      first[further * sizeof(buffers[0]) / sizeof(u16)] =
          Gated::bits({rows.results(pair_of(acc, index)), rows.reversed});
    }
  };
  const int token = threadIdx.x % kWarpgroupSize / kWarpgroupWarps;
  const int warp = threadIdx.x % kWarpgroupWarps;
  const int row = work.first_row + consumer.warpgroup_n * kWgmmaRows + warp * kMmaRows;
  const int tokens_left = row < int(rows.args.rows) ? work.tokens - token : 0;
  u16* to = rows.args.out.template at<u16>(work.x_batch, work.first_token + token, Gated::column(row));

  sync_warpgroup();
  gather(0);
  UNROLL
  for (int pass = 0; pass < ceil_div(2 * kCount, kPassTokens); pass++) {
    sync_warpgroup();
    const uint4 results = buffers[pass % 2 * kPassTokens + token][warp ^ token / 2 % 4];
    gather(pass + 1);
    store_vector(to, results, pass * kPassTokens < tokens_left);
    to += kPassTokens * rows.args.out.row_stride;
  }
  fence_async_proxy();
  consumer.release(stage);
}

template <int kCount>
DEVICE void store_results(float (&acc)[kCount], const RowPair<Out>& rows, const Work& work, Consumer& consumer) {
  if (rows.args.token_scale.data) {
    apply_token_factors(acc, rows.args, work);
  }
  if constexpr (kStoresThroughStage) {
    store_through_stage(acc, rows, work, consumer);
  } else {
    store_from_registers(acc, rows, work, consumer.rank(work));
  }
}

// A listed group's results go to a tensor of its own.
template <int kCount, typename Kind = Scheduler>
DEVICE void store_results_of_group(float (&acc)[kCount], const RowPair<Out>& rows, const typename Kind::Args& groups,
                                   Work work, Consumer& consumer) {
  OutputArgs output = rows.args;
  output.out.data = groups.parts[work.batch].out;
  work.first_token = Kind::first_token_in_group(groups, work);
  store_results(acc, {output, rows.row, rows.reversed, rows.first, rows.second}, work, consumer);
}
