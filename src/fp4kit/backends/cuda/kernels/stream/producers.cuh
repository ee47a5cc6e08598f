// The streaming GEMMs' producer warps, other than that of x. None of them ever waits for a load of its own, so the
// consumers can start on the first stage the moment that it lands.
#pragma once
#include "ptx/tma.cuh"
#include "stream/tiling.cuh"

// Waits for the previous kernel and completes the work. Returns false if the routing has left nothing for this CTA.
DEVICE bool await_work(const Params& params, Work& work) {
  await_previous_kernel();
  Scheduler::look_up(params.routing, work);
  return !Scheduler::kAwaitsRouting || work.tokens > 0;
}

// The experts' second GEMM starts only when the first has waited for every kernel before it. So the routing and the
// weight are ready from the start, and the stages can fill while the first GEMM is still writing x.
DEVICE bool await_weight(const Params& params, Work& work) {
  if constexpr (Config::kSchedule == ScheduleKind::Sorted) {
    Scheduler::look_up(params.routing, work, When::BeforeWait);
    return work.tokens > 0;
  } else {
    return Scheduler::kSumsSlots || await_work(params, work);
  }
}

// Calls fill(stage, pass, k_tile) for each step as soon as its stage is free. K tiles count from the work's first.
//
// A narrow tile needs a stage every 0.1 microseconds. A rolled loop takes longer than that to work out the addresses.
template <typename Fill>
DEVICE void fill_stages(Shared& shared, const Params& params, const Work& work, Fill fill) {
  const u32 steps = passes_of(params, work) * k_tiles_of(work);
  const auto fill_lap = [&](u32 first_step, bool waits, u32 parity) {
    UNROLL
    for (int stage = 0; stage < smaller(kStages, kMostSteps); stage++) {
      const u32 step = first_step + stage;
      if (step >= steps) {
        return;
      }
      if (waits) {
        shared.drained[stage].wait(parity);
      }
      fill(stage, kPasses == 1 ? 0 : step / Weight::kKTiles, kPasses == 1 ? step : step % Weight::kKTiles);
    }
  };
  fill_lap(0, false, 0);
  ROLLED
  for (u32 lap = 1; kReusesStages && lap * kStages < steps; lap++) {
    fill_lap(lap * kStages, true, (lap - 1) % 2);
  }
}

// A prepared weight stores each K tile of a band of kBandStrips strips in one place. A piece is the part of a band that
// belongs to the CTA's tile, and takes one copy. Offsets and sizes count strips of one K tile.
struct Pieces {
  static constexpr int kBandStrips = kWgmmaRows / kMmaRows;
  static constexpr int kGateStrips = Config::kGateRows / kMmaRows;
  static constexpr int kMultiples = kRunStrips | kGateStrips | kBandStrips;
  static constexpr int kAlignment = kMultiples & -kMultiples;  // Every run starts on a multiple of this.
  static constexpr int kRunPieces = ceil_div(kRunStrips + kBandStrips - kAlignment, kBandStrips);
  static constexpr int kCount = kRuns * kRunPieces;

  u32 source[kCount];
  u32 destination[kCount];
  u32 size[kCount];  // A run need not have all its pieces.
  u32 total;         // Past the last row a stage holds stale data, which reaches no result that is stored.

  DEVICE Pieces(const Params& params, const Work& work) {
    const u32 run_start = u32(work.first_row) / (kRuns * kMmaRows);
    const u32 strips = kRuns > 1 ? kGateStrips : (u32(params.output.rows) + kMmaRows - 1) / kMmaRows;
    const u32 run_size = min(strips - run_start, kRunStrips);
    total = kRuns * run_size;
    UNROLL
    for (int i = 0; i < kCount; i++) {
      const u32 first = run_start + i / kRunPieces * kGateStrips;
      const u32 band = first / kBandStrips + i % kRunPieces;
      const u32 start = i % kRunPieces == 0 ? first : band * kBandStrips;
      source[i] = (band * Weight::kKTiles + work.first_k_tile) * kBandStrips + start % kBandStrips;
      destination[i] = i / kRunPieces * kRunStrips + start - first;
      size[i] = max(int(min(first + run_size, (band + 1) * kBandStrips) - start), 0);
    }
  }

  // Calls visit(address, offset in a stage, bytes) for each piece of a K tile of a matrix's codes or scales.
  template <typename Visit>
  DEVICE void for_each(const u8* matrix, u32 strip_bytes, u32 k_tile, Visit visit) const {
    UNROLL
    for (int i = 0; i < kCount; i++) {
      if (i % kRunPieces == 0 || size[i] > 0) {
        visit(matrix + u64(source[i]) * strip_bytes + u64(k_tile) * (kBandStrips * strip_bytes),
              destination[i] * strip_bytes, size[i] * strip_bytes);
      }
    }
  }
};

constexpr u32 kStripCodeBytes = sizeof(StageWeights::codes) / kStrips;
constexpr u32 kStripScaleBytes = sizeof(StageWeights::scales) / kStrips;

template <bool kOfCodes>
DEVICE void produce_weights(Shared& shared, const Params& params, Work work) {
  constexpr u32 kStripBytes = kOfCodes ? kStripCodeBytes : kStripScaleBytes;
  if (!await_weight(params, work) || !elect_one()) {
    return;
  }
  if constexpr (kOfCodes) {
    shared.started.arrive();
  }
  const Weight weight = Weight::row(params.weight, work.batch, 0);
  fill_stages(shared, params, work, [&](int stage, int pass, int k_tile) {
    const Pieces pieces(params, in_pass(work, pass));
    StageWeights& stored = shared.stages.weights[stage];
    u8* destination = kOfCodes ? reinterpret_cast<u8*>(stored.codes) : stored.scales[0][0];
    shared.filled[stage].arrive_and_expect(pieces.total * kStripBytes);
    pieces.for_each(kOfCodes ? weight.codes : weight.scales, kStripBytes, k_tile,
                    [&](const u8* source, u32 offset, u32 bytes) {
                      stream_bulk(destination + offset, source, bytes, shared.filled[stage]);
                    });
  });
}

// Asks L2 for a range of the first tile's K tiles, until `is_needless` says to stop.
template <typename Stop>
DEVICE void prefetch_weights(const Params& params, const Work& work, int first, int end, Stop is_needless) {
  if (!Scheduler::kAwaitsRouting && elect_one()) {
    const Pieces pieces(params, work);
    const Weight weight = Weight::row(params.weight, work.batch, 0);
    const auto prefetch = [](const u8* source, u32, u32 bytes) {
      prefetch_stream(source, bytes);
    };
    ROLLED
    for (int k_tile = first; k_tile < min(end, k_tiles_of(work)) && !is_needless(); k_tile++) {
      pieces.for_each(weight.codes, kStripCodeBytes, k_tile, prefetch);
      pieces.for_each(weight.scales, kStripScaleBytes, k_tile, prefetch);
    }
  }
}

// Leaves the factor and the bias of each of a tile's rows in shared memory.
DEVICE void load_rows(RowEpilogue (&rows)[kTileN], const Params& params, const Work& work) {
  constexpr int kLaneRows = ceil_div(kTileN, kWarpSize);
  const int batch = max(work.batch, 0);  // The results of a slot without an expert are not used.
  PendingEpilogue epilogues[kLaneRows];
  Decode decoders[kLaneRows];
  UNROLL
  for (int i = 0; i < kLaneRows; i++) {
    const int row = Order::stored(work.first_row + i * kWarpSize + lane_index());
    epilogues[i].load(params.output, batch, row);
    decoders[i] = {Weight::highest_scale(params.weight, batch, params.output.rows, row)};
  }
  UNROLL
  for (int i = 0; i < kLaneRows; i++) {
    if (const int row = i * kWarpSize + lane_index(); kTileN % kWarpSize == 0 || row < kTileN) {
      rows[row] = epilogues[i].resolve(params.output, decoders[i].row_factor());
    }
  }
}

DEVICE void produce_rows(Shared& shared, const Params& params, Work work) {
  // Once the copies have begun, a prefetch would only stand in their way.
  prefetch_weights(params, work, params.eager_k_tiles, params.prefetch_k_tiles,
                   [&] { return shared.started.has_completed(0); });
  if (!await_work(params, work)) {
    return;
  }
  if (lane_index() == 0) {
    shared.out = params.output.out;
    if constexpr (Scheduler::kSumsSlots) {
      shared.slot_weight = params.routing.weight(Scheduler::x_row(params.routing, work, 0));
    }
  }
  ROLLED
  for (int pass = 0; pass < passes_of(params, work); pass++) {
    load_rows(shared.rows[pass % kFinishingBuffers], params, in_pass(work, pass));
    __syncwarp();
    if constexpr (kPasses > 1) {
      sync_before_finishing();  // The consumers have then left the other buffer.
    } else {
      arrive_before_finishing();  // A cluster's consumers do not come until this warp has left.
    }
  }
}
