#include <cuda_replay.cuh>
using namespace cuda_replay;

extern "C" __global__ void advance(Out<unsigned> sums, unsigned position) {
    const Ready ready = wait();
    if (threadIdx.x < sums.size()) sums.data(ready)[threadIdx.x] += position;
}
