// The warps of quantize_gemm that bring x into shared memory, and quantize it there.
//
// A piece is one K tile of one group of tokens, which is a block for each lane. A warp keeps to one group, and the
// kTeams warps of a group take turns along K.
#pragma once
#include "quantize_gemm/tiling.cuh"

constexpr int kPieces = ceil_div(kCtaKTiles, kTeams);
constexpr int kPiecesInFlight = smaller(2, kPieces);  // More would hold up the first of the weight.

class Quantizer {
  static constexpr int kVectorBytes = sizeof(uint4);
  static constexpr int kBlockVectors = kChunkSize * sizeof(X::Storage) / kVectorBytes;
  static constexpr int kTokenVectors = kTileChunks * kBlockVectors;
  static constexpr int kCopies = kMmaTokens * kTokenVectors / kWarpSize;
  static constexpr int kCopyTokens = kMmaTokens / kCopies;
  static constexpr int kPieceStride = kTeams * sizeof(Shared::x[0]);

  Shared& shared;
  const u32 lane = lane_index();
  const u32 group;
  const u32 team;
  const u32 lines;
  const u32 copied_chunk;
  const u8* sources[kCopies];

  // The swizzle spares both the copies and the loads of whole blocks any bank conflict.
  DEVICE u32 raw_vector(u32 token, u32 vector) const {
    const u32 line = vector / 8;
    return lines + line * sizeof(Shared::x[0][0]) + token * kSwizzleBytes +
           (vector % 8 ^ 2 * line ^ token % 2) * kVectorBytes;
  }

  DEVICE bool has(int piece) const {
    return (piece + 1) * kTeams <= kCtaKTiles || (piece < kPieces && team + piece * kTeams < kCtaKTiles);
  }

 public:
  DEVICE Quantizer(Shared& shared, const Params& params, const Tile& tile, u32 warp)
      : shared(shared),
        group(warp % kGroups),
        team(kTeams > 1 ? warp / kGroups : 0),
        lines(shared_address(shared.x[team][0][group * kMmaTokens])),
        copied_chunk(tile.first_chunk() + team * kTileChunks + lane % kTokenVectors / kBlockVectors) {
    const u32 vector = (tile.first_chunk() + team * kTileChunks) * kBlockVectors + lane % kTokenVectors;
    UNROLL
    for (int i = 0; i < kCopies; i++) {
      sources[i] =
          tile.x_row(params, group * kMmaTokens + i * kCopyTokens + lane / kTokenVectors) + vector * kVectorBytes;
    }
  }

  DEVICE void copy(int piece) const {
    if (has(piece)) {
      const int k_tile = piece * kTeams;
      const u32 first = raw_vector(lane / kTokenVectors, lane % kTokenVectors) + piece * kPieceStride;
      UNROLL
      for (int i = 0; i < kCopies; i++) {
        copy_async(first + i * kCopyTokens * kSwizzleBytes, sources[i] + k_tile * kTokenVectors * kVectorBytes,
                   Tile::has_chunk(copied_chunk + k_tile * kTileChunks, k_tile + kTeams));
      }
    }
    commit_copies();
  }

  // The first kPiecesInFlight must have been copied.
  DEVICE void run() const {
    const u32 block = raw_vector(lane / kTileChunks, lane % kTileChunks * kBlockVectors);
    const u32 matrix_row = lines + lane % 8 * kSwizzleBytes + (lane / 8 ^ lane % 8) * kVectorBytes;
    bool is_inside = true;
    UNROLL
    for (int piece = 0; piece < kPieces && has(piece); piece++) {
      wait_for_copies<kPiecesInFlight - 1>();
      Pairs x;
      UNROLL
      for (int i = 0; i < kBlockVectors; i++) {
        load_shared<4>(x.pair + 4 * i, (block ^ i * kVectorBytes) + piece * kPieceStride);
      }
      copy(piece + kPiecesInFlight);
      E5m2Chunk values;
      is_inside &= quantize_to_e5m2(values, x);
      __syncwarp();

      // Vector i of a line gets word i of each of the four blocks, which is the order of a consumer's fragments.
      store_matrices(matrix_row + piece * kPieceStride, values.words);
      store_matrices((matrix_row ^ 4 * kVectorBytes) + piece * kPieceStride, values.words + 4);
      if (!has(piece + 1)) {
        const bool is_outside = __any_sync(kAllLanes, !is_inside);
        if (lane == 0) {
          shared.outside_window[team * kGroups + group] = is_outside;
        }
      }
      shared.quantized[team + piece * kTeams].arrive();
    }
  }
};
