// Keeps the elements that reach a key, in their order.
#pragma once

#include "cluster.cuh"

namespace cuda_replay {

// Takes every element above `key`, and the first `ties` that equal it.
struct Cut {
    Key key;
    unsigned ties;
};

// With this many ties a cut is quicker to apply, but takes no NaN, even at -inf.
constexpr unsigned ALL_TIES = ~0u;

// Gives consecutive positions to what a cut takes from a sequence. In each step the block's
// threads offer the sequence's next items, up to 32 each and in thread order.
class Compaction {
  public:
    __device__ explicit Compaction(Cut cut) : least_(value_of(cut.key)), ties_(cut.ties) {}

    template <unsigned N>
    __device__ __forceinline__ void offer(unsigned first_item, const float (&values)[N]) {
        if (ties_ == ALL_TIES) {
#pragma unroll
            for (unsigned i = 0; i < N; ++i) {
                if (values[i] >= least_) above_ |= 1u << (first_item + i);
            }
            return;
        }
#pragma unroll
        for (unsigned i = 0; i < N; ++i) {
            const float value = nan_as_lowest(values[i]);
            if (value > least_) above_ |= 1u << (first_item + i);
            if (value == least_) tied_ |= 1u << (first_item + i);
        }
    }

    // Withdraws all but this step's first `count` items, which is below 32.
    __device__ __forceinline__ void keep_first(unsigned count) {
        above_ &= (1u << count) - 1;
        tied_ &= (1u << count) - 1;
    }

    struct Taken {
        unsigned items;  // a mask
        unsigned first_position;
    };

    // Ends a step, and synchronises the block.
    __device__ __forceinline__ Taken take(Cluster& cluster) {
        const auto [before, total] = cluster.scan_block(__popc(above_) | __popc(tied_) << 16);
        const unsigned ties_before = min(all_tied_ + (before >> 16), ties_);
        Taken taken{above_, all_above_ + (before & 0xffff) + ties_before};
        for (unsigned room = ties_ - ties_before; tied_ && room; --room) {
            taken.items |= 1u << pop_lowest_bit(tied_);
        }
        all_above_ += total & 0xffff;
        all_tied_ += total >> 16;
        above_ = tied_ = 0;
        return taken;
    }

    __device__ unsigned count() const { return all_above_ + min(all_tied_, ties_); }

  private:
    float least_;
    unsigned ties_;
    unsigned above_ = 0, tied_ = 0;
    unsigned all_above_ = 0, all_tied_ = 0;
};

}  // namespace cuda_replay
