// Weights, and a warp's weighted choice.
#pragma once

#include "../select/warp.cuh"

namespace cuda_replay {

// exp((logit - top) / temperature), and 1 if both are the same infinity.
__device__ __forceinline__ float weight_of(float logit, float top, float scale) {
    return ptx::exp2(fminf((logit - top) * scale, 0.0f));
}

// The lanes' weights laid end to end, and a point among them. The sum must be positive.
struct Landing {
    // The last lane that has weight and starts at or before the point, so never one of weight 0.
    unsigned lane;
    // How far the point is past this lane's start. In the chosen lane it is below the weight.
    double offset;
};

template <unsigned WIDTH = LANES>
__device__ __forceinline__ Landing land(double weight, double fraction) {
    const double end = warp::running_sum<WIDTH>(weight);
    const double start = __shfl_up_sync(warp::ALL_LANES, end, 1);
    const double offset = fraction * warp::from_lane(WIDTH - 1, end) - (warp::lane() ? start : 0.0);
    const unsigned lanes = warp::ballot(warp::lane() < WIDTH && weight > 0 && offset >= 0);
    const double last = weight * (1 - 0x1p-52);
    return {bit_width(lanes) - 1, offset < last ? offset : last};
}

// The quotient to 46 bits, which is uniform again for a choice within the weight.
__device__ __forceinline__ double fraction_of(double offset, float weight) {
    const double rough = __fdividef(1.0f, weight);
    return offset * (rough * (2 - weight * rough));
}

struct Part {
    unsigned index;
    double fraction;
};

// The lane at `fraction` of the first `WIDTH` lanes' weights.
template <unsigned WIDTH>
__device__ __forceinline__ Part pick_lane(float weight, double fraction) {
    const Landing landing = land<WIDTH>(weight, fraction);
    return {landing.lane, warp::from_lane(landing.lane, fraction_of(landing.offset, weight))};
}

struct Item {
    unsigned lane;
    unsigned index;  // good in that lane
};

// The item at `fraction` of all the lanes' weights.
template <unsigned N>
__device__ __forceinline__ Item pick_item(const float (&weights)[N], double fraction) {
    double ends[N] = {weights[0]};
#pragma unroll
    for (unsigned i = 1; i < N; ++i) ends[i] = ends[i - 1] + weights[i];
    const Landing landing = land(ends[N - 1], fraction);
    unsigned index = 0;
#pragma unroll
    for (unsigned i = 0; i + 1 < N; ++i) index += ends[i] <= landing.offset;
    return {landing.lane, index};
}

}  // namespace cuda_replay
