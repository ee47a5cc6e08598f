// The reduction of split-K, over the kCtas CTAs of a cluster and the kCtaSplitK slices of threads in each.
//
// Every slice's thread t holds partial accumulators of the same outputs, in kUnits units of kWidth. Each unit has an
// owning slice. The others write theirs straight into its shared memory, and it adds them in a fixed order. That needs
// no workspace and no atomics, and is deterministic. A slice's rank is cta * kCtaSplitK + slice.
#pragma once
#include "ptx/barriers.cuh"

template <int kThreads, int kUnits, int kWidth, int kCtas, int kCtaSplitK = 1>
struct SplitKReduction {
  static constexpr int kRanks = kCtas * kCtaSplitK;
  static constexpr int kShare = ceil_div(kUnits, kRanks);

  struct alignas(kWidth * sizeof(float)) Unit {
    float acc[kWidth];
  };

  Unit inbox[kRanks > 1 ? kCtaSplitK * (kRanks - 1) * kShare * kThreads : 1];

  DEVICE static constexpr int owner(int unit) {
    return unit / kShare;
  }

  // One thread calls this with a Barrier for each slice. A cluster barrier must follow before the exchange.
  DEVICE static void init(Barrier* received, int cta) {
    UNROLL
    for (int slice = 0; slice < kCtaSplitK; slice++) {
      const int owned_units = max(min(kUnits - (cta * kCtaSplitK + slice) * kShare, kShare), 0);
      received[slice].init(1 + (kCtaSplitK - 1) * kThreads);
      received[slice].arrive_and_expect(owned_units * (kRanks - kCtaSplitK) * kThreads * sizeof(Unit));
    }
    Barrier::publish_inits();
  }

  // Leaves the complete accumulators in the units that this slice owns.
  DEVICE void exchange(float* acc, Barrier* received, int rank, int thread) {
    UNROLL
    for (int to = 0; to <= owner(kUnits - 1); to++) {
      if (to != rank) {
        give(acc, received[to % kCtaSplitK], rank, to, thread);
      }
    }
    UNROLL
    for (int to = 0; to <= owner(kUnits - 1); to++) {
      if (to == rank) {
        received[to % kCtaSplitK].wait(0);
        take(acc, to, thread);
      }
    }
  }

 private:
  DEVICE Unit* slots(int to, int sender, int thread) {
    return &inbox[(to % kCtaSplitK * (kRanks - 1) + sender) * kShare * kThreads + thread];
  }

  DEVICE static constexpr int units_of(int rank) {
    return smaller(kShare, kUnits - rank * kShare);
  }

  DEVICE void give(const float* acc, Barrier& received, int rank, int to, int thread) {
    const float* share = acc + to * kShare * kWidth;
    Unit* slot = slots(to, rank - (rank > to), thread);
    if (kCtaSplitK > 1 && (kCtas == 1 || to / kCtaSplitK == rank / kCtaSplitK)) {
      UNROLL
      for (int unit = 0; unit < units_of(to); unit++) {
        store_words<kWidth>(slot + unit * kThreads, reinterpret_cast<const u32*>(share + unit * kWidth));
      }
      received.arrive();
    } else {
      const u32 remote = in_cta(shared_address(slot), to / kCtaSplitK);
      UNROLL
      for (int unit = 0; unit < units_of(to); unit++) {
        send_floats<kWidth>(remote + unit * kThreads * sizeof(Unit), share + unit * kWidth,
                            in_cta(received.address(), to / kCtaSplitK));
      }
    }
  }

  DEVICE void take(float* acc, int rank, int thread) {
    UNROLL
    for (int i = 0; i < units_of(rank) * (kRanks - 1); i++) {
      const int unit = i % units_of(rank);
      const Unit part = slots(rank, i / units_of(rank), thread)[unit * kThreads];
      UNROLL
      for (int j = 0; j < kWidth; j++) {
        acc[(rank * kShare + unit) * kWidth + j] += part.acc[j];
      }
    }
  }
};
