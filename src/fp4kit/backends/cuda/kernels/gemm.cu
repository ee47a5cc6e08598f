// The product for many tokens on Hopper: a pipelined, warp-specialised wgmma kernel.
//
// It computes the transpose, weight * x^T, because only wgmma's left operand may come from registers, and that is
// where the weights are decoded. They never exist widened in any memory.
//
//   producer warpgroup    global -> ring of stages: kTokens lines of activations by TMA, kPanels panels of codes
//   consumer warpgroups   codes -> registers -> decode -> wgmma against the stage's activations -> epilogue
//
// The activations arrive in the order in which the codes decode: as they are for a prepared weight, and otherwise from
// stage.cu. A cluster either splits K, to fill the chip, or shares its activations, to spare L2.
#include "gemm_fp8.cuh"
#include "gemm_producer.cuh"

using Loop = MainLoop<Operand>;
using Rows = PendingRowPair<Out, Weight, Loop::Decode>;

constexpr bool kClustered = kSplit * kSharing > 1;
constexpr int kLaneTokens = kPanelSums / 2;

DEVICE void store_sums(Sums &sums, const Rows (&rows)[kOwnPanels], const Params &params, const Work &work) {
  if (params.output.token_scale.data) {
    UNROLL
    for (int index = 0; index < kLaneTokens; index++) {
      const float factor = token_factor(params.output, work.batch, work.first_token + Consumer::token(index));
      UNROLL
      for (int i = 0; i < 2 * kOwnPanels; i++) {
        sums[i / 2][Consumer::sum_index(index, i % 2)] *= factor;
      }
    }
  }
  UNROLL
  for (int panel = 0; panel < kOwnPanels; panel++) {
    const RowPair<Out> results = rows[panel].resolve(params.output);
    Out::Storage *destination =
        params.output.out.at<Out::Storage>(work.batch, work.first_token + Consumer::token(0), results.row);
    UNROLL
    for (int rank = 0; rank < kSplit; rank++) {
      if (rank == work.rank) {
        UNROLL
        for (int index = 0; index < kLaneTokens; index++) {
          if (Sum::owner((panel * kLaneTokens + index) / 2) == rank) {
            const i64 offset = (Consumer::token(index) - Consumer::token(0)) * params.output.out.row_stride;
            results.store(destination + offset, Consumer::row_pair(sums[panel], index),
                          Consumer::token(index) < work.tokens);
          }
        }
      }
    }
  }
}

// Before the previous kernel has finished, asks L2 for the first steps of the warp's rows.
DEVICE void prefetch_weights(const Consumer &consumer, const Params &params, const Work &work) {
  const int end_chunk = min(min(work.end_step, work.first_step + int(params.prefetch_steps)) * kStepChunks, Weight::kChunks);
  UNROLL
  for (int i = 0; i < 2 * kOwnPanels; i++) {
    const int row = min(work.first_row + consumer.row_in_block(i / 2, i % 2), int(params.output.rows) - 1);
    const Weight weight = Weight::row(params.weight, work.batch, row);
    ROLLED
    for (int chunk = work.first_step * kStepChunks + lane_in_quad(); chunk < end_chunk; chunk += kStepChunks) {
      weight.prefetch(chunk);
    }
  }
}

DEVICE void consume(Shared &shared, const Params &params, const Work &first) {
  const int warp = warp_index() - kWarpgroupSize / kWarpSize;
  Consumer consumer{shared, warp / kPanelTiles * kOwnPanels, warp % kPanelTiles};
  if (first.first_token == 0 && params.prefetch_steps > 0) {
    prefetch_weights(consumer, params, first);
  }
  await_previous_kernel();
  for_each_work(params, first, [&](const Work &work) {
    // The epilogue's operands are asked for first, so that the main loop hides their latency.
    Rows rows[kOwnPanels];
    UNROLL
    for (int panel = 0; panel < kOwnPanels; panel++) {
      rows[panel].load(params.output, params.weight, work.batch, work.first_row + consumer.even_row_in_block(panel));
    }
    Sums sums;
    clear(sums);
    pin(sums);
    Loop::run(consumer, sums, params, work);
    admit_next_kernel();
    if constexpr (kSplit > 1) {
      cluster_arrive(); // No block may be written to while it still reads its stages.
      cluster_wait();
      shared.sum().exchange(sums[0], shared.received, work.rank, threadIdx.x - kWarpgroupSize);
    }
    store_sums(sums, rows, params, work);
  });
}

DEVICE void init_barriers(Shared &shared, const Work &first) {
  if (threadIdx.x == kWarpgroupSize) {
    UNROLL
    for (int stage = 0; stage < kStages; stage++) {
      shared.filled[stage].init(kFillers);
      shared.drained[stage].init(kSharing * kConsumerThreads / kWarpSize);
    }
    if constexpr (kSplit > 1) {
      Sum::init(shared.received, first.rank);
    }
    Barrier::publish_inits();
  }
  __syncthreads();
  if constexpr (kSharing > 1) {
    cluster_arrive();
    cluster_wait();
  }
}

// Registers are handed out evenly at launch. The producer gives most of its own to the consumers.
constexpr int kLaunchRegisters = smaller(65536 / BLOCKS_PER_SM / kThreads / 8 * 8, 248);
constexpr int kProducerRegisters = PRODUCER_REGISTERS;
constexpr int kConsumerRegisters =
    smaller((kLaunchRegisters * (kConsumers + 1) - kProducerRegisters) / kConsumers / 8 * 8, 248);
constexpr bool kTradesRegisters = kConsumerRegisters > kLaunchRegisters;

extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS_PER_SM)
    gemm(const Params params, const __grid_constant__ TensorMap x_map) {
  extern __shared__ __align__(1024) u8 storage[];
  // The shuffle makes the address opaque. Otherwise the compiler works it out again, slowly, in every step.
  Shared *shared = static_cast<Shared *>(__cvta_shared_to_generic(__shfl_sync(kAllLanes, shared_address(storage), 0)));
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  const Work first = locate(params, first_work());
  const bool is_producer = warp_index() < kWarpgroupSize / kWarpSize;

  if (threadIdx.x == 0) {
    x_map.prefetch();
  }
  init_barriers(*shared, first);

  if (is_producer) {
    if constexpr (kTradesRegisters) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
    }
    produce(*shared, x_map, params, first);
    admit_next_kernel();
    if constexpr (kClustered) {
      cluster_arrive();
      cluster_wait();
    }
  } else {
    if constexpr (kTradesRegisters) {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
    }
    consume(*shared, params, first);
    if constexpr (kSharing > 1) {
      cluster_arrive(); // The producer stays until the other block has stopped signalling this one's barriers.
      cluster_wait();
    }
  }
}
