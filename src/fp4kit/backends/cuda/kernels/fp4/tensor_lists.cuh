// The arguments of an FP4 operand that is several allocations, all in one layout. Each stands in for `PackedArgs`.
#pragma once
#include "fp4/operands.cuh"

struct RowPlace {
  PackedArgs tensor;
  int batch;
  int row;
};

// The rows of each part follow those of the one before, as up rows follow gate rows. Unused parts start past any row.
template <int kParts>
struct StackedRows {
  struct {
    PackedArgs tensor;
    i64 first_row;
  } parts[kParts];

  DEVICE RowPlace locate(int batch, int row) const {
    int part = 0;
    UNROLL
    for (int i = 1; i < kParts; i++) {
      part += row >= int(parts[i].first_row);
    }
    return {parts[part].tensor, batch, row - int(parts[part].first_row)};
  }
};

// Each part is one matrix of the batch.
template <int kParts>
struct ListedMatrices {
  PackedArgs parts[kParts];

  DEVICE RowPlace locate(int batch, int row) const {
    return {parts[batch], 0, row};
  }
};
