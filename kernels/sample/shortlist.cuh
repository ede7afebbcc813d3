// What top-k kept, as a distribution to draw from, held in one block's registers.
#pragma once

#include "../select/top_k.cuh"
#include "pick.cuh"

namespace cuda_replay {

constexpr unsigned MAX_SHORTLIST = 2 * THREADS;
static_assert(MAX_SHORTLIST * sizeof(Rank) <= INBOX_BYTES);

// Sends the k to the cluster's first block, in index order. No exchange may follow.
template <typename Row>
__device__ __forceinline__ const Rank* gather(TopK<Row>& top_k, unsigned k, Cluster& cluster) {
    return cluster.exchange<Rank>(Cluster::block() == 0 ? k : 0, [&](auto send) {
        top_k.for_each([&](unsigned at, Key key, unsigned index) { send(0, at, rank_of(key, index)); });
    });
}

// Every thread of the block makes the same calls.
class Shortlist {
  public:
    __device__ __forceinline__ Shortlist(const Rank* ranks, unsigned count, float top, float scale,
                                         Cluster& cluster)
        : all_(ranks), cluster_(cluster), top_(top) {
#pragma unroll
        for (unsigned i = 0; i < 2; ++i) {
            const unsigned at = 2 * threadIdx.x + i;
            ranks_[i] = at < count ? ranks[at] : 0;
            weights_[i] = at < count ? weight_of(value_in(ranks_[i]), top, scale) : 0;
        }
        keep_from(0);
    }

    __device__ float top() const { return top_; }

    // The weight of the tokens kept, relative to the top one.
    __device__ __forceinline__ double mass() const { return warp::sum(double(warp_weight_)); }

    __device__ __forceinline__ void keep_from(Rank limit) {
#pragma unroll
        for (unsigned i = 0; i < 2; ++i) weights_[i] = ranks_[i] >= limit ? weights_[i] : 0;
        const unsigned bits = cluster_.from_each_warp(__float_as_uint(warp::sum(weights_[0] + weights_[1])));
        warp_weight_ = warp::lane() < WARPS ? __uint_as_float(bits) : 0;
    }

    // The kept token at `fraction` of the mass, in index order.
    __device__ __forceinline__ Rank draw(double fraction) {
        const Pick part = pick({warp_weight_}, fraction);
        unsigned at = 0;
        if (part.lane == warp::index()) {
            const Pick token = pick(weights_, part.fraction);
            at = 2 * (part.lane * LANES + token.lane) + token.item;
        }
        return all_[warp::from_lane(part.lane, cluster_.from_each_warp(at))];
    }

  private:
    const Rank* all_;
    Cluster& cluster_;
    float top_;
    Rank ranks_[2];
    float weights_[2];
    float warp_weight_;  // of warp `lane`
};

}  // namespace cuda_replay
