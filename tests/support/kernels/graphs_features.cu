// Kernels that need a launch feature, or reach memory that is not an argument.
#include <cooperative_groups.h>

#include <cuda_replay.cuh>

#include "graphs.cuh"

using namespace cuda_replay;

// Each block reports the number of the next block in its cluster, from that block's shared memory.
extern "C" __global__ void ask_neighbour(Out<unsigned> answers) {
#if __CUDA_ARCH__ >= 900
    const Ready ready = wait();
    __shared__ unsigned number;
    const auto cluster = cooperative_groups::this_cluster();
    number = blockIdx.x;
    cluster.sync();
    const unsigned next = (cluster.block_rank() + 1) % cluster.num_blocks();
    answers.data(ready)[blockIdx.x] = *cluster.map_shared_rank(&number, next);
    cluster.sync();
#endif
}

// Reverses `x` in place, a thread to an element, across a barrier of the whole grid.
extern "C" __global__ void reverse_across_grid(Out<unsigned> x) {
    unsigned* data = x.data(wait());
    const unsigned value = data[first_index()];
    cooperative_groups::this_grid().sync();
    data[x.size() - 1 - first_index()] = value;
}

// Reverses `x` in place with one block, through shared memory as large as `x`.
extern "C" __global__ void reverse_in_shared(Out<unsigned> x) {
    extern __shared__ unsigned staged[];
    unsigned* data = x.data(wait());
    FOR_EACH(i, x.size()) staged[i] = data[i];
    __syncthreads();
    FOR_EACH(i, x.size()) data[i] = staged[x.size() - 1 - i];
}

// The last kernel of a raw WHILE node's body.
extern "C" __global__ void count_raw_trip(unsigned long long condition, unsigned* trips,
                                          const unsigned* target) {
    if (++*trips >= *target) cudaGraphSetConditional(condition, 0);
}

// Adds to the first `len` elements of each buffer in `table`, slowly.
extern "C" __global__ void add_through_table(const unsigned long long* table, unsigned buffers,
                                             unsigned len, unsigned amount) {
    sleep_us(100);
    for (unsigned buffer = 0; buffer < buffers; ++buffer) {
        FOR_EACH(i, len) reinterpret_cast<unsigned*>(table[buffer])[i] += amount;
    }
}

struct Addition {
    unsigned* to;
    unsigned len;
    unsigned amount;
};

extern "C" __global__ void add_through_struct(Addition addition) {
    sleep_us(100);
    FOR_EACH(i, addition.len) addition.to[i] += addition.amount;
}

struct alignas(64) TensorMap {
    unsigned long long opaque[16];
};

constexpr unsigned TILE = 64;

// Fills a tensor of TILE elements with `value`, slowly, from one block of TILE threads.
extern "C" __global__ void fill_through_tensor_map(const __grid_constant__ TensorMap map,
                                                   unsigned value) {
#if __CUDA_ARCH__ >= 900
    __shared__ alignas(128) unsigned tile[TILE];
    sleep_us(100);
    tile[threadIdx.x] = value;
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
    if (threadIdx.x != 0) return;
    const auto source = static_cast<unsigned>(__cvta_generic_to_shared(tile));
    asm volatile("cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%0, {%1}], [%2];"
                 :
                 : "l"(&map), "r"(0), "r"(source)
                 : "memory");
    asm volatile("cp.async.bulk.commit_group;");
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
#endif
}
