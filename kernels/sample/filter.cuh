// Top-p and min-p, by rejection.
#pragma once

#include "../select/paths.cuh"
#include "adjustment.cuh"
#include "pick.cuh"
#include "random.cuh"

namespace cuda_replay {

// Each filter keeps a prefix of the ranking, so the first of some proposals
// from a longer prefix that lands inside both has the right distribution. Those that land outside
// shorten the prefix to what is ahead of them. Top-k's `limit`, unless it is 0, comes first.
template <typename Tokens>
__device__ __forceinline__ Rank draw_filtered(Tokens& tokens, Rank limit,
                                              const SlotSettings& settings, Fractions& fractions,
                                              uint64_t* paths) {
    constexpr unsigned N = Tokens::PROPOSALS;
    const Rank least = Rank(key_of(nan_as_lowest(__fadd_ru(tokens.top(), settings.min_p_gap))))
                       << 32;
    Rank proposals[N] = {}, limits[N];
    float masses[N];
#pragma unroll
    for (unsigned j = 0; j < N; ++j) limits[j] = limit, masses[j] = tokens.mass();
    double nucleus = 0;
#pragma unroll 1
    for (unsigned attempt = 0;; attempt += N) {
        if (limits[0]) tokens.keep_from(limits, masses);
        if (attempt == 0) {
            nucleus = settings.top_p < 1 ? double(settings.top_p) * masses[0] : INFINITY;
        } else {
#pragma unroll
            for (unsigned j = 0; j < N; ++j) {
                if (proposals[j] >= least && masses[j] < nucleus) return proposals[j];
            }
            if (Cluster::is_first_thread()) count(paths, PATH_REDRAWN);
        }
        tokens.propose([&](unsigned j) { return fractions.of(attempt + j); }, proposals);
        // A proposal behind an earlier one matters only if that is outside, and then so is it.
        limit = least;
#pragma unroll
        for (unsigned j = 0; j < N; ++j) {
            if (proposals[j] >= limit) {
                const float all_others =
                    masses[N - 1] - weight_of(value_in(proposals[j]), tokens.top(), settings.scale);
                if (limit == least && all_others < nucleus) return proposals[j];
                limit = proposals[j] + 1;
            }
            limits[j] = limit;
        }
    }
}

}  // namespace cuda_replay
