// The exact first k elements of a row, from one read of it.
//
// 1. Survey. Each block reads its slice and keeps two kinds of maxima: of short spans, in shared
//    memory, and of the elements that fall to each of a thread's registers. If each of w warps has
//    k / w register maxima that reach some key, then k elements reach it. That key is the floor.
// 2. List. Only spans that reach the floor are read again. Their elements that reach it are listed
//    in index order, so ties need no sorting, and ties past the k-th are dropped.
// 3. Narrow. Histograms of the lists, summed over the cluster, close in on the k-th key. A block
//    whose list overflowed counts its whole slice instead, which is slower and as exact.
#pragma once

#include "row.cuh"

namespace cuda_replay {

// Counters of the blocks that took a rarer path.
constexpr unsigned PATH_RAISED_FLOOR = 0;
constexpr unsigned PATH_OVERFLOWED = 1;
constexpr unsigned SELECT_PATHS = 2;

// Takes every element above `key`, and the first `ties` that equal it.
struct Cut {
    Key key;
    unsigned ties;
};

// Gives consecutive positions to what a cut takes from a sequence. In each step the block's
// threads offer the sequence's next items, up to 32 each and in thread order.
class Compaction {
  public:
    __device__ explicit Compaction(Cut cut) : cut_(cut) {}

    __device__ __forceinline__ void offer(unsigned item, Key key) {
        if (key > cut_.key) above_ |= 1u << item;
        if (key == cut_.key) tied_ |= 1u << item;
    }

    struct Taken {
        unsigned items;  // a mask
        unsigned first_position;
    };

    // Ends a step, and synchronises the block.
    __device__ __forceinline__ Taken take(Cluster& cluster) {
        const auto [before, total] = cluster.scan_block(__popc(above_) | __popc(tied_) << 16);
        const unsigned ties_before = min(all_tied_ + (before >> 16), cut_.ties);
        Taken taken{above_, all_above_ + (before & 0xffff) + ties_before};
        for (unsigned room = cut_.ties - ties_before; tied_ && room; --room) {
            taken.items |= 1u << pop_lowest_bit(tied_);
        }
        all_above_ += total & 0xffff;
        all_tied_ += total >> 16;
        above_ = tied_ = 0;
        return taken;
    }

    __device__ unsigned count() const { return all_above_ + min(all_tied_, cut_.ties); }

  private:
    Cut cut_;
    unsigned above_ = 0, tied_ = 0;
    unsigned all_above_ = 0, all_tied_ = 0;
};

struct TopKShared {
    alignas(16) unsigned histograms[2][BINS];
    Key span_maxima[MAX_SPANS + MAX_SPANS / LANES];
    uint16_t open_spans[MAX_SPANS];
    Key keys[MAX_CANDIDATES];
    unsigned indices[MAX_CANDIDATES];
    unsigned bin;
};

template <typename Row>
class TopK {
  public:
    // Finds the cut. `k` is from 1 to the row's length, and `paths` may be null.
    __device__ __forceinline__ TopK(const Row& row, unsigned k, Cluster& cluster, TopKShared& shared,
                                    uint64_t* paths)
        : row_(row), cluster_(cluster), shared_(shared), k_(k) {
        if (threadIdx.x < BINS) shared.histograms[0][threadIdx.x] = 0;
        Key maxima[PACK];
        const Key top = survey(maxima);

        // Only warps with a whole tile have a say.
        const unsigned tiles = row.length() / TILE, per_block = row.tiles_per_block();
        const unsigned warps = tiles / per_block * min(per_block, WARPS) + min(tiles % per_block, WARPS);
        const unsigned own_warps = min(row.whole_tiles().count, WARPS);
        const bool has_say = warp::index() < own_warps;
        const Key bound = has_say ? warp_floor(maxima, divide_up(k, warps)) : LOWEST_KEY;
        const uint4 extremes = cluster.max(uint4{has_say || !warps ? ~bound : 0, bound, top, 0});
        const Key floor = ~extremes.x;
        top_ = extremes.z;

        // Where high values crowd into this slice, its own k-th is a better floor.
        Cut rough{floor, k};
        unsigned spans = list_spans(rough);
        if (Cluster::size() > 1 && own_warps && spans > max(THREADS, k + k / 2)) {
            const Key own = has_say ? warp_floor(maxima, divide_up(k, own_warps)) : ~Key(0);
            rough.key = max(floor, warp::min(cluster.from_each_warp(own)));
            spans = list_spans(rough);
            count(paths, PATH_RAISED_FLOOR);
        }
        listed_ = k > MAX_CANDIDATES ? k : open<GATHER>(spans, rough, [&](unsigned at, Key key, unsigned index) {
            if (at >= MAX_CANDIDATES) return;
            shared.keys[at] = key;
            shared.indices[at] = index;
        });
        if (overflowed()) count(paths, PATH_OVERFLOWED);
        __syncthreads();
        narrow(floor, extremes.y);
    }

    // The row's greatest value.
    __device__ float top() const { return value_of(top_); }

    // Calls `emit(position, key, index)` once in the cluster for each of the k, positioned by index.
    template <typename Emit>
    __device__ __forceinline__ void for_each(Emit emit) {
        if (overflowed()) {
            open<1>(list_spans(cut_), cut_, [&](unsigned at, Key key, unsigned index) {
                emit(taken_before_ + at, key, index);
            });
            return;
        }
        compact(listed_, cut_, [&](unsigned i) { return shared_.keys[i]; }, [&](unsigned at, unsigned i) {
            emit(taken_before_ + at, shared_.keys[i], shared_.indices[i]);
        });
    }

  private:
    __device__ bool overflowed() const { return listed_ > MAX_CANDIDATES; }

    __device__ static void count(uint64_t* paths, unsigned path) {
        if (paths && threadIdx.x == 0) atomicAdd(reinterpret_cast<unsigned long long*>(paths + path), 1);
    }

    // A span is 2^this packs.
    __device__ unsigned span_bits() const {
        return bit_width((row_.tiles_per_block() * LANES - 1) / MAX_SPANS);
    }

    // Padded, so that threads can read a run each without bank conflicts.
    __device__ Key& span_maximum(unsigned span) const { return shared_.span_maxima[span + span / LANES]; }

    // Fills in both kinds of maxima, and returns this thread's greatest key.
    __device__ __forceinline__ Key survey(Key (&maxima)[PACK]) {
        const unsigned bits = span_bits();
        Pack greatest;
#pragma unroll
        for (float& value : greatest.values) value = -INFINITY;
        row_.sweep([&](unsigned tile, const Pack& pack) {
#pragma unroll
            for (unsigned i = 0; i < PACK; ++i) greatest.values[i] = fmaxf(greatest.values[i], pack.values[i]);
            float top = pack.max();
#pragma unroll 1
            for (unsigned step = 1; step < 1u << bits; step *= 2) {
                top = fmaxf(top, __shfl_xor_sync(warp::ALL_LANES, top, step));
            }
            const unsigned index = tile * LANES + warp::lane();
            if (index >> bits << bits == index) span_maximum(index >> bits) = key_of(top);
        });
#pragma unroll
        for (unsigned i = 0; i < PACK; ++i) maxima[i] = key_of(greatest.values[i]);
        return key_of(greatest.max());
    }

    // A key that at least `wanted` of the warp's maxima reach, and not many more.
    __device__ __forceinline__ Key warp_floor(const Key (&maxima)[PACK], unsigned wanted) const {
        if (wanted > TILE) return LOWEST_KEY;
        Key least = maxima[0], most = maxima[0];
#pragma unroll
        for (Key key : maxima) least = min(least, key), most = max(most, key);
        if (wanted <= 8) {
            // Lanes that tie drop out together, which can only lower the result.
            Key floor = warp::max(most);
            for (unsigned reached = 0; (reached = __popc(warp::ballot(most >= floor))) < wanted;) {
                floor = warp::max(most < floor ? most : 0u);
            }
            return floor;
        }
        const unsigned idle = row_.idle_key_bits();
        unsigned low = warp::min(wanted <= LANES ? most : least) >> idle, high = warp::max(most) >> idle;
        while (low < high) {
            const unsigned middle = high - (high - low) / 2;
            unsigned reached = 0;
#pragma unroll
            for (Key key : maxima) reached += key >= middle << idle;
            reached = warp::sum(reached);
            if (reached < wanted) {
                high = middle - 1;
            } else {
                low = middle;
                if (reached <= wanted + wanted / 16 + 1) break;
            }
        }
        return low << idle;
    }

    // Calls `emit(position, i)` for what `cut` takes of `key_at(0..count)`, and returns how many.
    template <typename KeyAt, typename Emit>
    __device__ __forceinline__ unsigned compact(unsigned count, Cut cut, KeyAt key_at, Emit emit) {
        const unsigned each = divide_up(count, THREADS), first = threadIdx.x * each;
        Compaction compaction(cut);
#pragma unroll 2
        for (unsigned i = first; i < min(first + each, count); ++i) compaction.offer(i - first, key_at(i));
        auto [items, position] = compaction.take(cluster_);
        while (items) emit(position++, first + pop_lowest_bit(items));
        return compaction.count();
    }

    // Lists the spans that hold all that `cut` takes, and returns how many there are.
    __device__ __forceinline__ unsigned list_spans(Cut cut) {
        const unsigned spans = compact(
            row_.slice().count * LANES >> span_bits(), cut,
            [&](unsigned span) { return span_maximum(span); },
            [&](unsigned at, unsigned span) { shared_.open_spans[at] = span; });
        __syncthreads();
        return spans;
    }

    // Reads the listed spans, calls `emit(position, key, index)` for what `cut` takes, and
    // returns how many it took.
    template <unsigned N, typename Emit>
    __device__ __forceinline__ unsigned open(unsigned spans, Cut cut, Emit emit) {
        const unsigned bits = span_bits(), count = spans << bits, first_pack = row_.slice().first * LANES;
        Compaction compaction(cut);
        for (unsigned done = 0; done < count; done += N * THREADS) {
            const unsigned each = min(divide_up(count - done, THREADS), N);
            unsigned indices[N];
            Pack packs[N] = {};
#pragma unroll
            for (unsigned j = 0; j < N; ++j) {
                const unsigned i = done + threadIdx.x * each + j;
                indices[j] = j < each && i < count
                    ? first_pack + (shared_.open_spans[i >> bits] << bits) + (i & ((1 << bits) - 1))
                    : NO_PACK;
            }
            if (indices[0] != NO_PACK) row_.load(indices, packs);
#pragma unroll
            for (unsigned j = 0; j < N; ++j) {
                if (indices[j] == NO_PACK) break;
#pragma unroll
                for (unsigned i = 0; i < PACK; ++i) compaction.offer(j * PACK + i, key_of(packs[j].values[i]));
            }
            auto [items, position] = compaction.take(cluster_);
#pragma unroll
            for (unsigned j = 0; j < N; ++j) {
                for (unsigned own = items >> j * PACK & 0xff; own;) {
                    const unsigned i = pop_lowest_bit(own);
                    emit(position++, key_of(packs[j].get(i)), indices[j] * PACK + i);
                }
            }
        }
        return compaction.count();
    }

    // Sets the cut. The k-th key is at least `low`, and likely at most `likely_high`.
    __device__ __forceinline__ void narrow(Key low, Key likely_high) {
        constexpr unsigned STRIDE = BINS + 4;
        const unsigned lane = warp::lane(), idle = row_.idle_key_bits();
        Key high = top_;
        // In lane b, the keys of block b that are above `high`, and that reach `low`.
        unsigned above = 0, reaching = 0;
        for (unsigned round = 0;; ++round) {
            // The last bin runs on to `high`.
            const unsigned shift = max(bit_width((likely_high - low) / BINS), idle);
            unsigned* histogram = shared_.histograms[round % 2];
            const auto tally = [&](Key key) {
                if (key >= low && key <= high) atomicAdd(&histogram[min((key - low) >> shift, BINS - 1)], 1);
            };
            if (overflowed()) {
                row_.sweep_from(0, [](unsigned) { return true; }, [&](unsigned, const Pack& pack) {
#pragma unroll
                    for (float value : pack.values) tally(key_of(value));
                });
            } else {
                for (unsigned i = threadIdx.x; i < listed_; i += THREADS) tally(shared_.keys[i]);
            }
            if (threadIdx.x < BINS) shared_.histograms[~round % 2][threadIdx.x] = 0;

            // Each block tells each how many of its keys reach each bin.
            const uint4* inbox = cluster_.template exchange<uint4>(Cluster::size() * LANES, [&](auto send) {
                if (warp::index() >= Cluster::size()) return;
                const unsigned quad = LANES - 1 - lane;
                const uint4 n = reinterpret_cast<const uint4*>(histogram)[quad];
                const unsigned x = warp::from_lane(Cluster::block(), above) + warp::running_sum(n.x + n.y + n.z + n.w);
                send(warp::index(), Cluster::block() * (STRIDE / 4) + quad,
                     uint4{x, x - n.x, x - n.x - n.y, x - n.x - n.y - n.z});
            });
            const unsigned bin = last_bin_that_k_reach(inbox, STRIDE / 4);
            if (lane < Cluster::size()) {
                const unsigned* counts = reinterpret_cast<const unsigned*>(inbox) + lane * STRIDE;
                reaching = counts[bin];
                if (bin + 1 < BINS) above = counts[bin + 1];
            }
            low += bin << shift;
            if (bin + 1 < BINS) high = low + min(high - low, (1u << shift) - 1);
            likely_high = high;
            if (warp::sum(reaching) == k_ || (high - low) >> idle == 0) break;
        }

        // What is left in range is all taken or all equal. Either way it goes to blocks in order.
        const bool is_earlier = lane < Cluster::block();
        const unsigned room = k_ - warp::sum(above);
        const unsigned used = min(warp::sum(is_earlier ? reaching - above : 0u), room);
        cut_ = {low, room - used};
        taken_before_ = warp::sum(is_earlier ? above : 0u) + used;
    }

    __device__ __forceinline__ unsigned last_bin_that_k_reach(const uint4* counts, unsigned stride) {
        if (warp::index() == 0) {
            uint4 sum{};
#pragma unroll 4
            for (unsigned block = 0; block < Cluster::size(); ++block) {
                const uint4 n = counts[block * stride + warp::lane()];
                sum = {sum.x + n.x, sum.y + n.y, sum.z + n.z, sum.w + n.w};
            }
            const unsigned bins = warp::sum(0u + (sum.x >= k_) + (sum.y >= k_) + (sum.z >= k_) + (sum.w >= k_));
            if (warp::lane() == 0) shared_.bin = bins - 1;
        }
        __syncthreads();
        return shared_.bin;
    }

    const Row& row_;
    Cluster& cluster_;
    TopKShared& shared_;
    unsigned k_;
    Key top_;
    unsigned listed_;
    Cut cut_;                // of this block's slice
    unsigned taken_before_;  // by earlier blocks
};

}  // namespace cuda_replay
