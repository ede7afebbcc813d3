// What top-k kept, as a distribution to draw from, held in one block's registers.
#pragma once

#include "../select/top_k.cuh"
#include "pick.cuh"

namespace cuda_replay {

constexpr unsigned MAX_SHORTLIST = 1024;
static_assert(MAX_SHORTLIST * sizeof(Rank) <= INBOX_BYTES);

// Sends the k to the cluster's first block, in index order. No exchange may follow.
template <typename Row, typename Meanwhile>
__device__ __forceinline__ const Rank* gather(TopK<Row>& top_k, unsigned k, Cluster& cluster,
                                              Meanwhile meanwhile) {
    return cluster.exchange<Rank>(Cluster::block() == 0 ? k : 0, [&](auto send) {
        top_k.for_each(
            [&](unsigned at, Key key, unsigned index) { send(0, at, rank_of(key, index)); });
        meanwhile();
    });
}

// The warps that hold a token make the same calls.
class Shortlist {
  public:
    static constexpr unsigned PROPOSALS = 1;
    static constexpr unsigned PER_THREAD = MAX_SHORTLIST / THREADS;
    static constexpr unsigned PER_WARP = PER_THREAD * LANES;

    __device__ __forceinline__ Shortlist(const Rank* ranks, unsigned count, float top, float scale,
                                         Cluster& cluster)
        : all_(ranks), cluster_(cluster), warps_(divide_up(count, PER_WARP)), top_(top) {
#pragma unroll
        for (unsigned i = 0; i < PER_THREAD; ++i) {
            const unsigned at = PER_THREAD * threadIdx.x + i;
            ranks_[i] = at < count ? ranks[at] : 0;
            weights_[i] = at < count ? weight_of(value_in(ranks_[i]), top, scale) : 0;
        }
        add_up();
    }

    __device__ float top() const { return top_; }

    // The weight of the tokens kept, relative to the top one.
    __device__ float mass() const { return mass_; }

    __device__ __forceinline__ void keep_from(const Rank (&limits)[1], float (&masses)[1]) {
#pragma unroll
        for (unsigned i = 0; i < PER_THREAD; ++i) {
            weights_[i] = ranks_[i] >= limits[0] ? weights_[i] : 0;
        }
        add_up();
        masses[0] = mass_;
    }

    // The kept token at `fraction(0)` of the mass, in index order.
    template <typename Fraction>
    __device__ __forceinline__ void propose(Fraction fraction, Rank (&proposals)[1]) {
        Part part{0, fraction(0)};
        if (warps_ > 1) part = pick_lane<WARPS>(warp_weight_, part.fraction);
        unsigned at = 0;
        if (part.index == warp::index()) {
            const Item token = pick_item(weights_, part.fraction);
            at = warp::from_lane(token.lane, PER_THREAD * threadIdx.x + token.index);
        }
        proposals[0] =
            all_[warps_ > 1 ? warp::from_lane(part.index, cluster_.from_each_warp(at, warps_))
                            : at];
    }

  private:
    __device__ __forceinline__ void add_up() {
        float own = weights_[0];
#pragma unroll
        for (unsigned i = 1; i < PER_THREAD; ++i) own += weights_[i];
        mass_ = warp::sum(own);
        if (warps_ == 1) return;
        warp_weight_ = __uint_as_float(cluster_.from_each_warp(__float_as_uint(mass_), warps_));
        mass_ = warp::sum<WARPS>(warp_weight_);
    }

    const Rank* all_;
    Cluster& cluster_;
    unsigned warps_;
    float top_;
    Rank ranks_[PER_THREAD];
    float weights_[PER_THREAD];
    float warp_weight_ = 0;  // of warp `lane % WARPS`
    float mass_;
};

}  // namespace cuda_replay
