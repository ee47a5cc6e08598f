// Which part of the product a thread block computes.
#pragma once
#include "output.cuh"

// A rectangle of the output, and the steps of K that one block contributes to it.
struct Work {
  int batch;
  int first_row;
  int first_token;
  int tokens;
  int rank;  // In the split of K.
  int first_step;
  int end_step;
};

// Cuts each matrix of the batch into rectangles of kRows by kTokens, and the kSteps of each into kSplit runs.
//
// Tokens vary fastest, within bands of about kBandTokens. So blocks that run together share weights and activations,
// and both come from L2.
template <int kRows, int kTokens, int kSteps, int kSplit>
struct Schedule {
  static constexpr int kBandTokens = 1024;
  static constexpr u32 kBand = ceil_div(kBandTokens, kTokens);
  static constexpr int kMostSteps = ceil_div(kSteps, kSplit);

  DEVICE static Work locate(const OutputArgs& args, u32 index) {
    const u32 row_blocks = ceil_div(args.rows, kRows);
    const u32 token_blocks = ceil_div(args.tokens, kTokens);
    Work work;
    work.rank = index % kSplit;
    work.first_step = work.rank * kSteps / kSplit;
    work.end_step = (work.rank + 1) * kSteps / kSplit;
    index /= kSplit;
    work.batch = index / (row_blocks * token_blocks);
    index %= row_blocks * token_blocks;

    const u32 band_start = index / (kBand * row_blocks) * kBand;
    const u32 band_size = min(kBand, token_blocks - band_start);
    index -= band_start * row_blocks;
    work.first_row = index / band_size * kRows;
    work.first_token = (band_start + index % band_size) * kTokens;
    work.tokens = min(int(args.tokens) - work.first_token, kTokens);
    return work;
  }
};
