// The GEMM's producer warpgroup: fills the stages, one step of K each.
//
// A prepared weight is already the image of a stage, so the copy engine moves it: one warp asks for the activations,
// one for the codes and one for the scales. Any other layout is gathered into that image by whole warps, which take
// turns so that several steps' loads are in flight.
#pragma once
#include "gemm_tiling.cuh"

constexpr int kGatheringWarps = smaller(kWarpgroupSize / kWarpSize, kStages);
constexpr int kFillers = Weight::kTiled ? 3 : 1 + kWarpSize; // Arrivals that fill a stage.

// Calls fill(stage, step) as the ring frees up, for steps `first` and then every kEvery-th of all the block's.
// `begin(work)` returns that function for each piece of work.
template <int kEvery, typename Begin>
DEVICE void fill_stages(Shared &shared, const Params &params, const Work &first_work, int first, Begin begin) {
  Cursor cursor{first};
  int skip = first;
  await_previous_kernel();
  for_each_work(params, first_work, [&](const Work &work) {
    const auto fill = begin(work);
    int step = work.first_step + skip;
    ROLLED
    for (; step < work.end_step; step += kEvery) {
      shared.drained[cursor.stage].wait(cursor.parity ^ 1);
      fill(cursor.stage, step);
      cursor.advance(kEvery);
    }
    skip = step - work.end_step;
  });
}

DEVICE void copy_activations(Shared &shared, const TensorMap &map, const Work &work, int stage, int step) {
  if (elect_one()) {
    const int first_token = sharing_rank() * (kTokens / kSharing);
    shared.filled[stage].arrive_and_expect(sizeof(StageActivations));
    UNROLL
    for (int i = 0; i < kTerms * kStepLines; i++) {
      const int term = i / kStepLines;
      const int line = i % kStepLines;
      map.copy_box<kSharing>(shared.x[stage].lines[term][line][first_token], step * kStepSize + line * kLineSize,
                             work.first_token + first_token, work.batch * kTerms + term, shared.filled[stage]);
    }
  }
}

// The codes or the scales of a prepared weight.
struct PanelCopier {
  const u8 *sources[kPanels];
  int offset; // In a StagePanel.
  int bytes;

  DEVICE PanelCopier(const Params &params, const Work &work, bool of_codes)
      : offset(of_codes ? 0 : sizeof(StagePanel::codes)),
        bytes(of_codes ? sizeof(StagePanel::codes) : sizeof(StagePanel::scales)) {
    const int last_panel = (int(params.output.rows) - 1) / kPanelRows;
    const Weight matrix = Weight::row(params.weight, work.batch, 0);
    UNROLL
    for (int i = 0; i < kPanels; i++) {
      // Past the last row any panel will do, since its sums are never stored.
      const i64 panel = min(work.first_row / kPanelRows + i, last_panel);
      sources[i] = (of_codes ? matrix.codes : matrix.scales) + panel * Weight::kSteps * bytes;
    }
  }

  DEVICE void copy(Shared &shared, int stage, int step) const {
    if (elect_one()) {
      shared.filled[stage].arrive_and_expect(kPanels * bytes);
      UNROLL
      for (int i = 0; i < kPanels; i++) {
        u8 *destination = reinterpret_cast<u8 *>(&shared.weights[stage][i]) + offset;
        copy_bulk(destination, sources[i] + i64(step) * bytes, bytes, shared.filled[stage]);
      }
    }
  }
};

// Lane t of quad g brings chunk t of every eighth row from g on.
struct PanelGatherer {
  static constexpr int kSpacing = 8;
  static constexpr int kLaneRows = kPanelRows / kSpacing;
  static constexpr bool kAsync = Weight::Codes::kAlignment == kChunkBytes && !Weight::kEndsInHalfChunk;
  static constexpr bool kAllPresent = kWholeBlocks && Weight::kChunks % kStepChunks == 0;

  Weight panels[kPanels];
  int rows_left;

  DEVICE PanelGatherer(const Params &params, const Work &work)
      : rows_left(int(params.output.rows) - work.first_row - quad_index()) {
    UNROLL
    for (int i = 0; i < kPanels; i++) {
      panels[i] = Weight::row(params.weight, work.batch, work.first_row + i * kPanelRows + quad_index());
    }
  }

  DEVICE void gather(Shared &shared, int stage, int step) const {
    const int chunk = step * kStepChunks + lane_in_quad();
    const int present_rows = chunk < Weight::kChunks ? rows_left : 0;
    auto present = [&](int i) { return kAllPresent || i * kSpacing < present_rows; };
    auto source = [&](int i) { return panels[i / kLaneRows].below(i % kLaneRows * kSpacing); };

    u32 scales[kPanels * kLaneRows];
    UNROLL
    for (int i = 0; i < kPanels * kLaneRows; i++) {
      scales[i] = present(i) ? source(i).load_scales(chunk) : 0;
    }
    UNROLL
    for (int i = 0; i < kPanels * kLaneRows; i++) {
      const int row = i % kLaneRows * kSpacing;
      StagePanel &panel = shared.weights[stage][i / kLaneRows];
      uint4 *codes = &panel.codes[row / kTileRows][lane_in_quad()][row % kTileRows + quad_index()];
      if constexpr (kAsync) {
        copy_async(codes, source(i).codes_of(chunk), present(i));
      } else {
        store_words<kChunkWords>(codes, (present(i) ? source(i).load(chunk) : PackedChunk{}).words);
      }
    }
    if constexpr (kAsync) {
      shared.filled[stage].include_async_copies();
    }
    UNROLL
    for (int i = 0; i < kPanels * kLaneRows; i++) {
      u8 *row = shared.weights[stage][i / kLaneRows].scales[i % kLaneRows * kSpacing + quad_index()];
      if constexpr (Weight::Format::kChunkBlocks == 1) {
        row[lane_in_quad()] = scales[i];
      } else {
        reinterpret_cast<u16 *>(row)[lane_in_quad()] = scales[i];
      }
    }
    shared.filled[stage].arrive();
  }
};

DEVICE void produce(Shared &shared, const TensorMap &x_map, const Params &params, const Work &first) {
  const int warp = warp_index();
  if constexpr (!Weight::kTiled) {
    if (warp < kGatheringWarps) {
      fill_stages<kGatheringWarps>(shared, params, first, warp, [&](const Work &work) {
        return [&, gatherer = PanelGatherer(params, work)](int stage, int step) {
          copy_activations(shared, x_map, work, stage, step);
          gatherer.gather(shared, stage, step);
        };
      });
    }
  } else if (warp == 0) {
    fill_stages<1>(shared, params, first, 0, [&](const Work &work) {
      return [&](int stage, int step) { copy_activations(shared, x_map, work, stage, step); };
    });
  } else if (warp < kFillers) {
    fill_stages<1>(shared, params, first, 0, [&](const Work &work) {
      return [&, copier = PanelCopier(params, work, warp == 1)](int stage, int step) { copier.copy(shared, stage, step); };
    });
  }
}
