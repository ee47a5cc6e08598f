// Sorts the slots of a mixture of experts by expert, and cuts each expert's run into tiles of at most tile_m tokens.
//
// Tiling: one CTA does a counting sort, in which each warp takes a range of the slots.
//
// Data flow: ids -> counts for each warp and expert in shared memory -> a scan turns them into first positions -> each
// warp walks its range again to hand them out. The sort is stable, so a token meets the same neighbours in the same
// tile on every call.
#include "moe/routing.cuh"

constexpr int kWarps = Config::kWarps;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kInFlight = 4;  // A lane loads this many ids at once.

struct Params {
  RoutingArgs routing;
  i64 slots;
  i64 tile_m;
  i64 most_tiles;
};

// Calls visit(slot, expert) for the warp's range, 32 slots at a time.
template <typename Visit>
DEVICE void for_each_slot(const Params& params, Visit visit) {
  const int slots = params.slots;
  const int range = ceil_div(slots, kThreads) * kWarpSize;
  const int start = warp_index() * range;
  const int end = min(start + range, slots);
  ROLLED
  for (int first = start; first < end; first += kInFlight * kWarpSize) {
    // A branch around each load would make it wait for the one before, so lanes beyond the end load the last id.
    int experts[kInFlight];
    UNROLL
    for (int i = 0; i < kInFlight; i++) {
      experts[i] = params.routing.expert(min(first + i * kWarpSize + lane_index(), end - 1));
    }
    UNROLL
    for (int i = 0; i < kInFlight; i++) {
      if (first + i * kWarpSize < end) {
        const int slot = first + i * kWarpSize + lane_index();
        visit(slot, slot < end ? experts[i] : kNoExpert);
        __syncwarp();
      }
    }
  }
}

// This takes a vote for each bit of an id, where `__match_any_sync` takes a step for each different one.
DEVICE u32 lanes_with(int expert, int experts) {
  u32 peers = kAllLanes;
  ROLLED
  for (int bit = 1; bit <= experts; bit *= 2) {  // kNoExpert has all of these bits, and no valid id does.
    const u32 voters = __ballot_sync(kAllLanes, expert & bit);
    peers &= expert & bit ? voters : ~voters;
  }
  return peers;
}

DEVICE int earlier_lanes(u32 lanes) {
  return __popc(lanes & ((1u << lane_index()) - 1));
}

struct Counts {
  int positions;
  int tiles;

  DEVICE Counts operator+(const Counts& other) const {
    return {positions + other.positions, tiles + other.tiles};
  }
};

// Returns the sum over the threads before this one. `total` is where the sum starts, and advances by the whole CTA's.
DEVICE Counts scan(Counts own, Counts& total) {
  __shared__ Counts of_warps[kWarps];
  Counts up_to_own = own;
  UNROLL
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const Counts below = {__shfl_up_sync(kAllLanes, up_to_own.positions, distance),
                          __shfl_up_sync(kAllLanes, up_to_own.tiles, distance)};
    up_to_own = up_to_own + (lane_index() >= distance ? below : Counts{});
  }
  if (lane_index() == kWarpSize - 1) {
    of_warps[threadIdx.x / kWarpSize] = up_to_own;
  }
  __syncthreads();
  const Counts of_warp = lane_index() < kWarps ? of_warps[lane_index()] : Counts{};
  auto sum_of_first = [&](int warps) {
    const Counts part = lane_index() < warps ? of_warp : Counts{};
    return Counts{__reduce_add_sync(kAllLanes, part.positions), __reduce_add_sync(kAllLanes, part.tiles)};
  };
  const Counts before = total + sum_of_first(threadIdx.x / kWarpSize) + up_to_own + Counts{-own.positions, -own.tiles};
  total = total + sum_of_first(kWarps);
  __syncthreads();
  return before;
}

// Replaces each warp's count of an expert by its first position, and writes the tiles. A thread takes an expert.
DEVICE Counts place_experts(const Params& params, int* counts) {
  const int experts = params.routing.experts;
  const int tile_m = params.tile_m;
  Counts total{};
  ROLLED
  for (int expert = threadIdx.x; expert - int(threadIdx.x) < experts; expert += kThreads) {
    int of_warps[kWarps];
    int tokens = 0;
    if (expert < experts) {
      UNROLL
      for (int warp = 0; warp < kWarps; warp++) {
        of_warps[warp] = tokens;
        tokens += counts[warp * experts + expert];
      }
    }
    const int tiles = ceil_div(tokens, tile_m);
    const Counts first = scan({tokens, tiles}, total);
    if (expert < experts) {
      UNROLL
      for (int warp = 0; warp < kWarps; warp++) {
        counts[warp * experts + expert] = first.positions + of_warps[warp];
      }
    }
    // An expert's tiles share its tokens evenly, in whole fragments, since a nearly empty one still decodes the weight.
    ROLLED
    for (int tile = 0, done = 0; tile < tiles; tile++) {
      const int share = min(ceil_div(tokens - done, (tiles - tile) * kMmaTokens) * kMmaTokens, tokens - done);
      params.routing.tiles[first.tiles + tile] = {expert, first.positions + done, share};
      done += share;
    }
  }
  return total;
}

extern "C" __global__ void __launch_bounds__(kThreads) route(const Params params) {
  extern __shared__ int counts[];  // [warp, expert]
  const RoutingArgs& routing = params.routing;
  int* own_counts = counts + warp_index() * int(routing.experts);
  for (int expert = lane_index(); expert < int(routing.experts); expert += kWarpSize) {
    own_counts[expert] = 0;
  }
  __syncwarp();
  await_previous_kernel();

  for_each_slot(params, [&](int, int expert) {
    if (expert != kNoExpert) {
      atomicAdd(own_counts + expert, 1);
    }
  });
  __syncthreads();
  const Counts total = place_experts(params, counts);
  __syncthreads();

  for_each_slot(params, [&](int slot, int expert) {
    const u32 peers = lanes_with(expert, routing.experts);
    const int position = expert == kNoExpert ? kNoPosition : own_counts[expert] + earlier_lanes(peers);
    __syncwarp();
    if (slot < int(params.slots)) {
      routing.positions[slot] = position;
    }
    if (expert != kNoExpert) {
      routing.sources[position] = {slot / int(routing.top_k), expert};
      if (earlier_lanes(peers) == 0) {
        own_counts[expert] = position + __popc(peers);
      }
    }
  });
  for (int position = total.positions + threadIdx.x; position < int(params.slots); position += kThreads) {
    routing.sources[position] = {0, kNoExpert};
  }
  for (int tile = total.tiles + threadIdx.x; tile < int(params.most_tiles); tile += kThreads) {
    routing.tiles[tile] = {};
  }
}
