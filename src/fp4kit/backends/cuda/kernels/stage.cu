// Activations as a product wants them: rounded, converted, in the order of the weight's nibbles, and aligned.
//
// One block takes one token, a chunk to a thread. Roundings that need the token's largest value find it first, with
// the chunks held in registers, so x is read once unless a row is longer than the block is wide.
#include "activations.cuh"
#include "reduce.cuh"

using X = X_OPERAND;
using Operand = OPERAND_TYPE;
using Nibbles = NIBBLES;
constexpr Rounding kRounding = ROUNDING;
constexpr int kTerms = TERMS;
constexpr int kThreads = THREADS;
constexpr int kWarps = kThreads / kWarpSize;

struct Params {
  X::Args x;
  View given_scale;     // A tensor scale that comes with x, if any.
  u8 *staged;           // [batch, term, token, chunk, 32]
  float *token_factors; // [batch, token]: the NVFP4 tensor scale found here, or see Staging<E4m3>.
  u16 *chunk_factors;   // [batch, token, chunk]
  i64 tokens;
};

// Calls body(chunk, raw) on this thread's chunks. The first is loaded already.
template <typename Body> DEVICE void for_each_chunk(const X &x, const X::Raw &first, Body body) {
  if (X::kChunks >= kThreads || threadIdx.x < X::kChunks) {
    body(threadIdx.x, first);
  }
  if constexpr (X::kChunks > kThreads) {
    ROLLED
    for (int chunk = threadIdx.x + kThreads; chunk < X::kChunks; chunk += kThreads) {
      body(chunk, x.load(chunk));
    }
  }
}

template <typename Type> struct Staging {
  template <typename Source>
  DEVICE static void run(const Params &params, const Source &x, const X::Raw &first, int batch, int token) {
    float scale = scale_or_one(params.given_scale, batch, token);
    if constexpr (kRounding == Rounding::Fp8) {
      scale = fp8_scale(largest_of_token(x, first));
    } else if constexpr (kRounding == Rounding::Nvfp4) {
      if (!params.given_scale.data) {
        scale = nvfp4_tensor_scale(largest_of_token(x, first));
        if (threadIdx.x == 0) {
          params.token_factors[blockIdx.x] = scale;
        }
      }
    }
    for_each_chunk(x, first, [&](int chunk, const X::Raw &raw) {
      const Terms<kTerms> terms = to_operand<X, kRounding, kTerms, DecodedOrder<Nibbles>>(raw, scale);
      UNROLL
      for (int term = 0; term < kTerms; term++) {
        const i64 row = (batch * kTerms + term) * params.tokens + token;
        store_words<kChunkPairs>(params.staged + (row * X::kChunks + chunk) * sizeof(Pairs), terms.term[term].pair);
      }
    });
  }

  template <typename Source> DEVICE static float largest_of_token(const Source &x, const X::Raw &first) {
    __shared__ u32 per_warp[kWarps];
    float largest = 0.0f;
    for_each_chunk(x, first, [&](int, const typename Source::Raw &raw) {
      largest = max_or_nan(largest, largest_magnitude<kChunkSize>(Source::floats(raw).value));
    });
    return __uint_as_float(block_max(__float_as_uint(largest), per_warp));
  }
};

// E4M3 activations are the true ones over a power of two, the token's factor.
//
// MXFP4 values must come through unchanged. A block does if its largest value is more than 6 of E4M3's smallest steps.
// A token with a block that does not is "wide": its factor is 0, and each of its chunks has a factor of its own.
template <> struct Staging<E4m3> {
  static constexpr bool kMustBeExact = kRounding != Rounding::Fp8;

  template <typename Source> DEVICE static Floats values(const X::Raw &raw, float scale) {
    if constexpr (Source::kPacked || kMustBeExact) {
      return to_floats<Bf16>(rounded<Source, kRounding, NaturalOrder>(raw, scale));
    } else {
      return Source::floats(raw);
    }
  }

  template <typename Source>
  DEVICE static void run(const Params &params, const Source &x, const X::Raw &first, int batch, int token) {
    __shared__ u32 per_warp[2][kWarps];
    const float scale = X::kPacked ? scale_or_one(params.given_scale, batch, token) : 1.0f;
    u32 largest = 0;
    u32 negated_least = 0; // Negated, so that 0 loses to every other value and a maximum finds the least.
    for_each_chunk(x, first, [&](int, const X::Raw &raw) {
      const u32 bits = __float_as_uint(largest_magnitude<kChunkSize>(values<Source>(raw, scale).value));
      largest = max(largest, bits);
      negated_least = max(negated_least, -bits);
    });
    const float token_factor = fp8_scale(__uint_as_float(block_max(largest, per_warp[0])));
    bool wide = false;
    if constexpr (kMustBeExact) {
      const float least = __uint_as_float(-block_max(negated_least, per_warp[1]));
      wide = least > 0.0f && least <= E2m1::kMax * E4m3::kMin * token_factor;
    }
    if (threadIdx.x == 0) {
      params.token_factors[blockIdx.x] = wide ? 0.0f : token_factor;
    }

    for_each_chunk(x, first, [&](int chunk, const X::Raw &raw) {
      const Floats floats = values<Source>(raw, scale);
      const float factor = wide ? fp8_scale(largest_magnitude<kChunkSize>(floats.value)) : token_factor;
      const i64 index = i64(blockIdx.x) * X::kChunks + chunk;
      store_chunk(params.staged + index * kChunkSize, floats, invert_power(factor));
      if constexpr (kMustBeExact) {
        params.chunk_factors[index] = __float_as_uint(factor) >> 16;
      }
    });
  }

  // Words 0 to 3 meet the low halves of the weight's four words, and 4 to 7 their high halves.
  DEVICE static void store_chunk(u8 *destination, const Floats &floats, float multiplier) {
    u32 words[2 * kChunkWords];
    UNROLL
    for (int i = 0; i < 2 * kChunkWords; i++) {
      auto value = [&](int byte) { return floats.value[Nibbles::element(i % 4, i / 4 * 4 + byte)] * multiplier; };
      words[i] = E4m3::pack(value(0), value(1)) | E4m3::pack(value(2), value(3)) << 16;
    }
    store_words<2 * kChunkWords>(destination, words);
  }
};

extern "C" __global__ void __launch_bounds__(kThreads) stage(const Params params) {
  const int batch = blockIdx.x / u32(params.tokens);
  const int token = blockIdx.x % u32(params.tokens);
  const X x = X::row(params.x, batch, token);
  await_previous_kernel();
  const X::Raw first = x.load(min(int(threadIdx.x), X::kChunks - 1));
  Staging<Operand>::run(params, x, first, batch, token);
  admit_next_kernel();
}
