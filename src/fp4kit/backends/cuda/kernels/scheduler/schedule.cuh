// Which tile of the output a CTA computes. A dense GEMM and a grouped one differ only in this, and in their epilogue.
//
// Every schedule cuts the output into tiles of kTileN rows by at most kTileM tokens, and has kSplitK CTAs for each.
#pragma once
#include "epilogue/output.cuh"
#include "moe/routing.cuh"

// A work is a tile of the output, and the K tiles that one CTA contributes to it.
struct Work {
  int batch;    // This indexes the weight's matrices, which are the experts in a grouped GEMM.
  int x_batch;  // The experts share one matrix of activations.
  int first_row;
  int token_tile;
  int first_token;
  int tokens;  // It is 0 if the routing left nothing for this work, or for any later one in a sorted schedule.
  int rank;    // This numbers the CTA among the tile's kSplitK.
  int first_k_tile;
  int end_k_tile;
};

enum class ScheduleKind { Dense, Sorted, Indexed, Slot, SlotSum, Listed };  // group_list.cuh has the last.

template <ScheduleKind kKind, int kTileN, int kTileM, int kKTiles, int kSplitK>
struct Schedule;

// In every schedule the kSplitK CTAs of a tile each take a range of K. The flags are those of a dense GEMM.
template <int kKTiles, int kSplitK>
struct ScheduleBase {
  using Args = RoutingArgs;
  static constexpr int kMostKTiles = ceil_div(kKTiles, kSplitK);
  static constexpr bool kAwaitsRouting = false;  // If so, `look_up` completes the work after the PDL wait.
  static constexpr bool kSorted = false;         // If so, not even the tokens are known before that.
  static constexpr bool kIndexesX = false;       // If so, a tile's tokens are not consecutive rows of x.
  static constexpr bool kSumsSlots = false;
  static constexpr bool kListed = false;  // If so, each group has a result of its own.

  DEVICE static void look_up(const RoutingArgs&, Work&, When = When::AfterWait) {}

  // Returns the row of x for a token of the tile.
  DEVICE static int x_row(const RoutingArgs&, const Work& work, int token) {
    return work.first_token + token;
  }

 protected:
  // Takes the CTA's range of K out of `index`, and leaves the tile's number there.
  DEVICE static Work take_k_range(u32& index) {
    Work work{};
    work.rank = index % kSplitK;
    work.first_k_tile = work.rank * kKTiles / kSplitK;
    work.end_k_tile = (work.rank + 1) * kKTiles / kSplitK;
    index /= kSplitK;
    return work;
  }
};

// In a dense GEMM tokens vary fastest, within bands of about kBandTokens. So CTAs that run together share weights and
// activations, and both come from L2.
template <int kTileN, int kTileM, int kKTiles, int kSplitK>
struct Schedule<ScheduleKind::Dense, kTileN, kTileM, kKTiles, kSplitK> : ScheduleBase<kKTiles, kSplitK> {
  static constexpr int kBandTokens = 1024;
  static constexpr u32 kBand = ceil_div(kBandTokens, kTileM);

  // Tiles start `spacing` tokens apart. That may be less than kTileM, as long as it takes no more tiles.
  DEVICE static Work locate(const OutputArgs& args, const RoutingArgs&, u32 index, int spacing = kTileM) {
    const u32 tiles_n = ceil_div(args.rows, kTileN);
    const u32 tiles_m = ceil_div(args.tokens, kTileM);
    Work work = Schedule::take_k_range(index);
    work.batch = work.x_batch = index / (tiles_n * tiles_m);
    index %= tiles_n * tiles_m;

    const u32 band_start = index / (kBand * tiles_n) * kBand;
    const u32 band_size = min(kBand, tiles_m - band_start);
    index -= band_start * tiles_n;
    work.first_row = index / band_size * kTileN;
    work.first_token = (band_start + index % band_size) * spacing;
    work.tokens = min(int(args.tokens) - work.first_token, spacing);
    return work;
  }
};

// This grouped GEMM follows the tiles of moe/route.cu. The rows of x and of the output are positions.
template <int kTileN, int kTileM, int kKTiles, int kSplitK>
struct Schedule<ScheduleKind::Sorted, kTileN, kTileM, kKTiles, kSplitK> : ScheduleBase<kKTiles, kSplitK> {
  static constexpr bool kAwaitsRouting = true;
  static constexpr bool kSorted = true;

  DEVICE static Work locate(const OutputArgs& args, const RoutingArgs&, u32 index) {
    const u32 tiles_n = ceil_div(args.rows, kTileN);
    Work work = Schedule::take_k_range(index);
    work.first_row = index % tiles_n * kTileN;
    work.token_tile = index / tiles_n;
    return work;
  }

  DEVICE static void look_up(const RoutingArgs& routing, Work& work, When when = When::AfterWait) {
    const TokenTile tile = routing.tile(work.token_tile, when);
    work.batch = warp_uniform(tile.expert);
    work.first_token = warp_uniform(tile.first_position);
    work.tokens = warp_uniform(tile.tokens);
  }
};

// This one follows the same tiles, but reads the caller's unsorted x by index.
template <int kTileN, int kTileM, int kKTiles, int kSplitK>
struct Schedule<ScheduleKind::Indexed, kTileN, kTileM, kKTiles, kSplitK>
    : Schedule<ScheduleKind::Sorted, kTileN, kTileM, kKTiles, kSplitK> {
  static constexpr bool kIndexesX = true;

  DEVICE static int x_row(const RoutingArgs& routing, const Work& work, int token) {
    return routing.sources[work.first_token + token].token;
  }
};

// This is the first grouped GEMM of so few tokens that sorting would not pay. Every slot runs alone, and has a row of
// the output.
template <int kTileN, int kTileM, int kKTiles, int kSplitK>
struct Schedule<ScheduleKind::Slot, kTileN, kTileM, kKTiles, kSplitK> : ScheduleBase<kKTiles, kSplitK> {
  static constexpr bool kAwaitsRouting = true;

  DEVICE static Work locate(const OutputArgs& args, const RoutingArgs& routing, u32 index) {
    const u32 tiles_n = ceil_div(args.rows, kTileN);
    Work work = Schedule::take_k_range(index);
    work.first_row = index % tiles_n * kTileN;
    work.first_token = index / tiles_n;
    work.tokens = 1;
    routing.prefetch_expert(work.first_token);
    return work;
  }

  DEVICE static void look_up(const RoutingArgs& routing, Work& work, When when = When::AfterWait) {
    work.batch = routing.expert(work.first_token, when);
    work.tokens = work.batch != kNoExpert;
  }

  DEVICE static int x_row(const RoutingArgs& routing, const Work& work, int) {
    return u32(work.first_token) / u32(routing.top_k);
  }
};

// This is the second grouped GEMM of those few tokens. A tile's kSplitK CTAs are the slots of one token, so the split-K
// reduction is the weighted sum. The first GEMM has waited for the ids, so this one reads them before its own wait.
template <int kTileN, int kTileM, int kKTiles, int kSplitK>
struct Schedule<ScheduleKind::SlotSum, kTileN, kTileM, kKTiles, kSplitK> : ScheduleBase<kKTiles, 1> {
  static constexpr bool kSumsSlots = true;

  DEVICE static Work locate(const OutputArgs& args, const RoutingArgs& routing, u32 index) {
    const u32 tiles_n = ceil_div(args.rows, kTileN);
    Work work{};
    work.rank = index % kSplitK;
    work.first_row = index / kSplitK % tiles_n * kTileN;
    work.first_token = index / kSplitK / tiles_n;
    work.tokens = 1;
    work.batch = routing.expert(x_row(routing, work, 0), When::BeforeWait);
    work.end_k_tile = work.batch == kNoExpert ? 0 : kKTiles;
    return work;
  }

  DEVICE static int x_row(const RoutingArgs&, const Work& work, int) {
    return work.first_token * kSplitK + work.rank;
  }
};
