// A consumer warp of the streaming GEMMs: reading and decoding its strip, and finishing the tile.
#pragma once
#include "ptx/mma.cuh"
#include "stream/tiling.cuh"

using Accumulators = float[ceil_div(kTileM, kMmaTokens)][4];
using Fragments = u32[2][4];  // These are the weights of a chunk's two MMAs.

// This is a lane's part of one K tile of a strip. Its two rows are the two "halves" of its fragments.
struct StripKTile {
  u32 words[2][kTileChunks];
  u32 multipliers[2];  // Each lane of a quad has those of another chunk, so that no two convert the same scales.

  DEVICE void decode(Fragments& fragments, int chunk) const {
    UNROLL
    for (int half = 0; half < 2; half++) {
      const Multipliers of_chunk = Decode::unpack(__shfl_sync(kAllLanes, multipliers[half], chunk, kTileChunks));
      UNROLL
      for (int j = 0; j < 4; j++) {
        fragments[j / 2][j % 2 * 2 + half] = Decode::pair<Weight::Nibbles>(words[half][chunk], 0, j, of_chunk);
      }
    }
  }
};

struct Consumer {
  static constexpr int kHalfRows = kMmaRows / 2;

  Shared& shared;
  int slice;
  int strip;
  int stage;
  u32 parity = 0;    // It flips on each lap of the ring.
  u32 code_address;  // These two point into the first stage.
  u32 scale_address;
  Decode decoders[2];

  DEVICE Consumer(Shared& shared, u32 warp)
      : shared(shared), slice(warp / kStrips), strip(warp % kStrips), stage(slice) {
    const StageWeights& stored = shared.stages.weights[0];
    code_address = opaque(shared_address(&stored.codes[strip][lane_index() / kHalfRows][lane_index() % kHalfRows]));
    scale_address = opaque(shared_address(stored.scales[strip]) + lane_index() * Weight::Format::kChunkBlocks);
  }

  DEVICE void look_up_decoders(const Params& params, const Work& work) {
    UNROLL
    for (int half = 0; half < 2; half++) {
      const int row = Order::stored(work.first_row + tile_row(strip, half * kHalfRows + quad_index()));
      decoders[half] = {Weight::highest_scale(params.weight, max(work.batch, 0), params.output.rows, row)};
    }
  }

  DEVICE int turns(const Work& work) const {
    return u32(k_tiles_of(work) + kCtaSplitK - 1 - slice) / kCtaSplitK;
  }

  // Waits for the slice's next stage, reads the strip and returns the stage's number.
  DEVICE int acquire(StripKTile& k_tile) {
    const int acquired = stage;
    shared.filled[acquired].wait(parity);
    stage += kCtaSplitK;
    if (kReusesStages && stage >= kStages) {
      stage -= kStages;
      parity ^= 1;
    }
    const u32 offset = acquired * sizeof(StageWeights);
    UNROLL
    for (int half = 0; half < 2; half++) {
      const u32 scales = load_scales(scale_address + offset + half * kHalfRows * kTileScales);
      load_matrices(k_tile.words[half], code_address + offset + half * kHalfRows * kChunkBytes);
      k_tile.multipliers[half] = decoders[half].packed_multipliers(scales);
    }
    return acquired;
  }

  DEVICE void release(int acquired, bool held = true) {
    if constexpr (kReusesStages) {
      shared.drained[acquired].arrive(held);
    }
  }

  DEVICE void write_partial(Partials& partials, const Accumulators& acc) {
    if constexpr (kPartialsInStages) {
      constexpr int kUnusedBarrier = kFinishingBarrier + 1;
      asm volatile("barrier.sync %0, %1;" ::"n"(kUnusedBarrier), "n"(kConsumerThreads) : "memory");
    }
    UNROLL
    for (int i = 0; i < sizeof(Accumulators) / sizeof(float); i++) {
      const int token = i / 4 * kMmaTokens + 2 * lane_in_quad() + i % 2;
      const int row = tile_row(strip, quad_index()) + tile_row(0, i % 4 / 2 * kHalfRows);
      if (kTileM >= kMmaTokens || token < kTileM) {
        partials.acc[slice][token][row] = acc[i / 4][i % 4];
      }
    }
  }

 private:
  DEVICE static u32 load_scales(u32 address) {
    u32 bytes;
    if constexpr (Weight::Format::kChunkBlocks == 2) {
      asm volatile("ld.shared.u16 %0, [%1];" : "=r"(bytes) : "r"(address) : "memory");
    } else {
      asm volatile("ld.shared.u8 %0, [%1];" : "=r"(bytes) : "r"(address) : "memory");
    }
    return bytes;
  }
};

// Adds up the slices' accumulators and then the cluster's, and stores the results. Nothing hides the latency of this,
// so all that can be is worked out before the main loop.
struct Finisher {
  u32 thread = threadIdx.x - kProducers * kWarpSize;
  int first_token = thread / kRowUnits;
  int first_row = thread % kRowUnits * kUnitRows;
  Out::Storage* destination;

  DEVICE Finisher(const Params& params, const Work& work) {
    destination = params.output.out.at<Out::Storage>(work.x_batch, work.first_token + first_token,
                                                     Out::column(work.first_row + first_row));
    pin(destination);
  }

  DEVICE void finish(Shared& shared, const OutputArgs& output, const Work& work, u32 pass) const {
    if (thread >= kFinishingThreads || (kSplitK == 1 && first_token >= work.tokens)) {
      return;
    }
    float acc[kThreadTokens * kUnitRows];
    add_slices(acc, shared.partials(pass));
    const View out = shared.out;
    RowEpilogue rows[kUnitRows];
    UNROLL
    for (int i = 0; i < kUnitRows; i++) {
      rows[i] = shared.rows[pass % kFinishingBuffers][first_row + i];
      if constexpr (Scheduler::kSumsSlots) {
        acc[i] = work.batch == kNoExpert ? 0.0f : shared.slot_weight * rows[i].apply(acc[i]);
        rows[i] = {1.0f, 0.0f};
      }
    }
    if constexpr (kSplitK > 1) {
      shared.reduction.exchange(acc, &shared.received, work.rank, thread);
    }
    if (Config::kIsConverted && output.token_scale.data) {
      UNROLL
      for (int i = 0; i < kThreadTokens * kUnitRows; i++) {
        acc[i] *= token_factor(output, 0, first_token + i / kUnitRows * kTokenLanes);
      }
    }
    UNROLL
    for (int rank = 0; rank <= Reduction::owner(kThreadTokens - 1); rank++) {
      if (kSplitK == 1 || rank == work.rank) {
        store(acc, rows, output, out, work, rank);
      }
    }
  }

 private:
  DEVICE void add_slices(float* acc, const Partials& partials) const {
    UNROLL
    for (int i = 0; i < kThreadTokens * kCtaSplitK; i++) {
      const int slice = i / kThreadTokens;
      const int unit = i % kThreadTokens;
      const float4 part =
          reinterpret_cast<const float4&>(partials.acc[slice][first_token + unit * kTokenLanes][first_row]);
      const float terms[kUnitRows] = {part.x, part.y, part.z, part.w};
      UNROLL
      for (int row = 0; row < kUnitRows; row++) {
        acc[unit * kUnitRows + row] = slice == 0 ? terms[row] : acc[unit * kUnitRows + row] + terms[row];
      }
    }
  }

  DEVICE void store(const float* acc, const RowEpilogue* rows, const OutputArgs& output, const View& out,
                    const Work& work, int rank) const {
    UNROLL
    for (int i = 0; i < kThreadTokens * kUnitRows; i += 2) {
      const int token = i / kUnitRows * kTokenLanes;
      const int row = i % kUnitRows;
      if (Reduction::owner(i / kUnitRows) == rank) {
        const RowPair<Out> pair{output, work.first_row + first_row + row, false, rows[row], rows[row + 1]};
        pair.store(destination + out.offset(0, token, Out::column(row)), pair.results(make_float2(acc[i], acc[i + 1])),
                   pair.exists() && first_token + token < work.tokens);
      }
    }
  }
};
