// A row as a distribution to draw from, kept as a maximum and a mass for each tile and stripe.
#pragma once

#include <float.h>

#include "../select/row.cuh"
#include "pick.cuh"

namespace cuda_replay {

// One read of the row settles this many proposals, so that few rows of a batch need a second.
constexpr unsigned WHOLE_ROW_PROPOSALS = 3;

// Some logits' greatest, and their weight relative to it under each of the limits. The last limit
// is the tightest, and is the one that stays.
struct alignas(16) Summary {
    float masses[WHOLE_ROW_PROPOSALS];
    float top;
};

struct WholeRowShared {
    // The launch provides only as many as the slice needs.
    Summary tiles[MAX_WIDTH / TILE];
};

// Which proposal this warp finds, if it is below their number. The last warps have least else to
// do.
__device__ __forceinline__ unsigned proposer() { return WARPS - 1 - warp::index(); }

// Every thread of the cluster makes the same calls, except to `find`.
template <typename Row>
class WholeRow {
  public:
    static constexpr unsigned PROPOSALS = WHOLE_ROW_PROPOSALS;

    // Reads the row, and keeps every token. `meanwhile` runs while the blocks wait for each other.
    template <typename Meanwhile>
    __device__ __forceinline__ WholeRow(const Row& row, float scale, Cluster& cluster,
                                        WholeRowShared& shared, Meanwhile meanwhile)
        : row_(row), cluster_(cluster), shared_(shared), scale_(scale) {
        row.sweep([&](unsigned tile, const Pack& pack) {
            const float top = warp::max(pack.max());
            const float mass = tile_mass(weigh(pack, top));
            if (warp::lane() == 0) {
                shared.tiles[tile].masses[LAST] = mass, shared.tiles[tile].top = top;
            }
        });
        row.prefetch_next_wave();
        const Summary stripe = share_stripes<LAST>(meanwhile);
        top_ = warp::max(stripe.top);
        stripe_top_ = stripe.top;
        stripe_weight_ = stripe.masses[LAST] * weight_of(stripe.top, top_, scale_);
    }

    __device__ float top() const { return top_; }

    // The weight of the tokens kept, relative to the top one.
    __device__ __forceinline__ float mass() const { return warp::sum<STRIPES>(stripe_weight_); }

    // Weighs the tokens that reach each of the rising `limits`, and drops those below the last. It
    // reads only the tiles that reach the first.
    __device__ __forceinline__ void keep_from(const Rank (&limits)[PROPOSALS],
                                              float (&masses)[PROPOSALS]) {
        __syncthreads();  // after the last read of the masses
        limit_ = limits[LAST];
        const auto reaches = [&](float top, unsigned j) { return top >= value_in(limits[j]); };
        const auto wanted = [&](unsigned tile) { return reaches(shared_.tiles[tile].top, 0); };
        row_.sweep_some(wanted, [&](unsigned tile, const Pack& pack) {
            const float top = shared_.tiles[tile].top;
            Pack weights = weigh(pack, top);
            float mass = 0;
#pragma unroll
            for (unsigned j = 0; j < PROPOSALS; ++j) {
                if (!reaches(top, j)) break;
                if (j == 0 || limits[j] != limits[j - 1]) {
                    drop_below(limits[j], row_.slice().pack_in(tile), pack, weights);
                    mass = tile_mass(weights);
                }
                if (warp::lane() == 0) shared_.tiles[tile].masses[j] = mass;
            }
        });
#pragma unroll
        for (unsigned j = 0; j < PROPOSALS; ++j) least_[j] = value_in(limits[j]);
        const Summary stripe = share_stripes<0>([] {});
#pragma unroll
        for (unsigned j = 0; j < PROPOSALS; ++j) {
            stripe_weight_ = stripe.masses[j] * weight_of(stripe_top_, top_, scale_);
            masses[j] = mass();
        }
    }

    // The kept token at `fraction` of the mass, in index order. One warp of each block calls it,
    // and all but the one that holds the token get 0.
    template <bool LIMITED>
    __device__ __forceinline__ Rank find(double fraction) const {
        const Part stripe = pick_lane<STRIPES>(stripe_weight_, fraction);
        const unsigned own_stripe = stripe.index - Cluster::block() * Slice::stripes();
        if (own_stripe >= Slice::stripes()) return 0;
        const Part tile =
            find_tile(own_stripe, warp::from_lane(stripe.index, stripe_top_), stripe.fraction);

        const unsigned index = row_.slice().pack_in(tile.index);
        const Pack pack = row_.load(index);
        Pack weights = weigh(pack, shared_.tiles[tile.index].top);
        if (LIMITED) drop_below(limit_, index, pack, weights);
        const Item token = pick_item(weights.values, tile.fraction);
        return warp::from_lane(token.lane,
                               rank_of(key_of(pack.get(token.index)), index * PACK + token.index));
    }

    // Gives every thread the kept token at each `fraction(j)`.
    template <typename Fraction>
    __device__ __forceinline__ void propose(Fraction fraction, Rank (&proposals)[PROPOSALS]) {
        const unsigned j = proposer();
        const Rank* inbox =
            cluster_.template exchange<Rank>(PROPOSALS * Cluster::size(), [&](auto send) {
                if (j >= PROPOSALS) return;
                const Rank token = find<true>(fraction(j));
                // The other blocks must be heard from too, and write past the proposals.
                const unsigned place = token ? j : (1 + Cluster::block()) * PROPOSALS + j;
                if (warp::lane() < Cluster::size()) send(warp::lane(), place, token);
            });
#pragma unroll
        for (unsigned i = 0; i < PROPOSALS; ++i) proposals[i] = inbox[i];
    }

  private:
    static constexpr unsigned LAST = PROPOSALS - 1;

    // `weight_of` each logit. Saturating takes NaN to 0, and +inf over a finite base to 1.
    __device__ __forceinline__ Pack weigh(const Pack& logits, float top) const {
        const float base = fminf(fmaxf(top, -FLT_MAX), FLT_MAX);
        Pack weights;
#pragma unroll
        for (unsigned i = 0; i < PACK; ++i) {
            weights.values[i] = __saturatef(ptx::exp2((logits.values[i] - base) * scale_));
        }
        return weights;
    }

    // Zeroes the weights of the tokens that rank below `limit`.
    __device__ __forceinline__ static void drop_below(Rank limit, unsigned index,
                                                      const Pack& logits, Pack& weights) {
        const unsigned last_tie = index_in(limit);
        const float least = value_of(key_in(limit) + (index > last_tie / PACK));
#pragma unroll
        for (unsigned i = 0; i < PACK; ++i) {
            weights.values[i] = logits.values[i] >= least ? weights.values[i] : 0;
        }
        if (__builtin_expect(index == last_tie / PACK, false)) {
#pragma unroll
            for (unsigned i = 1; i < PACK; ++i) {
                if (i > last_tie % PACK && logits.values[i] == least) weights.values[i] = 0;
            }
        }
    }

    // In fixed point, a warp adds in one instruction.
    __device__ __forceinline__ static float tile_mass(const Pack& weights) {
        return warp::sum(__float2uint_rn(weights.sum() * 0x1p23f)) * 0x1p-23f;
    }

    struct Run {
        unsigned first, end;
    };

    // This lane's tiles of one of the block's stripes.
    __device__ __forceinline__ Run run_in(unsigned stripe) const {
        const unsigned tiles = row_.slice().tiles_per_stripe, each = divide_up(tiles, LANES);
        const unsigned first = stripe * tiles + warp::lane() * each;
        return {first, min(first + each, min((stripe + 1) * tiles, row_.slice().tiles))};
    }

    // A tile below a limit was not weighed under it.
    __device__ __forceinline__ float tile_weight(const Summary& tile, unsigned j,
                                                 float stripe_top) const {
        return tile.top >= least_[j] ? tile.masses[j] * weight_of(tile.top, stripe_top, scale_) : 0;
    }

    __device__ __forceinline__ Part find_tile(unsigned stripe, float stripe_top,
                                              double fraction) const {
        const auto weight_at = [&](unsigned tile) {
            return tile_weight(shared_.tiles[tile], LAST, stripe_top);
        };
        const Run run = run_in(stripe);
        float weight = run.first < run.end ? weight_at(run.first) : 0;
        double end = weight, sum = weight;
#pragma unroll 1
        for (unsigned tile = run.first + 1; tile < run.end; ++tile) sum += weight_at(tile);
        const Landing landing = land(sum, fraction);
        unsigned tile = run.first;
        double start = 0;
        while (end <= landing.offset && tile + 1 < run.end) {
            start = end;
            weight = weight_at(++tile);
            end += weight;
        }
        return {warp::from_lane(landing.lane, tile),
                warp::from_lane(landing.lane, fraction_of(landing.offset - start, weight))};
    }

    // Returns the summary of stripe `lane % STRIPES`, with its masses from `FIRST` on.
    template <unsigned FIRST, typename Meanwhile>
    __device__ __forceinline__ Summary share_stripes(Meanwhile meanwhile) {
        const uint4* inbox = cluster_.template exchange<uint4>(STRIPES, [&](auto send) {
#pragma unroll 1
            for (unsigned own = warp::index(); own < Slice::stripes(); own += WARPS) {
                const unsigned stripe = Cluster::block() * Slice::stripes() + own;
                const Run run = run_in(own);
                Summary sum{{}, FIRST == LAST ? top_of(run) : warp::from_lane(stripe, stripe_top_)};
#pragma unroll 1
                for (unsigned tile = run.first; tile < run.end; ++tile) {
#pragma unroll
                    for (unsigned j = FIRST; j < PROPOSALS; ++j) {
                        sum.masses[j] += tile_weight(shared_.tiles[tile], j, sum.top);
                    }
                }
#pragma unroll
                for (unsigned j = FIRST; j < PROPOSALS; ++j) {
                    sum.masses[j] = warp::sum(sum.masses[j]);
                }
                const auto bits = [](float x) { return __float_as_uint(x); };
                const uint4 words{bits(sum.masses[0]), bits(sum.masses[1]), bits(sum.masses[2]),
                                  bits(sum.top)};
                if (warp::lane() < Cluster::size()) send(warp::lane(), stripe, words);
            }
            meanwhile();
        });
        const uint4 words = inbox[warp::lane() % STRIPES];
        const auto real = [](uint32_t bits) { return __uint_as_float(bits); };
        return {{real(words.x), real(words.y), real(words.z)}, real(words.w)};
    }

    __device__ __forceinline__ float top_of(Run run) const {
        float top = -INFINITY;
#pragma unroll 1
        for (unsigned tile = run.first; tile < run.end; ++tile) {
            top = fmaxf(top, shared_.tiles[tile].top);
        }
        return warp::max(top);
    }

    const Row& row_;
    Cluster& cluster_;
    WholeRowShared& shared_;
    float scale_;
    Rank limit_ = Rank(LOWEST_KEY) << 32;
    float least_[PROPOSALS] = {-INFINITY, -INFINITY, -INFINITY};  // the limits' logits
    float top_;
    float stripe_top_, stripe_weight_;  // of stripe `lane % STRIPES`
};

}  // namespace cuda_replay
