// A row as a distribution to draw from, kept as a maximum and a mass for each tile and stripe.
#pragma once

#include <float.h>

#include "../select/row.cuh"
#include "pick.cuh"

namespace cuda_replay {

// Some logits' greatest, and the sum of their weights relative to it.
struct alignas(8) Summary {
    float top, mass;

    __device__ float mass_under(float higher_top, float scale) const {
        return mass * weight_of(top, higher_top, scale);
    }
};

struct WholeRowShared {
    Summary tiles[MAX_WIDTH / TILE];
};

// Every thread of the cluster makes the same calls.
template <typename Row>
class WholeRow {
  public:
    // Reads the row, and keeps every token.
    __device__ __forceinline__ WholeRow(const Row& row, float scale, Cluster& cluster, WholeRowShared& shared)
        : row_(row), cluster_(cluster), shared_(shared), scale_(scale) {
        row.sweep([&](unsigned tile, const Pack& pack) {
            const float top = warp::max(pack.max());
            const float mass = tile_mass(weigh<false>(tile, pack, top));
            if (warp::lane() == 0) shared.tiles[tile] = {top, mass};
        });
        share_stripes();
    }

    __device__ float top() const { return top_; }

    // The weight of the tokens kept, relative to the top one.
    __device__ __forceinline__ double mass() const { return warp::sum(double(stripe_weight_)); }

    // Drops the tokens that rank below `limit`. It reads only the tiles that still hold one.
    __device__ __forceinline__ void keep_from(Rank limit) {
        limit_ = limit;
        row_.sweep([&](unsigned tile) { return has_kept(shared_.tiles[tile]); },
                   [&](unsigned tile, const Pack& pack) {
                       const float mass = tile_mass(weigh<true>(tile, pack, shared_.tiles[tile].top));
                       if (warp::lane() == 0) shared_.tiles[tile].mass = mass;
                   });
        share_stripes();
    }

    // The kept token at `fraction` of the mass, in index order. One warp gets it, and the rest 0.
    __device__ __forceinline__ Rank find(double fraction) const {
        if (warp::index() != 0) return 0;
        const Pick stripe = pick({stripe_weight_}, fraction);
        const unsigned own_stripe = stripe.lane - Cluster::block() * Row::stripes_per_block();
        if (own_stripe >= Row::stripes_per_block()) return 0;

        float weights[TILES_PER_LANE];
        weigh_tiles(own_stripe, weights);
        const Pick in_stripe = pick(weights, stripe.fraction, tiles_per_lane());
        const unsigned tile =
            own_stripe * row_.tiles_per_stripe() + in_stripe.lane * tiles_per_lane() + in_stripe.item;

        const unsigned first = row_.first_index(tile);
        Pack packs[1];
        row_.load({first / PACK}, packs);
        const Pick token = pick(weigh<true>(tile, packs[0], shared_.tiles[tile].top).values, in_stripe.fraction);
        return warp::from_lane(token.lane, rank_of(key_of(packs[0].get(token.item)), first + token.item));
    }

    // The same, for every thread.
    __device__ __forceinline__ Rank draw(double fraction) { return cluster_.max(find(fraction)); }

  private:
    static constexpr unsigned TILES_PER_LANE = MAX_WIDTH / TILE / STRIPES / LANES;

    __device__ unsigned tiles_per_lane() const { return divide_up(row_.tiles_per_stripe(), LANES); }
    __device__ bool has_kept(Summary tile) const { return tile.mass > 0 && key_of(tile.top) >= key_in(limit_); }

    // `weight_of` each logit, or 0 for one that is dropped, with the rare cases out of line.
    template <bool LIMITED>
    __device__ __forceinline__ Pack weigh(unsigned tile, const Pack& logits, float top) const {
        const unsigned first = row_.first_index(tile), last_tie = index_in(limit_);
        const float least = value_of(key_in(limit_) + (first > last_tie));
        const float base = fmaxf(top, -FLT_MAX);
        Pack weights;
#pragma unroll
        for (unsigned i = 0; i < PACK; ++i) {
            const float logit = logits.values[i];
            weights.values[i] = !LIMITED || logit >= least ? ptx::exp2((logit - base) * scale_) : 0;
        }
        if (isnan(weights.sum()) || (LIMITED && last_tie - first < PACK)) {
#pragma unroll
            for (unsigned i = 0; i < PACK; ++i) {
                const float logit = logits.values[i];
                if (isnan(weights.values[i])) weights.values[i] = logit == base;
                if (LIMITED && first + i > last_tie && logit == value_in(limit_)) weights.values[i] = 0;
            }
        }
        return weights;
    }

    // In fixed point, a warp adds in one instruction.
    __device__ __forceinline__ static float tile_mass(const Pack& weights) {
        return warp::sum(__float2uint_rn(weights.sum() * 0x1p23f)) * 0x1p-23f;
    }

    // Weighs this lane's run of one of the block's stripes, and returns the stripe's top.
    __device__ __forceinline__ float weigh_tiles(unsigned stripe, float (&weights)[TILES_PER_LANE]) const {
        const unsigned start = stripe * row_.tiles_per_stripe();
        const unsigned end = min(start + row_.tiles_per_stripe(), row_.slice().count);
        const unsigned first = start + warp::lane() * tiles_per_lane();
        Summary tiles[TILES_PER_LANE] = {};
        float top = -INFINITY;
#pragma unroll
        for (unsigned i = 0; i < TILES_PER_LANE; ++i) {
            if (i >= tiles_per_lane()) break;
            tiles[i] = first + i < end ? shared_.tiles[first + i] : Summary{-INFINITY, 0};
            top = fmaxf(top, tiles[i].top);
        }
        top = warp::max(top);
#pragma unroll
        for (float& weight : weights) weight = 0;
#pragma unroll
        for (unsigned i = 0; i < TILES_PER_LANE; ++i) {
            if (i >= tiles_per_lane()) break;
            if (has_kept(tiles[i])) weights[i] = tiles[i].mass_under(top, scale_);
        }
        return top;
    }

    __device__ __forceinline__ void share_stripes() {
        const uint64_t* inbox = cluster_.template exchange<uint64_t>(STRIPES, [&](auto send) {
            if (warp::index() >= Row::stripes_per_block()) return;
            Pack weights;
            const float top = weigh_tiles(warp::index(), weights.values);
            const float mass = warp::sum(weights.sum());
            if (warp::lane() >= Cluster::size()) return;
            send(warp::lane(), Cluster::block() * Row::stripes_per_block() + warp::index(),
                 uint64_t(__float_as_uint(mass)) << 32 | __float_as_uint(top));
        });
        const uint64_t bits = inbox[warp::lane() % STRIPES];
        const Summary stripe{__uint_as_float(uint32_t(bits)), __uint_as_float(uint32_t(bits >> 32))};
        top_ = warp::max(stripe.top);
        stripe_weight_ = warp::lane() < STRIPES ? stripe.mass_under(top_, scale_) : 0;
    }

    const Row& row_;
    Cluster& cluster_;
    WholeRowShared& shared_;
    float scale_;
    Rank limit_ = Rank(LOWEST_KEY) << 32;
    float top_;
    float stripe_weight_;  // of stripe `lane`
};

}  // namespace cuda_replay
