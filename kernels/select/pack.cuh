// Consecutive elements of a row, as they are stored and as floats.
#pragma once

#include <cuda_fp16.h>

#include "order.cuh"
#include "ptx.cuh"
#include "tuning.cuh"

namespace cuda_replay {

constexpr unsigned FORMAT_F32 = 0;
constexpr unsigned FORMAT_BF16 = 1;
constexpr unsigned FORMAT_F16 = 2;

struct Pack {
    float values[PACK];

    // Never NaN.
    __device__ __forceinline__ float max() const {
        const float* v = values;
        return nan_as_lowest(fmaxf(fmaxf(fmaxf(v[0], v[1]), fmaxf(v[2], v[3])),
                                   fmaxf(fmaxf(v[4], v[5]), fmaxf(v[6], v[7]))));
    }

    struct Parts;

    // The maximum, and a pack of -inf and then the other elements.
    __device__ __forceinline__ Parts without_max() const;

    __device__ __forceinline__ float sum() const {
        const float* v = values;
        return ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7]));
    }

    // Indexing by a variable would move the pack out of registers.
    __device__ __forceinline__ float get(unsigned i) const {
        const float* v = values;
        const float low = i & 2 ? (i & 1 ? v[3] : v[2]) : (i & 1 ? v[1] : v[0]);
        const float high = i & 2 ? (i & 1 ? v[7] : v[6]) : (i & 1 ? v[5] : v[4]);
        return i & 4 ? high : low;
    }

    __device__ __forceinline__ void set(unsigned i, float value) {
#pragma unroll
        for (unsigned j = 0; j < PACK; ++j) values[j] = j == i ? value : values[j];
    }
};

struct Pack::Parts {
    float max;
    Pack rest;
};

__device__ __forceinline__ Pack::Parts Pack::without_max() const {
    Pack rest = *this;
#pragma unroll
    for (unsigned apart = PACK / 2; apart > 0; apart /= 2) {
#pragma unroll
        for (unsigned i = 0; i < apart; ++i) {
            const float a = rest.values[i], b = rest.values[i + apart];
            rest.values[i] = fmaxf(a, b), rest.values[i + apart] = ptx::min_or_nan(a, b);
        }
    }
    const float max = nan_as_lowest(rest.values[0]);
    rest.values[0] = -INFINITY;
    return {max, rest};
}

// A pack of f32 as it is stored.
struct Floats {
    uint4 low, high;

    __device__ static float element(const void* row, unsigned index, unsigned) {
        return static_cast<const float*>(row)[index];
    }

    __device__ __forceinline__ Pack unpack(unsigned) const {
        const auto f = [](uint32_t bits) { return __uint_as_float(bits); };
        return {
            {f(low.x), f(low.y), f(low.z), f(low.w), f(high.x), f(high.y), f(high.z), f(high.w)}};
    }
};

// A pack of bf16 or f16 as it is stored.
struct Halves {
    uint4 pairs;

    __device__ static float element(const void* row, unsigned index, unsigned format) {
        return Halves{{static_cast<const uint16_t*>(row)[index]}}.unpack(format).values[0];
    }

    __device__ __forceinline__ Pack unpack(unsigned format) const {
        const uint32_t words[] = {pairs.x, pairs.y, pairs.z, pairs.w};
        Pack pack;
        if (format == FORMAT_BF16) {
#pragma unroll
            for (unsigned i = 0; i < PACK; ++i) {
                pack.values[i] =
                    __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
            }
        } else {
#pragma unroll
            for (unsigned i = 0; i < PACK; ++i) {
                pack.values[i] = __half2float(__ushort_as_half(words[i / 2] >> i % 2 * 16));
            }
        }
        return pack;
    }
};

}  // namespace cuda_replay
