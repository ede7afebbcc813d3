// Kernels as an existing engine has them: raw pointers, launched by other code.
#include <cuda_replay.cuh>

static __device__ unsigned element() { return blockIdx.x * blockDim.x + threadIdx.x; }

// y = y / 2 + a * x, so that both the order and the count of launches show in the result.
extern "C" __global__ void blend(const float* x, float* y, float a, unsigned len) {
    cuda_replay::launch_dependents();
    cuda_replay::wait();
    if (element() < len) y[element()] = 0.5f * y[element()] + a * x[element()];
}

// Stores long after it starts, so that a reader which is not ordered after it sees old values.
extern "C" __global__ void late_fill(float* y, float value, unsigned len) {
    for (int naps = 0; naps < 20; ++naps) __nanosleep(10000);
    if (element() < len) y[element()] = value;
}

struct Operands {
    const float* x;
    float* y;
    unsigned long long len;
};

extern "C" __global__ void add_packed(Operands operands) {
    if (element() < operands.len) operands.y[element()] += operands.x[element()];
}

// A device-side table of pointers, which nothing that rewrites a graph could find.
extern "C" __global__ void store_pointer(const float** table, const float* x) { *table = x; }

extern "C" __global__ void add_indirect(const float* const* table, float* y, unsigned len) {
    if (element() < len) y[element()] += (*table)[element()];
}
