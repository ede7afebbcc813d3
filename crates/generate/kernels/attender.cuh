// One warp's attention: 16 queries that share their keys, against a page of the cache at a time.
#pragma once

#include "tile.cuh"

// Tokens in a block of the cache. Each token's slot holds its keys for every head, then its values.
constexpr int PAGE = 32;
constexpr int TILE_QUERIES = 16;
// The head size times the warps in a block. A warp's shared memory holds a page of padded keys and values.
constexpr int BLOCK_DIMENSIONS = 512;
// A partial result is a query's weighted values, then its greatest score, its total weight, and padding.
constexpr int PARTIAL_EXTRA = 8;

// Lower than any score, but finite, so that the difference of two is never NaN.
constexpr float NO_SCORE = -1e30f;

__device__ inline float power_of_two(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

// One query's running softmax. Each of the four lanes of a row holds a pair of keys from every 8.
struct Softmax {
    float greatest = NO_SCORE;
    float weight = 0;  // this lane's share

    // Turns a page's scores, of which the first `visible` count, into pairs of weights.
    // Returns the factor that brings earlier sums into line with them.
    __device__ float weigh(float (&scores)[8], int visible, float scale, uint4& weights) {
        const float before = greatest;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            scores[i] = i / 2 * 8 + i % 2 < visible - 2 * lane_pair() ? scores[i] * scale : -INFINITY;
            greatest = fmaxf(greatest, scores[i]);
        }
        greatest = fmaxf(greatest, __shfl_xor_sync(~0u, greatest, 1));
        greatest = fmaxf(greatest, __shfl_xor_sync(~0u, greatest, 2));
        const float keep = power_of_two(before - greatest);
        weight *= keep;
#pragma unroll
        for (float& score : scores) weight += score = power_of_two(score - greatest);
        weights = {pack_pair(scores[0], scores[1]), pack_pair(scores[2], scores[3]),
                   pack_pair(scores[4], scores[5]), pack_pair(scores[6], scores[7])};
        return keep;
    }

    __device__ float2 totals() const {
        const float half = weight + __shfl_xor_sync(~0u, weight, 1);
        return {greatest, half + __shfl_xor_sync(~0u, half, 2)};
    }
};

// A warp's work on a tile of queries. A lane keeps the sums of two: lane_row(), and the one 8 below.
template <int SIZE>
struct Attender {
    static constexpr int WARPS = BLOCK_DIMENSIONS / SIZE, PITCH = SIZE + VECTOR, SHARE = 2 * PAGE * PITCH;

    __nv_bfloat16* own_page = shared + threadIdx.x / WARP * SHARE;
    uint4 queries[SIZE / 16];
    int lengths[2];
    Softmax softmax[2];
    float4 sums[SIZE / 8] = {};

    __device__ void load_queries(const __nv_bfloat16* upper, const __nv_bfloat16* lower) {
        const auto pair = [](const __nv_bfloat16* row, int at) {
            return reinterpret_cast<const unsigned*>(row + at)[lane_pair()];
        };
#pragma unroll
        for (int at = 0; at < SIZE; at += 16) {
            queries[at / 16] = {pair(upper, at), pair(lower, at), pair(upper, at + 8), pair(lower, at + 8)};
        }
    }

    // Starts copying one of `heads` for a block's first `count` tokens, and zeros after them: what
    // an earlier sequence left there may be NaN, which a weight of zero would not hide.
    __device__ void copy_page(const __nv_bfloat16* cache, int head, int heads, int block, int count) {
        constexpr int LANES = SIZE / VECTOR, ROWS = WARP / LANES;
        const int first = lane() / LANES, column = lane() % LANES * VECTOR, width = heads * SIZE;
        const __nv_bfloat16* from = cache + (size_t(block) * PAGE + first) * 2 * width + head * SIZE + column;
#pragma unroll
        for (int i = 0; i < PAGE; i += ROWS, from += ROWS * 2 * width) {
            start_copy(own_page + (first + i) * PITCH + column, from, first + i < count);
            start_copy(own_page + (PAGE + first + i) * PITCH + column, from + width, first + i < count);
        }
    }

    // Takes in a page that was copied to `keys`, whose first token is at `position`.
    __device__ void attend(const __nv_bfloat16* keys, int position) {
        const __nv_bfloat16* values = keys + PAGE * PITCH;
        float scores[2][8];
#pragma unroll
        for (int j = 0; j < PAGE / 8; ++j) {
            const __nv_bfloat16* key = keys + (j * 8 + lane() % 8) * PITCH + lane() / 8 * VECTOR;
            float4 dots = {};
#pragma unroll
            for (int at = 0; at < SIZE; at += 32) {
                multiply(dots, queries[at / 16], queries[at / 16 + 1], load_matrices(key + at));
            }
            scores[0][2 * j] = dots.x, scores[0][2 * j + 1] = dots.y;
            scores[1][2 * j] = dots.z, scores[1][2 * j + 1] = dots.w;
        }

        const float scale = float(M_LOG2E) / sqrtf(SIZE);
        uint4 upper, lower;
        const float keep_upper = softmax[0].weigh(scores[0], lengths[0] - position, scale, upper);
        const float keep_lower = softmax[1].weigh(scores[1], lengths[1] - position, scale, lower);
#pragma unroll
        for (int d = 0; d < SIZE / 8; ++d) {
            float4& sum = sums[d];
            sum = {sum.x * keep_upper, sum.y * keep_upper, sum.z * keep_lower, sum.w * keep_lower};
            multiply(sum, {upper.x, lower.x, upper.y, lower.y}, {upper.z, lower.z, upper.w, lower.w},
                     load_transposed_matrices(values + lane() * PITCH + d * 8));
        }
    }

    __device__ void store_results(__nv_bfloat16* upper, __nv_bfloat16* lower) const {
        const float up = __fdividef(1, softmax[0].totals().y), low = __fdividef(1, softmax[1].totals().y);
#pragma unroll
        for (int d = 0; d < SIZE / 8; ++d) {
            store_pair(upper + d * 8 + 2 * lane_pair(), {sums[d].x * up, sums[d].y * up});
            store_pair(lower + d * 8 + 2 * lane_pair(), {sums[d].z * low, sums[d].w * low});
        }
    }

    // Leaves a partial result for each query in place of the warp's page.
    __device__ void store_partials() const {
        constexpr int PARTIAL_PAIRS = (SIZE + PARTIAL_EXTRA) / 2;
        float2* upper = reinterpret_cast<float2*>(own_page) + lane_row() * PARTIAL_PAIRS + lane_pair();
        float2* lower = upper + 8 * PARTIAL_PAIRS;
#pragma unroll
        for (int d = 0; d < SIZE / 8; ++d) {
            upper[d * 4] = {sums[d].x, sums[d].y};
            lower[d * 4] = {sums[d].z, sums[d].w};
        }
        // Each lane of a row has the same totals, and the padding has room for them all.
        upper[SIZE / 2] = softmax[0].totals();
        lower[SIZE / 2] = softmax[1].totals();
    }
};
