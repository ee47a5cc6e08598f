// The streaming GEMM on wgmma. stream/stream.cuh has the tiling and the data flow.
//
// Four strips share each instruction, which reads the tokens from the stage where TMA has put them.
#include "ptx/wgmma.cuh"
#include "stream/stream.cuh"

static_assert(kTileN % kWgmmaRows == 0 && kTileM % kMmaTokens == 0 && kProducers * kWarpSize == kWarpgroupSize);
static_assert(Config::kSchedule == ScheduleKind::Dense && kPasses == 1);

struct WgmmaLoop {
  static constexpr int kXFillers = 1;
  static constexpr int kLines = kTokenBytes / kSwizzleBytes;
  static constexpr int kLineBytes = kTileM * kSwizzleBytes;
  static constexpr int kBatchChunks = 2;
  static_assert(kLines * kLineBytes == Config::kStageXBytes);

  const TensorMap& x_map;

  // A copy brings no more tokens than x has. A stage's other lines reach no result that is stored.
  DEVICE void produce_x(Shared& shared, const Params& params, Work work) const {
    if (!elect_one()) {
      return;
    }
    x_map.prefetch();
    await_previous_kernel();
    fill_stages(shared, params, work, [&](int stage, int, int k_tile) {
      shared.filled[stage].arrive_and_expect(work.tokens * kTokenBytes);
      UNROLL
      for (int line = 0; line < kLines; line++) {
        const int column = (work.first_k_tile + k_tile) * kTileK + line * kTileK / kLines;
        x_map.copy_box<1>(shared.stages.x[stage] + line * kLineBytes, column, 0, 0, shared.filled[stage]);
      }
    });
  }

  // While one batch of instructions runs, the next is decoded into other registers.
  DEVICE static void multiply(Consumer& consumer, Accumulators& fragments_acc, int turns) {
    auto& acc = reinterpret_cast<float (&)[kTileM / 2]>(fragments_acc);
    const u64 first_lines = describe_lines(shared_address(consumer.shared.stages.x));
    int previous_stage = 0;
    clear(acc);
    __builtin_assume(turns > 0);
    ROLLED
    for (int turn = 0; turn < turns; turn++) {
      StripKTile weights;
      const int stage = consumer.acquire(weights);
      const u64 lines = first_lines + u32(stage) * u32(Config::kStageXBytes / 16);
      UNROLL
      for (int first_chunk = 0; first_chunk < kTileChunks; first_chunk += kBatchChunks) {
        wgmma_wait<1>();
        if (first_chunk == kBatchChunks) {
          consumer.release(previous_stage, turn > 0);
        }
        Fragments fragments[kBatchChunks];
        UNROLL
        for (int i = 0; i < kBatchChunks; i++) {
          weights.decode(fragments[i], first_chunk + i);
        }
        pin(fragments);
        wgmma_fence();
        UNROLL
        for (int i = 0; i < 2 * kBatchChunks; i++) {
          const int byte = (2 * first_chunk + i) * kWgmmaBytes;
          const u64 x = advance_lines(lines, byte / kSwizzleBytes * kLineBytes + byte % kSwizzleBytes);
          Config::wgmma(acc, fragments[i / 2][i % 2], x, true);
        }
        wgmma_commit();
      }
      previous_stage = stage;
    }
    wgmma_wait<0>();
    pin(acc);
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, Config::kCtasPerSm)
    stream_wgmma(const Params params, const __grid_constant__ TensorMap x_map) {
  stream(params, WgmmaLoop{x_map});
}
