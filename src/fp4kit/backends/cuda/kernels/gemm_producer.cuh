// The GEMM's producer warpgroup: fills the stages, one step of K each.
//
// One warp asks the copy engine for the activations. A prepared weight is already the image of a stage, so a second
// asks for its codes and a third for its scales. Any other layout is gathered into that image: the codes by one warp,
// asynchronously, and the scales, which must pass through registers, by two warps, several steps at a time.
#pragma once
#include "gemm_tiling.cuh"

constexpr int kFillers = Weight::kTiled ? 3 : 1 + 2 * kWarpSize;  // Arrivals that fill a stage.

// Calls fill(stage, step) for each of a work's steps as the ring frees up.
template <typename Fill>
DEVICE void fill_stages(Shared& shared, Cursor& cursor, const Work& work, Fill fill) {
  ROLLED
  for (int step = work.first_step; step < work.end_step; step++) {
    shared.drained[cursor.stage].wait(cursor.parity ^ 1);
    fill(cursor.stage, step);
    cursor.advance();
  }
}

DEVICE void copy_activations(Shared& shared, Cursor& cursor, const TensorMap& map, const Work& work) {
  const int first_token = sharing_rank() * (kTokens / kSharing);
  fill_stages(shared, cursor, work, [&](int stage, int step) {
    if (elect_one()) {
      shared.filled[stage].arrive_and_expect(sizeof(StageActivations));
      UNROLL
      for (int i = 0; i < kTerms * kStepLines; i++) {
        const int term = i / kStepLines;
        const int line = i % kStepLines;
        map.copy_box<kSharing>(shared.x[stage].lines[term][line][first_token], step * kStepSize + line * kLineSize,
                               work.first_token + first_token, work.x_batch * kTerms + term, shared.filled[stage]);
      }
    }
  });
}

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

// The codes or the scales of a prepared weight.
DEVICE void copy_panels(Shared& shared, Cursor& cursor, const Params& params, const Work& work, bool of_codes) {
  constexpr int kPanelPieces = kPanelRows / Order::kPieceRows;
  constexpr int kOffsetUnit = 16;
  const int offset = of_codes ? 0 : sizeof(StagePanel::codes);
  const u32 bytes = of_codes ? sizeof(StagePanel::codes) : sizeof(StagePanel::scales);
  const u32 piece_bytes = bytes / kPanelPieces;
  const Weight matrix = Weight::row(params.weight, work.batch, 0);
  u32 sources[kPanels * kPanelPieces];  // In units, because pointers would take twice the registers.
  UNROLL
  for (int i = 0; i < kPanels * kPanelPieces; i++) {
    // Past the last row any piece will do, since its sums are never stored.
    const int row = Order::stored(work.first_row + Order::row_of_image(i * Order::kPieceRows));
    const u32 piece = min(row, int(params.output.rows) - 1) / Order::kPieceRows;
    sources[i] =
        (piece / kPanelPieces * Weight::kSteps * kPanelPieces + piece % kPanelPieces) * (piece_bytes / kOffsetUnit);
  }
  fill_stages(shared, cursor, work, [&](int stage, int step) {
    if (elect_one()) {
      shared.filled[stage].arrive_and_expect(kPanels * bytes);
      const u8* of_step = (of_codes ? matrix.codes : matrix.scales) + u64(step) * bytes;
      UNROLL
      for (int i = 0; i < kPanels * kPanelPieces; i++) {
        u8* destination = reinterpret_cast<u8*>(&shared.weights[stage][i / kPanelPieces]) + offset;
        copy_bulk(destination + i % kPanelPieces * piece_bytes, of_step + u64(sources[i]) * kOffsetUnit, piece_bytes,
                  shared.filled[stage]);
      }
    }
  });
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

// The FP8 loop cannot start without these. The producer is stages ahead, so it brings them to L1 in time.
DEVICE void warm_factors(const Params& params, const Work& work) {
  const int token = lane_index() * work.tokens / kWarpSize;
  prefetch_to_l1(params.token_factors + work.x_batch * params.output.tokens + work.first_token + token);
  if constexpr (Weight::kTiled) {
    const int row = Order::stored(work.first_row + lane_index() * (kRows / kWarpSize) + lane_index() % 2);
    prefetch_to_l1(Weight::highest_scale_address(params.weight, work.batch, params.output.rows, row));
  }
}

DEVICE void produce(Shared& shared, const TensorMap& x_map, const Params& params, const Work& first) {
  const int warp = warp_index();
  Cursor cursor;
  await_previous_kernel();
  if (warp == 0) {
    for_each_work(params, first, [&](const Work& work) {
      if constexpr (kSame<Operand, E4m3>) {
        warm_factors(params, work);
      }
      if constexpr (Blocks::kGathers) {
        gather_activations(shared, cursor, params, work);
      } else {
        copy_activations(shared, cursor, x_map, work);
      }
    });
  } else if constexpr (Weight::kTiled) {
    if (warp < kFillers) {
      for_each_work(params, first, [&](const Work& work) { copy_panels(shared, cursor, params, work, warp == 1); });
    } else if constexpr (Blocks::kGathers) {
      for_each_work(params, first, [&](const Work& work) { publish_activations(shared, cursor, work); });
    }
  } else if (warp == 1) {
    for_each_work(params, first, [&](const Work& work) { gather_codes(shared, cursor, params, work); });
  } else {
    bool own_turn = warp == 2;
    for_each_work(params, first, [&](const Work& work) { gather_scales(shared, cursor, own_turn, params, work); });
  }
}
