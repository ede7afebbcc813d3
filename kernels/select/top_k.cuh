// The exact first k elements of a row, from one read of it.
//
// 1. Survey. Each block reads its slice and keeps two kinds of maxima: of short spans, in shared
//    memory, and of the elements that fall to each of a thread's registers. If each of w warps has
//    k / w register maxima that reach some key, then k elements reach it. That key is the floor.
// 2. List. Only spans that reach the floor are read again. Their elements that reach it are listed
//    in index order, so ties need no sorting.
// 3. Narrow. Histograms of the lists, summed over the cluster, close in on the k-th key. A block
//    whose list overflowed counts its whole slice instead, which is slower and as exact.
#pragma once

#include "compaction.cuh"
#include "maxima.cuh"
#include "paths.cuh"
#include "row.cuh"

namespace cuda_replay {

template <unsigned N>
struct Constant {
    static constexpr unsigned VALUE = N;
};

struct TopKShared {
    alignas(16) unsigned histograms[2][BINS];
    float values[MAX_CANDIDATES];
    unsigned indices[MAX_CANDIDATES];
    uint16_t open_spans[MAX_CANDIDATES];
    // The launch provides only as many as the slice needs.
    alignas(16) float span_maxima[MAX_SPANS + MAX_SPANS / 8];
};

template <typename Row>
class TopK {
  public:
    // Finds the cut. `k` is from 1 to the row's length, and `paths` may be null.
    __device__ __forceinline__ TopK(const Row& row, unsigned k, Cluster& cluster,
                                    TopKShared& shared, uint64_t* paths)
        : row_(row), cluster_(cluster), shared_(shared), k_(k) {
        if (threadIdx.x < BINS) shared.histograms[0][threadIdx.x] = 0;
        const Maxima maxima = survey();
        row.prefetch_next_wave();

        // Only warps with a whole tile have a say.
        const unsigned warps = warp::sum(min(row.slice().whole_tiles_of(warp::lane()), WARPS));
        const bool has_say = row.slice().own_tile < row.slice().whole_tiles;
        const Key bound =
            has_say ? maxima.reached_in_warp(k, warps, row.idle_key_bits()) : LOWEST_KEY;
        const uint4 extremes =
            cluster.max(uint4{has_say || !warps ? ~bound : 0, bound, maxima.most(), 0});
        const Key floor = ~extremes.x;
        top_ = extremes.z;

        // If too much of this slice reaches the floor, its own k-th is a better one, and the ties
        // past the k-th can go.
        Cut rough{floor, floor == LOWEST_KEY || floor == top_ ? k : ALL_TIES};
        for (bool is_raised = false; k <= MAX_CANDIDATES; is_raised = true) {
            list(rough, is_raised ? ALL_SPANS : max(2 * THREADS, k + k * 3 / 4));
            if (is_raised || !overflowed()) break;
            rough = {maxima.reached_in_block(k, floor, top_, row.idle_key_bits(), cluster), k};
            if (threadIdx.x == 0) count(paths, PATH_RAISED_FLOOR);
        }
        if (overflowed() && threadIdx.x == 0) count(paths, PATH_OVERFLOWED);
        __syncthreads();
        narrow(floor, floor == LOWEST_KEY ? top_ : extremes.y);
    }

    // The row's greatest value.
    __device__ float top() const { return value_of(top_); }

    // A rank that exactly the k reach. Every thread of the cluster calls it.
    __device__ __forceinline__ Rank limit() {
        if (k_ > MAX_CANDIDATES && !splits_ties_) return Rank(cut_.key) << 32;
        Rank last = ~Rank(0);
        for_each([&](unsigned, Key key, unsigned index) {
            if (rank_of(key, index) < last) last = rank_of(key, index);
        });
        return ~cluster_.max(~last);
    }

    // Calls `emit(position, key, index)` once in the cluster for each of the k, positioned by
    // index.
    template <typename Emit>
    __device__ __forceinline__ void for_each(Emit emit) {
        if (overflowed()) {
            open<2>(find_spans(cut_), cut_,
                    [&](unsigned at, unsigned taken, const Pack& pack, unsigned first) {
                        while (taken && taken_before_ + at < k_) {
                            const unsigned i = pop_lowest_bit(taken);
                            emit(taken_before_ + at++, key_of(nan_as_lowest(pack.get(i))),
                                 first + i);
                        }
                    });
            return;
        }
        const unsigned each = divide_up(listed_, THREADS), first = threadIdx.x * each;
        Compaction compaction(cut_);
#pragma unroll 1
        for (unsigned i = first; i < min(first + each, listed_); ++i) {
            compaction.offer(i - first, {shared_.values[i]});
        }
        for (auto [items, at] = compaction.take(cluster_); items; ++at) {
            const unsigned i = first + pop_lowest_bit(items);
            emit(taken_before_ + at, listed_key(i), shared_.indices[i]);
        }
    }

  private:
    static constexpr unsigned ALL_SPANS = ~0u;

    __device__ bool overflowed() const { return listed_ > MAX_CANDIDATES; }

    __device__ Key listed_key(unsigned i) const { return key_of(nan_as_lowest(shared_.values[i])); }

    // A span is 2^this packs.
    __device__ unsigned span_bits() const {
        return bit_width((row_.slice().tiles_per_block() * LANES - 1) / MAX_SPANS);
    }

    // Padded, so that threads can read a run each without bank conflicts.
    __device__ float* span_maximum(unsigned span) const {
        return &shared_.span_maxima[span + span / 32 * 4];
    }

    // Fills in both kinds of maxima.
    __device__ __forceinline__ Maxima survey() {
        const unsigned bits = span_bits(), lane = warp::lane();
        const bool leads_span = lane % (1u << bits) == 0;
        float* own = span_maximum((row_.slice().own_tile * LANES + lane) >> bits);
        const unsigned step = span_maximum(THREADS >> bits) - span_maximum(0);
        Pack greatest;
#pragma unroll
        for (float& value : greatest.values) value = -INFINITY;
        row_.template sweep<SURVEY_DEPTH>([&](unsigned, const Pack& pack) {
            // The maxima change places, so that scores with a period of 8 reach many of them.
            const Pack before = greatest;
#pragma unroll
            for (unsigned i = 0; i < PACK; ++i) {
                greatest.values[i] = fmaxf(before.values[(i + 2) % PACK], pack.values[i]);
            }
            float top = pack.max();
            if (bits > 0) {
                top = fmaxf(top, __shfl_xor_sync(warp::ALL_LANES, top, 1));
#pragma unroll 1
                for (unsigned apart = 2; apart < 1u << bits; apart *= 2) {
                    top = fmaxf(top, __shfl_xor_sync(warp::ALL_LANES, top, apart));
                }
            }
            if (leads_span) *own = top;
            own += step;
        });
        return Maxima(greatest);
    }

    // Lists the spans that hold all that `cut` takes, and returns how many there are, or ALL_SPANS
    // if they are too many to list.
    __device__ __forceinline__ unsigned find_spans(Cut cut) {
        const unsigned count = row_.slice().packs() >> span_bits();
        const unsigned each = 4 * divide_up(count, 4 * THREADS), first = threadIdx.x * each;
        const unsigned own = min(each, count - min(first, count));
        Compaction compaction(cut);
#pragma unroll
        for (unsigned i = 0; i < MAX_SPANS / THREADS; i += 4) {
            if (i >= own) break;
            const float4 maxima = *reinterpret_cast<const float4*>(span_maximum(first + i));
            compaction.offer(i, {maxima.x, maxima.y, maxima.z, maxima.w});
        }
        compaction.keep_first(own);
        auto [items, at] = compaction.take(cluster_);
        if (compaction.count() > MAX_CANDIDATES) return ALL_SPANS;
        while (items) shared_.open_spans[at++] = first + pop_lowest_bit(items);
        __syncthreads();
        return compaction.count();
    }

    // Reads what `find_spans` gave, and returns how many elements `cut` takes. For each pack it
    // calls `emit(first position, mask of those taken, pack, first index)`.
    template <unsigned N, typename Emit>
    __device__ __forceinline__ unsigned open(unsigned spans, Cut cut, Emit emit) {
        const unsigned bits = span_bits();
        const unsigned count = spans == ALL_SPANS ? row_.slice().packs() : spans << bits;
        const auto pack_at = [&](unsigned i) {
            return spans == ALL_SPANS ? i
                                      : (shared_.open_spans[i >> bits] << bits) + i % (1u << bits);
        };
        Compaction compaction(cut);
        // A step of `M` packs a thread. Threads past the end read the last again, and offer
        // nothing.
        const auto step = [&](auto packs_per_thread, unsigned done) {
            constexpr unsigned M = decltype(packs_per_thread)::VALUE;
            const unsigned first = done + threadIdx.x * M;
            unsigned indices[M] = {};
            Pack packs[M] = {};
            if (first < count) {
                typename Row::Fetched fetched[M];
#pragma unroll
                for (unsigned j = 0; j < M; ++j) {
                    indices[j] = row_.slice().first_pack + pack_at(min(first + j, count - 1));
                    fetched[j] = row_.fetch(indices[j]);
                }
#pragma unroll
                for (unsigned j = 0; j < M; ++j) {
                    packs[j] = row_.decode(indices[j], fetched[j]);
                    if (first + j < count) compaction.offer(j * PACK, packs[j].values);
                }
            }
            auto [items, at] = compaction.take(cluster_);
#pragma unroll
            for (unsigned j = 0; j < M; ++j) {
                const unsigned taken = items >> j * PACK & 0xff;
                if (taken) emit(at, taken, packs[j], indices[j] * PACK);
                at += __popc(taken);
            }
        };
        if (N > 2 && count <= THREADS) {
            step(Constant<1>{}, 0);
        } else {
#pragma unroll 1
            for (unsigned done = 0; done < count; done += N * THREADS) step(Constant<N>{}, done);
        }
        return compaction.count();
    }

    // Lists what `cut` takes, unless that means reading more than `most_spans`.
    __device__ __forceinline__ void list(Cut cut, unsigned most_spans) {
        const unsigned spans = row_.slice().packs() <= THREADS ? ALL_SPANS : find_spans(cut);
        if (spans > most_spans && row_.slice().packs() > THREADS) return;
        listed_ =
            open<3>(spans, cut, [&](unsigned at, unsigned taken, const Pack& pack, unsigned first) {
                if (at + __popc(taken) > MAX_CANDIDATES) return;
#pragma unroll
                for (unsigned i = 0; i < PACK; ++i) {
                    if (taken >> i & 1) {
                        shared_.values[at] = pack.values[i], shared_.indices[at++] = first + i;
                    }
                }
            });
    }

    // Counts this block's keys from `low` to `high` into bins of 2^shift. The last runs on to
    // `high`.
    __device__ __forceinline__ void tally(unsigned* histogram, Key low, Key high,
                                          unsigned shift) const {
        const auto add = [&](Key key) {
            if (key >= low && key <= high) {
                atomicAdd(&histogram[min((key - low) >> shift, BINS - 1)], 1);
            }
        };
        if (!overflowed()) {
#pragma unroll 1
            for (unsigned i = threadIdx.x; i < listed_; i += THREADS) add(listed_key(i));
            return;
        }
        row_.template sweep_some<2>([](unsigned) { return true; },
                                    [&](unsigned, const Pack& pack) {
                                        if (key_of(pack.max()) < low) return;
#pragma unroll
                                        for (float value : pack.values) {
                                            add(key_of(nan_as_lowest(value)));
                                        }
                                    });
    }

    // Tells every block how many of this one's keys reach each bin, given how many are above them
    // all. Returns those counts, in a run of COUNTS_STRIDE for each block.
    __device__ __forceinline__ const unsigned* share_counts(const unsigned* histogram,
                                                            unsigned above) {
        const uint4* inbox =
            cluster_.template exchange<uint4>(Cluster::size() * LANES, [&](auto send) {
                const unsigned receiver = row_.slice().own_tile;
                if (receiver >= Cluster::size()) return;
                const unsigned quad = LANES - 1 - warp::lane();
                const uint4 n = reinterpret_cast<const uint4*>(histogram)[quad];
                const unsigned x = above + warp::running_sum(n.x + n.y + n.z + n.w);
                send(receiver, Cluster::block() * (COUNTS_STRIDE / 4) + quad,
                     uint4{x, x - n.x, x - n.x - n.y, x - n.x - n.y - n.z});
            });
        return reinterpret_cast<const unsigned*>(inbox);
    }

    __device__ __forceinline__ unsigned last_bin_that_k_reach(const unsigned* counts) const {
        unsigned total = 0;
        if (threadIdx.x < BINS) {
#pragma unroll
            for (unsigned block = 0; block < MAX_CLUSTER; ++block) {
                // Sizes are powers of two, so this is `block < size` with fewer distinct tests.
                if (Cluster::size() >> bit_width(block)) {
                    total += counts[block * COUNTS_STRIDE + threadIdx.x];
                }
            }
        }
        return max(__syncthreads_count(total >= k_), 1) - 1;
    }

    // Sets the cut. The k-th key is at least `low`, and likely at most `likely_high`.
    __device__ __forceinline__ void narrow(Key low, Key likely_high) {
        const unsigned lane = warp::lane(), idle = row_.idle_key_bits();
        Key high = top_;
        // In lane b, the keys of block b that are above `high`, and that reach `low`.
        unsigned above = 0, reaching = 0;
#pragma unroll 1
        for (unsigned round = 0;; ++round) {
            const unsigned shift = max(bit_width((likely_high - low) / BINS), idle);
            unsigned* histogram = shared_.histograms[round % 2];
            tally(histogram, low, high, shift);
            if (threadIdx.x < BINS) shared_.histograms[~round % 2][threadIdx.x] = 0;
            const unsigned* counts =
                share_counts(histogram, warp::from_lane(Cluster::block(), above));
            const unsigned bin = last_bin_that_k_reach(counts);
            if (lane < Cluster::size()) {
                reaching = counts[lane * COUNTS_STRIDE + bin];
                if (bin + 1 < BINS) above = counts[lane * COUNTS_STRIDE + bin + 1];
            }
            low += bin << shift;
            if (bin + 1 < BINS) high = low + min(high - low, (1u << shift) - 1);
            likely_high = high;
            splits_ties_ = warp::sum(reaching) != k_;
            if (!splits_ties_ || (high - low) >> idle == 0) break;
        }

        // What is left in range is all taken or all equal. Either way it goes to blocks in order.
        const bool is_earlier = lane < Cluster::block();
        const unsigned room = k_ - warp::sum(above);
        const unsigned used = min(warp::sum(is_earlier ? reaching - above : 0u), room);
        cut_ = {low, room - used};
        taken_before_ = warp::sum(is_earlier ? above : 0u) + used;
    }

    const Row& row_;
    Cluster& cluster_;
    TopKShared& shared_;
    unsigned k_;
    Key top_;
    bool splits_ties_;
    unsigned listed_ = MAX_CANDIDATES + 1;
    Cut cut_;                // of this block's slice
    unsigned taken_before_;  // by earlier blocks
};

}  // namespace cuda_replay
