// What top-k kept, as a distribution to draw from, held in one block's registers.
#pragma once

#include "../select/top_k.cuh"
#include "pick.cuh"

namespace cuda_replay {

constexpr unsigned MAX_SHORTLIST = 1024;
static_assert(MAX_SHORTLIST * sizeof(unsigned) <= INBOX_BYTES);

// Sends the indices of the k to the cluster's first block, in order. No exchange may follow.
template <typename Row, typename Meanwhile>
__device__ __forceinline__ const unsigned* gather(TopK<Row>& top_k, unsigned k, Cluster& cluster,
                                                  Meanwhile meanwhile) {
    return cluster.exchange<unsigned>(Cluster::block() == 0 ? k : 0, [&](auto send) {
        top_k.for_each([&](unsigned at, unsigned index) { send(0, at, index); });
        meanwhile();
    });
}

// The warps that hold a token make the same calls.
class Shortlist {
  public:
    static constexpr unsigned PROPOSALS = 1;
    static constexpr unsigned PER_THREAD = 2;
    static_assert(PER_THREAD * THREADS == MAX_SHORTLIST);
    static constexpr unsigned PER_WARP = PER_THREAD * LANES;

    template <typename Row>
    __device__ __forceinline__ Shortlist(const Row& row, const unsigned* indices, unsigned count,
                                         float scale, Cluster& cluster)
        : cluster_(cluster), warps_(divide_up(count, PER_WARP)) {
        Key top = 0;
#pragma unroll
        for (unsigned i = 0; i < PER_THREAD; ++i) {
            const unsigned at = PER_THREAD * threadIdx.x + i;
            const Rank rank = row.rank_at(indices[min(at, count - 1)]);
            ranks_[i] = at < count ? rank : 0;
            top = max(top, key_in(ranks_[i]));
        }
        top = warp::max(top);
        top_ = value_of(warps_ > 1 ? warp::max(cluster.from_each_warp(top, warps_)) : top);
#pragma unroll
        for (unsigned i = 0; i < PER_THREAD; ++i) {
            weights_[i] = ranks_[i] ? weight_of(value_in(ranks_[i]), top_, scale) : 0;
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
        Rank token = 0;
        if (part.index == warp::index()) {
            const Item item = pick_item(weights_, part.fraction);
            token = warp::from_lane(item.lane, item.index ? ranks_[1] : ranks_[0]);
        }
        proposals[0] = warps_ > 1
                           ? warp::from_lane(part.index, cluster_.from_each_warp(token, warps_))
                           : token;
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

    Cluster& cluster_;
    unsigned warps_;
    float top_;
    Rank ranks_[PER_THREAD];
    float weights_[PER_THREAD];
    float warp_weight_ = 0;  // of warp `lane % WARPS`
    float mass_;
};

}  // namespace cuda_replay
