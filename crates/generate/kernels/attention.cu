// Causal grouped-query attention over a paged cache, for decoding and for prompts alike.
//
// A block takes a tile of up to 16 queries that share their keys: the heads of one group, for one
// token or for several tokens of a prompt. Its warps share out the pages. A long context is also
// split among the blocks along z, and the last of them to finish merges what they found.
#include "tile.cuh"

// Tokens in a block of the cache. Each token's slot holds its keys for every head, then its values.
constexpr int PAGE = 32;
constexpr int TILE_QUERIES = 16;
// The head size times the warps in a block. A warp's shared memory holds a page of padded keys and values.
constexpr int BLOCK_DIMENSIONS = 512;
// A partial result is a query's weighted values, then its greatest score, its total weight, and padding.
constexpr int PARTIAL_EXTRA = 8;

struct Attention {
    int tokens;
    int tile_tokens;   // more than 1 only for consecutive tokens of one sequence
    int group;         // query heads for each key/value head
    int table_stride;  // from one token's block table to the next
};

// Lower than any score, but finite, so that the difference of two is never NaN.
constexpr float NO_SCORE = -1e30f;

__device__ inline float power_of_two(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

// Four dimensions of a softmax-weighted sum of values, not yet divided by its weight.
struct alignas(16) Weighted {
    float4 values = {};
    float greatest = NO_SCORE;
    float weight = 0;
};

template <int SIZE>
__device__ Weighted merge(const float* partials, int count, int stride, int dimension) {
    Weighted sum;
#pragma unroll 8
    for (int i = 0; i < count; ++i, partials += stride) {
        const float4 values = *reinterpret_cast<const float4*>(partials + dimension);
        const float2 scale = *reinterpret_cast<const float2*>(partials + SIZE);
        const float greatest = fmaxf(sum.greatest, scale.x);
        const float keep = power_of_two(sum.greatest - greatest), take = power_of_two(scale.x - greatest);
        sum = {{sum.values.x * keep + values.x * take, sum.values.y * keep + values.y * take,
                sum.values.z * keep + values.z * take, sum.values.w * keep + values.w * take},
               greatest,
               sum.weight * keep + scale.y * take};
    }
    return sum;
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
    static constexpr int PITCH = SIZE + VECTOR, SHARE = 2 * PAGE * PITCH;

    __nv_bfloat16* keys = shared + threadIdx.x / WARP * SHARE;
    __nv_bfloat16* values = keys + PAGE * PITCH;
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

    // Starts copying a page's first `count` tokens, and zeros after them: what an earlier sequence
    // left there may be NaN, which a weight of zero would not hide. `width` is of all heads' keys.
    __device__ void copy_page(const __nv_bfloat16* from, int width, int count) {
        constexpr int LANES = SIZE / VECTOR, ROWS = WARP / LANES;
        const int first = lane() / LANES, column = lane() % LANES * VECTOR;
        from += first * 2 * width + column;
#pragma unroll
        for (int i = 0; i < PAGE; i += ROWS, from += ROWS * 2 * width) {
            start_copy(keys + (first + i) * PITCH + column, from, first + i < count);
            start_copy(values + (first + i) * PITCH + column, from + width, first + i < count);
        }
    }

    // Takes in the page that was copied, whose first token is at `position`.
    __device__ void attend(int position) {
        finish_copies();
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
        __syncwarp();
    }

    // Leaves a partial result for each query where the keys were.
    __device__ void store_partials() const {
        constexpr int PARTIAL_PAIRS = (SIZE + PARTIAL_EXTRA) / 2;
        float2* upper = reinterpret_cast<float2*>(keys) + lane_row() * PARTIAL_PAIRS + lane_pair();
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

// Whether this block is the last of `blocks` to get here. It then sees what the others wrote.
__device__ inline bool arrives_last(unsigned* arrivals, int blocks) {
    __syncthreads();
    bool last = false;
    if (threadIdx.x == 0) {
        __threadfence();
        last = atomicInc(arrivals, blocks - 1) == blocks - 1;  // wraps to 0 for the next launch
        __threadfence();
    }
    return __syncthreads_or(last);
}

template <int SIZE>
__device__ void attend(Const<int> lengths, Const<int> tables, In<__nv_bfloat16> queries, In<__nv_bfloat16> cache,
                       Attention shape, Out<float> split_partials, Out<unsigned> arrivals,
                       Out<__nv_bfloat16> attended) {
    constexpr int WARPS = BLOCK_DIMENSIONS / SIZE, PARTIAL = SIZE + PARTIAL_EXTRA, TILE = TILE_QUERIES * PARTIAL;
    launch_dependents();

    // Later tokens have more to do, so they start first.
    const int first_token = (gridDim.x - 1 - blockIdx.x) * shape.tile_tokens;
    const int tokens = min(shape.tile_tokens, shape.tokens - first_token), rows = tokens * shape.group;
    const auto offset_of = [&](int row) {
        const size_t token = first_token + row / shape.group;
        return ((token * gridDim.y + blockIdx.y) * shape.group + row % shape.group) * SIZE;
    };
    const int longest = lengths.data()[first_token + tokens - 1], pages = (longest + PAGE - 1) / PAGE;
    // A second round of pages costs less than merging across blocks.
    const int splits = pages <= 2 * WARPS ? 1 : min(int(gridDim.z), (pages + WARPS - 1) / WARPS);
    const int* table = tables.data() + size_t(first_token) * shape.table_stride;
    int page = blockIdx.z * WARPS + threadIdx.x / WARP;
    int block = page < pages ? table[page] : 0;

    Attender<SIZE> mine;
    size_t offsets[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int row = min(half * 8 + lane_row(), rows - 1);
        mine.lengths[half] = lengths.data()[first_token + row / shape.group];
        offsets[half] = offset_of(row);
    }
    const Ready ready = wait();
    if (blockIdx.z >= splits) return;

    mine.load_queries(queries.data(ready) + offsets[0], queries.data(ready) + offsets[1]);
    const int width = gridDim.y * SIZE;
    while (page < pages) {
        const int position = page * PAGE;
        mine.copy_page(cache.data(ready) + size_t(block) * PAGE * 2 * width + blockIdx.y * SIZE, width, longest - position);
        page += splits * WARPS;
        if (page < pages) block = table[page];
        mine.attend(position);
    }
    mine.store_partials();
    __syncthreads();

    const auto for_each_quad = [&](auto work) {
        for (int i = threadIdx.x * 4; i < rows * SIZE; i += WARPS * WARP * 4) work(i / SIZE, i % SIZE);
    };
    const auto finish = [&](int row, int dimension, Weighted sum) {
        const float scale = sum.weight == 0 ? 0 : __fdividef(1, sum.weight);
        *reinterpret_cast<uint2*>(attended.data(ready) + offset_of(row) + dimension) = {
            pack_pair(sum.values.x * scale, sum.values.y * scale), pack_pair(sum.values.z * scale, sum.values.w * scale)};
    };
    const int tile = blockIdx.x * gridDim.y + blockIdx.y;
    const float* of_warps = reinterpret_cast<const float*>(shared);
    float* of_splits = split_partials.data(ready) + size_t(tile) * gridDim.z * TILE;
    for_each_quad([&](int row, int dimension) {
        const Weighted sum = merge<SIZE>(of_warps + row * PARTIAL, WARPS, mine.SHARE / 2, dimension);
        if (splits == 1) return finish(row, dimension, sum);
        float* partial = of_splits + blockIdx.z * TILE + row * PARTIAL;
        __stcg(reinterpret_cast<float4*>(partial + dimension), sum.values);
        if (dimension == 0) *reinterpret_cast<float2*>(partial + SIZE) = {sum.greatest, sum.weight};
    });
    if (splits == 1 || !arrives_last(arrivals.data(ready) + tile, splits)) return;
    for_each_quad([&](int row, int dimension) {
        finish(row, dimension, merge<SIZE>(of_splits + row * PARTIAL, splits, TILE, dimension));
    });
}

// The grid is (tiles, key/value heads, splits). A token whose length is 0 gets zeros.
#define ATTEND(SIZE)                                                                                          \
    extern "C" __global__ void __launch_bounds__(BLOCK_DIMENSIONS / SIZE * WARP, 2)                           \
        attend_##SIZE(Const<int> lengths, Const<int> tables, In<__nv_bfloat16> queries,                       \
                      In<__nv_bfloat16> cache, Attention shape, Out<float> split_partials,                    \
                      Out<unsigned> arrivals, Out<__nv_bfloat16> attended) {                                  \
        attend<SIZE>(lengths, tables, queries, cache, shape, split_partials, arrivals, attended);             \
    }

ATTEND(64)
ATTEND(128)
