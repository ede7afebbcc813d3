// Reductions and scans over a whole warp. Each adds in a fixed order.
#pragma once

#include "order.cuh"
#include "ptx.cuh"
#include "tuning.cuh"

namespace cuda_replay {

__device__ __forceinline__ unsigned divide_up(unsigned a, unsigned b) { return (a + b - 1) / b; }

// The bits that it takes to write `x`.
__device__ __forceinline__ unsigned bit_width(unsigned x) { return 32 - __clz(x); }

__device__ __forceinline__ unsigned pop_highest_bit(unsigned& mask) {
    const unsigned bit = bit_width(mask) - 1;
    mask ^= 1u << bit;
    return bit;
}

namespace warp {

constexpr unsigned ALL_LANES = 0xffffffff;

__device__ __forceinline__ unsigned lane() { return threadIdx.x % LANES; }
__device__ __forceinline__ unsigned ballot(bool vote) { return __ballot_sync(ALL_LANES, vote); }

template <typename T>
__device__ __forceinline__ T from_lane(unsigned lane, T x) {
    return __shfl_sync(ALL_LANES, x, lane);
}

__device__ __forceinline__ unsigned index() { return threadIdx.x / LANES; }

__device__ __forceinline__ unsigned min(unsigned x) { return __reduce_min_sync(ALL_LANES, x); }
__device__ __forceinline__ unsigned max(unsigned x) { return __reduce_max_sync(ALL_LANES, x); }
__device__ __forceinline__ float max(float not_nan) { return value_of(max(key_of(not_nan))); }
__device__ __forceinline__ uint4 max(uint4 v) { return {max(v.x), max(v.y), max(v.z), max(v.w)}; }

__device__ __forceinline__ uint64_t max(uint64_t x) {
    const unsigned high = max(unsigned(x >> 32));
    return uint64_t(high) << 32 | max(x >> 32 == high ? unsigned(x) : 0u);
}

__device__ __forceinline__ unsigned sum(unsigned x) { return __reduce_add_sync(ALL_LANES, x); }

// Over each group of `WIDTH` lanes.
template <unsigned WIDTH = LANES>
__device__ __forceinline__ float sum(float x) {
#pragma unroll
    for (unsigned step = 1; step < WIDTH; step *= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
    return x;
}

// The sum over this lane and those before it.
__device__ __forceinline__ unsigned running_sum(unsigned x) {
#pragma unroll
    for (unsigned step = 1; step < LANES; step *= 2) x = ptx::add_lane_below(x, step);
    return x;
}

// The same, for the first `WIDTH` lanes.
template <unsigned WIDTH>
__device__ __forceinline__ double running_sum(double x) {
#pragma unroll
    for (unsigned step = 1; step < WIDTH; step *= 2) {
        x = fma(__shfl_up_sync(ALL_LANES, x, step), lane() >= step ? 1.0 : 0.0, x);
    }
    return x;
}

}  // namespace warp
}  // namespace cuda_replay
