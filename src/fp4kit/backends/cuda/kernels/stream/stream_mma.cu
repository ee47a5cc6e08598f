// The streaming GEMM on mma.sync, for up to kMmaTokens tokens. stream/stream.cuh has the tiling and the data flow.
//
// Its warps are independent, so a tile can have any number of strips. The tokens arrive by cp.async, and so need not be
// consecutive rows of x.
#include "stream/stream.cuh"

static_assert(kTileM <= kMmaTokens);

struct MmaLoop {
  static constexpr int kVectorBytes = 16;
  static constexpr int kTokenVectors = kTokenBytes / kVectorBytes;
  static constexpr int kCopyTokens = smaller(kWarpSize / kTokenVectors, kTileM);  // One instruction copies these.
  static constexpr int kCopies = kTileM / kCopyTokens;
  static constexpr int kXFillers = kCopyTokens * kTokenVectors;
  static constexpr int kTokenStride = kTokenBytes + kVectorBytes;  // The padding keeps ldmatrix free of bank conflicts.
  static_assert(kTileM * kTokenStride == Config::kStageXBytes);

  // Absent tokens and the columns past K become zeros.
  DEVICE void produce_x(Shared& shared, const Params& params, Work work) const {
    if (!await_work(params, work) || lane_index() >= kXFillers) {
      return;
    }
    const int first_token = lane_index() / kTokenVectors;
    const int first_column = work.first_k_tile * kTileK + lane_index() % kTokenVectors * (kTileK / kTokenVectors);
    const u32 first_stage =
        shared_address(shared.stages.x) + first_token * kTokenStride + lane_index() % kTokenVectors * kVectorBytes;
    const Operand::Storage* rows[kCopies];
    UNROLL
    for (int i = 0; i < kCopies; i++) {
      const int token = min(first_token + i * kCopyTokens, work.tokens - 1);
      rows[i] = params.x.at<Operand::Storage>(work.x_batch, Scheduler::x_row(params.routing, work, token));
      rows[i] += first_column;
      pin(rows[i]);
    }
    fill_stages(shared, params, work, [&](int stage, int, int k_tile) {
      const bool has_column = Weight::kSize % kTileK == 0 || first_column + k_tile * kTileK < Weight::kSize;
      UNROLL
      for (int i = 0; i < kCopies; i++) {
        const bool has_token = kTileM == 1 || first_token + i * kCopyTokens < work.tokens;
        copy_async(first_stage + stage * Config::kStageXBytes + i * kCopyTokens * kTokenStride,
                   rows[i] + k_tile * kTileK, has_token && has_column);
      }
      shared.filled[stage].arrive_after_async_copies();
    });
    await_async_copies();
  }

  DEVICE static void multiply(Consumer& consumer, Accumulators& acc, int turns) {
    const u32 first_stage = opaque(shared_address(consumer.shared.stages.x) + lane_index() % kTileM * kTokenStride +
                                   lane_index() / kMmaTokens * kVectorBytes);
    clear(acc[0]);
    ROLLED
    for (int turn = 0; turn < turns; turn++) {
      StripKTile weights;
      const int stage = consumer.acquire(weights);
      u32 x[kTileChunks][4];
      UNROLL
      for (int chunk = 0; chunk < kTileChunks; chunk++) {
        load_matrices(x[chunk], first_stage + stage * Config::kStageXBytes + chunk * kTokenBytes / kTileChunks);
      }
      consumer.release(stage);
      UNROLL
      for (int chunk = 0; chunk < kTileChunks; chunk++) {
        Fragments fragments;
        weights.decode(fragments, chunk);
        mma<Operand>(acc[0], fragments[0], x[chunk][0], x[chunk][1]);
        mma<Operand>(acc[0], fragments[1], x[chunk][2], x[chunk][3]);
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, Config::kCtasPerSm) stream_mma(const Params params) {
  stream(params, MmaLoop{});
}
