// Fills the tables of formats.h when the library is loaded.
#include "formats.h"

Tables tables;

static float element(int code) {
  const float magnitude = from_e2m1(code & ~kCodeSign);
  return code & kCodeSign ? -magnitude : magnitude;
}

static float e8m0_scale(int byte) {
  if (byte == kE8m0Nan) {
    return float_of(kNanBits);
  }
  return byte ? power_of_two(byte - kBias) : 0x1p-127f;
}

static float e4m3_scale(int byte) {
  const int fields = byte & ~kE4m3Sign;
  const float magnitude = fields == kE4m3Nan ? float_of(kNanBits) : from_e4m3(fields);
  return byte & kE4m3Sign ? -magnitude : magnitude;
}

static void fill_scale(Format format, int byte, float scale) {
  tables.scales[format][byte] = scale;
  for (int code = 0; code < kCodes; code++) {
    const uint16_t product = to_bfloat16(element(code) * scale);
    tables.scaled_codes[format][byte].low[code] = (uint8_t)product;
    tables.scaled_codes[format][byte].high[code] = product >> 8;
  }
}

__attribute__((constructor)) static void fill_tables(void) {
  for (int byte = 0; byte < kByteValues; byte++) {
    fill_scale(kMxfp4, byte, e8m0_scale(byte));
    fill_scale(kNvfp4, byte, e4m3_scale(byte));
    tables.pairs[byte][0] = element(byte & kCodeMask);
    tables.pairs[byte][1] = element(byte >> kCodeBits);
  }
}
