// The sm90 GEMM's producer warpgroup, which fills each stage with one K tile.
//
// One warp asks TMA for the activations. A prepared weight is already laid out as a stage, so a second warp asks for
// its codes and a third for its scales. Any other layout is repacked on its way into the stage: the codes by one warp,
// asynchronously, and the scales, which must pass through registers, by two warps, several K tiles at a time.
// With kCopiesRows a plain weight is instead copied as it lies, by all three.
#pragma once
#include "sm90/producer_copies.cuh"
#include "sm90/producer_loads.cuh"

// This many arrivals fill a stage.
constexpr int kFillers = Weight::kRepacked ? 3 : 1 + (kCopiesRows ? kCodeCopyingWarps + 1 : 2) * kWarpSize;

// With multicast the two CTAs take turns to copy, and each copy reaches both.
DEVICE void copy_x(Shared& shared, Cursor& cursor, const TensorMap& map, const Params& params, const Work& work) {
  constexpr int kBoxes = kTerms * kTileLines;
  fill_stages(shared, cursor, work, [&](int stage, int k_tile) {
    if (elect_one()) {
      shared.filled[stage].arrive_and_expect(kBoxes * kSwizzleBytes * int(params.box_tokens));
      UNROLL
      for (int i = 0; i < kBoxes; i++) {
        const int term = i / kTileLines;
        const int line = i % kTileLines;
        if (u32(k_tile * kBoxes + i) % kMulticast == multicast_rank()) {
          map.copy_box<kMulticast>(shared.stages.x[stage].lines[term][line], k_tile * kTileK + line * kLineSize,
                                   work.first_token, work.x_batch * kTerms + term, shared.filled[stage]);
        }
      }
    }
  });
}

// A CTA must outlive the other one's last arrivals at its barriers, which the cluster's relaxed barrier does not order.
DEVICE void await_last_releases(Shared& shared, Cursor& cursor) {
  ROLLED
  for (int i = 0; i < kStages; i++, cursor.advance()) {
    shared.drained[cursor.stage].wait(cursor.parity ^ 1);
  }
}

// Copies the codes or the scales of a prepared weight.
DEVICE void copy_weights(Shared& shared, Cursor& cursor, const Params& params, const Work& work, bool of_codes) {
  constexpr int kWarpgroupPieces = kWgmmaRows / Order::kPieceRows;
  constexpr int kOffsetUnit = 16;
  const int offset = of_codes ? 0 : sizeof(StageWeights::codes);
  const u32 bytes = of_codes ? sizeof(StageWeights::codes) : sizeof(StageWeights::scales);
  const u32 piece_bytes = bytes / kWarpgroupPieces;
  const Weight matrix = Weight::row(params.weight, work.batch, 0);
  u32 sources[kWarpgroupsN * kWarpgroupPieces];  // These are offsets, since pointers would take twice the registers.
  UNROLL
  for (int i = 0; i < kWarpgroupsN * kWarpgroupPieces; i++) {
    // Past the last row any piece will do, since its accumulators are never stored.
    const int row = Order::stored(work.first_row + Order::row_of_image(i * Order::kPieceRows));
    const u32 piece = min(row, int(params.output.rows) - 1) / Order::kPieceRows;
    sources[i] = (piece / kWarpgroupPieces * Weight::kKTiles * kWarpgroupPieces + piece % kWarpgroupPieces) *
                 (piece_bytes / kOffsetUnit);
  }
  fill_stages(shared, cursor, work, [&](int stage, int k_tile) {
    if (elect_one()) {
      shared.filled[stage].arrive_and_expect(kWarpgroupsN * bytes);
      const u8* of_k_tile = (of_codes ? matrix.codes : matrix.scales) + u64(k_tile) * bytes;
      UNROLL
      for (int i = 0; i < kWarpgroupsN * kWarpgroupPieces; i++) {
        u8* destination = reinterpret_cast<u8*>(&shared.stages.weights[stage][i / kWarpgroupPieces]) + offset;
        copy_bulk(destination + i % kWarpgroupPieces * piece_bytes, of_k_tile + u64(sources[i]) * kOffsetUnit,
                  piece_bytes, shared.filled[stage]);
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
      if constexpr (Scheduler::kIndexesX) {
        copy_indexed_x(shared, cursor, params, work);
      } else {
        copy_x(shared, cursor, x_map, params, work);
      }
    });
    if constexpr (kMulticast > 1) {
      await_last_releases(shared, cursor);
    }
  } else if constexpr (Weight::kRepacked) {
    if (warp < kFillers) {
      for_each_work(params, first, [&](const Work& work) { copy_weights(shared, cursor, params, work, warp == 1); });
    } else if constexpr (Scheduler::kIndexesX) {
      for_each_work(params, first, [&](const Work& work) { publish_indexed_x(shared, cursor, work); });
    }
  } else if constexpr (kCopiesRows) {
    if (warp <= kCodeCopyingWarps) {
      for_each_work(params, first, [&](const Work& work) { copy_codes(shared, cursor, params, work, warp - 1); });
    } else {
      for_each_work(params, first, [&](const Work& work) { copy_scales(shared, cursor, params, work); });
    }
  } else if (warp == 1) {
    for_each_work(params, first, [&](const Work& work) { repack_codes(shared, cursor, params, work); });
  } else {
    bool own_turn = warp == 2;
    for_each_work(params, first, [&](const Work& work) { repack_scales(shared, cursor, own_turn, params, work); });
  }
}
