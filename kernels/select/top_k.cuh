// The exact first k elements of a row, from one read of it.
//
// 1. Survey. Each block reads its slice. It counts the elements into bins that a probe has placed
//    around the k-th, and keeps the maxima of short spans. The cluster's sums give the k-th's bin.
//    If that bin is crowded, it is divided and counted again.
// 2. Mark. Only spans that reach the bin are read again. Elements above it are marked, and those in
//    it are ranked against each other for the places that are left.
// 3. The marks are read out in order.
//
// If a race changes the row between the two reads, positions and indices still stay in range.
#pragma once

#include "bins.cuh"
#include "bracket.cuh"
#include "marks.cuh"
#include "paths.cuh"
#include "spans.cuh"

namespace cuda_replay {

struct TopKShared {
    ProbeShared probe;
    BracketShared bracket;
    unsigned last_tie;
    Marks marks;
    Worklist worklist;
    SpansShared spans;
};

// Every thread of the cluster makes the same calls.
template <typename Row>
class TopK {
  public:
    // Finds the k-th. `k` is from 1 to the row's length, and `paths` may be null.
    __device__ __forceinline__ TopK(const Row& row, unsigned k, Cluster& cluster,
                                    TopKShared& shared, uint64_t* paths)
        : row_(row),
          cluster_(cluster),
          shared_(shared),
          spans_(row, cluster, shared.worklist, shared.spans),
          bracket_(k, row.slice(), cluster, shared.bracket),
          k_(k) {
        survey();
#pragma unroll 1
        while (__builtin_expect(is_crowded(), false)) {
            if (is_one_key()) {
                if (Cluster::is_first_thread()) count(paths, PATH_FLOODED);
                split_ties();
                return;
            }
            if (Cluster::is_first_thread()) count(paths, PATH_RECOUNTED);
            recount();
        }
        mark_and_rank();
    }

    // A rank that exactly the k reach. The shared memory is then free for another use.
    __device__ __forceinline__ Rank limit() {
        if (is_crowded()) return cluster_.max(holds_last_tie() ? own_limit() : 0);
        const Rank limit = bracket_.limit();
        __syncthreads();
        return limit;
    }

    // Calls `emit(position, index)` once in the cluster for each of the k, positioned by index.
    template <typename Emit>
    __device__ __forceinline__ void for_each(Emit emit) {
        const auto emit_own = [&](unsigned at, unsigned index) {
            emit(taken_before_ + at, min(first_index() + index, row_.length() - 1));
        };
        const unsigned most = k_ - min(taken_before_, k_);
        if (__builtin_expect(!is_crowded() && marks_fit(), true)) {
            shared_.marks.read_out(slice().packs(), most, cluster_, shared_.worklist, emit_own);
            return;
        }
        const Rank limit = own_limit();
        const Floor reaches(key_in(limit)), exceeds(key_in(limit) + 1);
        const unsigned last_tie = index_in(limit);
        mark_and_read_out(
            MAX_MARKED_PACKS, most,
            [&](unsigned place) { return index_at(place) <= last_tie ? reaches : exceeds; },
            [&](unsigned place, const Pack& pack) {
                const unsigned first = index_at(place);
                const unsigned ties =
                    first > last_tie ? 0 : (2 << min(last_tie - first, PACK - 1)) - 1;
                return exceeds.mask(pack.values) | (reaches.mask(pack.values) & ties);
            },
            emit_own);
    }

  private:
    __device__ const Slice& slice() const { return row_.slice(); }
    __device__ unsigned first_index() const { return slice().first_pack * PACK; }
    __device__ unsigned index_at(unsigned place) const { return first_index() + place * PACK; }
    __device__ bool marks_fit() const { return slice().packs() <= MAX_MARKED_PACKS; }
    __device__ bool is_crowded() const { return bracket_.members() > MAX_FINALISTS; }

    // Whether the bracket holds only one of the keys that the row's format has.
    __device__ bool is_one_key() const {
        return lowest_key() + (1u << row_.idle_key_bits()) >= bracket_.upper().key;
    }

    __device__ Key lowest_key() const {
        const Key idle = (1u << row_.idle_key_bits()) - 1;
        return (bracket_.lower().key + idle) & ~idle;
    }

    __device__ __forceinline__ void survey() {
        const Probe probe(row_, k_);
        ValueBins bins;
        auto record = spans_.recorder();
        row_.template sweep_after<SURVEY_DEPTH>(
            [&] {
                bracket_.start_count();
                shared_.marks.clear(slice().packs());
                bins = probe.bins(shared_.probe);
            },
            [&](unsigned, const Pack& pack) {
                // In a long row few packs have two elements that reach the bins.
                const auto [top, rest] = pack.without_max();
                record(top);
                bracket_.count(bins.slot_of(top));
                if (rest.max() < bins.low()) return;
#pragma unroll
                for (unsigned i = 1; i < PACK; ++i) bracket_.count(bins.slot_of(rest.values[i]));
            });
        row_.prefetch_next_wave();
        bracket_.choose_bin(bins, slice().own_tile);
    }

    // Narrows by another histogram. It leaves out the lowest key, where floods of ties mostly are:
    // if the rest are too few, that is the k-th.
    __device__ __forceinline__ void recount() {
        if (bracket_.upper().key > HIGHEST_KEY) {
            bracket_.tighten(0, spans_.greatest());
            if (is_one_key()) return;
        }
        const Key low = lowest_key() + 1, high = bracket_.upper().key - 1;
        const KeyBins bins(low, high);
        __syncthreads();
        bracket_.start_count();
        __syncthreads();
        Key least = HIGHEST_KEY, greatest = low - 1;
        spans_.open(Floor(low), [&](unsigned, const Pack& pack) {
#pragma unroll
            for (float value : pack.values) {
                const Key key = key_of(nan_as_lowest(value));
                if (key < low || key > high) continue;
                bracket_.count(1 + bins.bin_of(key));
                least = min(least, key), greatest = max(greatest, key);
            }
        });
        bracket_.choose_bin(bins, slice().own_tile);
        if (!is_crowded()) return;
        const uint4 extremes = cluster_.max(uint4{~least, greatest});
        bracket_.tighten(bracket_.lower().key < low ? 0 : ~extremes.x, extremes.y);
    }

    __device__ __forceinline__ void mark_and_rank() {
        const Floor lower(bracket_.lower().key), upper(bracket_.upper().key);
        spans_.open(lower, [&](unsigned place, const Pack& pack) {
            const unsigned above = upper.mask(pack.values);
            if (marks_fit()) shared_.marks.set_pack(place, above);
            for (unsigned members = lower.mask(pack.values) & ~above; members;) {
                const unsigned i = pop_highest_bit(members);
                bracket_.enter_finalist(
                    rank_of(key_of(nan_as_lowest(pack.get(i))), index_at(place) + i));
            }
        });
        const auto mark = [&](unsigned index) {
            const unsigned own = index - first_index();
            if (own < MAX_MARKED_PACKS * PACK) shared_.marks.set_element(own);
        };
        taken_before_ = bracket_.upper().before + bracket_.rank_finalists(slice().own_tile, mark);
    }

    // With all the members equal, the first in the row are taken.
    __device__ bool holds_last_tie() const {
        return bracket_.room() - 1 - bracket_.members_before() < bracket_.own_members();
    }

    __device__ __forceinline__ void split_ties() {
        taken_before_ = bracket_.upper().before + min(bracket_.members_before(), bracket_.room());
        if (!holds_last_tie()) return;
        const unsigned wanted = bracket_.room() - bracket_.members_before();
        const Floor lower(bracket_.lower().key), upper(bracket_.upper().key);
        mark_and_read_out(
            SHORT_SLICE, wanted, [&](unsigned) { return lower; },
            [&](unsigned, const Pack& pack) {
                return lower.mask(pack.values) & ~upper.mask(pack.values);
            },
            [&](unsigned at, unsigned index) {
                if (at + 1 == wanted) shared_.last_tie = first_index() + index;
            });
        __syncthreads();
    }

    // A rank that just this block's share of the k reach.
    __device__ __forceinline__ Rank own_limit() const {
        if (!is_crowded()) return bracket_.limit();
        if (holds_last_tie()) return rank_of(lowest_key(), shared_.last_tie);
        const bool is_past_last_tie = bracket_.members_before() >= bracket_.room();
        return Rank(lowest_key() + is_past_last_tie) << 32;
    }

    // Marks `mask_of(place, pack)` and reads the marks out, `window` packs at a time until it has
    // `wanted`.
    template <typename FloorFrom, typename MaskOf, typename Emit>
    __device__ __forceinline__ void mark_and_read_out(unsigned window, unsigned wanted,
                                                      FloorFrom floor_from, MaskOf mask_of,
                                                      Emit emit) {
        Marks& marks = shared_.marks;
#pragma unroll 1
        for (unsigned start = 0, found = 0; start < slice().packs() && found < wanted;
             start += window) {
            const unsigned packs = min(slice().packs() - start, window);
            __syncthreads();
            marks.clear(packs);
            __syncthreads();
            spans_.open(start, packs, floor_from, [&](unsigned place, const Pack& pack) {
                marks.set_pack(place - start, mask_of(place, pack));
            });
            __syncthreads();
            found += marks.read_out(
                packs, wanted - found, cluster_, shared_.worklist,
                [&](unsigned at, unsigned index) { emit(found + at, start * PACK + index); });
        }
    }

    const Row& row_;
    Cluster& cluster_;
    TopKShared& shared_;
    Spans<Row> spans_;
    Bracket bracket_;
    unsigned k_;
    unsigned taken_before_;  // by earlier blocks
};

}  // namespace cuda_replay
