// A range of keys that holds a row's k-th, and the two ways in which a cluster narrows it.
#pragma once

#include "row.cuh"

namespace cuda_replay {

// A key, and how many elements reach it: in all, in the blocks before this one, and in this one.
struct alignas(16) Edge {
    unsigned total, before, own;
    Key key;
};

struct BracketShared {
    uint4 padding;  // its last word is the histogram's slot 0
    unsigned histogram[BINS];
    Edge edges[BINS + 2];  // the bracket's lower, each bin's, and the bracket's upper
    Rank finalists[MAX_FINALISTS];
    Rank limit;
    unsigned finalist_count;
};

// Its members reach the lower edge and not the upper. What lies past the row's end in its last tile
// counts as -inf. Every thread of the cluster makes the same calls.
class Bracket {
  public:
    __device__ __forceinline__ Bracket(unsigned k, const Slice& slice, Cluster& cluster,
                                       BracketShared& shared)
        : k_(k),
          cluster_(cluster),
          shared_(shared),
          lower_{divide_up(slice.length, TILE) * TILE, 0, slice.tiles * TILE, LOWEST_KEY},
          upper_{0, 0, 0, HIGHEST_KEY + 1} {
        lower_.before = min(slice.first_pack * PACK, lower_.total);
    }

    __device__ const Edge& lower() const { return lower_; }
    __device__ const Edge& upper() const { return upper_; }
    __device__ unsigned members() const { return lower_.total - upper_.total; }
    __device__ unsigned members_before() const { return lower_.before - upper_.before; }
    __device__ unsigned own_members() const { return lower_.own - upper_.own; }

    // How many of the members are among the k.
    __device__ unsigned room() const { return k_ - upper_.total; }

    // Empties the histogram. The block synchronises before it counts.
    __device__ __forceinline__ void start_count() {
        if (threadIdx.x < BINS) shared_.histogram[threadIdx.x] = 0;
        if (threadIdx.x == THREADS - 1) {
            shared_.edges[0] = lower_, shared_.edges[BINS + 1] = upper_;
            shared_.finalist_count = 0;
        }
    }

    // Slot 0 is ignored, and the bins follow it.
    __device__ void count(unsigned slot) { atomicAdd(&shared_.padding.w + slot, 1); }

    // Narrows to the bin that holds the k-th, or to what is below them all. Each block has counted
    // its members that reach the first bin.
    template <typename Bins>
    __device__ __forceinline__ void choose_bin(const Bins& bins, unsigned own_warp) {
        // Each field of the bins' edges has a quarter of the block.
        static_assert(THREADS == 4 * BINS);
        const unsigned field = own_warp / (WARPS / 4), bin = threadIdx.x % BINS;
        Edge& edge = shared_.edges[1 + bin];
        const uint4* inbox = cluster_.exchange<uint4>(Cluster::size() * LANES, [&](auto send) {
            if (field == 0) send_counts(own_warp, send);
            if (field == 3) edge.key = bins.first_key(bin);
        });
        const unsigned* counts = reinterpret_cast<const unsigned*>(inbox) + bin;
        unsigned sum = 0;
        if (field < 2) {
            const unsigned blocks = (1u << (field ? Cluster::block() : Cluster::size())) - 1;
#pragma unroll
            for (unsigned block = 0; block < MAX_CLUSTER; ++block) {
                sum += blocks >> block & 1 ? counts[block * BINS] : 0;
            }
            (field ? edge.before : edge.total) = sum;
        } else if (field == 2) {
            edge.own = counts[Cluster::block() * BINS];
        }
        const unsigned reached = __syncthreads_count(field == 0 && sum >= k_);
        lower_ = shared_.edges[reached], upper_ = shared_.edges[reached + 1];
    }

    // Moves the edges in as far as they pass no member.
    __device__ __forceinline__ void tighten(Key least, Key greatest) {
        lower_.key = max(lower_.key, least), upper_.key = min(upper_.key, greatest + 1);
    }

    __device__ __forceinline__ void enter_finalist(Rank rank) {
        shared_.finalists[atomicAdd(&shared_.finalist_count, 1) % MAX_FINALISTS] = rank;
    }

    // Compares every member with every other. Each block has entered its own, and they are few. It
    // calls `take(index)` for those of this block that are among the k, and returns how many of the
    // earlier blocks' are.
    template <typename Take>
    __device__ __forceinline__ unsigned rank_finalists(unsigned own_warp, Take take) {
        // Zeros follow the ranks, so that every block is heard from and whole runs can be read.
        constexpr unsigned RUN = 8, PADDING = 4 * RUN;
        static_assert(MAX_FINALISTS <= THREADS / 2 && PADDING % MAX_CLUSTER == 0);
        const unsigned count = members(), own = own_members(), before = members_before();
        const unsigned zeros = PADDING >> Cluster::size_bits();
        const Rank* ranks = cluster_.exchange<Rank>(count + PADDING, [&](auto send) {
            const unsigned block = threadIdx.x & (Cluster::size() - 1);
#pragma unroll 1
            for (unsigned i = threadIdx.x >> Cluster::size_bits(); i < own + zeros;
                 i += THREADS >> Cluster::size_bits()) {
                const unsigned first = i < own ? before : count + Cluster::block() * zeros - own;
                send(block, first + i, i < own ? shared_.finalists[i] : 0);
            }
        });
        // Two or four threads share a finalist.
        const unsigned bits = count <= THREADS / 4 ? 2 : 1, i = threadIdx.x >> bits;
        bool wins = false;
        if (own_warp * LANES < count << bits) {
            const Rank rank = ranks[i];
            const unsigned part = threadIdx.x % (1u << bits);
            const uint4* pairs = reinterpret_cast<const uint4*>(ranks) + part * (RUN / 2);
            unsigned ahead = 0;
#pragma unroll 1
            for (unsigned first = 0; first < count; first += RUN << bits) {
#pragma unroll
                for (unsigned j = 0; j < RUN / 2; ++j) {
                    const uint4 pair = pairs[first / 2 + j];
                    ptx::subtract_if_less(ahead, rank, pair.x, pair.y);
                    ptx::subtract_if_less(ahead, rank, pair.z, pair.w);
                }
            }
            ahead = -ahead - __shfl_xor_sync(warp::ALL_LANES, ahead, 1);
            ahead += __shfl_xor_sync(warp::ALL_LANES, ahead, 2) * (bits - 1);
            wins = part == 0 && ahead < room();
            if (wins && ahead + 1 == room()) shared_.limit = rank;
            if (wins && i - before < own) take(index_in(rank));
        }
        return __syncthreads_count(wins && i < before);
    }

    // The k-th's rank, once the finalists are ranked.
    __device__ Rank limit() const { return shared_.limit; }

  private:
    // Tells every block how many of this one's elements reach each bin.
    template <typename Send>
    __device__ __forceinline__ void send_counts(unsigned own_warp, Send send) const {
        static_assert(BINS == 4 * LANES);
        if (own_warp >= Cluster::size()) return;
        const unsigned quad = LANES - 1 - warp::lane();
        const uint4 n = reinterpret_cast<const uint4*>(shared_.histogram)[quad];
        const unsigned x = upper_.own + warp::running_sum(n.x + n.y + n.z + n.w);
        const uint4 reaching{x, x - n.x, x - n.x - n.y, x - n.x - n.y - n.z};
#pragma unroll
        for (unsigned first = 0; first < MAX_CLUSTER; first += WARPS / 4) {
            if (first >= Cluster::size()) break;
            send(first + own_warp, Cluster::block() * LANES + quad, reaching);
        }
    }

    unsigned k_;
    Cluster& cluster_;
    BracketShared& shared_;
    Edge lower_, upper_;
};

}  // namespace cuda_replay
