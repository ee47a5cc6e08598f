// The GEMM's main loop on the FP8 tensor cores, for prepared MXFP4 weights.
//
// A code times 2^d is a normal E4M3 number for d from -5 to 6. prepare() has found every row's scales within that span
// of its highest, so each block's eight magnitudes are a table of bytes, and decoding is a lookup.
#pragma once
#include "gemm_consumer.cuh"

struct Fp8Decoder {
  static constexpr int kTopExponent = 6;

  int highest_scale;

  // The main loop returns true sums.
  DEVICE float row_factor() const {
    return 1.0f;
  }

  DEVICE float unit() const {
    return E8m0::to_float(highest_scale) * power_of_two(-kTopExponent);
  }

  // Nibbles 0 to 3 and 4 to 7 of a word, as bytes. An all-zero block may have any scale: entry 0 stays zero.
  DEVICE void decode(u32 &low, u32 &high, u32 word, u32 scale) const {
    const u32 exponent = scale - highest_scale + kTopExponent;
    const u32 small_values = 0x3c383000 + exponent * 0x08080800; // 0, 0.5, 1, 1.5
    const u32 large_values = 0x4c484440 + exponent * 0x08080808; // 2, 3, 4, 6
    const u32 magnitudes = word & 0x77777777;
    low = permute(small_values, large_values, magnitudes) | (permute(word << 4, word, 0x5140) & 0x80808080);
    high = permute(small_values, large_values, magnitudes >> 16) | (permute(word << 4, word, 0x7362) & 0x80808080);
  }
};

template <> struct MainLoop<E4m3> {
  using Decode = Fp8Decoder;
  using Decoders = Fp8Decoder[kOwnPanels][2];
  static constexpr int kStepsBetweenPromotions = LAB_PROMOTE;

  DEVICE static void run(Consumer &consumer, Sums &sums, const Params &params, const Work &work) {
    Decoders decoders;
    UNROLL
    for (int i = 0; i < 2 * kOwnPanels; i++) {
      const int row = work.first_row + consumer.row_in_block(i / 2, i % 2);
      decoders[i / 2][i % 2] = {Weight::highest_scale(params.weight, work.batch, params.output.rows, row)};
    }
    const i64 first_token = work.batch * params.output.tokens + work.first_token;
    bool any_wide = false;
    UNROLL
    for (int token = 0; token < kTokens; token += kWarpSize) {
      any_wide |= params.token_factors[first_token + min(token + lane_index(), work.tokens - 1)] == 0.0f;
    }
    if (__any_sync(kAllLanes, any_wide)) {
      scale_each_chunk(consumer, sums, decoders, params.chunk_factors + first_token * Weight::kChunks, work);
    } else {
      scale_once(consumer, sums, decoders, params.token_factors + first_token, work);
    }
  }

private:
  DEVICE static void decode_chunk(u32 (&fragment)[4], const Fp8Decoder (&decoders)[2], const RowStep (&rows)[2],
                                  int chunk) {
    UNROLL
    for (int half = 0; half < 2; half++) {
      decoders[half].decode(fragment[half], fragment[2 + half], rows[half].words[chunk], rows[half].scales_of(chunk));
    }
  }

  // These tensor cores truncate to about 14 bits of the running sum, so the sum must not grow for long. Its leading
  // 8 bits move to `promoted` and the rest stays: exact, in half the registers that a second accumulator would take.
  DEVICE static void promote(float &first, float &second, u32 &promoted) {
    const float2 before = Bf16::unpack(promoted);
    first += before.x;
    second += before.y;
    promoted = Bf16::pack(first, second);
    const float2 after = Bf16::unpack(promoted);
    first -= after.x;
    second -= after.y;
  }

  DEVICE static void scale_once(Consumer &consumer, Sums &sums, const Decoders &decoders, const float *token_factors,
                                const Work &work) {
    auto decode = [&](u32(&fragments)[1][4], const RowStep(&rows)[2], int panel, int chunk) {
      decode_chunk(fragments[0], decoders[panel], rows, chunk);
    };
    u32 promoted[kOwnPanels][kPanelSums / 2] = {};
    // Warpgroups promote at different times, so that one always keeps the tensor cores busy.
    int run = kStepsBetweenPromotions - consumer.first_panel * kStepsBetweenPromotions / kPanels;
    for (int steps_left = work.end_step - work.first_step;; run = kStepsBetweenPromotions) {
      consumer.multiply<1>(sums, min(run, steps_left), decode);
      steps_left -= run;
      if (steps_left <= 0) {
        break;
      }
      UNROLL
      for (int i = 0; i < kOwnPanels * kPanelSums; i += 2) {
        float *pair = &sums[i / kPanelSums][i % kPanelSums];
        promote(pair[0], pair[1], promoted[i / kPanelSums][i % kPanelSums / 2]);
      }
      pin(sums);
    }

    UNROLL
    for (int i = 0; i < kOwnPanels * kPanelSums; i += 2) {
      const float2 leading = Bf16::unpack(promoted[i / kPanelSums][i % kPanelSums / 2]);
      sums[i / kPanelSums][i % kPanelSums] += leading.x;
      sums[i / kPanelSums][i % kPanelSums + 1] += leading.y;
    }
    pin(sums);
    __syncwarp(); // Keeps the loads below from rising to where there are no registers for them.
    UNROLL
    for (int index = 0; index < kPanelSums / 2; index++) {
      const float token_factor = token_factors[Consumer::token(index)];
      UNROLL
      for (int i = 0; i < 2 * kOwnPanels; i++) {
        sums[i / 2][Consumer::sum_index(index, i % 2)] *= token_factor * decoders[i / 2][i % 2].unit();
      }
    }
  }

  // The exact path for tokens whose blocks spread too far for one scale: each chunk's product is scaled by itself.
  DEVICE static void scale_each_chunk(Consumer &consumer, Sums &sums, const Decoders &decoders,
                                      const u16 *chunk_factors, const Work &work) {
    ROLLED
    for (int step = work.first_step; step < work.end_step; step++) {
      WeightStep weights;
      const int stage = consumer.acquire(weights);
      ROLLED
      for (int chunk = 0; chunk < min(kStepChunks, Weight::kChunks - step * kStepChunks); chunk++) {
        u32 fragments[kOwnPanels][4];
        UNROLL
        for (int panel = 0; panel < kOwnPanels; panel++) {
          decode_chunk(fragments[panel], decoders[panel], weights[panel], 0);
          drop_first_chunk(weights[panel][0]);
          drop_first_chunk(weights[panel][1]);
        }
        add_chunk(sums, fragments, decoders, consumer.shared.x[stage], chunk,
                  chunk_factors + step * kStepChunks + chunk);
      }
      __syncwarp();
      consumer.release(stage);
    }
  }

  DEVICE static void drop_first_chunk(RowStep &row) {
    row = {{row.words[1], row.words[2], row.words[3]}, {row.scales[0] >> 8}};
  }

  DEVICE static void add_chunk(Sums &sums, const u32 (&fragments)[kOwnPanels][4], const Decoders &decoders,
                               const StageActivations &x, int chunk, const u16 *factors) {
    UNROLL
    for (int group = 0; group < kTokens / kTokenGroup; group++) {
      // The swizzle exchanges a line's 16-byte units by the line's number.
      const u32 *line = reinterpret_cast<const u32 *>(x.lines[0][0][group * kTokenGroup + quad_index()]);
      const u32 x0 = line[(2 * chunk ^ quad_index()) * 4 + lane_in_quad()];
      const u32 x1 = line[((2 * chunk + 1) ^ quad_index()) * 4 + lane_in_quad()];
      UNROLL
      for (int panel = 0; panel < kOwnPanels; panel++) {
        float products[4] = {};
        mma<E4m3>(products, fragments[panel], x0, x1);
        UNROLL
        for (int i = 0; i < 4; i++) {
          const int token = Consumer::token(2 * group + i % 2);
          const float factor = Bf16::unpack(factors[token * Weight::kChunks]).x * decoders[panel][i / 2].unit();
          sums[panel][4 * group + i] += products[i] * factor;
        }
      }
    }
  }
};
