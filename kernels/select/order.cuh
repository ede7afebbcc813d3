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
constexpr Key LOWEST_KEY = 0x00800000;  // of -inf

__device__ __forceinline__ Key key_of(float not_nan) {
    const uint32_t bits = __float_as_uint(not_nan);
    return int(bits) < 0 ? 0 - bits : bits | ZERO_KEY;
}

__device__ __forceinline__ float value_of(Key key) {
    return __uint_as_float(key < ZERO_KEY ? 0 - key : key ^ ZERO_KEY);
}

// An element's place in its row: the greater rank is ahead. 0 stands for no element.
using Rank = uint64_t;

__device__ __forceinline__ Rank rank_of(Key key, unsigned index) {
    return Rank(key) << 32 | ~index;
}
__device__ __forceinline__ Key key_in(Rank rank) { return Key(rank >> 32); }
__device__ __forceinline__ unsigned index_in(Rank rank) { return ~unsigned(rank); }
__device__ __forceinline__ float value_in(Rank rank) { return value_of(key_in(rank)); }

}  // namespace cuda_replay
