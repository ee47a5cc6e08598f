// Which part of the product a thread block computes. A dense product and the experts' differ only in this, and in
// their epilogue.
//
// Every schedule cuts the output into rectangles of kRows by at most kTokens, and has kSplit blocks for each.
#pragma once
#include "output.cuh"
#include "routing.cuh"

// A rectangle of the output, and the steps of K that one block contributes to it.
struct Work {
  int batch;    // Of the weight.
  int x_batch;  // The experts share one matrix of activations.
  int first_row;
  int token_tile;
  int first_token;
  int tokens;  // 0 if the routing left nothing for this work, or for any later one in a sorted schedule.
  int rank;    // Among the kSplit blocks.
  int first_step;
  int end_step;
};

// What the schedules share: the kSplit blocks of a rectangle each take a run of K.
template <int kSteps, int kSplit>
struct SplitSchedule {
  static constexpr int kMostSteps = ceil_div(kSteps, kSplit);
  static constexpr bool kAwaitsRouting = false;  // After the wait, `look_up` completes what `locate` began.
  static constexpr bool kSorted = false;         // Until then not even the tokens are known.
  static constexpr bool kGathers = false;        // A rectangle's tokens are not consecutive rows of x.
  static constexpr bool kSumsSlots = false;

  DEVICE static void look_up(const RoutingArgs&, Work&) {}

  // The row of x for a token of the rectangle.
  DEVICE static int x_row(const RoutingArgs&, const Work& work, int token) {
    return work.first_token + token;
  }

 protected:
  // Leaves the rectangle's number in `index`.
  DEVICE static Work take_run(u32& index) {
    Work work{};
    work.rank = index % kSplit;
    work.first_step = work.rank * kSteps / kSplit;
    work.end_step = (work.rank + 1) * kSteps / kSplit;
    index /= kSplit;
    return work;
  }
};

// Tokens vary fastest, within bands of about kBandTokens. So blocks that run together share weights and activations,
// and both come from L2.
template <int kRows, int kTokens, int kSteps, int kSplit>
struct DenseSchedule : SplitSchedule<kSteps, kSplit> {
  static constexpr int kBandTokens = 1024;
  static constexpr u32 kBand = ceil_div(kBandTokens, kTokens);

  // `spacing` may be less than kTokens, as long as that takes no more rectangles.
  DEVICE static Work locate(const OutputArgs& args, const RoutingArgs&, u32 index, int spacing = kTokens) {
    const u32 row_blocks = ceil_div(args.rows, kRows);
    const u32 token_blocks = ceil_div(args.tokens, kTokens);
    Work work = DenseSchedule::take_run(index);
    work.batch = work.x_batch = index / (row_blocks * token_blocks);
    index %= row_blocks * token_blocks;

    const u32 band_start = index / (kBand * row_blocks) * kBand;
    const u32 band_size = min(kBand, token_blocks - band_start);
    index -= band_start * row_blocks;
    work.first_row = index / band_size * kRows;
    work.first_token = (band_start + index % band_size) * spacing;
    work.tokens = min(int(args.tokens) - work.first_token, spacing);
    return work;
  }
};

// Experts, by the tiles of route.cu. The rows of x and of the output are positions.
template <int kRows, int kTokens, int kSteps, int kSplit>
struct SortedSchedule : SplitSchedule<kSteps, kSplit> {
  static constexpr bool kAwaitsRouting = true;
  static constexpr bool kSorted = true;

  DEVICE static Work locate(const OutputArgs& args, const RoutingArgs&, u32 index) {
    const u32 row_blocks = ceil_div(args.rows, kRows);
    Work work = SortedSchedule::take_run(index);
    work.first_row = index % row_blocks * kRows;
    work.token_tile = index / row_blocks;
    return work;
  }

  DEVICE static void look_up(const RoutingArgs& routing, Work& work) {
    const TokenTile tile = routing.tiles[work.token_tile];
    work.batch = warp_uniform(tile.expert);
    work.first_token = warp_uniform(tile.first_position);
    work.tokens = warp_uniform(tile.tokens);
  }
};

// The same, with x as the caller has it.
template <int kRows, int kTokens, int kSteps, int kSplit>
struct GatheringSchedule : SortedSchedule<kRows, kTokens, kSteps, kSplit> {
  static constexpr bool kGathers = true;

  DEVICE static int x_row(const RoutingArgs& routing, const Work& work, int token) {
    return routing.sources[work.first_token + token].token;
  }
};

// The first product of so few tokens that sorting would not pay: every slot runs alone, and has a row of the output.
template <int kRows, int kTokens, int kSteps, int kSplit>
struct SlotSchedule : SplitSchedule<kSteps, kSplit> {
  static constexpr bool kAwaitsRouting = true;

  DEVICE static Work locate(const OutputArgs& args, const RoutingArgs& routing, u32 index) {
    const u32 row_blocks = ceil_div(args.rows, kRows);
    Work work = SlotSchedule::take_run(index);
    work.first_row = index % row_blocks * kRows;
    work.first_token = index / row_blocks;
    work.tokens = 1;
    routing.prefetch_expert(work.first_token);
    return work;
  }

  DEVICE static void look_up(const RoutingArgs& routing, Work& work) {
    work.batch = routing.expert(work.first_token);
    work.tokens = work.batch != kNoExpert;
  }

  DEVICE static int x_row(const RoutingArgs& routing, const Work& work, int) {
    return u32(work.first_token) / u32(routing.top_k);
  }
};

// Their second. A rectangle's kSplit blocks are the slots of one token, so adding up the split is the weighted sum.
// The first product has waited for the ids, so this one knows its weights while that is still running.
template <int kRows, int kTokens, int kSteps, int kSplit>
struct SlotSumSchedule : SplitSchedule<kSteps, 1> {
  static constexpr bool kSumsSlots = true;

  DEVICE static Work locate(const OutputArgs& args, const RoutingArgs& routing, u32 index) {
    const u32 row_blocks = ceil_div(args.rows, kRows);
    Work work{};
    work.rank = index % kSplit;
    work.first_row = index / kSplit % row_blocks * kRows;
    work.first_token = index / kSplit / row_blocks;
    work.tokens = 1;
    work.batch = routing.expert(x_row(routing, work, 0));
    work.end_step = work.batch == kNoExpert ? 0 : kSteps;
    return work;
  }

  DEVICE static int x_row(const RoutingArgs&, const Work& work, int) {
    return work.first_token * kSplit + work.rank;
  }
};
