// An FP4 matrix times an FP4 vector, on the integer units, at the speed of reading the matrix.
//
// Doubled E2M1 values are small integers, so dp4a multiplies a block exactly and only its sum meets the scales.
// A team of kLanes threads splits K by chunks and owns kTeamRows rows, over which it reuses each decoded chunk of
// the vector. A block is kTeams teams.
#include "operands.cuh"
#include "output.cuh"

using Weight = WEIGHT_OPERAND;
using X = X_OPERAND;
using Out = OUTPUT;
constexpr int kLanes = LANES;  // A power of two below 32, or a multiple of 32.
constexpr int kTeams = TEAMS;
constexpr int kTeamRows = TEAM_ROWS;  // A power of two.
constexpr bool kWholeBlocks = WHOLE_BLOCKS;

constexpr int kThreads = kLanes * kTeams;
constexpr int kRows = kTeamRows * kTeams;
constexpr int kTeamWarps = ceil_div(kLanes, kWarpSize);
constexpr int kRounds = ceil_div(Weight::kChunks, kLanes);
constexpr int kWarpLanes = smaller(kLanes, kWarpSize);
static_assert(kTeamRows <= kWarpLanes);

struct Params {
  PackedArgs weight;
  OutputArgs output;
  PackedArgs x;
  i64 prefetching_blocks;
};

// The doubled magnitudes of the positive codes among the low four nibbles. A negative code gives 0, because its sign
// bit makes `permute` spread the sign of a positive byte.
DEVICE u32 doubled_positives(u32 nibbles) {
  // threadIdx.y is 0. It keeps this half of the table in a register, which the compiler would otherwise refill each
  // time.
  return permute(0x03020100 + threadIdx.y, 0x0c080604, nibbles);
}

constexpr u32 kNibbleSigns = 0x88888888;

// A chunk of the vector as signed bytes, and negated.
struct VectorChunk {
  int same[2 * kChunkWords];
  int negated[2 * kChunkWords];
  float2 scales;

  DEVICE explicit VectorChunk(const PackedChunk& chunk) : scales(X::Format::unpack_scales(chunk.scales)) {
    constexpr u32 kNoBorrow = 0x80808080;
    UNROLL
    for (int i = 0; i < 2 * kChunkWords; i++) {
      const u32 positive = doubled_positives(chunk.words[i / 2] >> (i % 2 * 16));
      const u32 negative = doubled_positives((chunk.words[i / 2] ^ kNibbleSigns) >> (i % 2 * 16));
      same[i] = (positive + kNoBorrow - negative) ^ kNoBorrow;
      negated[i] = (negative + kNoBorrow - positive) ^ kNoBorrow;
    }
  }

  DEVICE float add_product(const PackedChunk& weights, float sum) const {
    // Counting from the bits of a float whose last place is worth 1/4 converts the sum and undoes both doublings.
    constexpr float kOrigin = 0x1.8p21f;
    constexpr int kBlockWords = kChunkWords / Weight::Format::kChunkBlocks;
    const float2 weight_scales = Weight::Format::unpack_scales(weights.scales);
    UNROLL
    for (int block = 0; block < Weight::Format::kChunkBlocks; block++) {
      int dot = __float_as_int(kOrigin);
      UNROLL
      for (int i = 2 * block * kBlockWords; i < 2 * (block + 1) * kBlockWords; i++) {
        const u32 word = weights.words[i / 2];
        dot = __dp4a(int(doubled_positives(word >> (i % 2 * 16))), same[i], dot);
        dot = __dp4a(int(doubled_positives((word ^ kNibbleSigns) >> (i % 2 * 16))), negated[i], dot);
      }
      const float weight_scale = block ? weight_scales.y : weight_scales.x;
      const float x_scale = block ? scales.y : scales.x;
      const float scale = kSame<Weight::Format, Mxfp4> ? finite_product(weight_scale, x_scale) : weight_scale * x_scale;
      sum = fmaf(__int_as_float(dot) - kOrigin, scale, sum);
    }
    return sum;
  }
};

// What one lane loads in one round.
struct Round {
  PackedChunk weights[kTeamRows];
  PackedChunk x;
};

// Sums each row over a warp's lanes. While several rows remain, each exchange also halves the rows that a lane
// keeps, so that in the end it has row lane / (kWarpLanes / kTeamRows).
template <int kRowsLeft, int kDistance>
DEVICE float add_across_lanes(float* sums) {
  if constexpr (kDistance == 0) {
    return sums[0];
  } else {
    constexpr int kKept = ceil_div(kRowsLeft, 2);
    const bool upper = threadIdx.x & kDistance;
    UNROLL
    for (int r = 0; r < kKept; r++) {
      const float low = sums[r];
      const float high = sums[r + kRowsLeft / 2];
      sums[r] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, kDistance);
    }
    return add_across_lanes<kKept, kDistance / 2>(sums);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS_PER_SM) gemv(const Params params) {
  __shared__ float partial[kTeams][kTeamRows][kTeamWarps];
  const int rows = params.output.rows;
  const u32 row_blocks = ceil_div(rows, kRows);
  const int batch = blockIdx.x / row_blocks;
  const int first_row = blockIdx.x % row_blocks * kRows;
  const int team = threadIdx.x / kLanes;
  const int lane = threadIdx.x % kLanes;
  const int team_row = first_row + team * kTeamRows;
  const Weight weight = Weight::row(params.weight, batch, team_row);
  const X x = X::row(params.x, batch, 0);

  if (blockIdx.x < params.prefetching_blocks && lane < Weight::kChunks && team_row + kTeamRows <= rows) {
    UNROLL
    for (int r = 0; r < kTeamRows; r++) {
      weight.below(r).prefetch(lane);
    }
  }
  await_previous_kernel();

  auto has_round = [&](int round) {
    return Weight::kChunks % kLanes == 0 ? round < kRounds : round * kLanes + lane < Weight::kChunks;
  };
  auto load = [&](Round& loaded, int round) {
    if (has_round(round)) {
      UNROLL
      for (int r = 0; r < kTeamRows; r++) {
        const bool present = kWholeBlocks || team_row + r < rows;
        loaded.weights[r] = present ? weight.below(r).load<Reuse::Once>(round * kLanes + lane) : PackedChunk{};
      }
      loaded.x = x.load(round * kLanes + lane);
    }
  };
  Round loaded;
  load(loaded, 0);

  const int result_row = first_row + threadIdx.x;
  const bool has_result = threadIdx.x < kRows && result_row < rows;
  PendingEpilogue epilogue;
  float token_scale;
  if (has_result) {
    epilogue.load(params.output, batch, result_row);
    token_scale = scale_or_one(params.output.token_scale, batch, 0);
  }

  float sums[kTeamRows] = {};
  ROLLED
  for (int round = 0; has_round(round); round++) {
    const VectorChunk vector(loaded.x);
    UNROLL
    for (int r = 0; r < kTeamRows; r++) {
      sums[r] = vector.add_product(loaded.weights[r], sums[r]);
    }
    load(loaded, round + 1);
  }

  constexpr int kLanesPerRow = kWarpLanes / kTeamRows;
  const float warp_sum = add_across_lanes<kTeamRows, kWarpLanes / 2>(sums);
  if (lane % kLanesPerRow == 0) {
    partial[team][lane % kWarpLanes / kLanesPerRow][lane / kWarpSize] = warp_sum;
  }
  __syncthreads();
  if (has_result) {
    float sum = 0.0f;
    UNROLL
    for (int warp = 0; warp < kTeamWarps; warp++) {
      sum += partial[threadIdx.x / kTeamRows][threadIdx.x % kTeamRows][warp];
    }
    const float result = epilogue.resolve(params.output, 1.0f).apply(sum * token_scale);
    Out::store(params.output.out.at<Out::Storage>(batch, 0, result_row), result);
  }
}
