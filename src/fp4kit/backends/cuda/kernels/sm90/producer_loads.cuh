// Filling the sm90 GEMM's stages without TMA: an expert's tokens by index, and a weight that is not prepared.
#pragma once
#include "sm90/tiling.cuh"

// TMA cannot take rows by index. So eight lanes take a token, and swizzle its lines as TMA would. Whatever the lines of
// absent tokens hold reaches no result that is stored.
DEVICE void copy_indexed_x(Shared& shared, Cursor& cursor, const Params& params, const Work& work) {
  constexpr int kUnitBytes = 16;
  constexpr int kLineUnits = kSwizzleBytes / kUnitBytes;
  constexpr int kRoundTokens = kWarpSize / kLineUnits;
  constexpr int kBatchRounds = kTileM <= 32 ? 2 : 4;  // Their shuffles are in flight together.
  constexpr int kRowBytes = Weight::kSize * sizeof(Operand::Storage);
  constexpr int kTileBytes = kTileLines * kSwizzleBytes;
  const int unit = lane_index() % kLineUnits;
  const int token = lane_index() / kLineUnits;

  // Lane u of a token's eight knows the row of x for every eighth round from u on.
  u32 x_rows[ceil_div(kTileM, kWarpSize)];
  UNROLL
  for (int first = 0; first < kTileM; first += kWarpSize) {
    const int known = min(first + unit * kRoundTokens + token, work.tokens - 1);
    x_rows[first / kWarpSize] = Scheduler::x_row(params.routing, work, known);
  }
  u32 units[2];  // The swizzle repeats after two rounds.
  UNROLL
  for (int round = 0; round < 2; round++) {
    const int line = round * kRoundTokens + token;
    units[round] = opaque(shared_address(&shared.stages.x[0].lines[0][0][line][(unit ^ line) * kUnitBytes]));
  }
  const u32 row_bytes = params.x_row_bytes;

  fill_stages(shared, cursor, work, [&](int stage, int k_tile) {
    const int first_byte = k_tile * kTileBytes + unit * kUnitBytes;
    const u8* column = params.x + first_byte;
    pin(column);
    UNROLL
    for (int first = 0; first < kTileM / kRoundTokens && first * kRoundTokens < work.tokens; first += kBatchRounds) {
      const u8* sources[kBatchRounds];
      UNROLL
      for (int i = 0; i < kBatchRounds; i++) {
        const u32 x_row = __shfl_sync(kAllLanes, x_rows[first / kLineUnits], (first + i) % kLineUnits, kLineUnits);
        sources[i] = column + u64(x_row) * row_bytes;
      }
      UNROLL
      for (int i = 0; i < kBatchRounds * kTileLines; i++) {
        const int round = first + i / kTileLines;
        const int line = i % kTileLines;
        const u32 offset = stage * sizeof(StageActivations) + (line * kTileM + round / 2 * kLineUnits) * kSwizzleBytes;
        const bool in_row = kRowBytes % kTileBytes == 0 || first_byte + line * kSwizzleBytes < kRowBytes;
        copy_async(units[round % 2] + offset, sources[i / kTileLines] + line * kSwizzleBytes, in_row);
      }
    }
    shared.x_copied[stage].include_async_copies();
    __syncwarp();
    if (lane_index() == 0) {
      shared.x_copied[stage].arrive();
    }
  });
}

// wgmma sees the lines of copy_indexed_x only after a fence. A spare warp runs it, so that it stalls no consumer.
DEVICE void publish_indexed_x(Shared& shared, Cursor& cursor, const Work& work) {
  ROLLED
  for (int k_tile = work.first_k_tile; k_tile < work.end_k_tile; k_tile++, cursor.advance()) {
    shared.x_copied[cursor.stage].wait(cursor.parity);
    fence_async_proxy();
    __syncwarp();
    if (lane_index() == 0) {
      shared.filled[cursor.stage].arrive();
    }
  }
}

// These are the rows that a lane repacks. Lane t of a quad brings chunk t of each.
struct RowsToRepack : LaneRows<Weight, Order, kTileN / 8> {
  static constexpr int kPerWarpgroup = kWgmmaRows / kSpacing;
  static constexpr int kCount = kWarpgroupsN * kPerWarpgroup;

  DEVICE RowsToRepack(const Params& params, const Work& work)
      : LaneRows(params.weight, work.batch, work.first_row, params.output.rows) {}

  DEVICE bool has(int i, int chunk) const {
    return (kWholeTiles || LaneRows::has(i)) && Weight::has_chunk_in_k_tile(chunk);
  }

  DEVICE static uint4* codes_in(StageWeights* stage, int i) {
    const int row = i % kPerWarpgroup * kSpacing;
    return &stage[i / kPerWarpgroup].codes[row / kMmaRows][lane_in_quad()][row % kMmaRows + quad_index()];
  }

  DEVICE static void store_scales(StageWeights* stage, int i, u32 scales) {
    u8* row = stage[i / kPerWarpgroup].scales[i % kPerWarpgroup * kSpacing + quad_index()];
    if constexpr (Weight::Format::kChunkBlocks == 1) {
      row[lane_in_quad()] = scales;
    } else {
      reinterpret_cast<u16*>(row)[lane_in_quad()] = scales;
    }
  }
};

DEVICE void repack_codes(Shared& shared, Cursor& cursor, const Params& params, const Work& work) {
  constexpr bool kAsync = Weight::Codes::kAlignment == kChunkBytes && !Weight::kEndsInHalfChunk;
  const RowsToRepack rows(params, work);
  fill_stages(shared, cursor, work, [&](int stage, int k_tile) {
    const int chunk = k_tile * kTileChunks + lane_in_quad();
    UNROLL
    for (int i = 0; i < RowsToRepack::kCount; i++) {
      uint4* codes = RowsToRepack::codes_in(shared.stages.weights[stage], i);
      if constexpr (kAsync) {
        copy_async(shared_address(codes), rows[i].codes_of(chunk), rows.has(i, chunk));
      } else {
        u32 words[kChunkWords] = {};
        if (rows.has(i, chunk)) {
          rows[i].load_codes(words, chunk);
        }
        store_words<kChunkWords>(codes, words);
      }
    }
    if constexpr (kAsync) {
      shared.filled[stage].include_async_copies();
    }
    shared.filled[stage].arrive();
  });
}

// Two warps take turns with the scales, each with a run of K tiles in flight. A barrier's parity means nothing to a
// warp that is two laps ahead. So a run is shorter than the ring, and since slices drain their stages in any order, it
// either meets every slice or always the same ones.
constexpr int kScalesInFlight =
    RowsToRepack::kCount > 24 ? RowsToRepack::kCount : 24;  // A lane has registers for this many.
constexpr int kLongestRun = smaller(kScalesInFlight / RowsToRepack::kCount, kStages - 1);
constexpr int kScaleRun = kLongestRun >= kCtaSplitK ? kLongestRun : kCtaSplitK / 2;

DEVICE void repack_scales(Shared& shared, Cursor& cursor, bool& own_turn, const Params& params, const Work& work) {
  const RowsToRepack rows(params, work);
  ROLLED
  for (int first_k_tile = work.first_k_tile; first_k_tile < work.end_k_tile;
       first_k_tile += kScaleRun, own_turn = !own_turn) {
    const int k_tiles = min(kScaleRun, work.end_k_tile - first_k_tile);
    if (!own_turn) {
      cursor.advance(k_tiles);
      continue;
    }
    u32 scales[kScaleRun][RowsToRepack::kCount] = {};
    UNROLL
    for (int k_tile = 0; k_tile < kScaleRun; k_tile++) {
      const int chunk = (first_k_tile + min(k_tile, k_tiles - 1)) * kTileChunks + lane_in_quad();
      UNROLL
      for (int i = 0; i < RowsToRepack::kCount; i++) {
        if (rows.has(i, chunk)) {
          scales[k_tile][i] = rows[i].load_scales(chunk);
        }
      }
    }
    UNROLL
    for (int k_tile = 0; k_tile < kScaleRun; k_tile++) {
      if (k_tile < k_tiles) {
        shared.drained[cursor.stage].wait(cursor.parity ^ 1);
        UNROLL
        for (int i = 0; i < RowsToRepack::kCount; i++) {
          RowsToRepack::store_scales(shared.stages.weights[cursor.stage], i, scales[k_tile][i]);
        }
        shared.filled[cursor.stage].arrive();
        cursor.advance();
      }
    }
  }
}
