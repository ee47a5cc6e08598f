// The schedule of a grouped GEMM whose groups the host knows: independent products with one N and one K.
//
// Each group has a weight and a result of its own. convert/convert_x.cu has put all their tokens in one matrix.
#pragma once
#include "scheduler/schedule.cuh"

constexpr int kMostGroups = 16;

struct Group {
  void* out;
  i64 first_token;
  i64 tokens;
  i64 first_token_tile;  // That of an unused group is past any tile.
};

struct GroupList {
  Group parts[kMostGroups];
};

// The groups follow each other, and each is scheduled as a dense GEMM.
template <int kTileN, int kTileM, int kKTiles, int kSplitK>
struct Schedule<ScheduleKind::Listed, kTileN, kTileM, kKTiles, kSplitK> : ScheduleBase<kKTiles, kSplitK> {
  using Args = GroupList;
  using Dense = Schedule<ScheduleKind::Dense, kTileN, kTileM, kKTiles, kSplitK>;
  static constexpr bool kListed = true;

  DEVICE static Work locate(OutputArgs args, const GroupList& groups, u32 index, int spacing) {
    const u32 works_per_token_tile = ceil_div(args.rows, kTileN) * kSplitK;
    const int token_tile = index / works_per_token_tile;
    int number = 0;
    UNROLL
    for (int i = 1; i < kMostGroups; i++) {
      number += token_tile >= int(groups.parts[i].first_token_tile);
    }
    const Group& group = groups.parts[number];
    args.tokens = group.tokens;
    Work work = Dense::locate(args, {}, index - u32(group.first_token_tile) * works_per_token_tile, spacing);
    work.batch = number;
    work.first_token += group.first_token;
    return work;
  }

  DEVICE static int x_row(const GroupList&, const Work& work, int token) {
    return work.first_token + token;
  }

  DEVICE static int first_token_in_group(const GroupList& groups, const Work& work) {
    return work.first_token - int(groups.parts[work.batch].first_token);
  }
};
