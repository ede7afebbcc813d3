// A model whose logits are a hash of its whole context, read back through the block table.
// So any wrong token, position, length, slot or table entry changes what follows.
#include <cuda_replay.cuh>

using namespace cuda_replay;

struct Toy {
    int vocabulary;
    int block_size;
    int nanoseconds;  // how long a step sleeps
    int nan_at;       // the position whose logits are NaN
    int fault_at;     // the position at which the kernel faults
};

__device__ inline unsigned mix(unsigned a, unsigned b) {
    const unsigned x = (a * 31 + b + 1) * 0x9E3779B1u;
    return (x ^ x >> 15) * 0x85EBCA6Bu;
}

// A block of one warp for each row.
extern "C" __global__ void toy_forward(Toy toy, In<unsigned> tokens, In<int> positions, In<int> lengths,
                                       In<int> slots, In<int> tables, Out<unsigned> cache, Out<float> logits) {
    const Ready ready = wait();
    const int row = blockIdx.x, position = positions.data(ready)[row], slot = slots.data(ready)[row];
    if (position == toy.fault_at) __trap();
    if (toy.nanoseconds > 0) __nanosleep(toy.nanoseconds);
    if (slot >= 0) cache.data(ready)[slot] = mix(tokens.data(ready)[row], position);
    __syncwarp();

    const int* table = tables.data(ready) + row * (tables.size() / gridDim.x);
    unsigned context = 0;
    for (int at = threadIdx.x; at < lengths.data(ready)[row]; at += warpSize) {
        context += cache.data(ready)[table[at / toy.block_size] * toy.block_size + at % toy.block_size];
    }
    context = __reduce_add_sync(~0u, context);
    const bool poisoned = slot < 0 || position == toy.nan_at;
    for (int token = threadIdx.x; token < toy.vocabulary; token += warpSize) {
        logits.data(ready)[row * toy.vocabulary + token] = poisoned ? NAN : (mix(context, token) >> 8) * 0x1p-22f;
    }
}

// The least that a loop needs to feed its draws back and to end, with a thread for each row: the
// baseline for the cost of streaming and cancelling.
extern "C" __global__ void feed_back(int limit, In<int> draws, Out<int> tokens, Out<int> positions,
                                     Out<unsigned> go) {
    launch_dependents();
    const Ready ready = wait();
    const int row = threadIdx.x, draw = draws.data(ready)[row];
    const int position = ++positions.data(ready)[row];
    tokens.data(ready)[row] = draw;
    const bool ends = __syncthreads_or(draw < 0 || position % limit == 0);
    if (row == 0) *go.data(ready) = !ends;
}
