// Compiles all the kernels for one instruction set, and exports them under the name KERNELS. The including file
// defines:
//
//   Floats, kLanes          a vector of floats, and how many it holds
//   multiply_add, sum_lanes
//   kChunk, decode_chunk    how many weights are decoded together, and their exact values as vectors
//   element_at              which element of a chunk lands at each position of those vectors
//   kTileTokens             how many tokens share one decoding
//   kMostTokens             see Kernels
#pragma once
#include "slabs.h"

EXPORT const Kernels KERNELS = {quantize, dequantize, linear, stage, decode_slab, finish_slab, kChunk, kMostTokens};
