// The floor of the selection benchmarks, and the inputs of the sparse-attention example.
#include <cuda_bf16.h>

#include <cuda_replay.cuh>

using namespace cuda_replay;

// Reads every word once, with the whole GPU, and keeps a maximum for each warp.
extern "C" __global__ void read_once(In<unsigned> words, Out<unsigned> maxima) {
    const Ready ready = wait();
    launch_dependents();
    const uint4* quads = reinterpret_cast<const uint4*>(words.data(ready));
    const size_t thread = blockIdx.x * blockDim.x + threadIdx.x;
    unsigned most = 0;
#pragma unroll 4
    for (size_t i = thread; i < words.size() / 4; i += gridDim.x * blockDim.x) {
        const uint4 quad = quads[i];
        most = max(max(most, max(quad.x, quad.y)), max(quad.z, quad.w));
    }
    most = __reduce_max_sync(0xffffffff, most);
    if (thread % 32 == 0) maxima.data(ready)[thread / 32] = most;
}

// From -1 to 1.
static __device__ float noise(unsigned a, unsigned b) {
    unsigned x = a * 0x9e3779b9u + b;
    x = (x ^ x >> 16) * 0x7feb352du;
    x = (x ^ x >> 15) * 0x846ca68bu;
    return int(x) * 0x1p-31f;
}

// Stands in for a model, with a block to a sequence: adds a token, finds the slot of its key, and
// makes up that key and a query.
extern "C" __global__ void next_token(Out<int> lengths, Out<int> key_counts, Out<int> slots,
                                      In<int> pages, int ratio, int page_size,
                                      Out<__nv_bfloat16> keys, Out<__nv_bfloat16> heads) {
    const Ready ready = wait();
    launch_dependents();
    const unsigned row = blockIdx.x;
    const int length = lengths.data(ready)[row] + 1;
    const auto fill = [&](Out<__nv_bfloat16> all) {
        const size_t each = all.size() / gridDim.x;
        for (size_t i = row * each + threadIdx.x; i < (row + 1) * each; i += blockDim.x) {
            all.data(ready)[i] = noise(length, i + all.size());
        }
    };
    fill(keys);
    fill(heads);
    __syncthreads();
    if (threadIdx.x != 0) return;
    const int last = length / ratio - 1;
    const int* own_pages = pages.data(ready) + row * (pages.size() / gridDim.x);
    lengths.data(ready)[row] = length;
    key_counts.data(ready)[row] = last + 1;
    slots.data(ready)[row] =
        last < 0 ? -1 : own_pages[last / page_size] * page_size + last % page_size;
}
