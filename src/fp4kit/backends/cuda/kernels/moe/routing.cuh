// The routing of a mixture of experts, as the caller gives it and as moe/route.cu sorts it.
//
//   slot      one of a token's top_k choices
//   position  a slot's place once the slots are sorted by expert; one with no valid expert has none
#pragma once
#include "common/floats.cuh"
#include "ptx/memory.cuh"

constexpr int kNoExpert = -1;
constexpr int kNoPosition = -1;

// A tile is consecutive positions of one expert. Those that the routing does not fill come last, and have no tokens.
struct alignas(16) TokenTile {
  int expert;
  int first_position;
  int tokens;
};

struct alignas(8) SlotSource {
  int token;
  int expert;
};

// The second GEMM may read the routing before its own PDL wait, when L1 could still hold that of an earlier call.
enum class When { AfterWait, BeforeWait };

// Bypassing L1 in every warp would cost a grouped GEMM several percent.
template <typename T>
DEVICE T load_routing(const T* source, When when) {
  return when == When::BeforeWait ? __ldcg(source) : *source;
}

// A dense GEMM has all members zero.
struct RoutingArgs {
  const void* ids;      // [slot]
  const void* weights;  // [slot]
  int* positions;       // [slot]
  SlotSource* sources;  // [position]
  TokenTile* tiles;
  i64 has_wide_ids;
  FloatType weight_type;
  i64 top_k;
  i64 experts;

  DEVICE TokenTile tile(int index, When when) const {
    const int4 words = load_routing(reinterpret_cast<const int4*>(tiles + index), when);
    return {words.x, words.y, words.z};
  }

  DEVICE int expert(i64 slot, When when = When::AfterWait) const {
    const i64 id = has_wide_ids ? load_routing(static_cast<const i64*>(ids) + slot, when)
                                : load_routing(static_cast<const int*>(ids) + slot, when);
    return u64(id) < u64(experts) ? int(id) : kNoExpert;
  }

  DEVICE void prefetch_expert(i64 slot) const {
    prefetch_to_l2(static_cast<const int*>(ids) + (slot << has_wide_ids));
  }

  DEVICE float weight(i64 slot) const {
    return float_of(load_float_bits(weights, slot, weight_type), weight_type);
  }
};
