// Quantizes bf16 activations to MXFP4 and multiplies them by an unprepared MXFP4 weight, in one launch.
//
// Tiling: a CTA computes kTileM tokens by kTileN rows, over a part of K that is short enough for its x to stay in
// shared memory. A cluster of kSplitK CTAs covers K, so each quantizes only its own part. kCtaSplitK slices of
// consumers take turns along that part. The grid is one wave, and every loop is unrolled.
//
// Data flow: x -> cp.async -> shared memory -> quantizers -> E5M2 in the same place -> wgmma. Codes -> cp.async ->
// shared memory -> consumers -> E5M2 in registers -> wgmma. Then the reduction of split-K, and the epilogue. A warp
// that has met a block outside the window of fp4/e5m2.cuh computes its part again in bf16.
#include "quantize_gemm/consumer.cuh"
#include "quantize_gemm/quantizer.cuh"

// A tile has too few groups for epilogue/split_k.cuh to spread them over its parts. So here one part owns all that a
// warp's rows accumulate. It adds the other parts' accumulators to its own, in the order of the parts.
struct WarpReduction {
  static constexpr int kRemoteBytes = (kParts - kCtaSplitK) * kGroups * kWarpSize * sizeof(float4);
  const u32 part;
  const u32 owner;
  const u32 inbox;

  DEVICE WarpReduction(const Tile& tile, u32 row_warp, u32 slice)
      : part(tile.rank * kCtaSplitK + slice),
        owner((kSplitK > 1 ? row_warp / kOwnedWarps : 0) * kCtaSplitK + row_warp % kCtaSplitK),
        inbox(row_warp % kOwnedWarps) {}

  DEVICE static void init(Barrier& received) {
    received.init((kSplitK > 1) + (kCtaSplitK - 1) * kWarpSize);
    if constexpr (kSplitK > 1) {
      received.arrive_and_expect(kRemoteBytes);
      Barrier::publish_inits();
    }
  }

  DEVICE bool is_owner() const {
    return kParts == 1 || part == owner;
  }

  DEVICE void give(Shared& shared, const Accumulators& acc) const {
    const u32 cta = owner / kCtaSplitK;
    float4* slots = &shared.inboxes[inbox][(part - (part > owner)) * kGroups][lane_index()];
    if (kCtaSplitK > 1 && (kSplitK == 1 || cta == part / kCtaSplitK)) {
      UNROLL
      for (int group = 0; group < kGroups; group++) {
        store_words<4>(slots + group * kWarpSize, reinterpret_cast<const u32*>(acc + 4 * group));
      }
      shared.received[inbox].arrive();
    } else {
      const u32 remote = in_cta(shared_address(slots), cta);
      const u32 received = in_cta(shared.received[inbox].address(), cta);
      UNROLL
      for (int group = 0; group < kGroups; group++) {
        send_floats<4>(remote + group * kWarpSize * sizeof(float4), acc + 4 * group, received);
      }
    }
  }

  DEVICE void take(Shared& shared, Accumulators& acc) const {
    shared.received[inbox].wait(0);
    UNROLL
    for (int i = 0; i < (kParts - 1) * kGroups; i++) {
      const float4 more = shared.inboxes[inbox][i][lane_index()];
      float* own = acc + i % kGroups * 4;
      own[0] += more.x, own[1] += more.y, own[2] += more.z, own[3] += more.w;
    }
  }
};

// Each warp initialises a few barriers, while its first copies are on their way.
DEVICE void init_barriers(Shared& shared, u32 quantizer) {
  if (elect_one()) {
    UNROLL
    for (int i = 0; i < kCtaKTiles; i += kQuantizers) {
      if (i + kQuantizers <= kCtaKTiles || i + quantizer < kCtaKTiles) {
        shared.quantized[i + quantizer].init(kGroups * kWarpSize);
      }
    }
    UNROLL
    for (int i = 0; i < kOwnedWarps && kParts > 1; i += kQuantizers) {
      if (i + quantizer < kOwnedWarps) {
        WarpReduction::init(shared.received[i + quantizer]);
      }
    }
  }
}

DEVICE void quantize(Shared& shared, const Params& params, const Tile& tile, u32 warp) {
  const Quantizer quantizer(shared, params, tile, warp);
  await_previous_kernel();
  quantizer.copy(0);
  init_barriers(shared, warp);
  await_barrier_inits();
  UNROLL
  for (int piece = 1; piece < kPiecesInFlight; piece++) {
    quantizer.copy(piece);
  }
  quantizer.run();
  if constexpr (kSplitK > 1) {
    cluster_wait();
  }
}

// `row` is the first of the lane's two.
DEVICE void store_results(const OutputArgs& output, const Tile& tile, u32 row, const Accumulators& acc) {
  const u32 first_token = tile.first_token + 2 * lane_in_quad();
  const int tokens_left = int(output.tokens) - first_token;
  const u32 row_bytes = output.out.row_stride * sizeof(Out::Storage);
  u8* first = static_cast<u8*>(output.out.data) + u64(first_token) * row_bytes + row * sizeof(Out::Storage);
  UNROLL
  for (int i = 0; i < 2 * kGroups; i++) {
    const int token = i / 2 * kMmaTokens + i % 2;
    const float* own = acc + i / 2 * 4 + i % 2;
    auto* destination = reinterpret_cast<Out::Storage*>(first + u64(token) * row_bytes);
    Out::store_pair(output, destination, row, {{own[0], own[2]}, false}, token < tokens_left);
  }
}

DEVICE void consume(Shared& shared, const Params& params, const Tile& tile, u32 warp) {
  const OutputArgs& output = params.output;
  const u32 row_warp = kCtaSplitK > 1 ? warp % kRowWarps : warp;
  const u32 slice = kCtaSplitK > 1 ? warp / kRowWarps : 0;
  const u32 first_row = tile.first_row + row_warp * kMmaRows;
  Consumer consumer(shared, params, tile, warp, first_row, slice);
  if (tile.first_token == 0) {
    consumer.prefetch();
  }
  await_previous_kernel();
  consumer.copy(0);
  consumer.load_scales();
  await_barrier_inits();
  UNROLL
  for (int turn = 1; turn < kDepth; turn++) {
    consumer.copy(turn);
  }

  const WarpReduction reduction(tile, row_warp, slice);
  const u32 row = first_row + 2 * quad_index();
  const bool has_epilogue = output.bias.data || output.row_scale.data;
  PendingEpilogue pending[2];
  if (has_epilogue && reduction.is_owner()) {
    pending[0].load(output, 0, row);
    pending[1].load(output, 0, row + 1);
  }
  Accumulators acc;
  consumer.run(acc, params, tile);

  if constexpr (kSplitK > 1) {
    cluster_wait();
  }
  if (!reduction.is_owner()) {
    return reduction.give(shared, acc);
  }
  if constexpr (kParts > 1) {
    reduction.take(shared, acc);
  }
  if (has_epilogue) {
    const RowEpilogue epilogues[2] = {pending[0].resolve(output, 1.0f), pending[1].resolve(output, 1.0f)};
    UNROLL
    for (int i = 0; i < 4 * kGroups; i++) {
      acc[i] = epilogues[i / 2 % 2].apply(acc[i]);
    }
  }
  if (first_row < u32(output.rows)) {
    store_results(output, tile, row, acc);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) quantize_gemm(const Params params) {
  extern __shared__ __align__(1024) Shared shared[];
  static_assert(sizeof(Shared) <= Config::kSharedBytes);
  constexpr bool kTrades = Config::kConsumerRegisters > Config::kLaunchRegisters;
  const Tile tile(params);
  const u32 warp = warp_index();
  if (warp < kConsumers) {
    if constexpr (kTrades) {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Config::kConsumerRegisters));
    }
    consume(*shared, params, tile, warp);
  } else {
    if constexpr (kTrades) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Config::kQuantizerRegisters));
    }
    quantize(*shared, params, tile, warp - kConsumers);
  }
}
