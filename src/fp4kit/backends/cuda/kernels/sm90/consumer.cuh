// A consumer warp's view of the sm90 GEMM's stages, and the main loop for 16-bit operands.
#pragma once
#include "ptx/mma.cuh"
#include "sm90/tiling.cuh"

// This is one K tile of one of a lane's rows: the lane's word of each chunk, and all the scales.
struct RowKTile {
  u32 words[kTileChunks];
  u32 scales[kTileScales / 4];

  DEVICE u32 scales_of(int chunk) const {
    return kTileScales == kTileChunks ? byte_of(scales[0], chunk) : scales[chunk / 2] >> (chunk % 2 * 16);
  }
};

// A lane has two rows, the two "halves" of its fragments.
using WeightKTile = RowKTile[2];

struct Consumer {
  Shared& shared;
  int slice;
  int warpgroup_n;
  int warp_n;
  Cursor cursor;
  u32 code_addresses[2];  // These point into the first stage, for each half.
  u32 scale_addresses[2];

  DEVICE Consumer(Shared& shared, int warp)
      : shared(shared),
        slice(warp / kWarpgroupWarps / kWarpgroupsN % kCtaSplitK),
        warpgroup_n(warp / kWarpgroupWarps % kWarpgroupsN),
        warp_n(warp % kWarpgroupWarps),
        cursor{slice} {
    UNROLL
    for (int half = 0; half < 2; half++) {
      const int addressed = Order::image_row(warp_n * kMmaRows + row_in_mma(lane_index() % 8, half));
      const int own = Order::image_row(warp_n * kMmaRows + row_in_mma(quad_index(), half));
      const StageWeights& stored = shared.stages.weights[0][warpgroup_n];
      const uint4* chunk = kCopiesRows ? stored.copied_chunk(addressed, lane_index() / 8)
                                       : &stored.codes[addressed / kMmaRows][lane_index() / 8][addressed % kMmaRows];
      code_addresses[half] = opaque(shared_address(chunk));
      scale_addresses[half] = opaque(shared_address(stored.scales[own]));
    }
  }

  DEVICE int rank(const Work& work) const {
    return work.rank * kCtaSplitK + slice;
  }

  // These two say how many of the work's K tiles are this slice's, and which.
  DEVICE int turns(const Work& work) const {
    return ceil_div(work.end_k_tile - work.first_k_tile - slice, kCtaSplitK);
  }

  DEVICE int k_tile(const Work& work, int turn) const {
    return work.first_k_tile + slice + turn * kCtaSplitK;
  }

  // A quad's two fragment rows are neighbours in the weight, so that their results store as one word. The last four
  // quads take theirs in reverse, which keeps ldmatrix free of bank conflicts.
  DEVICE static int row_in_mma(int quad, int half) {
    return 2 * quad + (half ^ quad / 4);
  }

  DEVICE int row(const Work& work, int half) const {
    return work.first_row + warpgroup_n * kWgmmaRows + warp_n * kMmaRows + row_in_mma(quad_index(), half);
  }

  // Past the last row any will do, since its accumulators are never stored.
  DEVICE int stored_row(const Params& params, const Work& work, int half) const {
    return min(Order::stored(row(work, half)), int(params.output.rows) - 1);
  }

  // These two give the lane's token number `index` within the tile, and where its accumulators are.
  DEVICE static int token(int index) {
    return index / 2 * kMmaTokens + 2 * lane_in_quad() + index % 2;
  }

  DEVICE static constexpr int acc_index(int index, int half) {
    return index / 2 * 4 + half * 2 + index % 2;
  }

  // Counts the lane's tokens that lie among the tile's first `tokens`.
  DEVICE static int tokens_among(int tokens) {
    return tokens / kMmaTokens * 2 + min(max(tokens % kMmaTokens - token(0), 0), 2);
  }

  // Waits for the slice's next stage, reads its weights and returns its number.
  DEVICE int acquire(WeightKTile& weights) {
    const int stage = cursor.stage;
    shared.filled[stage].wait(cursor.parity);
    cursor.advance(kCtaSplitK);
    const u32 offset = stage * sizeof(shared.stages.weights[0]);
    UNROLL
    for (int half = 0; half < 2; half++) {
      load_matrices(weights[half].words, code_addresses[half] + offset);
      load_shared<kTileScales / 4>(weights[half].scales, scale_addresses[half] + offset);
    }
    return stage;
  }

  // Hands a stage back to every producer that writes to it. Each lane has read weights, so each arrives. With multicast
  // the other CTA writes only activations, which the warp as a whole has finished with.
  DEVICE void release(int stage, bool held = true) {
    shared.drained[stage].arrive(held);
    if constexpr (kMulticast > 1) {
      shared.drained[stage].arrive_in_cta(multicast_rank() ^ 1, held && lane_index() == 0);
    }
  }

  // Sets `acc` to the product over the slice's next `turns` K tiles. `decode` gives a chunk's kChunkWgmmas fragments.
  //
  // While one batch of instructions runs, the next is decoded into other registers. That takes at least two batches to
  // a K tile: with one, the loop would decode into the registers that the running batch still reads.
  //
  // ptxas reserves the registers of a batch that runs on into the next turn throughout the kernel, and has too few for
  // a loop of each width. Those loops drain after every turn, while another warpgroup keeps the tensor cores busy.
  template <int kChunkWgmmas, int kCount, typename Decode>
  DEVICE void multiply(float (&acc)[kCount], int turns, Decode decode) {
    constexpr bool kDrains = kLeastWidth < kTileM;
    constexpr int kBatchChunks = Config::kBatchChunks;
    static_assert(2 * kBatchChunks <= kTileChunks);
    __builtin_assume(turns > 0);
    const u64 first_lines = describe_lines(shared_address(shared.stages.x));
    int previous_stage = 0;
    ROLLED
    for (int turn = 0; turn < turns; turn++) {
      WeightKTile weights;
      const int stage = acquire(weights);
      const u64 lines = first_lines + u64(u32(stage) * u32(sizeof(StageActivations) / 16));
      UNROLL
      for (int first_chunk = 0; first_chunk < kTileChunks; first_chunk += kBatchChunks) {
        wgmma_wait<1>();
        if (!kDrains && first_chunk == kBatchChunks) {
          release(previous_stage, turn > 0);
        }
        u32 fragments[kBatchChunks][kChunkWgmmas][4];
        UNROLL
        for (int i = 0; i < kBatchChunks; i++) {
          decode(fragments[i], weights, first_chunk + i);
        }
        pin(fragments);
        wgmma_fence();
        UNROLL
        for (int i = 0; i < kBatchChunks * kChunkWgmmas; i++) {
          issue(acc, fragments[i / kChunkWgmmas][i % kChunkWgmmas], lines, first_chunk * kChunkWgmmas + i, turn > 0);
        }
        wgmma_commit();
      }
      if constexpr (kDrains) {
        wgmma_wait<0>();
        release(stage, turn + 1 < turns);
      }
      previous_stage = stage;
    }
    wgmma_wait<0>();
    pin(acc);
    if constexpr (!kStoresThroughStage) {
      release(previous_stage);
    }
  }

  DEVICE int last_stage() const {
    return (cursor.stage + kStages - kCtaSplitK) % kStages;
  }

 private:
  template <int kCount>
  DEVICE static void issue(float (&acc)[kCount], const u32 (&fragment)[4], u64 lines, int instruction,
                           bool after_first_k_tile) {
    const int byte = instruction * kWgmmaBytes;
    UNROLL
    for (int term = 0; term < kTerms; term++) {
      const int line = term * kTileLines + byte / kSwizzleBytes;
      const u64 x = advance_lines(lines, line * kTileM * kSwizzleBytes + byte % kSwizzleBytes);
      Config::wgmma(acc, fragment, x, after_first_k_tile || instruction > 0 || term > 0);
    }
  }
};

// Sets up the decoders of a lane's rows from what prepare() has recorded.
template <typename Decode>
DEVICE void look_up_decoders(Decode (&decoders)[2], const Consumer& consumer, const Params& params, const Work& work) {
  UNROLL
  for (int half = 0; half < 2; half++) {
    const int row = consumer.stored_row(params, work, half);
    decoders[half] = {Weight::highest_scale(params.weight, work.batch, params.output.rows, row)};
  }
}

template <typename Type>
struct MainLoop {
  using Decode = Decoder<Weight::Format, Type, Weight::kNarrow>;

  Decode decoders[2];

  // Starts the loads that `run` begins with.
  DEVICE void prepare(const Consumer& consumer, const Params& params, const Work& work) {
    look_up_decoders(decoders, consumer, params, work);
  }

  template <int kCount>
  DEVICE void run(Consumer& consumer, float (&acc)[kCount], const Params&, const Work& work) {
    consumer.multiply<2>(acc, consumer.turns(work), [&](u32(&fragments)[2][4], const WeightKTile& rows, int chunk) {
      UNROLL
      for (int half = 0; half < 2; half++) {
        const Multipliers multipliers = multipliers_of(decoders[half], rows[half], chunk);
        UNROLL
        for (int j = 0; j < 4; j++) {
          fragments[j / 2][j % 2 * 2 + half] =
              Decode::template pair<Weight::Nibbles>(rows[half].words[chunk], lane_in_quad(), j, multipliers);
        }
      }
    });
  }

 private:
  // In plain order a lane's word lies in one of its chunk's two blocks, so the lane converts only that block's scale.
  DEVICE static Multipliers multipliers_of(const Decode& decoder, const RowKTile& row, int chunk) {
    if constexpr (Weight::kRepacked || Weight::Format::kChunkBlocks == 1) {
      return decoder.multipliers(row.scales_of(chunk));
    } else {
      const u32 selector = lane_in_quad() < 2 ? 0x6420 : 0x7531;
      const u32 own_scales = permute(row.scales[0], row.scales[kTileScales / 4 - 1], selector);
      const Multipliers of_two_chunks = decoder.multipliers(own_scales >> chunk / 2 * 16);
      const u32 own = chunk % 2 ? of_two_chunks.second_block : of_two_chunks.first_block;
      return {own, own};
    }
  }
};
