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
                               work.first_token + first_token, work.batch * kTerms + term, shared.filled[stage]);
      }
    }
  });
}

// The codes or the scales of a prepared weight.
DEVICE void copy_panels(Shared& shared, Cursor& cursor, const Params& params, const Work& work, bool of_codes) {
  const int offset = of_codes ? 0 : sizeof(StagePanel::codes);
  const int bytes = of_codes ? sizeof(StagePanel::codes) : sizeof(StagePanel::scales);
  const int last_panel = (int(params.output.rows) - 1) / kPanelRows;
  const Weight matrix = Weight::row(params.weight, work.batch, 0);
  const u8* sources[kPanels];
  UNROLL
  for (int i = 0; i < kPanels; i++) {
    // Past the last row any panel will do, since its sums are never stored.
    const i64 panel = min(work.first_row / kPanelRows + i, last_panel);
    sources[i] = (of_codes ? matrix.codes : matrix.scales) + panel * Weight::kSteps * bytes;
  }
  fill_stages(shared, cursor, work, [&](int stage, int step) {
    if (elect_one()) {
      shared.filled[stage].arrive_and_expect(kPanels * bytes);
      UNROLL
      for (int i = 0; i < kPanels; i++) {
        u8* destination = reinterpret_cast<u8*>(&shared.weights[stage][i]) + offset;
        copy_bulk(destination, sources[i] + i64(step) * bytes, bytes, shared.filled[stage]);
      }
    }
  });
}

// What a gathering lane reads: lane t of quad g brings chunk t of every eighth row from g on.
struct LaneRows {
  static constexpr int kSpacing = 8;
  static constexpr int kPerPanel = kPanelRows / kSpacing;
  static constexpr int kCount = kPanels * kPerPanel;

  Weight panels[kPanels];
  int rows_left;

  DEVICE LaneRows(const Params& params, const Work& work)
      : rows_left(int(params.output.rows) - work.first_row - quad_index()) {
    UNROLL
    for (int i = 0; i < kPanels; i++) {
      panels[i] = Weight::row(params.weight, work.batch, work.first_row + i * kPanelRows + quad_index());
    }
  }

  DEVICE Weight row(int i) const {
    return panels[i / kPerPanel].below(i % kPerPanel * kSpacing);
  }

  DEVICE bool has(int i, int chunk) const {
    return (kWholeBlocks || i * kSpacing < rows_left) && Weight::has_chunk_in_step(chunk);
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
  const LaneRows rows(params, work);
  fill_stages(shared, cursor, work, [&](int stage, int step) {
    const int chunk = step * kStepChunks + lane_in_quad();
    UNROLL
    for (int i = 0; i < LaneRows::kCount; i++) {
      uint4* codes = LaneRows::codes_in(shared.weights[stage], i);
      if constexpr (kAsync) {
        copy_async(codes, rows.row(i).codes_of(chunk), rows.has(i, chunk));
      } else {
        u32 words[kChunkWords] = {};
        if (rows.has(i, chunk)) {
          rows.row(i).load_codes(words, chunk);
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
constexpr int kScalesInFlight = LaneRows::kCount > 24 ? LaneRows::kCount : 24;  // What a lane has registers for.
constexpr int kLongestRun = smaller(kScalesInFlight / LaneRows::kCount, kStages - 1);
constexpr int kScaleRun = kLongestRun >= kTeams ? kLongestRun : kTeams / 2;

DEVICE void gather_scales(Shared& shared, Cursor& cursor, bool& own_turn, const Params& params, const Work& work) {
  const LaneRows rows(params, work);
  ROLLED
  for (int first_step = work.first_step; first_step < work.end_step; first_step += kScaleRun, own_turn = !own_turn) {
    const int steps = min(kScaleRun, work.end_step - first_step);
    if (!own_turn) {
      cursor.advance(steps);
      continue;
    }
    u32 scales[kScaleRun][LaneRows::kCount] = {};
    UNROLL
    for (int step = 0; step < kScaleRun; step++) {
      const int chunk = (first_step + min(step, steps - 1)) * kStepChunks + lane_in_quad();
      UNROLL
      for (int i = 0; i < LaneRows::kCount; i++) {
        if (rows.has(i, chunk)) {
          scales[step][i] = rows.row(i).load_scales(chunk);
        }
      }
    }
    UNROLL
    for (int step = 0; step < kScaleRun; step++) {
      if (step < steps) {
        shared.drained[cursor.stage].wait(cursor.parity ^ 1);
        UNROLL
        for (int i = 0; i < LaneRows::kCount; i++) {
          LaneRows::store_scales(shared.weights[cursor.stage], i, scales[step][i]);
        }
        shared.filled[cursor.stage].arrive();
        cursor.advance();
      }
    }
  }
}

DEVICE void produce(Shared& shared, const TensorMap& x_map, const Params& params, const Work& first) {
  const int warp = warp_index();
  Cursor cursor;
  await_previous_kernel();
  if (warp == 0) {
    for_each_work(params, first, [&](const Work& work) { copy_activations(shared, cursor, x_map, work); });
  } else if constexpr (Weight::kTiled) {
    if (warp < kFillers) {
      for_each_work(params, first, [&](const Work& work) { copy_panels(shared, cursor, params, work, warp == 1); });
    }
  } else if (warp == 1) {
    for_each_work(params, first, [&](const Work& work) { gather_codes(shared, cursor, params, work); });
  } else {
    bool own_turn = warp == 2;
    for_each_work(params, first, [&](const Work& work) { gather_scales(shared, cursor, own_turn, params, work); });
  }
}
