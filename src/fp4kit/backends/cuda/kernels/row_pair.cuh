// One thread's part of a tensor-core product's output: an even weight row and the next, for any token.
#pragma once
#include "activations.cuh"
#include "output.cuh"

template <typename Out> struct RowPair {
  const OutputArgs &args;
  int batch;
  int row;
  RowEpilogue even;
  RowEpilogue odd;

  DEVICE typename Out::Storage *destination(int token) const {
    return args.out.at<typename Out::Storage>(batch, token, row);
  }

  // For sums that have their token's scale already.
  DEVICE void store_at(typename Out::Storage *to, float2 sums, bool present = true) const {
    Out::store_pair(args, to, row, make_float2(even.apply(sums.x), odd.apply(sums.y)), present);
  }

  DEVICE void store(int token, float2 sums) const {
    if (args.token_scale.data) {
      const float factor = sum_part(*args.token_scale.at<float>(batch, token));
      sums = make_float2(sums.x * factor, sums.y * factor);
    }
    store_at(destination(token), sums);
  }
};

template <typename Out, typename Weight, typename Decode> struct PendingRowPair {
  int row;
  PendingEpilogue epilogues[2];
  Decode decoders[2];

  DEVICE void load(const OutputArgs &args, const PackedArgs &weight, int batch, int even_row) {
    row = even_row;
    UNROLL
    for (int i = 0; i < 2; i++) {
      epilogues[i].load(args, batch, row + i);
      decoders[i] = {Weight::highest_scale(weight, batch, args.rows, row + i)};
    }
  }

  DEVICE RowPair<Out> resolve(const OutputArgs &args, int batch) const {
    return {args, batch, row, epilogues[0].resolve(args, decoders[0].row_factor()),
            epilogues[1].resolve(args, decoders[1].row_factor())};
  }
};
