#include "common/config.cuh"

// `build` defines the macros for each shape and plan.
struct Config {
  using Codes = Strided<SIZE_K / 2, 1, SIZE_K % 32 == 0 ? 16 : 8>;
  using Scales = Strided<SIZE_K / 16, 1, SIZE_K % 32 == 0 ? 2 : 1>;
  using Weight = Packed<Nvfp4, Codes, Scales, SIZE_K, false>;
  using X = Weight;
  using Out = Output<Fp16, false>;
  static constexpr int kLanes = LANES;
  static constexpr int kRowGroups = ROW_GROUPS;
  static constexpr int kGroupRows = GROUP_ROWS;
  static constexpr bool kWholeTiles = WHOLE_TILES;
  static constexpr bool kWideRows = WIDE && SIZE_K % 64 == 0;
  static constexpr int kCtasPerSm = CTAS_PER_SM;
};

#include "gemv/gemv.cu"

// The task has no bias and no tensor scales, so their pointers stay null and the compiler drops their code.
extern "C" __global__ void __launch_bounds__(kThreads, Config::kCtasPerSm)
    nvfp4_gemv(const u8* a, const u8* sfa, const u8* b, const u8* sfb, void* c, int rows, int vector_rows) {
  constexpr i64 kRowCodes = SIZE_K / 2;
  constexpr i64 kRowScales = SIZE_K / 16;
  Params params{};
  params.weight = {a, sfa, rows * kRowCodes, rows * kRowScales};
  params.x = {b, sfb, vector_rows * kRowCodes, vector_rows * kRowScales};
  params.output.out = {c, rows, 0, 1};
  params.output.tokens = 1;
  params.output.rows = rows;
  gemv(params);
}
