// The maxima of a slice's short spans, which tell a second read what it can skip.
#pragma once

#include "row.cuh"
#include "worklist.cuh"

namespace cuda_replay {

struct SpansShared {
    // The launch provides only as many as the slice needs.
    alignas(16) float maxima[MAX_SPANS + MAX_SPANS / 8];
};

// A span is one pack, or in a long slice a few. A pack's place counts from the slice's start.
// Every thread of the block makes the same calls.
template <typename Row>
class Spans {
  public:
    __device__ __forceinline__ Spans(const Row& row, Cluster& cluster, Worklist& worklist,
                                     SpansShared& shared)
        : row_(row),
          cluster_(cluster),
          worklist_(worklist),
          shared_(shared),
          bits_(bit_width((row.slice().tiles_per_block() * LANES - 1) / MAX_SPANS)) {}

    // Returns a function that takes the maximum of each pack that a sweep gives this thread.
    __device__ __forceinline__ auto recorder() const {
        const unsigned bits = bits_;
        const bool leads_span = threadIdx.x % (1u << bits) == 0;
        float* own = maximum(threadIdx.x >> bits);
        const unsigned step = maximum(THREADS >> bits) - maximum(0);
        return [=](float top) mutable {
            if (bits > 0) {
                top = fmaxf(top, __shfl_xor_sync(warp::ALL_LANES, top, 1));
#pragma unroll 1
                for (unsigned apart = 2; apart < 1u << bits; apart *= 2) {
                    top = fmaxf(top, __shfl_xor_sync(warp::ALL_LANES, top, apart));
                }
            }
            if (leads_span) *own = top;
            own += step;
        };
    }

    // The greatest element of the cluster's slices.
    __device__ __forceinline__ Key greatest() const {
        float top = -INFINITY;
        for (unsigned span = threadIdx.x; span < row_.slice().packs() >> bits_; span += THREADS) {
            top = fmaxf(top, *maximum(span));
        }
        return cluster_.max(uint4{key_of(top)}).x;
    }

    // Calls `visit(place, pack)`, in any order, for the spans that reach `floor`.
    template <typename Visit>
    __device__ __forceinline__ void open(Floor floor, Visit visit) const {
        open(0, row_.slice().packs(), [&](unsigned) { return floor; }, visit);
    }

    // The same within `packs` places from `start`, which is a multiple of SHORT_SLICE. The floor
    // may rise along the slice.
    template <typename FloorFrom, typename Visit>
    __device__ __forceinline__ void open(unsigned start, unsigned packs, FloorFrom floor_from,
                                         Visit visit) const {
        if (row_.slice().tiles_per_block() * LANES <= SHORT_SLICE) {
            open_own(floor_from(threadIdx.x), visit);
            return;
        }
        const unsigned count = packs >> bits_, each = 4 * divide_up(count, 4 * THREADS);
        const unsigned skipped = min(threadIdx.x * each, count), own = min(each, count - skipped);
        const unsigned first = (start >> bits_) + skipped;
        const Floor floor = floor_from(first << bits_);
        unsigned reaching = 0;
#pragma unroll
        for (unsigned i = 0; i < MAX_SPANS / THREADS; i += 4) {
            if (i >= own) break;
            const float4 maxima = *reinterpret_cast<const float4*>(maximum(first + i));
            reaching |= floor.mask({maxima.x, maxima.y, maxima.z, maxima.w}) << i;
        }
        const Bits<1> found({reaching & ((1u << own) - 1)}, first, cluster_);
        worklist_.deal(found, found.total(),
                       [&](unsigned, unsigned spans) { read_listed(spans << bits_, visit); });
    }

  private:
    // Padded, so that threads can read a run each without bank conflicts.
    __device__ float* maximum(unsigned span) const { return &shared_.maxima[span + span / 32 * 4]; }

    // Each thread reads again what it read in the sweep.
    template <typename Visit>
    __device__ __forceinline__ void open_own(Floor floor, Visit visit) const {
        constexpr unsigned EACH = SHORT_SLICE / THREADS;
        float maxima[EACH];
#pragma unroll
        for (unsigned i = 0; i < EACH; ++i) {
            maxima[i] = maximum(threadIdx.x)[maximum(i * THREADS) - maximum(0)];
        }
        const unsigned own =
            (1u << (row_.slice().packs() + THREADS - 1 - threadIdx.x) / THREADS) - 1;
        for (unsigned reaching = floor.mask(maxima) & own; reaching;) {
            const unsigned place = pop_highest_bit(reaching) * THREADS + threadIdx.x;
            visit(place, row_.load(row_.slice().first_pack + place));
        }
    }

    template <typename Visit>
    __device__ __forceinline__ void read_listed(unsigned packs, Visit visit) const {
        const unsigned first_pack = row_.slice().first_pack;
#pragma unroll 1
        for (unsigned first = threadIdx.x; first < packs; first += OPEN_DEPTH * THREADS) {
            unsigned places[OPEN_DEPTH];
            typename Row::Fetched fetched[OPEN_DEPTH];
#pragma unroll
            for (unsigned j = 0; j < OPEN_DEPTH; ++j) {
                // Past the end it reads the last again.
                const unsigned i = min(first + j * THREADS, packs - 1);
                places[j] = (worklist_.items[i >> bits_] << bits_) + i % (1u << bits_);
                fetched[j] = row_.fetch(first_pack + places[j]);
            }
#pragma unroll
            for (unsigned j = 0; j < OPEN_DEPTH; ++j) {
                if (first + j * THREADS >= packs) break;
                visit(places[j], row_.decode(first_pack + places[j], fetched[j]));
            }
        }
    }

    const Row& row_;
    Cluster& cluster_;
    Worklist& worklist_;
    SpansShared& shared_;
    unsigned bits_;  // a span is 2^this packs
};

}  // namespace cuda_replay
