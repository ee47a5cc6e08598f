// An FP4 matrix times an FP4 vector, without tensor cores, at the speed of reading the matrix.
//
// Tiling: a CTA takes kTileN rows, as kRowGroups groups of kGroupRows. A group's kLanes threads split K, a span to a
// lane in each round, and reuse each decoded chunk of the vector over the group's rows. A span is what one instruction
// loads: a chunk, or two with Blackwell's wide loads.
//
// Data flow: global -> registers -> dot products -> shuffles across lanes -> shared memory across warps -> epilogue.
// A block's dot product is exact, in integers or on Blackwell in fp16, and only its sum meets the scales.
#include "epilogue/output.cuh"
#include "fp4/operands.cuh"
#include "ptx/blackwell.cuh"

using Weight = Config::Weight;
using X = Config::X;
using Out = Config::Out;
constexpr int kLanes = Config::kLanes;  // It is a power of two below 32, or a multiple of 32.
constexpr int kRowGroups = Config::kRowGroups;
constexpr int kGroupRows = Config::kGroupRows;  // It is a power of two.
constexpr bool kWholeTiles = Config::kWholeTiles;
constexpr bool kWideRows = Config::kWideRows;  // K, the layouts and the strides all suit wide loads.

constexpr int kThreads = kLanes * kRowGroups;
constexpr int kTileN = kGroupRows * kRowGroups;
constexpr int kGroupWarps = ceil_div(kLanes, kWarpSize);
constexpr int kWarpLanes = smaller(kLanes, kWarpSize);
static_assert(kGroupRows <= kWarpLanes);

struct Params {
  PackedArgs weight;
  OutputArgs output;
  PackedArgs x;
  i64 prefetching_ctas;
};

// Looks up nibbles 4 * half to 4 * half + 3 in a table of eight bytes below 128. A negative code gives 0, because its
// sign bit makes `permute` spread the top bit of a byte.
DEVICE u32 look_up_positives(u32 low_bytes, u32 high_bytes, u32 word, int half) {
  // threadIdx.y is 0. It keeps this half of the table in a register, which the compiler would otherwise refill each
  // time.
  return permute(low_bytes + threadIdx.y, high_bytes, half ? high_half(word) : word);
}

DEVICE int doubled_positives(u32 word, int half) {
  return look_up_positives(0x03020100, 0x0c080604, word, half);
}

// This holds a chunk of the vector as signed bytes for dp4a. Doubled E2M1 values are small integers.
struct IntegerChunk {
  int quadrupled[2 * kChunkWords];
  float2 scales;

  // Doubling once more makes a negative value's byte even, so that a table can hold its half.
  DEVICE explicit IntegerChunk(const PackedChunk& chunk) : scales(X::Format::unpack_scales(chunk.scales)) {
    UNROLL
    for (int i = 0; i < 2 * kChunkWords; i++) {
      const u32 word = chunk.words[i / 2];
      quadrupled[i] = look_up_positives(0x06040200, 0x18100c08, word, i % 2) +
                      2 * look_up_positives(0x7d7e7f00, 0x74787a7c, word ^ E2m1::kSigns, i % 2);
    }
  }

  DEVICE float add_product(const PackedChunk& weights, float sum) const {
    // Counting from the bits of a float whose last place is worth 1/8 converts a sum and undoes the doublings.
    constexpr float kOrigin = 0x1.8p20f;
    constexpr int kBlockWords = kChunkWords / Weight::Format::kChunkBlocks;
    const float2 weight_scales = Weight::Format::unpack_scales(weights.scales);
    UNROLL
    for (int block = 0; block < Weight::Format::kChunkBlocks; block++) {
      int of_positives = __float_as_int(kOrigin);
      int of_negatives = __float_as_int(kOrigin);
      UNROLL
      for (int i = 2 * block * kBlockWords; i < 2 * (block + 1) * kBlockWords; i++) {
        const u32 word = weights.words[i / 2];
        of_positives = __dp4a(doubled_positives(word, i % 2), quadrupled[i], of_positives);
        of_negatives = __dp4a(doubled_positives(word ^ E2m1::kSigns, i % 2), quadrupled[i], of_negatives);
      }
      const float weight_scale = block ? weight_scales.y : weight_scales.x;
      const float x_scale = block ? scales.y : scales.x;
      const float scale = kSame<Weight::Format, Mxfp4> ? finite_product(weight_scale, x_scale) : weight_scale * x_scale;
      sum = fmaf(__int_as_float(of_positives) - __int_as_float(of_negatives), scale, sum);
    }
    return sum;
  }
};

// This holds a chunk of the vector as fp16 pairs, from the hardware's conversion.
struct Fp16Chunk {
  static constexpr float kSumFactor = kSame<Weight::Format, Mxfp4> ? 1.0f : 4.0f;  // add_product says why.
  static constexpr int kWordPairs = kChunkPairs / kChunkWords;
  u32 pairs[kChunkPairs];
  u32 scales;

  DEVICE explicit Fp16Chunk(const PackedChunk& chunk) : scales(chunk.scales) {
    convert(pairs, chunk);
  }

  DEVICE static void convert(u32* pairs, const PackedChunk& chunk) {
    UNROLL
    for (int i = 0; i < kChunkWords; i++) {
      convert_e2m1(pairs + i * kWordPairs, chunk.words[i]);
    }
  }

  // A product is a multiple of 1/4 up to 36, and fp16 holds such multiples up to 512. So each half of a pair can add
  // eight products exactly, but the two halves must meet in fp32.
  DEVICE float dot_of_16(const u32* weights, int first_pair) const {
    u32 dots = Fp16::multiply(weights[first_pair], pairs[first_pair]);
    UNROLL
    for (int i = first_pair + 1; i < first_pair + kChunkPairs / 2; i++) {
      asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(dots) : "r"(weights[i]), "r"(pairs[i]));
    }
    const float2 halves = Fp16::unpack(dots);
    return halves.x + halves.y;
  }

  DEVICE float add_product(const PackedChunk& weights, float sum) const {
    u32 converted[kChunkPairs];
    convert(converted, weights);
    const float first = dot_of_16(converted, 0);
    const float second = dot_of_16(converted, kChunkPairs / 2);
    if constexpr (kSame<Weight::Format, Mxfp4>) {
      return fmaf(first + second, finite_product(E8m0::to_float(weights.scales), E8m0::to_float(scales)), sum);
    } else {
      // A quarter of the product of two E4M3 values is exact in fp16: it has eight bits, from 2^-20 up to 50176.
      const u32 quarters = Fp16::multiply(E4m3::widen(scales), Fp16::power_of_two(-2));
      const float2 products = Fp16::unpack(Fp16::multiply(E4m3::widen(weights.scales), quarters));
      return fmaf(second, products.y, fmaf(first, products.x, sum));
    }
  }
};

template <int kSpanChunks>
struct Span {
  u32 words[kSpanChunks * kChunkWords];
  u32 scales;

  DEVICE PackedChunk chunk(int c) const {
    constexpr int kScaleBits = 8 * Weight::Format::kChunkBlocks;
    const u32* own = words + c * kChunkWords;
    const u32 rest = scales >> (c * kScaleBits);
    return {{own[0], own[1], own[2], own[3]}, c + 1 < kSpanChunks ? rest % (1 << kScaleBits) : rest};
  }
};

template <int kSpanChunks, Reuse kReuse, typename Operand>
DEVICE Span<kSpanChunks> load_span(const Operand& row, int span) {
  Span<kSpanChunks> loaded{};
  if constexpr (kSpanChunks == 1) {
    row.template load_codes<kReuse>(loaded.words, span);
    loaded.scales = row.template load_scales<kReuse>(span);
  } else {
    constexpr int kScaleBytes = kSpanChunks * Operand::Format::kChunkBlocks;
    load_wide<kReuse>(loaded.words, row.codes_of(span * kSpanChunks));
    load_bytes<kScaleBytes, kScaleBytes>(&loaded.scales, row.scales_of(span * kSpanChunks));
  }
  return loaded;
}

// One lane loads this in one round.
template <int kSpanChunks>
struct Round {
  Span<kSpanChunks> weights[kGroupRows];
  Span<kSpanChunks> x;
};

template <typename VectorChunk, int kSpanChunks>
DEVICE void add_products(float* acc, const Round<kSpanChunks>& loaded) {
  UNROLL
  for (int c = 0; c < kSpanChunks; c++) {
    const VectorChunk vector(loaded.x.chunk(c));
    UNROLL
    for (int r = 0; r < kGroupRows; r++) {
      acc[r] = vector.add_product(loaded.weights[r].chunk(c), acc[r]);
    }
  }
}

// Sums each row over a warp's lanes. While several rows remain, each exchange also halves the rows that a lane
// keeps, so that in the end it has row lane / (kWarpLanes / kGroupRows).
template <int kRowsLeft, int kDistance>
DEVICE float add_across_lanes(float* acc) {
  if constexpr (kDistance == 0) {
    return acc[0];
  } else {
    constexpr int kKept = ceil_div(kRowsLeft, 2);
    const bool upper = threadIdx.x & kDistance;
    UNROLL
    for (int r = 0; r < kKept; r++) {
      const float low = acc[r];
      const float high = acc[r + kRowsLeft / 2];
      acc[r] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, kDistance);
    }
    return add_across_lanes<kKept, kDistance / 2>(acc);
  }
}

template <int kSpanChunks>
DEVICE void multiply_tile(const Params& params) {
  constexpr int kSpans = Weight::kChunks / kSpanChunks;
  constexpr int kRounds = ceil_div(kSpans, kLanes);
  __shared__ float partial[kRowGroups][kGroupRows][kGroupWarps];
  const int rows = params.output.rows;
  const u32 tiles_n = ceil_div(rows, kTileN);
  const int batch = blockIdx.x / tiles_n;
  const int first_row = blockIdx.x % tiles_n * kTileN;
  const int group = threadIdx.x / kLanes;
  const int lane = threadIdx.x % kLanes;
  const int group_row = first_row + group * kGroupRows;
  Weight weight = Weight::row(params.weight, batch, group_row);
  X x = X::row(params.x, batch, 0);
  if constexpr (kSpanChunks > 1) {
    // The compiler would otherwise work these addresses out again in each round.
    weight.pin();
    x.pin();
  }

  if (blockIdx.x < params.prefetching_ctas && lane < kSpans && group_row + kGroupRows <= rows) {
    UNROLL
    for (int r = 0; r < kGroupRows; r++) {
      weight.below(r).prefetch(lane * kSpanChunks);
    }
  }
  await_previous_kernel();

  auto has_round = [&](int round) {
    return kSpans % kLanes == 0 ? round < kRounds : round * kLanes + lane < kSpans;
  };
  auto load = [&](Round<kSpanChunks>& loaded, int round) {
    if (has_round(round)) {
      const int span = round * kLanes + lane;
      UNROLL
      for (int r = 0; r < kGroupRows; r++) {
        const bool present = kWholeTiles || group_row + r < rows;
        loaded.weights[r] = present ? load_span<kSpanChunks, Reuse::Once>(weight.below(r), span) : Span<kSpanChunks>{};
      }
      loaded.x = load_span<kSpanChunks, Reuse::Often>(x, span);
    }
  };
  Round<kSpanChunks> loaded;
  load(loaded, 0);

  const int result_row = first_row + threadIdx.x;
  const bool has_result = threadIdx.x < kTileN && result_row < rows;
  PendingEpilogue epilogue;
  float token_scale;
  if (has_result) {
    epilogue.load(params.output, batch, result_row);
    token_scale = scale_or_one(params.output.token_scale, batch, 0);
  }

  float acc[kGroupRows] = {};
  ROLLED
  for (int round = 0; has_round(round); round++) {
    if constexpr (kHasE2m1Conversion) {
      add_products<Fp16Chunk>(acc, loaded);
    } else {
      add_products<IntegerChunk>(acc, loaded);
    }
    load(loaded, round + 1);
  }

  constexpr int kLanesPerRow = kWarpLanes / kGroupRows;
  const float warp_sum = add_across_lanes<kGroupRows, kWarpLanes / 2>(acc);
  if (lane % kLanesPerRow == 0) {
    partial[group][lane % kWarpLanes / kLanesPerRow][lane / kWarpSize] = warp_sum;
  }
  __syncthreads();
  if (has_result) {
    float sum = 0.0f;
    UNROLL
    for (int warp = 0; warp < kGroupWarps; warp++) {
      sum += partial[threadIdx.x / kGroupRows][threadIdx.x % kGroupRows][warp];
    }
    if constexpr (kHasE2m1Conversion) {
      sum *= Fp16Chunk::kSumFactor;
    }
    const float result = epilogue.resolve(params.output, 1.0f).apply(sum * token_scale);
    Out::store(params.output.out.at<Out::Storage>(batch, 0, result_row), result);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, Config::kCtasPerSm) gemv(const Params params) {
  if constexpr (kHasWideLoads && kWideRows) {
    // A plan knows the alignment of an address only up to 16 bytes.
    if ((u64(params.weight.codes) | u64(params.x.codes)) % kWideLoadBytes == 0) {
      return multiply_tile<2>(params);
    }
  }
  multiply_tile<1>(params);
}
