// The wgmma GEMM, for many tokens on Hopper. It is pipelined and warp-specialised.
//
// Tiling: a CTA computes kTileM tokens by kTileN rows, and each consumer warpgroup takes kWgmmaRows of the rows. It
// swaps A and B, and so computes weight * x^T, because only wgmma's left operand may come from registers, and that is
// where the weights are decoded. They never exist widened in any memory.
//
// Data flow, with one K tile in each of the kStages stages:
//
//   producer warpgroup    global -> stage: kTileM tokens of x by TMA, and the codes and scales of kTileN rows
//   consumer warpgroups   stage -> registers -> decode -> wgmma against the stage's x -> epilogue
//
// The activations arrive in the order in which the codes decode: as they are for a prepared weight, and otherwise from
// convert/convert_x.cu. One warp cannot decode fast enough to keep its tensor core busy, so most CTAs have several
// consumers. They take different rows, or form kCtaSplitK slices that take turns along K (intra-CTA split-K). A cluster
// either splits K further, to fill the chip, or multicasts its activations, to spare L2.
#include "sm90/fp8_main_loop.cuh"
#include "sm90/producer.cuh"
#include "sm90/results.cuh"

using Loop = MainLoop<Operand>;

constexpr bool kClustered = kSplitK * kMulticast > 1;
constexpr bool kHasSpareRegisters = !kSame<Operand, E4m3> || kThreadAccumulators <= 64;

// Of the CTAs that share some rows of the weight, the one with the first tokens prefetches them.
template <typename Kind = Scheduler>
DEVICE bool has_first_tokens(const typename Kind::Args& routing, const Work& work) {
  if constexpr (Kind::kListed) {
    return Kind::first_token_in_group(routing, work) == 0;
  } else {
    return work.first_token == 0;
  }
}

// Asks L2 for the first K tiles of the warp's rows, while the previous kernel finishes.
DEVICE void prefetch_weights(const Consumer& consumer, const Params& params, const Work& work) {
  const int end_k_tile = min(work.end_k_tile, work.first_k_tile + int(params.prefetch_k_tiles));
  const int end_chunk = min(end_k_tile * kTileChunks, Weight::kChunks);
  UNROLL
  for (int half = 0; half < 2; half++) {
    const Weight weight = Weight::row(params.weight, work.batch, consumer.stored_row(params, work, half));
    ROLLED
    for (int chunk = consumer.k_tile(work, 0) * kTileChunks + lane_in_quad(); chunk < end_chunk;
         chunk += kCtaSplitK * kTileChunks) {
      weight.prefetch(chunk);
    }
  }
}

// The split-K reduction reuses the stages, so every slice of the cluster must be done with them.
DEVICE void await_all_consumers() {
  if constexpr (kSplitK > 1) {
    cluster_arrive();
    cluster_wait();
  } else {
    constexpr int kUnusedBarrier = 15;
    asm volatile("barrier.sync %0, %1;" ::"n"(kUnusedBarrier), "n"(kCtaSplitK * kSliceThreads) : "memory");
  }
}

// Computes the current work in the narrowest wgmmas that hold its tokens. Returns false if it was the CTA's last.
template <int kWidth = kTileM>
DEVICE bool compute_tile(Consumer& consumer, Loop& loop, Works& works, const Params& params) {
  const Work work = works.current;
  if constexpr (kWidth > kLeastWidth) {
    if (work.tokens <= kWidth - kMmaTokens) {
      return compute_tile<kWidth - kMmaTokens>(consumer, loop, works, params);
    }
  }
  PendingRowPair<Out, Weight, Order, Loop::Decode> rows;
  if constexpr (kHasSpareRegisters) {
    rows.load(params.output, params.weight, work.batch, consumer.row(work, 0));  // The main loop hides the latency.
  }
  float acc[kWidth / 2];
  clear(acc);
  loop.run(consumer, acc, params, work);
  if constexpr (!kHasSpareRegisters) {
    rows.load(params.output, params.weight, work.batch, consumer.row(work, 0));
  }
  if constexpr (kRanks > 1) {
    await_all_consumers();
    consumer.shared.reduction().exchange(acc, consumer.shared.received, consumer.rank(work),
                                         (threadIdx.x - kWarpgroupSize) % kSliceThreads);
  }
  // After the stores, these loads would queue behind them.
  const bool more = works.advance(params);
  if (more) {
    loop.prepare(consumer, params, works.current);
  }
  if constexpr (Scheduler::kListed) {
    store_results_of_group(acc, rows.resolve(params.output), params.routing, work, consumer);
  } else {
    store_results(acc, rows.resolve(params.output), work, consumer);
  }
  return more;
}

DEVICE void consume(Shared& shared, const Params& params, const Work& first) {
  Consumer consumer(shared, warp_index() - kWarpgroupSize / kWarpSize);
  if (!Scheduler::kAwaitsRouting && has_first_tokens(params.routing, first)) {
    prefetch_weights(consumer, params, first);
  }
  await_previous_kernel();
  Works works{first};
  Loop loop;
  loop.prepare(consumer, params, first);
  while (compute_tile(consumer, loop, works, params)) {
  }
}

DEVICE void init_barriers(Shared& shared) {
  if (threadIdx.x == kWarpgroupSize) {
    UNROLL
    for (int stage = 0; stage < kStages; stage++) {
      shared.filled[stage].init(kFillers);
      if constexpr (Scheduler::kIndexesX) {
        shared.x_copied[stage].init(1);
      }
      shared.drained[stage].init(kSliceThreads + (kMulticast - 1) * kSliceThreads / kWarpSize);
    }
    if constexpr (kRanks > 1) {
      Reduction::init(shared.received, blockIdx.x % kSplitK);
    }
    Barrier::publish_inits();
  }
  __syncthreads();
  if constexpr (kMulticast > 1) {
    cluster_arrive();
    cluster_wait();
  }
}

// Registers are handed out evenly at launch. The producer gives those that it can spare to the consumers.
constexpr int kProducerRegisters = Config::kProducerRegisters;
constexpr int kConsumerRegisters = Config::kConsumerRegisters;
constexpr bool kTradesRegisters = kConsumerRegisters > Config::kLaunchRegisters;

extern "C" __global__ void __launch_bounds__(kThreads, Config::kCtasPerSm)
    sm90_gemm(const Params params, const __grid_constant__ TensorMap x_map) {
  extern __shared__ __align__(1024) u8 storage[];
  // The shuffle makes the address opaque. Otherwise the compiler works it out again, slowly, in every turn.
  Shared* shared = static_cast<Shared*>(__cvta_shared_to_generic(__shfl_sync(kAllLanes, shared_address(storage), 0)));
  static_assert(sizeof(Shared) <= Config::kSharedBytes);
  const bool is_producer = warp_index() < kWarpgroupSize / kWarpSize;

  if (threadIdx.x == 0) {
    x_map.prefetch();
  }
  init_barriers(*shared);
  if constexpr (Scheduler::kAwaitsRouting) {
    await_previous_kernel();
  }
  const Work first = locate(params, first_work());
  if (Scheduler::kAwaitsRouting && first.tokens == 0) {
    return;
  }

  if (is_producer) {
    if constexpr (kTradesRegisters) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
    }
    produce(*shared, x_map, params, first);
    if constexpr (kClustered) {
      cluster_arrive();
      cluster_wait();
    }
  } else {
    if constexpr (kTradesRegisters) {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
    }
    consume(*shared, params, first);
    if constexpr (kMulticast > 1) {
      cluster_arrive();  // The producer stays until the other CTA has stopped signalling this one's barriers.
      cluster_wait();
    }
  }
}
