// A matrix product with RMS normalisation before it and any epilogue after it.
//
// The norm's gain is folded into the weights as they load, and its scale is applied to the product.
// An epilogue works on pairs of adjacent outputs, in two stages: epilogue(ready, token, pair) starts
// its own loads, and returns the function that is later given the pair's two values.
#pragma once

#include "tile.cuh"

// A block of the fused product makes TILE_OUTPUTS outputs for TILE_TOKENS tokens.
constexpr int TILE_OUTPUTS = 16;
constexpr int TILE_TOKENS = 8;
constexpr int MOST_WARPS = 8;
// How much of the depth a warp takes at a time: a vector for each lane.
constexpr int SPAN = 256;
// Outputs that a block finishes when the products are given.
constexpr int FINISH_OUTPUTS = 2048;

struct Product {
    int tokens;
    int outputs;  // a multiple of TILE_OUTPUTS
    int depth;    // a multiple of VECTOR
    float epsilon;
};

enum class Norm { None, Rms };

template <Norm norm>
__device__ float2 normalise(float2 pair, float squares, Product shape) {
    if (norm == Norm::None) return pair;
    const float scale = rsqrtf(__fdividef(squares, shape.depth) + shape.epsilon);
    return {pair.x * scale, pair.y * scale};
}

// What a warp found, left at the start of its shared memory.
struct alignas(8) Partial {
    float sums[TILE_TOKENS][TILE_OUTPUTS];
    float squares[TILE_TOKENS];
};

// For few tokens, where reading the weights is the cost. The warps share out the depth. Each starts
// copying its weights before the wait, so memory stays busy while earlier kernels finish.
// Shared memory holds, for each warp, a padded span of each output's weights and of each token.
template <Norm norm, typename Epilogue>
__device__ void multiply_and_finish(Const<__nv_bfloat16> weights, In<__nv_bfloat16> x, Product shape,
                                    Epilogue epilogue) {
    constexpr int PAIRS = TILE_OUTPUTS / 2, PITCH = SPAN + VECTOR, WEIGHT_TILE = TILE_OUTPUTS * PITCH;
    const int warp = threadIdx.x / WARP, warps = blockDim.x / WARP;
    const int first_token = blockIdx.x * TILE_TOKENS, tokens = min(TILE_TOKENS, shape.tokens - first_token);
    __nv_bfloat16* weight_tile = shared + warp * WEIGHT_TILE;
    __nv_bfloat16* input_tile = shared + warps * WEIGHT_TILE + warp * tokens * PITCH;

    const int column = lane() * VECTOR;
    int start = warp * SPAN;
    const auto copy_weights = [&] {
        const __nv_bfloat16* from = weights.data() + size_t(blockIdx.y) * TILE_OUTPUTS * shape.depth + start + column;
#pragma unroll
        for (int row = 0; row < TILE_OUTPUTS; ++row, from += shape.depth) {
            start_streaming_copy(weight_tile + row * PITCH + column, from, start + column < shape.depth);
        }
    };
    const auto copy_inputs = [&](Ready ready) {
        const __nv_bfloat16* from = x.data(ready) + size_t(first_token) * shape.depth + start + column;
#pragma unroll 1
        for (int row = 0; row < tokens; ++row, from += shape.depth) {
            start_copy(input_tile + row * PITCH + column, from, start + column < shape.depth);
        }
    };

    copy_weights();
    launch_dependents();
    const Ready ready = wait();
    copy_inputs(ready);
    const int token = threadIdx.x / PAIRS, pair = threadIdx.x % PAIRS;
    const auto finish = epilogue(ready, first_token + min(token, tokens - 1), blockIdx.y * PAIRS + pair);

    const __nv_bfloat16* weight_row = weight_tile + lane() % 16 * PITCH + lane() / 16 * VECTOR;
    const __nv_bfloat16* input_row = input_tile + min(lane() % 8, tokens - 1) * PITCH + lane() / 8 * VECTOR;
    // Two chains of each, since a product must wait for the one before it in its chain.
    float4 sums[2] = {}, grams[2] = {};
    while (true) {
        finish_copies();
#pragma unroll
        for (int at = 0; at < SPAN; at += 32) {
            const uint4 input = load_matrices(input_row + at);
            multiply(sums[at / 32 % 2], load_matrices(weight_row + at), load_matrices(weight_row + at + 16), input);
            if (norm == Norm::Rms) multiply(grams[at / 32 % 2], {input.x, 0, input.y, 0}, {input.z, 0, input.w, 0}, input);
        }
        __syncwarp();
        start += warps * SPAN;
        if (start >= shape.depth) break;
        copy_weights();
        copy_inputs(ready);
    }

    const auto partial_of = [](int warp) { return reinterpret_cast<Partial*>(shared + warp * WEIGHT_TILE); };
    float *even = partial_of(warp)->sums[2 * lane_pair()], *odd = even + TILE_OUTPUTS;
    even[lane_row()] = sums[0].x + sums[1].x, even[lane_row() + 8] = sums[0].z + sums[1].z;
    odd[lane_row()] = sums[0].y + sums[1].y, odd[lane_row() + 8] = sums[0].w + sums[1].w;
    // The diagonal of the inputs times themselves is their sums of squares.
    if (norm == Norm::Rms && lane_pair() == lane_row() / 2) {
        partial_of(warp)->squares[lane_row()] = lane_row() % 2 ? grams[0].y + grams[1].y : grams[0].x + grams[1].x;
    }
    __syncthreads();

    if (token >= tokens) return;
    float2 total = {};
    float squares = 0;
#pragma unroll
    for (int w = 0; w < MOST_WARPS; ++w) {
        const float2 part = w < warps ? reinterpret_cast<float2*>(partial_of(w)->sums[token])[pair] : float2{};
        total = {total.x + part.x, total.y + part.y};
        if (norm == Norm::Rms) squares += w < warps ? partial_of(w)->squares[token] : 0;
    }
    finish(normalise<norm>(total, squares, shape));
}

// For many tokens, after cuBLAS has made the products. A block of MOST_WARPS warps, with a
// float of shared memory for each, takes one token.
template <Norm norm, typename Epilogue>
__device__ void finish_products(In<float> products, In<__nv_bfloat16> x, Product shape, Epilogue epilogue) {
    constexpr int THREADS = MOST_WARPS * WARP, EACH = FINISH_OUTPUTS / 2 / THREADS;
    float* partial_squares = reinterpret_cast<float*>(shared);
    launch_dependents();
    const Ready ready = wait();

    const int token = blockIdx.x, pairs = shape.outputs / 2;
    const int first_pair = blockIdx.y * THREADS * EACH + threadIdx.x;
    const float2* row = reinterpret_cast<const float2*>(products.data(ready)) + size_t(token) * pairs;
    float2 sums[EACH];
#pragma unroll
    for (int i = 0; i < EACH; ++i) sums[i] = row[min(first_pair + i * THREADS, pairs - 1)];

    float squares = 0;
    if (norm == Norm::Rms) {
        const auto* input = reinterpret_cast<const __nv_bfloat162*>(x.data(ready) + size_t(token) * shape.depth);
#pragma unroll 4
        for (int i = threadIdx.x; i < shape.depth / 2; i += THREADS) {
            const float2 value = __bfloat1622float2(input[i]);
            squares += value.x * value.x + value.y * value.y;
        }
        for (int reach = WARP / 2; reach > 0; reach /= 2) squares += __shfl_xor_sync(~0u, squares, reach);
        partial_squares[threadIdx.x / WARP] = squares;
        __syncthreads();
        squares = 0;
        for (int w = 0; w < MOST_WARPS; ++w) squares += partial_squares[w];
    }
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
        const int pair = first_pair + i * THREADS;
        if (pair < pairs) epilogue(ready, token, pair)(normalise<norm>(sums[i], squares, shape));
    }
}

// Runs `epilogue` on x times the weights' transpose: `products`, or made here if that is empty.
template <Norm norm, typename Epilogue>
__device__ void project(Const<__nv_bfloat16> weights, In<__nv_bfloat16> x, In<float> products, Product shape,
                        Epilogue epilogue) {
    if (products.empty()) {
        multiply_and_finish<norm>(weights, x, shape, epilogue);
    } else {
        finish_products<norm>(products, x, shape, epilogue);
    }
}
