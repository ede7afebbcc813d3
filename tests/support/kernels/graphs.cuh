// Indexing and delays for the kernels that test and time graphs.
#pragma once

#include <stddef.h>

static __device__ __forceinline__ size_t first_index() {
    return static_cast<size_t>(blockIdx.x) * blockDim.x + threadIdx.x;
}

#define FOR_EACH(i, len) \
    for (size_t i = first_index(); i < (len); i += static_cast<size_t>(gridDim.x) * blockDim.x)

static __device__ __forceinline__ unsigned long long now_ns() {
    unsigned long long time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time) : : "memory");
    return time;
}

static __device__ __forceinline__ void sleep_us(unsigned delay_us) {
    if (delay_us == 0) return;
    const unsigned long long end = now_ns() + 1000ull * delay_us;
    while (now_ns() < end) __nanosleep(200);
}
