// mbarriers in shared memory, and clusters of CTAs (sm_90 and later).
#pragma once
#include "ptx/memory.cuh"

// Returns the address that the same shared variable has in CTA `rank` of the cluster.
DEVICE u32 in_cta(u32 address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// These are the two halves of a cluster-wide barrier. It orders no memory but the initialisation of Barriers.
DEVICE void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

DEVICE void cluster_wait() {
  asm volatile("barrier.cluster.wait;" ::: "memory");
}

// A phase ends when all its arrivals have come and all the bytes that it expects have been written.
struct Barrier {
  u64 state;

  DEVICE u32 address() const {
    return shared_address(&state);
  }

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  DEVICE static void publish_inits() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  DEVICE void arrive_and_expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // These two are predicated by hand, because a branch between wgmmas makes ptxas serialise them.
  DEVICE void arrive(bool present) {
    asm volatile(IF_PRESENT("mbarrier.arrive.shared::cta.b64 _, [%1];")::"r"(u32(present)), "r"(address()) : "memory");
  }

  DEVICE void arrive_in_cta(int rank, bool present) {
    asm volatile(IF_PRESENT("mbarrier.arrive.shared::cluster.b64 _, [%1];")::"r"(u32(present)),
                 "r"(in_cta(address(), rank))
                 : "memory");
  }

  // Keeps the phase open until this thread's copy_async calls have landed.
  DEVICE void include_async_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Arrives when this thread's copy_async calls have landed.
  DEVICE void arrive_after_async_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  DEVICE bool has_completed(u32 parity) const {
    u32 done;
    asm volatile(
        "{ .reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2; selp.u32 %0, 1, 0, done; }"
        : "=r"(done)
        : "r"(address()), "r"(parity)
        : "memory");
    return done;
  }

  DEVICE void wait(u32 parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }
};

// Writes to another CTA's shared memory, and counts the bytes on a Barrier there. Both addresses come from `in_cta`.
template <int kWidth>
DEVICE void send_floats(u32 slot, const float* values, u32 received) {
  if constexpr (kWidth == 2) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::"r"(slot),
                 "f"(values[0]), "f"(values[1]), "r"(received)
                 : "memory");
  } else {
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(slot),
        "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(received)
        : "memory");
  }
}
