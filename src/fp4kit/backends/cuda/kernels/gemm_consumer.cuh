// A consumer warp's view of the GEMM's stages, and the main loop for 16-bit operands.
#pragma once
#include "gemm_tiling.cuh"
#include "mma.cuh"

// One step of one of a lane's rows: the lane's word of each chunk, and all the scales.
struct RowStep {
  u32 words[kStepChunks];
  u32 scales[kStepScales / 4];

  DEVICE u32 scales_of(int chunk) const {
    return kStepScales == kStepChunks ? byte_of(scales[0], chunk) : scales[chunk / 2] >> (chunk % 2 * 16);
  }
};

// A lane has two rows, the two "halves" of its fragments.
using WeightStep = RowStep[2];

struct Consumer {
  Shared& shared;
  int team;
  int panel;
  int tile;
  Cursor cursor;
  u32 code_addresses[2];  // In the first stage, for each half.
  u32 scale_addresses[2];

  DEVICE Consumer(Shared& shared, int warp)
      : shared(shared),
        team(warp / kPanelTiles / kPanels % kTeams),
        panel(warp / kPanelTiles % kPanels),
        tile(warp % kPanelTiles),
        cursor{team} {
    UNROLL
    for (int half = 0; half < 2; half++) {
      const int addressed = Order::image_row(tile * kTileRows + row_in_tile(lane_index() % 8, half));
      const int own = Order::image_row(tile * kTileRows + row_in_tile(quad_index(), half));
      const StagePanel& stored = shared.weights[0][panel];
      code_addresses[half] =
          opaque(shared_address(&stored.codes[addressed / kTileRows][lane_index() / 8][addressed % kTileRows]));
      scale_addresses[half] = opaque(shared_address(stored.scales[own]));
    }
  }

  DEVICE int rank(const Work& work) const {
    return work.rank * kTeams + team;
  }

  // How many of the work's steps are this team's, and which.
  DEVICE int turns(const Work& work) const {
    return ceil_div(work.end_step - work.first_step - team, kTeams);
  }

  DEVICE int step(const Work& work, int turn) const {
    return work.first_step + team + turn * kTeams;
  }

  // A quad's two fragment rows are neighbours in the weight, so that their results store as one word. The last four
  // quads take theirs in reverse, which keeps ldmatrix free of bank conflicts.
  DEVICE static int row_in_tile(int quad, int half) {
    return 2 * quad + (half ^ quad / 4);
  }

  DEVICE int row(const Work& work, int half) const {
    return work.first_row + panel * kPanelRows + tile * kTileRows + row_in_tile(quad_index(), half);
  }

  // Past the last row any will do, since its sums are never stored.
  DEVICE int stored_row(const Params& params, const Work& work, int half) const {
    return min(Order::stored(row(work, half)), int(params.output.rows) - 1);
  }

  // The lane's token number `index`, and where its sums are.
  DEVICE static int token(int index) {
    return index / 2 * kTokenGroup + 2 * lane_in_quad() + index % 2;
  }

  DEVICE static constexpr int sum_index(int index, int half) {
    return index / 2 * 4 + half * 2 + index % 2;
  }

  // How many of the lane's tokens lie among the tile's first `tokens`.
  DEVICE static int tokens_among(int tokens) {
    return tokens / kTokenGroup * 2 + min(max(tokens % kTokenGroup - token(0), 0), 2);
  }

  // Waits for the team's next stage, reads its weights and returns its number.
  DEVICE int acquire(WeightStep& weights) {
    const int stage = cursor.stage;
    shared.filled[stage].wait(cursor.parity);
    cursor.advance(kTeams);
    const u32 offset = stage * sizeof(shared.weights[0]);
    UNROLL
    for (int half = 0; half < 2; half++) {
      load_matrices(weights[half].words, code_addresses[half] + offset);
      load_shared(weights[half].scales, scale_addresses[half] + offset);
    }
    return stage;
  }

  // Hands a stage back to every producer that writes to it. Each lane has read weights, so each arrives. The other
  // block writes only activations, which the warp as a whole has finished with.
  DEVICE void release(int stage, bool held = true) {
    shared.drained[stage].arrive(held);
    if constexpr (kSharing > 1) {
      shared.drained[stage].arrive_in_block(sharing_rank() ^ 1, held && lane_index() == 0);
    }
  }

  // Sets `sums` to the product over the team's next `turns` steps. `decode` gives the kSlices fragments of a chunk.
  //
  // While one batch of instructions runs, the next is decoded into other registers. That takes two batches to a step
  // at least: with one, the loop would decode into the registers that the running batch still reads.
  template <int kSlices, typename Decode>
  DEVICE void multiply(Sums& sums, int turns, Decode decode) {
    constexpr int kBatchChunks = BATCH_CHUNKS;
    static_assert(2 * kBatchChunks <= kStepChunks);
    __builtin_assume(turns > 0);
    const u64 first_lines = describe_lines(shared_address(shared.x));
    int previous_stage = 0;
    ROLLED
    for (int turn = 0; turn < turns; turn++) {
      WeightStep weights;
      const int stage = acquire(weights);
      const u64 lines = first_lines + u64(u32(stage) * u32(sizeof(StageActivations) / 16));
      UNROLL
      for (int first_chunk = 0; first_chunk < kStepChunks; first_chunk += kBatchChunks) {
        wgmma_wait<1>();
        if (first_chunk == kBatchChunks) {
          release(previous_stage, turn > 0);
        }
        u32 fragments[kBatchChunks][kSlices][4];
        UNROLL
        for (int i = 0; i < kBatchChunks; i++) {
          decode(fragments[i], weights, first_chunk + i);
        }
        pin(fragments);
        wgmma_fence();
        UNROLL
        for (int i = 0; i < kBatchChunks * kSlices; i++) {
          issue(sums, fragments[i / kSlices][i % kSlices], lines, first_chunk * kSlices + i, turn > 0);
        }
        wgmma_commit();
      }
      previous_stage = stage;
    }
    wgmma_wait<0>();
    pin(sums);
    release(previous_stage);
  }

 private:
  DEVICE static void issue(Sums& sums, const u32 (&fragment)[4], u64 lines, int slice, bool after_first_step) {
    const int byte = slice * kWgmmaBytes;
    UNROLL
    for (int term = 0; term < kTerms; term++) {
      const int line = term * kStepLines + byte / kSwizzleBytes;
      const u64 x = advance_lines(lines, line * kTokens * kSwizzleBytes + byte % kSwizzleBytes);
      wgmma(sums, fragment, x, after_first_step || slice > 0 || term > 0);
    }
  }
};

// The decoders of a lane's rows, from what prepare() has recorded.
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

  DEVICE void run(Consumer& consumer, Sums& sums, const Params&, const Work& work) {
    consumer.multiply<2>(sums, consumer.turns(work), [&](u32(&fragments)[2][4], const WeightStep& rows, int chunk) {
      UNROLL
      for (int half = 0; half < 2; half++) {
        const Multipliers multipliers = decoders[half].multipliers(rows[half].scales_of(chunk));
        UNROLL
        for (int j = 0; j < 4; j++) {
          fragments[j / 2][j % 2 * 2 + half] =
              Decode::template pair<Weight::Nibbles>(rows[half].words[chunk], lane_in_quad(), j, multipliers);
        }
      }
    });
  }
};
