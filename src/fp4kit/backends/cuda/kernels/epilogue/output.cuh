// The epilogue of every GEMM: fp32 accumulators times the tensor scales, plus the bias, rounded once and stored.
#pragma once
#include "common/floats.cuh"
#include "epilogue/gates.cuh"

struct OutputArgs {
  View out;
  View bias;
  View row_scale;
  View token_scale;
  FloatType bias_type;
  i64 tokens;
  i64 rows;
};

// This turns one weight row's accumulator into its result.
struct RowEpilogue {
  float factor;
  float bias;

  DEVICE float apply(float sum) const {
    return fmaf(sum, factor, bias);
  }
};

// This is a RowEpilogue whose loads are in flight. Loading before the main loop and resolving after it hides the
// latency.
struct PendingEpilogue {
  float scale = 1.0f;
  u32 bias_bits = 0;

  DEVICE void load(const OutputArgs& args, int batch, int row) {
    row = min(row, int(args.rows) - 1);
    if (args.row_scale.data) {
      scale = *args.row_scale.at<float>(batch, row);
    }
    if (args.bias.data) {
      bias_bits = load_float_bits(args.bias.data, args.bias.offset(batch, 0, row), args.bias_type);
    }
  }

  DEVICE RowEpilogue resolve(const OutputArgs& args, float decoder_factor) const {
    return {scale * decoder_factor, float_of(bias_bits, args.bias_type)};
  }
};

// This holds the results of an even row and the next. Putting them in order is cheaper once they are packed.
struct ResultPair {
  float2 values;
  bool reversed;

  DEVICE float2 in_order() const {
    return reversed ? make_float2(values.y, values.x) : values;
  }
};

// kPaired says that the results of an even row and the next are adjacent, aligned, and both there or both not.
//
// Stores are predicated by hand. Around a plain `if` the compiler would branch, once for each of a tile's results.
template <typename Type, bool kPaired>
struct Output {
  using Storage = typename Type::Storage;

  DEVICE static int column(int row) {
    return row;
  }

  DEVICE static void store(Storage* destination, float value, bool present = true) {
    if constexpr (kSame<Type, Fp32>) {
      asm volatile(IF_PRESENT("st.global.f32 [%1], %2;")::"r"(u32(present)), "l"(destination), "f"(value));
    } else {
      const u16 bits = Type::pack(value, 0.0f);
      asm volatile(IF_PRESENT("st.global.b16 [%1], %2;")::"r"(u32(present)), "l"(destination), "h"(bits));
    }
  }

  // `destination` belongs to the even `row`, and `present` is for that row.
  DEVICE static void store_pair(const OutputArgs& args, Storage* destination, int row, ResultPair pair, bool present) {
    const float2 values = pair.in_order();
    if constexpr (kPaired && kSame<Type, Fp32>) {
      asm volatile(IF_PRESENT("st.global.v2.f32 [%1], {%2, %3};")::"r"(u32(present)), "l"(destination), "f"(values.x),
                   "f"(values.y));
    } else if constexpr (kPaired) {
      const u32 word = __byte_perm(Type::pack(pair.values.x, pair.values.y), 0, pair.reversed ? 0x1032 : 0x3210);
      asm volatile(IF_PRESENT("st.global.b32 [%1], %2;")::"r"(u32(present)), "l"(destination), "r"(word));
    } else {
      store(destination, values.x, present);
      store(destination + args.out.column_stride, values.y, present && row + 1 < int(args.rows));
    }
  }
};

// In a gated output each pair of rows is a gate and its up value, and makes one result.
template <typename Type, typename Gate>
struct GatedOutput {
  using Storage = typename Type::Storage;

  DEVICE static int column(int row) {
    return u32(row) / 2;
  }

  DEVICE static void store_pair(const OutputArgs&, Storage* destination, int, ResultPair pair, bool present) {
    Output<Type, false>::store(destination, result(pair), present);
  }

  // This is for 16-bit types only.
  DEVICE static u16 bits(ResultPair pair) {
    return Type::pack(result(pair), 0.0f);
  }

 private:
  DEVICE static float result(ResultPair pair) {
    const float2 values = pair.in_order();
    return Gate::apply(values.x, values.y);
  }
};

// Here each row makes its own result, so the rows and the stores are those of a plain output.
template <typename Type, bool kPaired>
struct SquaredReluOutput {
  using Storage = typename Type::Storage;

  DEVICE static int column(int row) {
    return row;
  }

  DEVICE static void store_pair(const OutputArgs& args, Storage* destination, int row, ResultPair pair, bool present) {
    const float2 values = make_float2(squared_relu(pair.values.x), squared_relu(pair.values.y));
    Output<Type, kPaired>::store_pair(args, destination, row, {values, pair.reversed}, present);
  }
};
