// The GEMM's producer warpgroup: fills the stages, one step of K each.
//
// One warp asks the copy engine for the activations. A prepared weight is already the image of a stage, so a second
// asks for its codes and a third for its scales. Any other layout is gathered into that image: the codes by one warp,
// asynchronously, and the scales, which must pass through registers, by two warps, several steps at a time.
#pragma once
#include "gemm_gather.cuh"

constexpr int kFillers = Weight::kTiled ? 3 : 1 + 2 * kWarpSize;  // Arrivals that fill a stage.

// Blocks that share their tokens take turns, and each copy reaches both.
DEVICE void copy_activations(Shared& shared, Cursor& cursor, const TensorMap& map, const Params& params,
                             const Work& work) {
  constexpr int kBoxes = kTerms * kStepLines;
  fill_stages(shared, cursor, work, [&](int stage, int step) {
    if (elect_one()) {
      shared.filled[stage].arrive_and_expect(kBoxes * kSwizzleBytes * int(params.box_tokens));
      UNROLL
      for (int i = 0; i < kBoxes; i++) {
        const int term = i / kStepLines;
        const int line = i % kStepLines;
        if (u32(step * kBoxes + i) % kSharing == sharing_rank()) {
          map.copy_box<kSharing>(shared.x[stage].lines[term][line], step * kStepSize + line * kLineSize,
                                 work.first_token, work.x_batch * kTerms + term, shared.filled[stage]);
        }
      }
    }
  });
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

DEVICE void produce(Shared& shared, const TensorMap& x_map, const Params& params, const Work& first) {
  const int warp = warp_index();
  Cursor cursor;
  await_previous_kernel();
  if (warp == 0) {
    for_each_work(params, first, [&](const Work& work) {
      if constexpr (Blocks::kGathers) {
        gather_activations(shared, cursor, params, work);
      } else {
        copy_activations(shared, cursor, x_map, params, work);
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
