// Each kernel runs as one block, with a thread for each element of the hidden state.

extern "C" __global__ void embed(float* x, unsigned token) {
    x[threadIdx.x] = sinf(0.37f * (token + 1) * (threadIdx.x + 1));
}

extern "C" __global__ void gate(const float* x, const float* weight, float* gated) {
    gated[threadIdx.x] = tanhf(weight[threadIdx.x] * x[(threadIdx.x * 7 + 1) % blockDim.x]);
}

// Leaves `state` as it was, so that a step can be taken back.
extern "C" __global__ void scan(const float* gated, const float* state, float* next, float* x,
                                unsigned position) {
    const unsigned i = threadIdx.x;
    next[i] = 0.9f * state[i] + gated[i] * cosf(position * (1.0f + 0.01f * i));
    x[i] = 0.8f * x[i] + 0.3f * next[i];
}

// The largest of the first `choices` elements.
extern "C" __global__ void choose(const float* x, unsigned choices, unsigned* choice) {
    if (threadIdx.x != 0) return;
    unsigned best = 0;
    for (unsigned i = 1; i < choices; ++i) best = x[i] > x[best] ? i : best;
    *choice = best;
}
