// Counter-based random numbers: Philox4x32-10, of Salmon, Moraes, Dror and Shaw (SC 2011).
#pragma once

#include "../select/warp.cuh"

namespace cuda_replay {

// Uniform on [0, 1), with 53 random bits. The counter is the seed and the draw's number, and the
// key is the attempt's.
__device__ __forceinline__ double uniform(uint64_t seed, uint64_t draw, unsigned attempt) {
    uint4 c{uint32_t(seed), uint32_t(seed >> 32), uint32_t(draw), uint32_t(draw >> 32)};
    uint32_t key0 = attempt, key1 = 0;
#pragma unroll
    for (int round = 0; round < 10; ++round) {
        const uint64_t a = uint64_t(0xD2511F53) * c.x, b = uint64_t(0xCD9E8D57) * c.z;
        c = {uint32_t(b >> 32) ^ c.y ^ key0, uint32_t(b), uint32_t(a >> 32) ^ c.w ^ key1,
             uint32_t(a)};
        key0 += 0x9E3779B9;
        key1 += 0xBB67AE85;
    }
    return double((uint64_t(c.y) << 32 | c.x) >> 11) * 0x1p-53;
}

// A draw's uniform numbers. A warp works out 32 at a time, one in each lane.
class Fractions {
  public:
    __device__ Fractions(const uint64_t& seed, uint64_t draw) : seed_(seed), draw_(draw) {}

    __device__ __forceinline__ void prepare() {
        own_ = uniform(seed_, draw_, first_ + warp::lane());
    }

    __device__ __forceinline__ double of(unsigned attempt) {
        if (attempt - first_ >= LANES) first_ = attempt, prepare();
        return warp::from_lane(attempt - first_, own_);
    }

  private:
    const uint64_t& seed_;
    uint64_t draw_;
    unsigned first_ = 0;
    double own_ = 0;
};

}  // namespace cuda_replay
