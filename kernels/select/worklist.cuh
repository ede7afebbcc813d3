// Turns the set bits that threads hold into one list, so that the block shares their work evenly.
#pragma once

#include "cluster.cuh"

namespace cuda_replay {

// A thread's share of the block's bits, which are in thread order.
template <unsigned N>
class Bits {
  public:
    // `first` is the number of the thread's first bit. It synchronises the block.
    __device__ __forceinline__ Bits(const unsigned (&words)[N], unsigned first, Cluster& cluster)
        : first_(first) {
        unsigned own = 0;
#pragma unroll
        for (unsigned i = 0; i < N; ++i) own += __popc(words_[i] = words[i]);
        const auto [before, total] = cluster.scan_block(own);
        end_ = before + own, total_ = total;
    }

    // How many of the block's are set.
    __device__ unsigned total() const { return total_; }

    // Calls `visit(set bits before it, number)` for each of this thread's that is set.
    template <typename Visit>
    __device__ __forceinline__ void for_each(Visit visit) const {
        unsigned at = end_;
#pragma unroll
        for (unsigned i = N; i-- > 0;) {
            for (unsigned word = words_[i]; word;)
                visit(--at, first_ + 32 * i + pop_highest_bit(word));
        }
    }

  private:
    unsigned words_[N], first_, end_, total_;
};

struct Worklist {
    uint16_t items[MAX_LISTED];

    // Lists the numbers of the first `end` set bits, in order. It calls `visit(listed before,
    // count)` each time it has filled `items`.
    template <unsigned N, typename Visit>
    __device__ __forceinline__ void deal(const Bits<N>& bits, unsigned end, Visit visit) {
#pragma unroll 1
        for (unsigned start = 0; start < end; start += MAX_LISTED) {
            if (start > 0) __syncthreads();
            bits.for_each([&](unsigned at, unsigned item) {
                if (at - start < MAX_LISTED) items[at - start] = item;
            });
            __syncthreads();
            visit(start, min(end - start, MAX_LISTED));
        }
    }
};

}  // namespace cuda_replay
