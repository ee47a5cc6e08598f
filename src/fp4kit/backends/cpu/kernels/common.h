// Small things that every kernel uses.
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "interface.h"

// Callers pass constants to these functions, and each call must become code of its own.
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 64")
// GCC unrolls a short loop before it tries to vectorise it, and then cannot.
#define KEEP_LOOP _Pragma("GCC unroll 1")

INLINE int64_t least(int64_t a, int64_t b) {
  return a < b ? a : b;
}

// These two are for values, where 32 bits keep a vector's lanes narrow.
INLINE int32_t smaller(int32_t a, int32_t b) {
  return a < b ? a : b;
}

INLINE int32_t larger(int32_t a, int32_t b) {
  return a > b ? a : b;
}

INLINE int64_t ceil_div(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

INLINE int64_t offset_of(Strides strides, int64_t matrix, int64_t row, int64_t column) {
  return matrix * strides.batch + row * strides.row + column * strides.column;
}
