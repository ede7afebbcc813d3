// The blocks that share a row: the grid's x dimension, which is one cluster.
#pragma once

#include "warp.cuh"

namespace cuda_replay {

// Blocks talk by storing into each other's shared memory, which a barrier there counts. Unlike a
// cluster-wide synchronisation, that needs no memory fence and leaves the row in L1.
// Every thread of every block makes the same calls.
class Cluster {
  public:
    struct Shared {
        uint4 inboxes[2][INBOX_BYTES / sizeof(uint4)];
        uint4 partials[WARPS];
        uint64_t warp_values[2][WARPS];
        uint64_t barriers[2];
    };

    // Touches no global memory, so it can overlap the kernel before.
    __device__ explicit Cluster(Shared& shared) : shared_(shared) {
        if (size() == 1) return;
        if (threadIdx.x < 2) ptx::init_barrier(&shared.barriers[threadIdx.x]);
        __syncwarp();
        ptx::cluster_arrive();
        ptx::cluster_wait();
    }

    __device__ static unsigned size() { return ptx::HAS_CLUSTERS ? gridDim.x : 1; }
    __device__ static unsigned size_bits() { return __popc(size() - 1); }
    __device__ static unsigned block() { return ptx::HAS_CLUSTERS ? blockIdx.x : 0; }
    __device__ static bool is_first_thread() { return block() == 0 && threadIdx.x == 0; }

    // Synchronises the block, calls `write(send)`, and waits for `incoming` items. `send(block, i,
    // item)` sets item i of that block's inbox. The inbox is good until the next exchange.
    //
    // Two inboxes are enough as long as every block hears from every other, since none can then get
    // two exchanges ahead. Only a kernel's last exchange may leave a block out.
    template <typename T, typename Write>
    __device__ __forceinline__ const T* exchange(unsigned incoming, Write write) {
        T* inbox = reinterpret_cast<T*>(shared_.inboxes[exchanges_ % 2]);
        uint64_t* barrier = &shared_.barriers[exchanges_ % 2];
        __syncthreads();
        if (size() > 1 && threadIdx.x == THREADS - 1) {
            ptx::expect_bytes(barrier, incoming * sizeof(T));
        }
        write([&](unsigned block, unsigned i, T item) {
            if (size() > 1) {
                ptx::store_in(block, inbox + i, item, barrier);
            } else {
                inbox[i] = item;
            }
        });
        if (size() > 1) {
            ptx::wait_for_phase(barrier, exchanges_ / 2 % 2);
        } else {
            __syncthreads();
        }
        ++exchanges_;
        return inbox;
    }

    // The greatest of all threads' values: of a Rank, or of each word of a uint4.
    template <typename T>
    __device__ __forceinline__ T max(T value) {
        const unsigned lane = warp::lane();
        T* partials = reinterpret_cast<T*>(shared_.partials);
        value = warp::max(value);
        if (lane == 0) partials[warp::index()] = value;
        const T* blocks = exchange<T>(size(), [&](auto send) {
            if (warp::index() != 0) return;
            const T own = warp::max(partials[lane % WARPS]);
            if (lane < size()) send(lane, block(), own);
        });
        return warp::max(blocks[lane & (size() - 1)]);
    }

    // Synchronises the block's first `warps`, or all of it. Lane i gets the value of warp i %
    // WARPS, or 0 if that is not one of them.
    template <typename T>
    __device__ __forceinline__ T from_each_warp(T value_in_last_lane, unsigned warps = WARPS) {
        T* values = reinterpret_cast<T*>(shared_.warp_values[block_steps_++ % 2]);
        if (warp::lane() == LANES - 1) values[warp::index()] = value_in_last_lane;
        if (warps == WARPS) {
            __syncthreads();
        } else {
            ptx::synchronize_first(warps * LANES);
        }
        return warp::lane() % WARPS < warps ? values[warp::lane() % WARPS] : 0;
    }

    struct Sums {
        unsigned before, total;
    };

    // Sums over this block alone: of the threads before this one, and of all.
    __device__ __forceinline__ Sums scan_block(unsigned value) {
        const unsigned running = warp::running_sum(value);
        const unsigned of_warp = from_each_warp(running);
        return {warp::sum(warp::lane() < warp::index() ? of_warp : 0u) + running - value,
                warp::sum(warp::lane() < WARPS ? of_warp : 0u)};
    }

  private:
    Shared& shared_;
    unsigned exchanges_ = 0;
    unsigned block_steps_ = 0;
};

static_assert(sizeof(Cluster::Shared) <= REDUCE_SHARED_BYTES);

}  // namespace cuda_replay
