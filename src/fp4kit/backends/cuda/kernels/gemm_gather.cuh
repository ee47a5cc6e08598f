// Filling the GEMM's stages without the copy engine: an expert's scattered tokens, and a weight that is not prepared.
#pragma once
#include "gemm_tiling.cuh"

// The copy engine cannot gather rows. So eight lanes take a token, and swizzle its lines as the engine would. Whatever
// the lines of absent tokens hold reaches no result that is stored.
DEVICE void gather_activations(Shared& shared, Cursor& cursor, const Params& params, const Work& work) {
  constexpr int kUnitBytes = 16;
  constexpr int kLineUnits = kSwizzleBytes / kUnitBytes;
  constexpr int kRoundTokens = kWarpSize / kLineUnits;
  constexpr int kBatchRounds = kTokens <= 32 ? 2 : 4;  // Their shuffles are in flight together.
  constexpr int kRowBytes = Weight::kSize * sizeof(Operand::Storage);
  constexpr int kStepBytes = kStepLines * kSwizzleBytes;
  const int unit = lane_index() % kLineUnits;
  const int token = lane_index() / kLineUnits;

  // Lane u of a token's eight knows the row of x for every eighth round from u on.
  u32 x_rows[ceil_div(kTokens, kWarpSize)];
  UNROLL
  for (int first = 0; first < kTokens; first += kWarpSize) {
    const int known = min(first + unit * kRoundTokens + token, work.tokens - 1);
    x_rows[first / kWarpSize] = Blocks::x_row(params.routing, work, known);
  }
  u32 units[2];  // The swizzle repeats after two rounds.
  UNROLL
  for (int round = 0; round < 2; round++) {
    const int line = round * kRoundTokens + token;
    units[round] = opaque(shared_address(&shared.x[0].lines[0][0][line][(unit ^ line) * kUnitBytes]));
  }
  const u32 row_bytes = params.x_row_bytes;

  fill_stages(shared, cursor, work, [&](int stage, int step) {
    const int first_byte = step * kStepBytes + unit * kUnitBytes;
    const u8* column = params.x + first_byte;
    pin(column);
    UNROLL
    for (int first = 0; first < kTokens / kRoundTokens && first * kRoundTokens < work.tokens; first += kBatchRounds) {
      const u8* sources[kBatchRounds];
      UNROLL
      for (int i = 0; i < kBatchRounds; i++) {
        const u32 x_row = __shfl_sync(kAllLanes, x_rows[first / kLineUnits], (first + i) % kLineUnits, kLineUnits);
        sources[i] = column + u64(x_row) * row_bytes;
      }
      UNROLL
      for (int i = 0; i < kBatchRounds * kStepLines; i++) {
        const int round = first + i / kStepLines;
        const int line = i % kStepLines;
        const u32 offset = stage * sizeof(StageActivations) + (line * kTokens + round / 2 * kLineUnits) * kSwizzleBytes;
        const bool in_row = kRowBytes % kStepBytes == 0 || first_byte + line * kSwizzleBytes < kRowBytes;
        copy_async(units[round % 2] + offset, sources[i / kStepLines] + line * kSwizzleBytes, in_row);
      }
    }
    shared.gathered[stage].include_async_copies();
    __syncwarp();
    if (lane_index() == 0) {
      shared.gathered[stage].arrive();
    }
  });
}

// wgmma sees gathered lines only after a fence. A spare warp runs it, so that it stalls no consumer.
DEVICE void publish_activations(Shared& shared, Cursor& cursor, const Work& work) {
  ROLLED
  for (int step = work.first_step; step < work.end_step; step++, cursor.advance()) {
    shared.gathered[cursor.stage].wait(cursor.parity);
    show_copies_to_wgmma();
    __syncwarp();
    if (lane_index() == 0) {
      shared.filled[cursor.stage].arrive();
    }
  }
}

// What a gathering lane reads: lane t of a quad brings chunk t of each of its rows.
struct GatheredRows : LaneRows<Weight, Order, kRows / 8> {
  static constexpr int kPerPanel = kPanelRows / kSpacing;
  static constexpr int kCount = kPanels * kPerPanel;

  DEVICE GatheredRows(const Params& params, const Work& work)
      : LaneRows(params.weight, work.batch, work.first_row, params.output.rows) {}

  DEVICE bool has(int i, int chunk) const {
    return (kWholeBlocks || LaneRows::has(i)) && Weight::has_chunk_in_step(chunk);
  }

  DEVICE static uint4* codes_in(StagePanel* panels, int i) {
    const int row = i % kPerPanel * kSpacing;
    return &panels[i / kPerPanel].codes[row / kTileRows][lane_in_quad()][row % kTileRows + quad_index()];
  }

  DEVICE static void store_scales(StagePanel* panels, int i, u32 scales) {
    u8* row = panels[i / kPerPanel].scales[i % kPerPanel * kSpacing + quad_index()];
    if constexpr (Weight::Format::kChunkBlocks == 1) {
      row[lane_in_quad()] = scales;
    } else {
      reinterpret_cast<u16*>(row)[lane_in_quad()] = scales;
    }
  }
};

DEVICE void gather_codes(Shared& shared, Cursor& cursor, const Params& params, const Work& work) {
  constexpr bool kAsync = Weight::Codes::kAlignment == kChunkBytes && !Weight::kEndsInHalfChunk;
  const GatheredRows rows(params, work);
  fill_stages(shared, cursor, work, [&](int stage, int step) {
    const int chunk = step * kStepChunks + lane_in_quad();
    UNROLL
    for (int i = 0; i < GatheredRows::kCount; i++) {
      uint4* codes = GatheredRows::codes_in(shared.weights[stage], i);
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

// Two warps take turns, each with a run of steps in flight. A barrier's parity means nothing to a warp that is two
// laps ahead. So a run is shorter than the ring, and since teams drain their stages in any order, it either meets
// every team or always the same ones.
constexpr int kScalesInFlight =
    GatheredRows::kCount > 24 ? GatheredRows::kCount : 24;  // What a lane has registers for.
constexpr int kLongestRun = smaller(kScalesInFlight / GatheredRows::kCount, kStages - 1);
constexpr int kScaleRun = kLongestRun >= kTeams ? kLongestRun : kTeams / 2;

DEVICE void gather_scales(Shared& shared, Cursor& cursor, bool& own_turn, const Params& params, const Work& work) {
  const GatheredRows rows(params, work);
  ROLLED
  for (int first_step = work.first_step; first_step < work.end_step; first_step += kScaleRun, own_turn = !own_turn) {
    const int steps = min(kScaleRun, work.end_step - first_step);
    if (!own_turn) {
      cursor.advance(steps);
      continue;
    }
    u32 scales[kScaleRun][GatheredRows::kCount] = {};
    UNROLL
    for (int step = 0; step < kScaleRun; step++) {
      const int chunk = (first_step + min(step, steps - 1)) * kStepChunks + lane_in_quad();
      UNROLL
      for (int i = 0; i < GatheredRows::kCount; i++) {
        if (rows.has(i, chunk)) {
          scales[step][i] = rows[i].load_scales(chunk);
        }
      }
    }
    UNROLL
    for (int step = 0; step < kScaleRun; step++) {
      if (step < steps) {
        shared.drained[cursor.stage].wait(cursor.parity ^ 1);
        UNROLL
        for (int i = 0; i < GatheredRows::kCount; i++) {
          GatheredRows::store_scales(shared.weights[cursor.stage], i, scales[step][i]);
        }
        shared.filled[cursor.stage].arrive();
        cursor.advance();
      }
    }
  }
}
