// Codes and scales, in any layout, to a contiguous float tensor.
//
// Each thread decodes one chunk. A warp's chunks are consecutive in the output, so it passes them through shared
// memory and writes whole lines.
#include "operands.cuh"

using Weight = WEIGHT_OPERAND;
using Result = RESULT_TYPE;
constexpr int kThreads = THREADS;

constexpr int kChunkVectors = kChunkSize * sizeof(Result::Storage) / sizeof(uint4);

struct Params {
  PackedArgs weight;
  View tensor_scale;
  Result::Storage *out;
  i64 rows;
  i64 all_chunks;
};

DEVICE Floats decode(const PackedChunk &chunk, float tensor_scale) {
  const float2 scales = Weight::Format::unpack_scales(chunk.scales);
  Floats decoded;
  UNROLL
  for (int i = 0; i < kChunkPairs; i++) {
    const u32 pair = Fp16::multiply(E2m1::widen<Fp16>(chunk.words[i % 4], i / 4), Fp16::power_of_two(14));
    const float2 codes = Fp16::unpack(pair);
    UNROLL
    for (int half = 0; half < 2; half++) {
      const int element = DecodedOrder<Weight::Nibbles>::element(2 * i + half);
      const float code = half ? codes.y : codes.x;
      const float scale = element < Nvfp4::kBlockSize ? scales.x : scales.y;
      // The order of rounding is the reference's.
      decoded.value[element] = kSame<Weight::Format, Mxfp4> ? code * scale * tensor_scale : code * (scale * tensor_scale);
    }
  }
  return decoded;
}

template <typename Type> DEVICE void store_chunk(uint4 *destination, const Floats &values) {
  if constexpr (kSame<Type, Fp32>) {
    store_words<kChunkSize>(destination, reinterpret_cast<const u32 *>(values.value));
  } else {
    store_words<kChunkPairs>(destination, to_pairs<Type>(values).pair);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) dequantize(const Params params) {
  __shared__ uint4 decoded[kThreads][kChunkVectors + 1]; // The padding spreads a column over the banks.
  const u64 index = u64(blockIdx.x) * kThreads + threadIdx.x;
  await_previous_kernel();
  if (index < params.all_chunks) {
    const int batch = index / Weight::kChunks / params.rows;
    const int row = index / Weight::kChunks % params.rows;
    const PackedChunk chunk = Weight::row(params.weight, batch, row).load(index % Weight::kChunks);
    store_chunk<Result>(decoded[threadIdx.x], decode(chunk, scale_or_one(params.tensor_scale, batch, row)));
  }
  __syncwarp();

  UNROLL
  for (int i = 0; i < kChunkVectors; i++) {
    const int owner = (i * kWarpSize + lane_index()) / kChunkVectors - lane_index(); // Relative to this thread.
    const int vector = lane_index() % kChunkVectors;
    const u64 owned = index + owner;
    const int chunk = owned % Weight::kChunks;
    if (owned < params.all_chunks && (vector < kChunkVectors / 2 || Weight::is_whole(chunk))) {
      Result::Storage *out = params.out + owned / Weight::kChunks * Weight::kSize + chunk * kChunkSize;
      reinterpret_cast<uint4 *>(out)[vector] = decoded[threadIdx.x + owner][vector];
    }
  }
}
