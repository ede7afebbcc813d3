// A ring of stages in shared memory. One warp fills them with rows of weights, and others drain them.
#pragma once

#include "tile.cuh"

constexpr int MOST_STAGES = 8;
constexpr int STAGE_ROWS = 8;

// Counts arrivals in shared memory. Its phases alternate between 0 and 1.
class Barrier {
    unsigned long long word;

  public:
    __device__ unsigned address() const { return shared_address(&word); }

    __device__ void expect(int arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
    }

    __device__ void arrive() {
        asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address()) : "memory");
    }

    __device__ void wait_for(int phase) {
#if __CUDA_ARCH__ >= 900
#define POLL "try_wait"
#else
#define POLL "test_wait"
#endif
        for (unsigned done = 0; !done;) {
            asm volatile("{ .reg .pred p; mbarrier." POLL ".parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                         : "=r"(done)
                         : "r"(address()), "r"(phase)
                         : "memory");
        }
#undef POLL
    }
};

// One warp's place in the ring. A stage is STAGE_ROWS rows, `pitch` apart.
class Ring {
    Barrier *filled, *drained;
    int stages, pitch, stage = 0, phase = 0;

    __device__ void advance() {
        if (++stage == stages) stage = 0, phase ^= 1;
    }

  public:
    // The whole block makes it together.
    __device__ Ring(int stages, int pitch, int draining_warps) : stages(stages), pitch(pitch) {
        __shared__ Barrier barriers[2][MOST_STAGES];
        filled = settled(barriers[0]), drained = filled + MOST_STAGES;
        if (threadIdx.x < stages) {
            filled[threadIdx.x].expect(WARP);
            drained[threadIdx.x].expect(draining_warps);
#if __CUDA_ARCH__ >= 900
            asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
        }
        __syncthreads();
    }

    // Where the shared memory after the ring starts.
    __device__ void* end() const { return shared + stages * STAGE_ROWS * pitch; }

    // Waits for a free stage, and starts copying `columns` of each row into it.
    __device__ void fill(const __nv_bfloat16* from, size_t stride, int columns) {
        drained[stage].wait_for(phase ^ 1);
        const unsigned barrier = filled[stage].address();
        __nv_bfloat16* rows = shared + stage * STAGE_ROWS * pitch;
#if __CUDA_ARCH__ >= 900
        // Bulk copies go round the L1 cache, so they do not hold up the running kernel's own loads.
        // Weights are read once, so they should be the first to leave L2.
        if (lane() < STAGE_ROWS) {
            asm volatile(
                "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
                "  mbarrier.arrive.expect_tx.shared.b64 _, [%3], %2;"
                "  cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                "      [%0], [%1], %2, [%3], policy; }" ::"r"(shared_address(rows + lane() * pitch)),
                "l"(from + lane() * stride), "r"(2 * columns), "r"(barrier)
                : "memory");
        } else {
            filled[stage].arrive();
        }
#else
        for (int at = lane() * VECTOR; at < columns; at += WARP * VECTOR) {
#pragma unroll
            for (int row = 0; row < STAGE_ROWS; ++row) start_copy(rows + row * pitch + at, from + row * stride + at);
        }
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
#endif
        advance();
    }

    // Waits for the next stage, and gives it back once `read` has had its offset.
    template <typename Read>
    __device__ void drain(Read read) {
        filled[stage].wait_for(phase);
        read(stage * STAGE_ROWS * pitch);
        __syncwarp();
        if (lane() == 0) drained[stage].arrive();
        advance();
    }
};
