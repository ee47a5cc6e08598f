// Filling the sm90 GEMM's stages with a plain weight as it lies in memory, by cp.async alone.
//
// Nothing passes through the producer's registers, so it runs as far ahead as the ring allows and has registers for
// wider tiles. The host sees to it that N is whole warpgroups and K whole K tiles, that a row's codes are contiguous
// and aligned, and that its scales lie in aligned words. Two warps copy the codes, and one the scales.
#pragma once
#include "sm90/tiling.cuh"

constexpr int kCodeCopyingWarps = 2;
constexpr int kCopiedPieceRows = kWarpSize;  // This many rows of the image are consecutive in memory too.
constexpr int kCopiedPiecesInWarpgroup = kWgmmaRows / kCopiedPieceRows;
constexpr int kCopiedPieces = kWarpgroupsN * kCopiedPiecesInWarpgroup;
static_assert(!kCopiesRows || Order::kPieceRows % kCopiedPieceRows == 0);

// A lane's row of each piece of a tile.
struct RowsToCopy {
  Weight pieces[kCopiedPieces];

  DEVICE RowsToCopy(const Params& params, const Work& work, int row_in_piece) {
    UNROLL
    for (int i = 0; i < kCopiedPieces; i++) {
      // Past the last row any warpgroup's rows will do, since its accumulators are never stored.
      const int first = min(work.first_row + warpgroup(i) * kWgmmaRows, int(params.output.rows) - kWgmmaRows);
      const int stored = Order::stored(first + Order::row_of_image(first_row_in_warpgroup(i)));
      pieces[i] = Weight::row(params.weight, work.batch, stored + row_in_piece);
    }
  }

  DEVICE static constexpr int warpgroup(int piece) {
    return piece / kCopiedPiecesInWarpgroup;
  }

  DEVICE static constexpr int first_row_in_warpgroup(int piece) {
    return piece % kCopiedPiecesInWarpgroup * kCopiedPieceRows;
  }
};

// Calls copy(piece, offset, k_tile) for each K tile. `offset` leads from the first `StageWeights` to the piece's.
template <typename Copy>
DEVICE void copy_pieces(Shared& shared, Cursor& cursor, const Work& work, Copy copy) {
  fill_stages(shared, cursor, work, [&](int stage, int k_tile) {
    UNROLL
    for (int piece = 0; piece < kCopiedPieces; piece++) {
      copy(piece, u32(stage * kWarpgroupsN + RowsToCopy::warpgroup(piece)) * u32(sizeof(StageWeights)), k_tile);
    }
    shared.filled[stage].include_async_copies();
    shared.filled[stage].arrive();
  });
}

// A quad copies a row's K tile. `warp` counts the kCodeCopyingWarps.
DEVICE void copy_codes(Shared& shared, Cursor& cursor, const Params& params, const Work& work, int warp) {
  constexpr int kQuads = kWarpSize / kTileChunks;
  constexpr int kRoundRows = kCodeCopyingWarps * kQuads;  // The swizzle repeats within these.
  const int row = warp * kQuads + quad_index();
  const RowsToCopy rows(params, work, row);
  const u32 first = shared_address(shared.stages.weights[0][0].copied_chunk(row, lane_in_quad()));
  copy_pieces(shared, cursor, work, [&](int piece, u32 offset, int k_tile) {
    UNROLL
    for (int below = 0; below < kCopiedPieceRows; below += kRoundRows) {
      const u32 rows_on = (RowsToCopy::first_row_in_warpgroup(piece) + below) * kTileChunks * kChunkBytes;
      const u8* source = rows.pieces[piece].below(below).codes_of(k_tile * kTileChunks + lane_in_quad());
      copy_async(first + offset + rows_on, source, true);
    }
  });
}

// A lane copies a row's K tile, a word at a time.
DEVICE void copy_scales(Shared& shared, Cursor& cursor, const Params& params, const Work& work) {
  constexpr int kWordBytes = sizeof(u32);
  const RowsToCopy rows(params, work, lane_index());
  const u32 first = shared_address(shared.stages.weights[0][0].scales[lane_index()]);
  copy_pieces(shared, cursor, work, [&](int piece, u32 offset, int k_tile) {
    UNROLL
    for (int byte = 0; byte < kTileScales; byte += kWordBytes) {
      const u32 rows_on = RowsToCopy::first_row_in_warpgroup(piece) * kTileScales;
      const u8* source = rows.pieces[piece].scales_of(k_tile * kTileChunks + byte / Weight::Format::kChunkBlocks);
      copy_word_async(first + offset + rows_on + byte, source);
    }
  });
}
