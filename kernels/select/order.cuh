// The order of a row's elements, as unsigned integers: by value, then lowest index first.
#pragma once

#include <math.h>
#include <stdint.h>

namespace cuda_replay {

__device__ __forceinline__ float nan_as_lowest(float x) { return fmaxf(x, -INFINITY); }

// Orders as the float does. Both zeros have one key, and 0 is below every value's. The low bits
// that a 16-bit float lacks are zero in its key.
using Key = uint32_t;

constexpr Key ZERO_KEY = 0x80000000;
constexpr Key LOWEST_KEY = 0x00800000;   // of -inf
constexpr Key HIGHEST_KEY = 0xff800000;  // of +inf

__device__ __forceinline__ Key key_of(float not_nan) {
    const uint32_t bits = __float_as_uint(not_nan);
    return int(bits) < 0 ? 0 - bits : bits | ZERO_KEY;
}

__device__ __forceinline__ float value_of(Key key) {
    return __uint_as_float(key < ZERO_KEY ? 0 - key : key ^ ZERO_KEY);
}

// Tests values against a key.
class Floor {
  public:
    __device__ explicit Floor(Key key)
        : just_below_(value_of(key - 1)), always_(key == LOWEST_KEY ? ~0u : 0) {}

    // Bit i says whether value i reaches it. Subtraction has twice the throughput of comparison,
    // and leaves the sign of a NaN clear.
    template <unsigned N>
    __device__ __forceinline__ unsigned mask(const float (&values)[N]) const {
        unsigned mask = 0;
#pragma unroll
        for (unsigned i = N; i-- > 0;) {
            mask = __funnelshift_l(__float_as_uint(__fsub_rn(just_below_, values[i])), mask, 1);
        }
        return mask | (always_ & ((1u << N) - 1));
    }

  private:
    float just_below_;
    unsigned always_;
};

// An element's place in its row: the greater rank is ahead. 0 stands for no element.
using Rank = uint64_t;

__device__ __forceinline__ Rank rank_of(Key key, unsigned index) {
    return Rank(key) << 32 | ~index;
}
__device__ __forceinline__ Key key_in(Rank rank) { return Key(rank >> 32); }
__device__ __forceinline__ unsigned index_in(Rank rank) { return ~unsigned(rank); }
__device__ __forceinline__ float value_in(Rank rank) { return value_of(key_in(rank)); }

}  // namespace cuda_replay
