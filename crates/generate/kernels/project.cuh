// A matrix product with RMS normalisation before it and any epilogue after it.
//
// The norm's gain is folded into the weights as they load, and its scale is applied to the product.
// An epilogue works on pairs of adjacent outputs, in two stages: epilogue(ready, token, pair) starts
// its own loads, and returns the function that is later given the pair's two values.
#pragma once

#include "ring.cuh"

// A tile of the fused product is STAGE_ROWS outputs for this many tokens.
constexpr int TILE_TOKENS = 8;
// The warps that multiply. The fused product has one more, which fetches.
constexpr int WARPS = 8;
constexpr int FUSED_THREADS = 288;
static_assert(FUSED_THREADS == (WARPS + 1) * WARP);
// How much of the depth a stage holds.
constexpr int SPAN = 1024;
// Outputs that a block finishes when the products are given.
constexpr int FINISH_OUTPUTS = 2048;

struct Product {
    int tokens;
    int outputs;  // a multiple of STAGE_ROWS
    int depth;    // a multiple of VECTOR
    float epsilon;
    int stages;
    int pitch;
};

enum class Norm { None, Rms };

template <Norm norm>
__device__ float2 normalise(float2 pair, float squares, Product shape) {
    if (norm == Norm::None) return pair;
    const float scale = rsqrtf(__fdividef(squares, shape.depth) + shape.epsilon);
    return {pair.x * scale, pair.y * scale};
}

// A warp's share of a span of 8 rows: a lane holds vectors of row lane_row(). That is not the order
// in which the tensor cores count the depth, which does no harm when both operands have it.
struct Share {
    static constexpr int STEP = WARPS * 4 * VECTOR, COUNT = SPAN / STEP;
    uint4 vectors[COUNT];

    __device__ static int first_column() { return (threadIdx.x / WARP * 4 + lane_pair()) * VECTOR; }

    // Reads from the lane's first column, and takes zeros once it is `columns` past that.
    __device__ Share(const __nv_bfloat16* from, int columns) {
#pragma unroll
        for (int i = 0; i < COUNT; ++i) {
            vectors[i] = i * STEP < columns ? *reinterpret_cast<const uint4*>(from + i * STEP) : uint4{};
        }
    }

    // The lane's row with the other's rows 2 * lane_pair() and the next.
    __device__ float2 dot(const Share& other) const {
        // The upper 8 of a product's 16 rows hold half of each vector, and the lower 8 the rest.
        float4 upper = {}, lower = {};
#pragma unroll
        for (int i = 0; i < COUNT; ++i) {
            const uint4 own = vectors[i], its = other.vectors[i];
            multiply(upper, {own.x, own.z, own.y, own.w}, {its.x, its.y});
            multiply(lower, {own.x, own.z, own.y, own.w}, {its.z, its.w});
        }
        return {upper.x + lower.z, upper.y + lower.w};
    }
};

// One lane's sums, for each tile and each warp. The padding spreads the lanes over the banks.
struct alignas(16) Partials {
    float2 sums[WARPS][WARPS];
    float4 padding;
};

constexpr int PARTIALS_BYTES_PER_TOKEN = 2112;
static_assert(PARTIALS_BYTES_PER_TOKEN == 4 * sizeof(Partials));

__device__ inline void sync_multiplying_warps() { asm volatile("bar.sync 1, %0;" ::"n"(WARPS * WARP) : "memory"); }

// The fetching warp. It fills the ring before the wait, while earlier kernels finish.
__device__ inline void fetch(Ring& ring, const __nv_bfloat16* weights, Product shape, int begin, int end) {
    const size_t depth = shape.depth;
    for (int first = begin; first < end; first += WARPS) {
        for (int start = 0; start < shape.depth; start += SPAN) {
#pragma unroll 1
            for (int tile = first; tile < min(first + WARPS, end); ++tile) {
                ring.fill(weights + tile * STAGE_ROWS * depth + start, depth, min(SPAN, shape.depth - start));
            }
        }
    }
    wait();
}

// For few tokens, where reading the weights is the cost. The grid is (blocks, token tiles).
// A block takes an equal run of the output tiles, WARPS at a time. Its warps share out the depth,
// and then finish a tile each. After the ring, shared memory holds their partial sums.
template <Norm norm, typename Epilogue>
__device__ void multiply_and_finish(Const<__nv_bfloat16> weights, In<__nv_bfloat16> x, Product shape,
                                    Epilogue epilogue) {
    launch_dependents();
    Ring ring(shape.stages, shape.pitch, WARPS);
    const unsigned all_tiles = shape.outputs / STAGE_ROWS;
    const int begin = all_tiles * blockIdx.x / gridDim.x, end = all_tiles * (blockIdx.x + 1) / gridDim.x;
    const int warp = threadIdx.x / WARP;
    if (warp == WARPS) return fetch(ring, weights.data(), shape, begin, end);

    __shared__ __align__(16) float all_squares[TILE_TOKENS][WARPS];
    const bool has_token = blockIdx.y * TILE_TOKENS + lane_row() < shape.tokens;
    const int token = min(int(blockIdx.y) * TILE_TOKENS + lane_row(), shape.tokens - 1);
    const int columns = settled(shape.depth - Share::first_column()), input_columns = settled(has_token ? columns : 0);
    const unsigned input_offset = settled(token * shape.depth + Share::first_column());
    const __nv_bfloat16* weight_row = settled(shared + lane_row() * shape.pitch + Share::first_column());
    auto& partials = settled(static_cast<Partials*>(ring.end()) + lane())->sums;
    float* partial_squares = settled(all_squares[lane_row()]);

    const Ready ready = wait();
    const __nv_bfloat16* input = x.data(ready) + input_offset;
    Share next(input, input_columns);
    for (int first = begin; first < end; first += WARPS) {
        const int tiles = min(WARPS, end - first);
        const bool more = first + WARPS < end;
        const auto finish = epilogue(ready, token, (first + min(warp, tiles - 1)) * 4 + lane_pair());
        float squares = 0;
#pragma unroll 1
        for (int start = 0; start < shape.depth; start += SPAN) {
            const Share inputs = next;
            const int ahead = start + SPAN < shape.depth ? start + SPAN : 0;
            if (ahead > 0 || more) next = Share(input + ahead, input_columns - ahead);
            if (norm == Norm::Rms) {
                const float2 with_itself = inputs.dot(inputs);
                squares += lane_row() % 2 ? with_itself.y : with_itself.x;
            }
#pragma unroll 1
            for (int tile = 0; tile < tiles; ++tile) {
                ring.drain([&](int stage) {
                    const float2 before = start > 0 && has_token ? partials[tile][warp] : float2{};
                    const float2 sum = inputs.dot(Share(weight_row + stage, columns - start));
                    if (has_token) partials[tile][warp] = {before.x + sum.x, before.y + sum.y};
                });
            }
        }
        if (norm == Norm::Rms && lane_pair() == lane_row() / 2) partial_squares[warp] = squares;
        sync_multiplying_warps();

        if (warp < tiles && has_token) {
            float2 total = {};
            squares = 0;
#pragma unroll
            for (int w = 0; w < WARPS; ++w) {
                total = {total.x + partials[warp][w].x, total.y + partials[warp][w].y};
                if (norm == Norm::Rms) squares += partial_squares[w];
            }
            finish(normalise<norm>(total, squares, shape));
        }
        if (more) sync_multiplying_warps();
    }
}

// For many tokens, after cuBLAS has made the products. A block of WARPS warps takes one token.
template <Norm norm, typename Epilogue>
__device__ void finish_products(In<float> products, In<__nv_bfloat16> x, Product shape, Epilogue epilogue) {
    constexpr int THREADS = WARPS * WARP, EACH = FINISH_OUTPUTS / 2 / THREADS;
    __shared__ float partial_squares[WARPS];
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
        for (int w = 0; w < WARPS; ++w) squares += partial_squares[w];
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
