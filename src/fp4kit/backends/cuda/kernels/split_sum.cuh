// Adding up a split of K over the kBlocks blocks of a cluster, and over kTeams teams of threads in each.
//
// Every team's thread t holds partial sums of the same outputs, in kUnits units of kWidth. Each unit has an owning
// team. The others write theirs straight into its shared memory, and it adds them in a fixed order. That needs no
// workspace and no atomics, and is deterministic. A team's rank is block * kTeams + team.
#pragma once
#include "barriers.cuh"

template <int kThreads, int kUnits, int kWidth, int kBlocks, int kTeams = 1>
struct SplitSum {
  static constexpr int kRanks = kBlocks * kTeams;
  static constexpr int kShare = ceil_div(kUnits, kRanks);

  struct alignas(kWidth * sizeof(float)) Unit {
    float sums[kWidth];
  };

  Unit inbox[kRanks > 1 ? kTeams * (kRanks - 1) * kShare * kThreads : 1];

  DEVICE static constexpr int owner(int unit) {
    return unit / kShare;
  }

  // One thread calls this with a Barrier for each team. A cluster barrier must follow before the exchange.
  DEVICE static void init(Barrier* received, int block) {
    UNROLL
    for (int team = 0; team < kTeams; team++) {
      const int owned_units = max(min(kUnits - (block * kTeams + team) * kShare, kShare), 0);
      received[team].init(1 + (kTeams - 1) * kThreads);
      received[team].arrive_and_expect(owned_units * (kRanks - kTeams) * kThreads * sizeof(Unit));
    }
    Barrier::publish_inits();
  }

  // Leaves the totals in the units that this team owns.
  DEVICE void exchange(float* sums, Barrier* received, int rank, int thread) {
    UNROLL
    for (int to = 0; to <= owner(kUnits - 1); to++) {
      if (to != rank) {
        give(sums, received[to % kTeams], rank, to, thread);
      }
    }
    UNROLL
    for (int to = 0; to <= owner(kUnits - 1); to++) {
      if (to == rank) {
        received[to % kTeams].wait(0);
        take(sums, to, thread);
      }
    }
  }

 private:
  DEVICE Unit* slots(int to, int sender, int thread) {
    return &inbox[(to % kTeams * (kRanks - 1) + sender) * kShare * kThreads + thread];
  }

  DEVICE static constexpr int units_of(int rank) {
    return smaller(kShare, kUnits - rank * kShare);
  }

  DEVICE void give(const float* sums, Barrier& received, int rank, int to, int thread) {
    const float* share = sums + to * kShare * kWidth;
    Unit* slot = slots(to, rank - (rank > to), thread);
    if (kTeams > 1 && (kBlocks == 1 || to / kTeams == rank / kTeams)) {
      UNROLL
      for (int unit = 0; unit < units_of(to); unit++) {
        store_words<kWidth>(slot + unit * kThreads, reinterpret_cast<const u32*>(share + unit * kWidth));
      }
      received.arrive();
    } else {
      const u32 remote = in_block(shared_address(slot), to / kTeams);
      UNROLL
      for (int unit = 0; unit < units_of(to); unit++) {
        send(remote + unit * kThreads * sizeof(Unit), share + unit * kWidth, in_block(received.address(), to / kTeams));
      }
    }
  }

  DEVICE void take(float* sums, int rank, int thread) {
    UNROLL
    for (int i = 0; i < units_of(rank) * (kRanks - 1); i++) {
      const int unit = i % units_of(rank);
      const Unit part = slots(rank, i / units_of(rank), thread)[unit * kThreads];
      UNROLL
      for (int j = 0; j < kWidth; j++) {
        sums[(rank * kShare + unit) * kWidth + j] += part.sums[j];
      }
    }
  }

  DEVICE static void send(u32 slot, const float* sums, u32 received) {
    if constexpr (kWidth == 2) {
      asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::"r"(slot),
                   "f"(sums[0]), "f"(sums[1]), "r"(received)
                   : "memory");
    } else {
      asm volatile(
          "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(slot),
          "f"(sums[0]), "f"(sums[1]), "f"(sums[2]), "f"(sums[3]), "r"(received)
          : "memory");
    }
  }
};
