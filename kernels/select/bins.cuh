// Ways to divide a range of values among a histogram's bins. `first_key(bin)` is exact: an element
// falls in that bin or a later one just when its key reaches it.
#pragma once

#include <float.h>

#include "row.cuh"

namespace cuda_replay {

// Bins of equal width in value, which cost three instructions an element. The last has no end.
class ValueBins {
  public:
    ValueBins() = default;

    __device__ __forceinline__ ValueBins(float low, float range)
        : low_(fminf(fmaxf(low, -FLT_MAX), FLT_MAX)),
          scale_(ptx::reciprocal(fminf(fmaxf(range, 0x1p-100f), 0x1p100f))) {}

    __device__ float low() const { return low_; }

    // One more than the bin, or 0 for NaN and what is below them all. Rounding down never carries
    // a value across an edge.
    __device__ __forceinline__ unsigned slot_of(float value) const {
        const float part = ptx::saturating_fma_down(__fsub_rd(value, low_), scale_, 1.0f / BINS);
        // The bits of a subnormal are a whole number.
        return __float_as_uint(__fmul_rd(part, BINS * 0x1p-149f));
    }

    __device__ __forceinline__ Key first_key(unsigned bin) const {
        const float part = bin * (1.0f / BINS), nearest = part / scale_;
        const bool falls_short = fmaf(nearest, scale_, -part) < 0;
        return key_of(__fadd_ru(low_, __uint_as_float(__float_as_uint(nearest) + falls_short)));
    }

  private:
    float low_, scale_;
};

// Bins of equally many keys, which shrink any range to one key in a few rounds.
class KeyBins {
  public:
    __device__ KeyBins(Key low, Key high)
        : low_(low), high_(high), shift_(bit_width((high - low) / BINS)) {}

    __device__ unsigned bin_of(Key key) const { return (key - low_) >> shift_; }

    __device__ Key first_key(unsigned bin) const {
        return low_ + min(bin << shift_, high_ + 1 - low_);
    }

  private:
    Key low_, high_;
    unsigned shift_;
};

struct ProbeShared {
    Key of_warps[WARPS];
    float descending[WARPS];
};

// Guesses bins around a row's k-th element. Every block probes the same few packs, so they agree
// without a message. A bad guess costs time alone.
//
// Each warp finds the greatest of about length / 2k elements, which reaches the k-th four times in
// ten. So the third least of the warps' is below it, and the fifth greatest is near and no outlier.
template <typename Row>
class Probe {
  public:
    // Starts the loads.
    __device__ __forceinline__ Probe(const Row& row, unsigned k)
        : row_(row),
          wanted_(row.length() * ptx::reciprocal(2 * k)),
          most_lanes_(k > MAX_FINALISTS ? LANES : LANES / 2) {
        // Multiples of the golden ratio spread evenly, and match no period in the row. Two lanes
        // share each place, since a load's time goes by the cache lines that it touches.
        const unsigned place = (threadIdx.x / 2 + 1) * 0x9e3779b9;
        index_ = __umulhi(place, row.length() / (2 * PACK)) * 2 + threadIdx.x % 2;
        const float lanes = reads_whole_packs() ? wanted_ / PACK : wanted_;
        is_active_ = warp::lane() < most_lanes_ && warp::lane() + 1 <= fmaxf(lanes, 1);
        if (is_active_) fetched_ = row.fetch(index_);
    }

    // Synchronises the block.
    __device__ __forceinline__ ValueBins bins(ProbeShared& shared) const {
        const Pack pack = row_.decode_unchecked(index_, fetched_);
        const float top = reads_whole_packs() ? pack.max() : nan_as_lowest(pack.values[0]);
        const Key own = warp::max(is_active_ ? key_of(top) : 0);
        if (warp::lane() == 0) shared.of_warps[warp::index()] = own;
        __syncthreads();
        const Key other = shared.of_warps[warp::lane() % WARPS];
        const bool is_ahead = warp::lane() < WARPS && other + (warp::lane() < warp::index()) > own;
        const unsigned place = __popc(warp::ballot(is_ahead));
        if (warp::lane() == 0) shared.descending[place] = value_of(own);
        __syncthreads();
        const float low = shared.descending[WARPS - 3], near = shared.descending[4];
        // The k-th lies further out when a warp could not probe as much as it wanted.
        const float shortfall = fmaxf(wanted_ * ptx::reciprocal(most_lanes_ * PACK), 1);
        return ValueBins(low, (near - low) * (2.2f + __log2f(shortfall) / 2));
    }

  private:
    __device__ bool reads_whole_packs() const { return wanted_ >= PACK; }

    const Row& row_;
    float wanted_;  // elements, for each warp
    unsigned most_lanes_, index_;
    bool is_active_;
    typename Row::Fetched fetched_{};
};

}  // namespace cuda_replay
