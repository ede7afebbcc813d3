// Lower bounds on a row's k-th element, from the maxima that a sweep leaves in registers.
#pragma once

#include "cluster.cuh"
#include "pack.cuh"

namespace cuda_replay {

// A thread's greatest element at each place in a pack. These are distinct elements of the row, so
// if n of them reach a key, then at least n elements do.
class Maxima {
  public:
    __device__ __forceinline__ explicit Maxima(const Pack& greatest) : greatest_(greatest) {}

    __device__ __forceinline__ Key most() const { return key_of(greatest_.max()); }

    // A key that this warp's share of `k` reach, and not many more.
    __device__ __forceinline__ Key reached_in_warp(unsigned k, unsigned warps,
                                                   unsigned idle_bits) const {
        const Key own = most();
        Key high = warp::max(own);
        if (k <= 4 * warps) {
            // Lanes that tie drop out together, which can only lower the result.
            while (__popc(warp::ballot(own >= high)) * warps < k) {
                high = warp::max(own < high ? own : 0u);
            }
            return high;
        }
        if (k > TILE * warps) return LOWEST_KEY;
        const Key low = warp::min(k <= LANES * warps ? own : least());
        const auto sum = [&](unsigned n) { return warp::sum(n) * warps; };
        return bisect(k, warps + k / 8, low, high, idle_bits, sum,
                      [](Key key) { return warp::min(key); });
    }

    // A key that `k` of the block's reach, and not many more; or else `low`.
    __device__ __forceinline__ Key reached_in_block(unsigned k, Key low, Key high,
                                                    unsigned idle_bits, Cluster& cluster) const {
        const auto sum = [&](unsigned n) {
            const unsigned of_warp = cluster.from_each_warp(warp::sum(n));
            return warp::sum(warp::lane() < WARPS ? of_warp : 0u);
        };
        const auto least_of_all = [&](Key key) {
            return warp::min(cluster.from_each_warp(warp::min(key)));
        };
        return bisect(k, k / 8, low, high, idle_bits, sum, least_of_all);
    }

  private:
    // The least that reaches `floor`, or +inf.
    __device__ __forceinline__ Key least(Key floor = LOWEST_KEY) const {
        float least = INFINITY;
#pragma unroll
        for (float value : greatest_.values) {
            least = value >= value_of(floor) ? fminf(least, value) : least;
        }
        return key_of(least);
    }

    template <typename Sum, typename Min>
    __device__ __forceinline__ Key bisect(unsigned k, unsigned slack, Key low, Key high,
                                          unsigned idle_bits, Sum sum, Min least_of_all) const {
        low >>= idle_bits, high >>= idle_bits;
#pragma unroll 1
        for (unsigned step = 0; low < high; ++step) {
            unsigned middle = high - (high - low) / 2;
            if (step < 6) {
                // Most keys between two values of opposite signs are next to zero.
                const float mean = value_of(low << idle_bits) / 2 + value_of(high << idle_bits) / 2;
                if (fabsf(mean) < INFINITY) middle = key_of(mean) >> idle_bits;
            } else if (step % 6 == 0) {
                // A run of ties never lands within the slack, so step onto it and then just past.
                middle = least_of_all(least(low << idle_bits)) >> idle_bits;
            } else if (step % 6 == 1) {
                middle = low;
            }
            middle = min(max(middle, low + 1), high);
            const float value = value_of(middle << idle_bits);
            Pack reaches;
#pragma unroll
            for (unsigned i = 0; i < PACK; ++i) reaches.values[i] = greatest_.values[i] >= value;
            // Adding 2^23 leaves the count in the float's low bits.
            const unsigned reached = sum(__float_as_uint(reaches.sum() + 0x1p23f) % (2 * PACK));
            if (reached < k) {
                high = middle - 1;
            } else {
                low = middle;
                if (reached <= k + slack) break;
            }
        }
        return low << idle_bits;
    }

    Pack greatest_;
};

}  // namespace cuda_replay
