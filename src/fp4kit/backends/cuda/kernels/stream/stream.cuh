// The streaming GEMMs, for a prepared weight and few tokens on Hopper. They are built to keep memory busy from the
// first microsecond of a call to its last, and differ only in how they load x and multiply.
//
//   strip    kMmaRows consecutive stored rows of the weight
//
// Tiling: a CTA computes kTileM tokens by any number of strips, so that one wave of CTAs can share a weight evenly. A
// slice is one consumer warp for each strip. The kCtaSplitK slices take turns along K, and a cluster of kSplitK CTAs
// splits K further. Where K is short, a CTA instead takes several tiles in as many passes.
//
// Data flow, with one K tile in each of the kStages stages:
//
//   three producer warps   global -> stage: the codes and the scales by bulk copies, and x
//   one producer warp      prefetches the weight while the previous kernel runs, and loads the rows' scales and bias
//   consumer warps         stage -> registers -> decode -> tensor cores -> shared memory across slices -> epilogue
#pragma once
#include "stream/consumer.cuh"
#include "stream/producers.cuh"

// A dense call has one matrix and one tile of tokens, so nothing is divided before the first copy.
DEVICE Work locate(const Params& params) {
  if constexpr (Config::kSchedule == ScheduleKind::Dense) {
    Work work{};
    work.first_row = blockIdx.x / kSplitK * kPasses * kTileN;
    work.tokens = params.output.tokens;
    work.rank = blockIdx.x % kSplitK;
    work.first_k_tile = work.rank * Weight::kKTiles / kSplitK;
    work.end_k_tile = (work.rank + 1) * Weight::kKTiles / kSplitK;
    return work;
  } else {
    return Scheduler::locate(params.output, params.routing, blockIdx.x);
  }
}

// One warp would initialise the barriers one after another, so all but the row producer take a share.
DEVICE void init_barriers(Shared& shared, int warp, int fillers) {
  constexpr int kWarps = kThreads / kWarpSize - 1;
  if (elect_one()) {
    UNROLL
    for (int first = 0; first < kStages; first += kWarps) {
      if (first + kWarps <= kStages || first + warp < kStages) {
        shared.filled[first + warp].init(fillers);
        if constexpr (kReusesStages) {
          shared.drained[first + warp].init(kSliceThreads);
        }
      }
    }
    if (warp == kWarps - 1) {
      shared.started.init(1);
      if constexpr (kSplitK > 1) {
        Reduction::init(&shared.received, blockIdx.x % kSplitK);
      }
    }
  }
}

template <typename Loop>
DEVICE void consume(Shared& shared, const Params& params, Work work, int warp) {
  Consumer consumer(shared, warp);
  if (!await_work(params, work)) {
    return;
  }
  if constexpr (kSplitK > 1) {
    cluster_arrive();  // The producers count as arrived once they have left.
  }
  ROLLED
  for (int pass = 0; pass < passes_of(params, work); pass++) {
    const Work tile = in_pass(work, pass);
    consumer.look_up_decoders(params, tile);
    const Finisher finisher(params, tile);
    Accumulators acc;
    Loop::multiply(consumer, acc, consumer.turns(tile));
    consumer.write_partial(shared.partials(pass), acc);
    if constexpr (kSplitK > 1) {
      cluster_wait();
    }
    sync_before_finishing();
    finisher.finish(shared, params.output, tile, pass);
  }
}

// `loop` has `produce_x`, the number kXFillers of its arrivals at a stage, and `multiply`.
template <typename Loop>
DEVICE void stream(const Params& params, const Loop& loop) {
  extern __shared__ __align__(1024) u8 storage[];
  // The shuffle makes the address opaque. Otherwise the compiler works it out again, slowly, in every turn.
  Shared& shared = *static_cast<Shared*>(__cvta_shared_to_generic(warp_uniform(shared_address(storage))));
  static_assert(sizeof(Shared) <= Config::kSharedBytes);
  const int warp = warp_index();
  const Work work = locate(params);
  if (warp == kRowProducer) {
    prefetch_weights(params, work, 0, params.eager_k_tiles, [] { return false; });  // Memory works during the set-up.
  } else {
    init_barriers(shared, warp - (warp > kRowProducer), 2 + Loop::kXFillers);
  }
  __syncthreads();
  if (warp == kCodeProducer) {
    produce_weights<true>(shared, params, work);
  } else if (warp == kScaleProducer) {
    produce_weights<false>(shared, params, work);
  } else if (warp == kXProducer) {
    loop.produce_x(shared, params, work);
  } else if (warp == kRowProducer) {
    produce_rows(shared, params, work);
  } else {
    consume<Loop>(shared, params, work, warp - kProducers);
  }
}
