// Attention of one new token to a static cache: the rotary embedding, the write into the cache, and the softmax.
//
// The position is read from memory, so a CUDA graph serves every step, and only the keys that count are loaded.
//
// A CTA takes one query head and one split of the earlier keys. kKeyLanes lanes share a key, each holding one vector
// of it. In a turn, each such team loads kTurnKeys keys and their values, and folds them into its running softmax. The
// new key and the sink go to the first team, from registers, so nothing reads what this kernel writes into the cache.
// The teams are merged by shuffles and through shared memory. A short text has one split. With more, each CTA leaves
// its partial result in global memory, and the last to arrive merges them.
#include "decoding/vector.cuh"

using Data = Vector<Config::Type>;
using Element = Data::Element;

constexpr int kHeadSize = Config::kHeadSize;
constexpr int kKeyLanes = Config::kKeyLanes;
constexpr int kThreads = Config::kWarps * kWarpSize;
constexpr int kTeams = kThreads / kKeyLanes;
constexpr int kMostPrefetches = 8;
constexpr float kLog2E = 1.44269504f;
constexpr float kLowest = -0x1p127f;  // It is finite, so that two empty softmaxes can be merged.

// A softmax over some keys, as one lane holds it. Scores are in units of log 2, and the weights are not normalized.
struct alignas(16) Softmax {
  FloatVector weighted;
  float peak;
  float total;

  DEVICE void raise_peak(float score) {
    const float higher = fmaxf(peak, score);
    const float decay = exp2f(peak - higher);
    peak = higher;
    total *= decay;
    UNROLL
    for (int i = 0; i < kVectorSize; i++) {
      weighted.value[i] *= decay;
    }
  }

  // Counts `values` with this score, which must not be above the peak, as `count` keys.
  DEVICE void add(float score, const FloatVector& values, float count = 1.0f) {
    const float weight = exp2f(score - peak);
    total = fmaf(weight, count, total);
    UNROLL
    for (int i = 0; i < kVectorSize; i++) {
      weighted.value[i] = fmaf(weight, values.value[i], weighted.value[i]);
    }
  }

  DEVICE void merge(const Softmax& other) {
    raise_peak(other.peak);
    add(other.peak, other.weighted, other.total);
  }
};

static_assert(sizeof(Softmax) == Config::kPartialBytes);
constexpr Softmax kEmpty = {{}, kLowest, 0.0f};

struct Params {
  const Element* query;  // [heads, kHeadSize]
  const Element* key;    // [heads / group, kHeadSize], like the value
  const Element* value;
  const Element* cos;  // [kHeadSize / 2], or null if the query and the key need no rotation
  const Element* sin;
  const Element* sinks;  // [heads], or null
  Element* keys;         // [heads / group, capacity, kHeadSize], like the values
  Element* values;
  const i64* position;
  Element* out;
  Softmax* partials;  // [heads, splits, kKeyLanes]
  u32* arrivals;      // [heads], zero before and after
  i64 heads;
  i64 group;
  i64 capacity;
  i64 window;
  i64 splits;
  i64 scale_bits;
  i64 softcap_bits;  // Zero stands for no cap.
};

// The earlier keys that this CTA takes, and how many CTAs of its head have any.
struct Split {
  int begin;
  int end;
  int count;
};

DEVICE Split split_of(const Params& params, int position, int index) {
  const int first = max(0, position + 1 - int(params.window));
  const int count = max(1, min(ceil_div(position - first, Config::kSplitKeys), int(params.splits)));
  const int keys = ceil_div(position - first, count);
  const int begin = first + index * keys;
  return {begin, min(begin + keys, position), count};
}

DEVICE int load_position(const Params& params) {
  const i64 position = *static_cast<const volatile i64*>(params.position);
  return min(max(position, 0ll), params.capacity - 1);
}

// The query heads of a group share out the lines.
DEVICE void prefetch_split(const Params& params, const Split& split, i64 head_start, int head) {
  constexpr int kLineElements = kCacheLineBytes / sizeof(Element);
  const int group = params.group;
  i64 element = i64(split.begin) * kHeadSize + (head % group * kThreads + threadIdx.x) * kLineElements;
  for (int i = 0; i < kMostPrefetches && element < i64(split.end) * kHeadSize; i++) {
    prefetch_to_l2(params.keys + head_start + element);
    prefetch_to_l2(params.values + head_start + element);
    element += group * kThreads * kLineElements;
  }
}

// Element i turns with element i + kHeadSize / 2.
DEVICE Data load_rotated(const Params& params, const Element* head, int column) {
  constexpr int kHalf = kHeadSize / 2;
  const Data own = Data::load(head + column);
  if constexpr (!Config::kRotates) {
    return own;
  }
  const bool is_low = column < kHalf;
  const FloatVector other = Data::load(head + (is_low ? column + kHalf : column - kHalf)).floats();
  const FloatVector cos = Data::load(params.cos + column % kHalf).floats();
  const FloatVector sin = Data::load(params.sin + column % kHalf).floats();
  FloatVector rotated = own.floats();
  UNROLL
  for (int i = 0; i < kVectorSize; i++) {
    rotated.value[i] = rotated.value[i] * cos.value[i] + (is_low ? -other.value[i] : other.value[i]) * sin.value[i];
  }
  return Data::rounded(rotated);
}

DEVICE float score_of(const Params& params, const FloatVector& query, const Data& key, bool holds_columns) {
  const float part = holds_columns ? dot(query, key.floats()) : 0.0f;
  const float score = sum_over_lanes<kKeyLanes>(part) * __uint_as_float(params.scale_bits);
  if constexpr (Config::kCapsScores) {
    const float cap = __uint_as_float(params.softcap_bits);
    return kLog2E * cap * tanhf(score / cap);
  }
  return kLog2E * score;
}

DEVICE float sink_of(const Params& params, int head) {
  if constexpr (kSame<Config::Type, Fp32>) {
    return kLog2E * reinterpret_cast<const float*>(params.sinks)[head];
  } else {
    const FloatType type = kSame<Config::Type, Bf16> ? FloatType::Bf16 : FloatType::Fp16;
    return kLog2E * float_of(load_float_bits(params.sinks, head, type), type);
  }
}

// The keys and values of one turn. Rows past the split's end repeat its last one, and get no weight.
struct Turn {
  Data keys[Config::kTurnKeys];
  Data values[Config::kTurnKeys];

  DEVICE void load(const Params& params, i64 start, int first, int end) {
    UNROLL
    for (int i = 0; i < Config::kTurnKeys; i++) {
      const i64 element = start + i64(max(0, min(first + i * kTeams, end - 1))) * kHeadSize;
      keys[i] = Data::load(params.keys + element);
      values[i] = Data::load(params.values + element);
    }
  }

  DEVICE void fold(Softmax& softmax, const Params& params, const FloatVector& query, int left, bool holds) const {
    float scores[Config::kTurnKeys];
    float peak = kLowest;
    UNROLL
    for (int i = 0; i < Config::kTurnKeys; i++) {
      const float score = score_of(params, query, keys[i], holds);
      scores[i] = i * kTeams < left ? score : -__uint_as_float(kInfinityBits);
      peak = fmaxf(peak, scores[i]);
    }
    softmax.raise_peak(peak);
    UNROLL
    for (int i = 0; i < Config::kTurnKeys; i++) {
      softmax.add(scores[i], values[i].floats());
    }
  }
};

DEVICE void merge_over_warp(Softmax& softmax) {
  UNROLL
  for (int distance = kKeyLanes; distance < kWarpSize; distance *= 2) {
    Softmax other;
    other.peak = __shfl_xor_sync(kAllLanes, softmax.peak, distance);
    other.total = __shfl_xor_sync(kAllLanes, softmax.total, distance);
    UNROLL
    for (int i = 0; i < kVectorSize; i++) {
      other.weighted.value[i] = __shfl_xor_sync(kAllLanes, softmax.weighted.value[i], distance);
    }
    softmax.merge(other);
  }
}

// Gives each team of the calling warp the merger of `count` softmaxes, which are kKeyLanes apart.
DEVICE Softmax merged(const Softmax* parts, int count) {
  Softmax softmax = kEmpty;
#pragma unroll 4
  for (int i = lane_index(); i < count * kKeyLanes; i += kWarpSize) {
    softmax.merge(parts[i]);
  }
  merge_over_warp(softmax);
  return softmax;
}

// The fences order the partial results before the count, and the last CTA's reads after it.
DEVICE bool arrives_last(u32* arrivals, int count) {
  __threadfence();
  __syncwarp();
  const u32 earlier = lane_index() == 0 ? atomicInc(arrivals, count - 1) : 0;
  const bool is_last = warp_uniform(earlier) == count - 1;
  __threadfence();
  return is_last;
}

// Without the second bound, ptxas saves registers by making the loads of a turn wait for each other.
extern "C" __global__ void __launch_bounds__(kThreads, 1) attention(const Params params) {
  const int head = blockIdx.x % int(params.heads);
  const int split_index = blockIdx.x / int(params.heads);
  const int key_head = head / int(params.group);
  const int team = threadIdx.x / kKeyLanes;
  const int lane = threadIdx.x % kKeyLanes;
  const bool holds_columns = lane * kVectorSize < kHeadSize;
  const int column = holds_columns ? lane * kVectorSize : 0;
  const i64 head_start = key_head * params.capacity * kHeadSize;

  // The position may not be final yet, so it only steers the prefetch, and is read again.
  prefetch_split(params, split_of(params, load_position(params), split_index), head_start, head);
  await_previous_kernel();
  const int position = load_position(params);
  const Split split = split_of(params, position, split_index);
  if (split_index >= split.count) {
    return;
  }
  Turn turn;
  turn.load(params, head_start + column, split.begin + team, split.end);
  const FloatVector query = load_rotated(params, params.query + head * kHeadSize, column).floats();
  const Data key = load_rotated(params, params.key + key_head * kHeadSize, column);
  const Data value = Data::load(params.value + key_head * kHeadSize + column);

  Softmax softmax = kEmpty;
  const float own_score = score_of(params, query, key, holds_columns);
  if (split_index == 0 && team == 0) {
    softmax = {value.floats(), own_score, 1.0f};
    if (params.sinks) {
      softmax.merge({{}, sink_of(params, head), 1.0f});
    }
    if (holds_columns && head % int(params.group) == 0) {
      key.store(params.keys + head_start + i64(position) * kHeadSize + column);
      value.store(params.values + head_start + i64(position) * kHeadSize + column);
    }
  }
  ROLLED
  for (int first = split.begin; first < split.end;) {
    turn.fold(softmax, params, query, split.end - first - team, holds_columns);
    first += kTeams * Config::kTurnKeys;
    if (first < split.end) {
      turn.load(params, head_start + column, first + team, split.end);
    }
  }

  __shared__ Softmax per_warp[Config::kWarps][kKeyLanes];
  merge_over_warp(softmax);
  if (lane_index() < kKeyLanes) {
    per_warp[threadIdx.x / kWarpSize][lane] = softmax;
  }
  __syncthreads();
  if (threadIdx.x >= kWarpSize) {
    return;
  }
  softmax = merged(per_warp[0], Config::kWarps);
  if (split.count > 1) {
    Softmax* partials = params.partials + head * params.splits * kKeyLanes;
    if (team == 0) {
      partials[split_index * kKeyLanes + lane] = softmax;
    }
    if (!arrives_last(params.arrivals + head, split.count)) {
      return;
    }
    softmax = merged(partials, split.count);
  }
  if (team == 0 && holds_columns) {
    const float share = 1.0f / softmax.total;
    UNROLL
    for (int i = 0; i < kVectorSize; i++) {
      softmax.weighted.value[i] *= share;
    }
    Data::rounded(softmax.weighted).store(params.out + head * kHeadSize + column);
  }
}
