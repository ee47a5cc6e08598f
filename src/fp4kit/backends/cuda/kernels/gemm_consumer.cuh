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

using WeightStep = RowStep[kOwnPanels][2];

struct Consumer {
  Shared &shared;
  int first_panel;
  int tile;
  Cursor cursor;

  // A quad's two fragment rows are neighbours in the weight, so that their results store as one word. The last four
  // quads take theirs in reverse, which keeps ldmatrix free of bank conflicts.
  DEVICE static int row_in_tile(int quad, int half) {
    return 2 * quad + (half ^ quad / 4);
  }

  DEVICE int row_in_block(int panel, int half) const {
    return (first_panel + panel) * kPanelRows + tile * kTileRows + row_in_tile(quad_index(), half);
  }

  DEVICE int even_row_in_block(int panel) const {
    return row_in_block(panel, 0) & ~1;
  }

  DEVICE static constexpr int sum_index(int token_index, int half) {
    return token_index / 2 * 4 + half * 2 + token_index % 2;
  }

  // The sums of that even row and the next, for the lane's token number `index`.
  DEVICE static float2 row_pair(const float (&sums)[kPanelSums], int index) {
    const float first = sums[sum_index(index, 0)];
    const float second = sums[sum_index(index, 1)];
    return quad_index() < 4 ? make_float2(first, second) : make_float2(second, first);
  }

  DEVICE static int token(int index) {
    return index / 2 * kTokenGroup + 2 * lane_in_quad() + index % 2;
  }

  // Waits for the next stage, reads its weights and returns its number.
  DEVICE int acquire(WeightStep &weights) {
    const int stage = cursor.stage;
    shared.filled[stage].wait(cursor.parity);
    cursor.advance();
    UNROLL
    for (int i = 0; i < 2 * kOwnPanels; i++) {
      const StagePanel &panel = shared.weights[stage][first_panel + i / 2];
      RowStep &row = weights[i / 2][i % 2];
      const int addressed_row = row_in_tile(lane_index() % 8, i % 2);
      load_matrices(row.words, shared_address(&panel.codes[tile][lane_index() / 8][addressed_row]));
      const u8 *scales = panel.scales[tile * kTileRows + row_in_tile(quad_index(), i % 2)];
      UNROLL
      for (int word = 0; word < kStepScales / 4; word++) {
        row.scales[word] = static_cast<const u32 *>(__builtin_assume_aligned(scales, kStepScales))[word];
      }
    }
    return stage;
  }

  // Hands a stage back to every producer that writes to it.
  DEVICE void release(int stage) {
    if constexpr (kSharing == 1) {
      if (lane_index() == 0) {
        shared.drained[stage].arrive();
      }
    } else if (lane_index() < kSharing) {
      shared.drained[stage].arrive_in_block(lane_index());
    }
  }

  // Runs `steps` steps through the tensor cores and waits for the sums. `decode` gives the kSlices fragments of one
  // chunk of one panel. While one batch of instructions runs, the next is decoded into other registers.
  template <int kSlices, typename Decode> DEVICE void multiply(Sums &sums, int steps, Decode decode) {
    constexpr int kBatchChunks = BATCH_CHUNKS;
    int previous_stage = -1;
    ROLLED
    for (int step = 0; step < steps; step++) {
      WeightStep weights;
      const int stage = acquire(weights);
      const u64 lines = describe_lines(shared_address(&shared.x[stage]));
      UNROLL
      for (int first_chunk = 0; first_chunk < kStepChunks; first_chunk += kBatchChunks) {
        wgmma_wait<1>();
        if (first_chunk == kBatchChunks && previous_stage >= 0) {
          release(previous_stage);
        }
        u32 fragments[kBatchChunks][kOwnPanels][kSlices][4];
        UNROLL
        for (int i = 0; i < kBatchChunks * kOwnPanels; i++) {
          const int panel = i % kOwnPanels;
          decode(fragments[i / kOwnPanels][panel], weights[panel], panel, first_chunk + i / kOwnPanels);
        }
        pin(fragments);
        wgmma_fence();
        UNROLL
        for (int slice = 0; slice < kBatchChunks * kSlices; slice++) {
          issue(sums, fragments[slice / kSlices], slice % kSlices, lines, first_chunk * kSlices + slice);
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
  template <int kSlices>
  DEVICE static void issue(Sums &sums, const u32 (&fragments)[kOwnPanels][kSlices][4], int slice, u64 lines,
                           int slice_in_step) {
    const int byte = slice_in_step * kWgmmaBytes;
    UNROLL
    for (int i = 0; i < kTerms * kOwnPanels; i++) {
      const int line = i / kOwnPanels * kStepLines + byte / kSwizzleBytes;
      const u64 x = advance_lines(lines, line * kTokens * kSwizzleBytes + byte % kSwizzleBytes);
      wgmma(sums[i % kOwnPanels], fragments[i % kOwnPanels][slice], x);
    }
  }
};

template <typename Type> struct MainLoop {
  using Decode = Decoder<Weight::Format, Type, Weight::kNarrow>;

  DEVICE static void run(Consumer &consumer, Sums &sums, const Params &params, const Work &work) {
    Decode decoders[kOwnPanels][2];
    UNROLL
    for (int i = 0; i < 2 * kOwnPanels; i++) {
      const int row = work.first_row + consumer.row_in_block(i / 2, i % 2);
      decoders[i / 2][i % 2] = {Weight::highest_scale(params.weight, work.batch, params.output.rows, row)};
    }
    auto decode = [&](u32(&fragments)[2][4], const RowStep(&rows)[2], int panel, int chunk) {
      UNROLL
      for (int half = 0; half < 2; half++) {
        const Multipliers multipliers = decoders[panel][half].multipliers(rows[half].scales_of(chunk));
        UNROLL
        for (int j = 0; j < 4; j++) {
          fragments[j / 2][j % 2 * 2 + half] =
              Decode::template pair<Weight::Nibbles>(rows[half].words[chunk], lane_in_quad(), j, multipliers);
        }
      }
    };
    consumer.multiply<2>(sums, work.end_step - work.first_step, decode);
  }
};
