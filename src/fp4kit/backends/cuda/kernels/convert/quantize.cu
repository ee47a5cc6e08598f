// Quantizes floats to plain codes and scales.
//
// Tiling and data flow: each thread loads one chunk of 32 values, and stores its 16 bytes of codes and its scales.
#include "fp4/operands.cuh"
#include "fp4/recipes.cuh"

using X = Config::X;
constexpr Recipe kRecipe = Config::kRecipe;
constexpr int kThreads = Config::kThreads;

struct Params {
  View x;
  u8* codes;
  u8* scales;
  View tensor_scale;  // It is written if there is an `amax`, and otherwise read.
  const float* amax;  // convert/amax.cu has found one for each matrix.
  i64 rows;
  i64 all_chunks;
};

DEVICE float find_tensor_scale(const Params& params, int batch, int row, int chunk) {
  if (!params.amax) {
    return *params.tensor_scale.at<float>(batch, row);
  }
  const float scale = nvfp4_tensor_scale(params.amax[batch]);
  if (row == 0 && chunk == 0) {
    *params.tensor_scale.at<float>(batch, 0) = scale;
  }
  return scale;
}

extern "C" __global__ void __launch_bounds__(kThreads) quantize(const Params params) {
  // The grid runs backwards, because whichever kernel went through x last has left its end in L2.
  const u64 index = u64(gridDim.x - 1 - blockIdx.x) * kThreads + threadIdx.x;
  const u64 flat_row = index / X::kChunks;
  const int chunk = index % X::kChunks;
  const int batch = flat_row / params.rows;
  const int row = flat_row % params.rows;
  await_previous_kernel();
  if (index >= params.all_chunks) {
    return;
  }

  const Floats x = X::floats(X::row(params.x, batch, row).load(chunk));
  u8* codes = params.codes + flat_row * (X::kSize / 2) + chunk * kChunkBytes;
  if constexpr (kRecipe != Recipe::Nearest && kRecipe != Recipe::Search) {
    const PackedChunk packed = quantize_mxfp4<kRecipe>(x);
    store_words<kChunkWords>(codes, packed.words);
    params.scales[index] = packed.scales;
  } else {
    const PackedChunk packed = quantize_nvfp4<kRecipe>(x, find_tensor_scale(params, batch, row, chunk));
    u8* scales = params.scales + flat_row * (X::kSize / Nvfp4::kBlockSize) + chunk * Nvfp4::kChunkBlocks;
    if constexpr (!X::kEndsInHalfChunk) {
      store_words<kChunkWords>(codes, packed.words);
      *reinterpret_cast<u16*>(scales) = packed.scales;
    } else {
      UNROLL
      for (int block = 0; block < Nvfp4::kChunkBlocks; block++) {
        if (block == 0 || X::is_whole(chunk)) {
          store_words<kChunkWords / 2>(codes + block * kChunkBytes / 2, packed.words + block * kChunkWords / 2);
          scales[block] = byte_of(packed.scales, block);
        }
      }
    }
  }
}
