// Weights, and a warp's weighted choice.
#pragma once

#include "../select/ptx.cuh"
#include "../select/warp.cuh"

namespace cuda_replay {

// exp((logit - top) / temperature), and 1 if both are the same infinity.
__device__ __forceinline__ float weight_of(float logit, float top, float scale) {
    return ptx::exp2(fminf((logit - top) * scale, 0.0f));
}

struct Pick {
    unsigned lane, item;
    // Where in the item the point fell: uniform again, for a choice within it.
    double fraction;
};

// Lays the first `count` weights of each lane end to end, and finds the one at `fraction` of their
// sum, which must be positive. It never finds a weight of 0, however the sums round.
template <unsigned N>
__device__ __forceinline__ Pick pick(const float (&weights)[N], double fraction, unsigned count = N) {
    double sum = weights[0];
#pragma unroll
    for (unsigned i = 1; i < N; ++i) {
        if (i >= count) break;
        sum += weights[i];
    }
    const double end = warp::running_sum(sum);
    const double before = __shfl_up_sync(warp::ALL_LANES, end, 1);
    double rest = fraction * warp::from_lane(LANES - 1, end) - (warp::lane() ? before : 0.0);

    // The last item that has weight and starts at or before the point.
    unsigned item = N;
    double offset = 0;
    float weight = 1;
#pragma unroll
    for (unsigned i = 0; i < N; ++i) {
        if (i >= count) break;
        if (weights[i] > 0 && rest >= 0) item = i, offset = rest, weight = weights[i];
        rest -= weights[i];
    }
    const unsigned lane = bit_width(warp::ballot(item < N)) - 1;
    return {lane, warp::from_lane(lane, item), warp::from_lane(lane, offset) / warp::from_lane(lane, weight)};
}

}  // namespace cuda_replay
