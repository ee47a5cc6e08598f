// The warps of quantize_gemm that decode the weight and multiply.
//
// A warp copies its own kMmaRows rows through its own ring, so it needs no barrier for them. In each turn lane t of
// quad g takes chunk t of rows 2g and 2g + 1. It so builds two tables a turn, and its results are pairs of neighbours.
#pragma once
#include "quantize_gemm/tiling.cuh"

// The FP8 tensor cores truncate, so they add up no more turns than this. See docs/kernels.md.
constexpr int kRunTurns = 4;

class Consumer {
  // In aiter's layout the K tile of a warp's rows is contiguous, as [chunk][row].
  static constexpr bool kRowsAdjoin = Config::kRowsAdjoin;
  static constexpr int kCopyRows = kRowsAdjoin ? 0 : kMmaRows / 2;  // The second copy of a turn is this far on.
  static constexpr int kCopyChunks = kRowsAdjoin ? kTileChunks / 2 : 0;
  static constexpr int kStageBytes = sizeof(Shared::codes[0][0]);

  Shared& shared;
  const u32 lane = lane_index();
  const u32 slice;
  const u32 first_chunk;
  const u32 stages;
  const u32 copied_row = kRowsAdjoin ? lane % kMmaRows : lane / kTileChunks;
  const u32 copied_chunk = kRowsAdjoin ? lane / kMmaRows : lane % kTileChunks;
  Weight rows;
  const u8* source;
  u32 scales[kTurns][2];

  // The swizzles spare both the copies and the loads any bank conflict.
  DEVICE u32 staged(int turn, u32 row, u32 chunk) const {
    const u32 place =
        kRowsAdjoin ? chunk * kMmaRows + (row ^ chunk % 2 ^ chunk / 2 * 4) : (row ^ row / 2 % 2) * kTileChunks + chunk;
    return stages + place * kChunkBytes + turn % kDepth * kStageBytes;
  }

  DEVICE bool has(int turn, u32 chunk) const {
    return Tile::has_chunk(first_chunk + chunk + turn * kTurnChunks, (turn + 1) * kCtaSplitK);
  }

  DEVICE const u8* codes_to_copy(int turn, int half) const {
    return source + Weight::Codes::row_offset(half * kCopyRows) +
           Weight::Codes::column_offset((turn * kTurnChunks + half * kCopyChunks) * kChunkBytes);
  }

  // Every layout repeats after two K tiles, so all turns' addresses are two pointers plus constants.
  DEVICE const u8* scale_of(int turn, int half) const {
    return rows.below(half).scales_of(own_chunk(turn % 2)) + Weight::Scales::column_offset(turn / 2 * 2 * kTurnChunks);
  }

  DEVICE u32 own_chunk(int turn) const {
    return first_chunk + lane % kTileChunks + turn * kTurnChunks;
  }

  DEVICE PackedChunk load_or_zeros(int turn, int half) const {
    return own_chunk(turn) < Weight::kChunks ? rows.below(half).load(own_chunk(turn)) : PackedChunk{};
  }

  DEVICE void decode(E5m2Chunk (&values)[2], int turn) const {
    wait_for_copies<kDepth - 1>();
    u32 codes[2][kChunkWords];
    UNROLL
    for (int half = 0; half < 2; half++) {
      load_shared<4>(codes[half], staged(turn, lane / 4 * 2 + half, lane % 4));
    }
    __syncwarp();
    copy(turn + kDepth);
    UNROLL
    for (int half = 0; half < 2; half++) {
      values[half] = decode_to_e5m2(codes[half], scales[turn][half]);
      pin(values[half].words);
    }
  }

  // All-zero blocks often have extreme scales, and do not count. Finding them takes the codes too.
  DEVICE bool only_zeros_are_outside() const {
    bool only_zeros = true;
#pragma unroll 4
    for (int i = 0; i < 2 * kTurns; i++) {
      const PackedChunk block = load_or_zeros(i / 2, i % 2);
      const u32 magnitudes = (block.words[0] | block.words[1] | block.words[2] | block.words[3]) & ~E2m1::kSigns;
      only_zeros &= E5m2Window::holds(block.scales) || (magnitudes == 0 && block.scales != E8m0::kNan);
    }
    return only_zeros;
  }

  // A quantizer reports with its last piece, which may be another slice's. The lanes share the reports among them.
  DEVICE bool is_x_inside() const {
    constexpr int kBusyTeams = smaller(kTeams, kCtaKTiles);
    UNROLL
    for (int k_tile = kCtaKTiles - kBusyTeams; k_tile < kCtaKTiles && kCtaSplitK > 1; k_tile++) {
      shared.quantized[k_tile].wait(0);
    }
    return !shared.outside_window[min(lane, kBusyTeams * kGroups - 1)];
  }

  // This is the path for any operands, in bf16 and straight from global memory, as in sm80_gemm.
  DEVICE void multiply_exactly(Accumulators& acc, const Params& params, const Tile& tile) const {
    const Decoder<Mxfp4, Bf16, false> decoder{};
    clear(acc);
    ROLLED
    for (int turn = 0; turn < kTurns; turn++) {
      const Pairs upper = decoder.decode<PlainNibbles>(load_or_zeros(turn, 0));
      const Pairs lower = decoder.decode<PlainNibbles>(load_or_zeros(turn, 1));
      ROLLED
      for (int group = 0; group < kGroups; group++) {
        const X token{{}, reinterpret_cast<const X::Storage*>(tile.x_row(params, group * kMmaTokens + lane / 4)), 1};
        const X::Raw raw = own_chunk(turn) < Weight::kChunks ? token.load(own_chunk(turn)) : X::Raw{};
        const Pairs x = quantized<X, Quantization::Mxfp4, DecodedOrder<PlainNibbles>>(raw, 1.0f);
        float sums[4] = {acc[0], acc[1], acc[2], acc[3]};
        UNROLL
        for (int i = 0; i < kChunkPairs; i += 2) {
          mma<Bf16>(sums, {upper.pair[i], lower.pair[i], upper.pair[i + 1], lower.pair[i + 1]}, x.pair[i],
                    x.pair[i + 1]);
        }
        // The groups' accumulators rotate, since a rolled loop cannot index registers.
        UNROLL
        for (int i = 0; i < 4 * kGroups; i++) {
          acc[i] = i + 4 < 4 * kGroups ? acc[i + 4] : sums[i % 4];
        }
      }
    }
  }

 public:
  DEVICE Consumer(Shared& shared, const Params& params, const Tile& tile, u32 warp, u32 first_row, u32 slice)
      : shared(shared),
        slice(slice),
        first_chunk(tile.first_chunk() + slice * kTileChunks),
        stages(shared_address(shared.codes[warp])) {
    // Past the last row any rows will do, since their accumulators are never stored.
    const Weight band =
        Weight{{}, params.codes, params.scales}.below(min(first_row, u32(params.output.rows) - kMmaRows));
    rows = band.below(lane / 4 * 2);
    source = kRowsAdjoin ? band.codes_of(first_chunk) + lane * kChunkBytes
                         : band.below(copied_row).codes_of(first_chunk + copied_chunk);
  }

  DEVICE void prefetch() const {
    UNROLL
    for (int turn = 0; turn < kTurns && has(turn, kTileChunks - 1); turn++) {
      if (turn < Config::kPrefetchedTurns) {
        prefetch_to_l2(codes_to_copy(turn, 0));
        prefetch_to_l2(codes_to_copy(turn, 1));
        prefetch_to_l2(scale_of(turn, 0));
      }
    }
  }

  DEVICE void copy(int turn) const {
    UNROLL
    for (int half = 0; half < 2 && turn < kTurns; half++) {
      const u32 chunk = copied_chunk + half * kCopyChunks;
      copy_async(staged(turn, copied_row + half * kCopyRows, chunk), codes_to_copy(turn, half), has(turn, chunk));
    }
    commit_copies();
  }

  DEVICE void load_scales() {
    UNROLL
    for (int i = 0; i < 2 * kTurns; i++) {
      u32& scale = scales[i / 2][i % 2];
      scale = E5m2Window::kLowestScale;
      if (has(i / 2, lane % kTileChunks)) {
        load_bytes<1, 1>(&scale, scale_of(i / 2, i % 2));
      }
    }
  }

  // The scales must have been loaded, and the first kDepth turns copied.
  DEVICE void run(Accumulators& acc, const Params& params, const Tile& tile) const {
    constexpr float kUnit = E5m2Window::kUnit * E5m2Window::kUnit;
    const u64 lines = describe_lines(shared_address(shared.x[slice]));
    Accumulators run;
    bool are_scales_inside = true;
    UNROLL
    for (int turn = 0; turn < kTurns; turn++) {
      E5m2Chunk values[2];
      decode(values, turn);
      are_scales_inside &= E5m2Window::holds(scales[turn][0]) & E5m2Window::holds(scales[turn][1]);
      shared.quantized[slice + turn * kCtaSplitK].wait(0);
      fence_async_proxy();  // The quantizers are the slower side, so the fence is on this one.
      wgmma_fence();
      UNROLL
      for (int i = 0; i < 2 * kChunkWords; i += 2) {
        const u32 fragment[4] = {values[0].words[i], values[1].words[i], values[0].words[i + 1],
                                 values[1].words[i + 1]};
        const int offset = turn * kCtaSplitK * sizeof(Shared::x[0]) + i / 2 * kWgmmaBytes;
        Config::wgmma(run, fragment, advance_lines(lines, offset), i > 0 || turn % kRunTurns > 0);
      }
      wgmma_commit();
      wgmma_wait<0>();
      if (turn % kRunTurns == kRunTurns - 1 || turn == kTurns - 1) {
        pin(run);
        UNROLL
        for (int i = 0; i < 4 * kGroups; i++) {
          acc[i] = turn < kRunTurns ? run[i] * kUnit : fmaf(run[i], kUnit, acc[i]);
        }
      }
    }

    const bool has_x_inside = is_x_inside();
    if (!__all_sync(kAllLanes, has_x_inside && are_scales_inside) &&
        !__all_sync(kAllLanes, has_x_inside && only_zeros_are_outside())) {
      multiply_exactly(acc, params, tile);
    }
  }
};
