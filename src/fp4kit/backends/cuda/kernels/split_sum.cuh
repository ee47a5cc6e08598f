// Adding up a split of K over the blocks of a cluster.
//
// Every block's thread t holds partial sums of the same outputs, in kUnits units of kWidth. Each unit has an owning
// block. The others write theirs straight into its shared memory, and it adds them in a fixed order. That needs no
// workspace and no atomics, and is deterministic.
#pragma once
#include "barriers.cuh"

template <int kThreads, int kUnits, int kWidth, int kSplit> struct SplitSum {
  static constexpr int kShare = ceil_div(kUnits, kSplit);

  struct alignas(kWidth * sizeof(float)) Unit {
    float sums[kWidth];
  };

  Unit inbox[kSplit > 1 ? (kSplit - 1) * kShare * kThreads : 1];

  DEVICE static constexpr int owner(int unit) {
    return unit / kShare;
  }

  // One thread calls this, and a cluster barrier must follow before the exchange.
  DEVICE static void init(Barrier &received, int rank) {
    const int owned_units = max(min(kUnits - rank * kShare, kShare), 0);
    received.init(1);
    Barrier::publish_inits();
    received.arrive_and_expect(owned_units * (kSplit - 1) * kThreads * sizeof(Unit));
  }

  // Leaves the totals in the units that this block owns.
  DEVICE void exchange(float *sums, Barrier &received, int rank, int thread) {
    UNROLL
    for (int to = 0; to <= owner(kUnits - 1); to++) {
      if (to != rank) {
        const u32 slots = in_block(shared_address(slot(rank - (rank > to), 0, thread)), to);
        UNROLL
        for (int unit = to * kShare; unit < smaller((to + 1) * kShare, kUnits); unit++) {
          send(slots + unit % kShare * kThreads * sizeof(Unit), sums + unit * kWidth, in_block(received.address(), to));
        }
      }
    }
    received.wait(0);
    UNROLL
    for (int unit = 0; unit < kUnits; unit++) {
      if (owner(unit) == rank) {
        UNROLL
        for (int sender = 0; sender < kSplit - 1; sender++) {
          const Unit part = *slot(sender, unit % kShare, thread);
          UNROLL
          for (int i = 0; i < kWidth; i++) {
            sums[unit * kWidth + i] += part.sums[i];
          }
        }
      }
    }
  }

private:
  DEVICE Unit *slot(int sender, int unit_in_share, int thread) {
    return &inbox[(sender * kShare + unit_in_share) * kThreads + thread];
  }

  DEVICE static void send(u32 slot, const float *sums, u32 received) {
    if constexpr (kWidth == 2) {
      asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::"r"(slot),
                   "f"(sums[0]), "f"(sums[1]), "r"(received)
                   : "memory");
    } else {
      asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(slot),
                   "f"(sums[0]), "f"(sums[1]), "f"(sums[2]), "f"(sums[3]), "r"(received)
                   : "memory");
    }
  }
};
