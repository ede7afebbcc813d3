// The kernels of the step and loop benchmarks. Each `_plain` kernel is its twin as an existing
// engine would have it: raw pointers, and no wait.
#include <cuda_replay.cuh>

#include "graphs.cuh"

using namespace cuda_replay;

extern "C" __global__ void bump(Out<float> x, float amount) {
    launch_dependents();
    const Ready ready = wait();
    if (first_index() < x.size()) x.data(ready)[first_index()] += amount;
}

extern "C" __global__ void bump_plain(float* x, unsigned len, float amount) {
    if (first_index() < len) x[first_index()] += amount;
}

extern "C" __global__ void scale(In<float> x, Const<float> weight, Out<float> y, float bias) {
    launch_dependents();
    const Ready ready = wait();
    const size_t i = first_index();
    if (i < y.size()) y.data(ready)[i] = x.data(ready)[i] * weight.data()[i] + bias;
}

extern "C" __global__ void scale_plain(const float* x, const float* weight, float* y, unsigned len,
                                       float bias) {
    const size_t i = first_index();
    if (i < len) y[i] = x[i] * weight[i] + bias;
}

// Arithmetic that no compiler can shorten, so that time grows with `rounds`.
static __device__ float churn(float value, unsigned rounds) {
    for (unsigned round = 0; round < rounds; ++round) value = fmaf(value, 0.999f, 0.5f);
    return value;
}

extern "C" __global__ void compute(Out<float> x, unsigned rounds) {
    launch_dependents();
    float* data = x.data(wait());
    if (first_index() < x.size()) data[first_index()] = churn(data[first_index()], rounds);
}

extern "C" __global__ void compute_plain(float* x, unsigned len, unsigned rounds) {
    if (first_index() < len) x[first_index()] = churn(x[first_index()], rounds);
}

// Passes over `x` once, so that time grows with its length.
static __device__ void sweep_over(float* x, size_t len) {
    float4* quads = reinterpret_cast<float4*>(x);
    FOR_EACH(i, len / 4) {
        const float4 quad = quads[i];
        quads[i] = make_float4(quad.y, quad.z, quad.w, quad.x + 1.0f);
    }
}

extern "C" __global__ void sweep(Out<float> x, unsigned unused) {
    launch_dependents();
    sweep_over(x.data(wait()), x.size());
}

extern "C" __global__ void sweep_plain(float* x, unsigned len, unsigned unused) { sweep_over(x, len); }

// Whether a loop of `target` trips goes on. The count starts again when it ends.
static __device__ bool count(unsigned* trips, unsigned target) {
    *trips = (*trips + 1) % target;
    return *trips != 0;
}

// The last kernel of a loop's body. It follows the kernels that write `after`.
extern "C" __global__ void tick(In<float> after, Out<unsigned> trips, unsigned target,
                                Out<unsigned> go) {
    launch_dependents();
    const Ready ready = wait();
    *go.data(ready) = count(trips.data(ready), target);
}

extern "C" __global__ void tick_plain(unsigned long long condition, unsigned* trips, unsigned target) {
    if (!count(trips, target)) cudaGraphSetConditional(condition, 0);
}
