// A kernel behind a C launcher, as those of attention and MoE libraries are.

static __global__ void expert(float* x, const float* weight) {
    x[threadIdx.x] += weight[threadIdx.x] * sinf(x[threadIdx.x]);
}

extern "C" int launch_expert(float* x, const float* weight, unsigned width, cudaStream_t stream) {
    expert<<<1, width, 0, stream>>>(x, weight);
    return cudaGetLastError();
}
