// Counters of the internal paths taken, which let a test prove that each one ran.
#pragma once

#include <stdint.h>

namespace cuda_replay {

// Extra histograms of a top-k, and rows whose k-th was one of very many equal elements.
constexpr unsigned PATH_RECOUNTED = 0;
constexpr unsigned PATH_FLOODED = 1;
constexpr unsigned SELECT_PATHS = 2;

// Rows of the sampler, and their rounds of proposals that all failed.
constexpr unsigned PATH_GREEDY = 2;
constexpr unsigned PATH_WHOLE_ROW = 3;
constexpr unsigned PATH_SHORTLIST = 4;
constexpr unsigned PATH_WIDE_TOP_K = 5;
constexpr unsigned PATH_REDRAWN = 6;
constexpr unsigned SAMPLE_PATHS = 7;

// `paths` may be null.
__device__ __forceinline__ void count(uint64_t* paths, unsigned path) {
    if (paths) atomicAdd(reinterpret_cast<unsigned long long*>(paths + path), 1);
}

}  // namespace cuda_replay
