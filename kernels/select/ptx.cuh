// The instructions that CUDA C++ does not spell. Before sm_90 a cluster is one block.
#pragma once

#include <stdint.h>

namespace cuda_replay::ptx {

template <typename T>
__device__ __forceinline__ T& dynamic_shared() {
    extern __shared__ uint4 memory[];
    // Otherwise the address is worked out again at many uses, from a slow special register.
    uint32_t address = __cvta_generic_to_shared(memory);
    asm volatile("" : "+r"(address));
    return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// Within two units in the last place, and 0 below 2^-126.
__device__ __forceinline__ float exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Within one unit in the last place, for `x` from 2^-126 to 2^126.
__device__ __forceinline__ float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// NaN if either is, where fminf gives the other.
__device__ __forceinline__ float min_or_nan(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

// Takes 1 from `count` if `a` is less than the number with these halves.
__device__ __forceinline__ void subtract_if_less(unsigned& count, uint64_t a, uint32_t low,
                                                 uint32_t high) {
    asm("{ .reg .u32 t; sub.cc.u32 t, %1, %3; subc.cc.u32 t, %2, %4; subc.u32 %0, %0, 0; }"
        : "+r"(count)
        : "r"(uint32_t(a)), "r"(uint32_t(a >> 32)), "r"(low), "r"(high));
}

// a * b + c, rounded down and held between 0 and 1. NaN gives 0.
__device__ __forceinline__ float saturating_fma_down(float a, float b, float c) {
    asm("fma.rm.sat.f32 %0, %0, %1, %2;" : "+f"(a) : "f"(b), "f"(c));
    return a;
}

// Has `value` computed by this point, rather than where it is next used.
__device__ __forceinline__ void settle(unsigned& value) { asm volatile("" : "+r"(value)); }

// Adds the value of the lane `step` below, if there is one. The shuffle itself says whether.
__device__ __forceinline__ unsigned add_lane_below(unsigned value, unsigned step) {
    asm volatile(
        "{ .reg .pred p; .reg .u32 below; shfl.sync.up.b32 below|p, %0, %1, 0, -1;"
        "  @p add.u32 %0, %0, below; }"
        : "+r"(value)
        : "r"(step));
    return value;
}

// A barrier among the block's first `threads`, which are whole warps.
__device__ __forceinline__ void synchronize_first(unsigned threads) {
    asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory");
}

#if __CUDA_ARCH__ >= 900

constexpr bool HAS_CLUSTERS = true;

__device__ __forceinline__ uint32_t address(const void* shared) {
    return uint32_t(__cvta_generic_to_shared(shared));
}

__device__ __forceinline__ uint32_t address_in(unsigned block, const void* shared) {
    uint32_t remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address(shared)), "r"(block));
    return remote;
}

// Only an upper bound, in principle.
__device__ __forceinline__ unsigned multiprocessors() {
    unsigned count;
    asm("mov.u32 %0, %%nsmid;" : "=r"(count));
    return count;
}

// The address and the size are multiples of 16.
__device__ __forceinline__ void prefetch_into_l2(const void* global, unsigned bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
}

// Prepares a barrier for one local arrival a phase, and for other blocks' stores.
__device__ __forceinline__ void init_barrier(uint64_t* barrier) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(address(barrier)) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ __forceinline__ void cluster_arrive() {
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

__device__ __forceinline__ void cluster_wait() {
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

__device__ __forceinline__ void expect_bytes(uint64_t* barrier, unsigned bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address(barrier)),
                 "r"(bytes)
                 : "memory");
}

__device__ __forceinline__ void wait_for_phase(uint64_t* barrier, unsigned parity) {
    unsigned done;
    do {
        asm volatile(
            "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
            "  selp.u32 %0, 1, 0, p; }"
            : "=r"(done)
            : "r"(address(barrier)), "r"(parity)
            : "memory");
    } while (!done);
}

// Stores to `block`'s copy of `place`, and counts the bytes on its copy of `barrier`.
__device__ __forceinline__ void store_in(unsigned block, uint32_t* place, uint32_t value,
                                         uint64_t* barrier) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                     address_in(block, place)),
                 "r"(value), "r"(address_in(block, barrier))
                 : "memory");
}

__device__ __forceinline__ void store_in(unsigned block, uint64_t* place, uint64_t value,
                                         uint64_t* barrier) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];" ::"r"(
                     address_in(block, place)),
                 "l"(value), "r"(address_in(block, barrier))
                 : "memory");
}

__device__ __forceinline__ void store_in(unsigned block, uint4* place, uint4 value,
                                         uint64_t* barrier) {
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
        " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(address_in(block, place)),
        "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "r"(address_in(block, barrier))
        : "memory");
}

#else

constexpr bool HAS_CLUSTERS = false;

__device__ inline unsigned multiprocessors() { return 0; }
__device__ inline void prefetch_into_l2(const void*, unsigned) {}
__device__ inline void init_barrier(uint64_t*) {}
__device__ inline void cluster_arrive() {}
__device__ inline void cluster_wait() {}
__device__ inline void expect_bytes(uint64_t*, unsigned) {}
__device__ inline void wait_for_phase(uint64_t*, unsigned) {}
template <typename T>
__device__ void store_in(unsigned, T*, T, uint64_t*) {}

#endif

}  // namespace cuda_replay::ptx
