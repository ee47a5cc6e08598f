// One thread's part of a tensor-core GEMM's epilogue: an even weight row and the next, for any token.
#pragma once
#include "epilogue/output.cuh"
#include "fp4/activations.cuh"

// Returns the part of a token's tensor scale that is not in the operand. There must be such a scale.
DEVICE float token_factor(const OutputArgs& args, int batch, int token) {
  return accumulator_part(*args.token_scale.at<float>(batch, min(token, int(args.tokens) - 1)));
}

template <typename Out>
struct RowPair {
  const OutputArgs& args;
  int row;
  bool reversed;  // If so, the thread has the odd row's accumulators first.
  RowEpilogue first;
  RowEpilogue second;

  DEVICE bool exists() const {
    return row < int(args.rows);
  }

  // The accumulators must have their token's factor already.
  DEVICE float2 results(float2 acc) const {
    return make_float2(first.apply(acc.x), second.apply(acc.y));
  }

  // `present` must be false unless the pair exists.
  DEVICE void store(typename Out::Storage* to, float2 results, bool present) const {
    Out::store_pair(args, to, row, {results, reversed}, present);
  }
};

template <typename Out, typename Weight, typename Order, typename Decode>
struct PendingRowPair {
  int row;
  bool reversed;
  PendingEpilogue epilogues[2];
  Decode decoders[2];

  DEVICE void load(const OutputArgs& args, const typename Weight::Args& weight, int batch, int first_row) {
    row = first_row & ~1;
    reversed = first_row % 2;
    UNROLL
    for (int i = 0; i < 2; i++) {
      epilogues[i].load(args, batch, Order::stored(first_row ^ i));
      decoders[i] = {Weight::highest_scale(weight, batch, args.rows, Order::stored(first_row ^ i))};
    }
  }

  DEVICE RowPair<Out> resolve(const OutputArgs& args) const {
    return {args, row, reversed, epilogues[0].resolve(args, decoders[0].row_factor()),
            epilogues[1].resolve(args, decoders[1].row_factor())};
  }
};
