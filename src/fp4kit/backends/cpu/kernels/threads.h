// Sharing a loop among the threads of torch's own OpenMP runtime.
#pragma once
#include "interface.h"

typedef void (*Step)(const void* context, int64_t item, uint8_t* scratch);

typedef struct {
  Step step;
  const void* context;
  int64_t items;
  int64_t elements;       // Handled by all the items together. It decides whether other threads are worth waking.
  int64_t scratch_bytes;  // For each thread.
} Loop;

// Runs every item once, in any order and on any thread.
Status run_loop(Loop loop, int threads);
