// Every kernel of a Llama layer but attention: four projections, each with its own epilogue.
//
// The residual stream is kept in f32, beside the bf16 copy that projections read.
#include "project.cuh"

struct Heads {
    int queries;
    int key_values;
    int size;  // a power of two
};

// Starts the residual stream, and works out each token's rotary turns as (cos, sin). A block a token.
// It launches no dependents early, so that the first projection spreads evenly over an empty GPU.
extern "C" __global__ void embed(Const<__nv_bfloat16> table, Const<float> frequencies, In<unsigned> tokens,
                                 In<int> positions, Out<float> residual, Out<__nv_bfloat16> x,
                                 Out<float> turns, int width) {
    const Ready ready = wait();
    const size_t token = blockIdx.x;
    const __nv_bfloat16* row = table.data() + size_t(tokens.data(ready)[token]) * width;
    const float position = positions.data(ready)[token];
    for (int i = threadIdx.x; i < width; i += blockDim.x) {
        const __nv_bfloat16 value = row[i];
        x.data(ready)[token * width + i] = value;
        residual.data(ready)[token * width + i] = __bfloat162float(value);
    }
    if (threadIdx.x < frequencies.size()) {
        float* turn = turns.data(ready) + 2 * (token * frequencies.size() + threadIdx.x);
        sincosf(position * frequencies.data()[threadIdx.x], turn + 1, turn);
    }
}

// Makes queries, keys and values, turns the first two, and stores the last two in the token's cache
// slot, unless that is negative. The weights' rows are ordered so that a pair is what turns together.
extern "C" __global__ void __launch_bounds__(FUSED_THREADS, 2)
    project_heads(Const<__nv_bfloat16> weights, In<__nv_bfloat16> x, In<float> products, Product shape,
                  Heads heads, In<float> turns, In<int> slots, Out<__nv_bfloat16> queries,
                  Out<__nv_bfloat16> cache) {
    project<Norm::Rms>(weights, x, products, shape, [&](Ready ready, int token, int pair) {
        const int output = 2 * pair, dimension = output & (heads.size - 1);
        const float2 turn = *reinterpret_cast<const float2*>(turns.data(ready) + token * heads.size + dimension);
        const int slot = slots.data(ready)[token];
        return [=](float2 value) {
            const float2 turned = {value.x * turn.x - value.y * turn.y, value.y * turn.x + value.x * turn.y};
            const int query_width = heads.queries * heads.size, key_width = heads.key_values * heads.size;
            if (output < query_width) {
                store_pair(queries.data(ready) + size_t(token) * query_width + output, turned);
            } else if (slot >= 0) {
                const int column = output - query_width;
                __nv_bfloat16* keys_then_values = cache.data(ready) + size_t(slot) * 2 * key_width;
                store_pair(keys_then_values + column, column < key_width ? turned : value);
            }
        };
    });
}

// Adds the product to the residual stream.
extern "C" __global__ void __launch_bounds__(FUSED_THREADS, 2)
    project_residual(Const<__nv_bfloat16> weights, In<__nv_bfloat16> x, In<float> products, Product shape,
                     Out<float> residual, Out<__nv_bfloat16> rounded) {
    project<Norm::None>(weights, x, products, shape, [&](Ready ready, int token, int pair) {
        const size_t at = size_t(token) * shape.outputs + 2 * pair;
        float2* stream = reinterpret_cast<float2*>(residual.data(ready) + at);
        const float2 before = *stream;
        return [=](float2 value) {
            const float2 after = {before.x + value.x, before.y + value.y};
            *stream = after;
            store_pair(rounded.data(ready) + at, after);
        };
    });
}

// SwiGLU, from weights whose gate and up rows alternate.
extern "C" __global__ void __launch_bounds__(FUSED_THREADS, 2)
    project_gated(Const<__nv_bfloat16> weights, In<__nv_bfloat16> x, In<float> products, Product shape,
                  Out<__nv_bfloat16> gated) {
    project<Norm::Rms>(weights, x, products, shape, [&](Ready ready, int token, int pair) {
        return [=](float2 value) {
            const float gate = __fdividef(value.x, 1 + __expf(-value.x));
            gated.data(ready)[size_t(token) * (shape.outputs / 2) + pair] = __float2bfloat16(gate * value.y);
        };
    });
}

// Writes rows of `vocabulary` logits, leaving out the weights' padding.
extern "C" __global__ void __launch_bounds__(FUSED_THREADS, 2)
    project_logits(Const<__nv_bfloat16> weights, In<__nv_bfloat16> x, In<float> products, Product shape,
                   int vocabulary, Out<float> logits) {
    project<Norm::Rms>(weights, x, products, shape, [&](Ready ready, int token, int pair) {
        return [=](float2 value) {
            float* row = logits.data(ready) + size_t(token) * vocabulary;
            if (2 * pair < vocabulary) row[2 * pair] = value.x;
            if (2 * pair + 1 < vocabulary) row[2 * pair + 1] = value.y;
        };
    });
}
