// Causal grouped-query attention over a paged cache. `group` query heads share each key/value head.
#include "attender.cuh"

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

struct StepShape {
    int heads;  // of keys and values
    int group;
    int most_splits;
    int table_width;
};

// One token of each sequence, with `most_splits` blocks for each row and head. A block's warps share
// out the pages. A long context is split among blocks too, and the last to finish merges what they
// found. A row whose length is 0 gets zeros. Blocks past the last row only wait.
template <int SIZE>
__device__ void attend_step(Const<int> lengths, Const<int> tables, In<__nv_bfloat16> queries,
                            In<__nv_bfloat16> cache, StepShape shape, Out<float> split_partials,
                            Out<unsigned> arrivals, Out<__nv_bfloat16> attended) {
    Attender<SIZE> mine;
    constexpr int WARPS = mine.WARPS, PARTIAL = SIZE + PARTIAL_EXTRA, TILE = TILE_QUERIES * PARTIAL;
    launch_dependents();

    const size_t tile = blockIdx.x / shape.most_splits;
    const int split = blockIdx.x % shape.most_splits, group = shape.group;
    const int row = int(tile) / shape.heads, key_head = int(tile) % shape.heads;
    const bool spare = row >= lengths.size();
    const int length = spare ? 0 : lengths.data()[row], pages = (length + PAGE - 1) / PAGE;
    mine.lengths[0] = mine.lengths[1] = length;
    // A second round of pages costs less than merging across blocks.
    const int splits = pages <= 2 * WARPS ? 1 : min(shape.most_splits, (pages + WARPS - 1) / WARPS);
    const int* table = tables.data() + size_t(row) * shape.table_width;
    int page = split * WARPS + threadIdx.x / WARP;
    int block = page < pages ? table[page] : 0;
    const auto offset_of = [&](int head) { return (tile * group + min(head, group - 1)) * SIZE; };
    const Ready ready = wait();
    if (spare || split >= splits) return;

    mine.load_queries(queries.data(ready) + offset_of(lane_row()), queries.data(ready) + offset_of(lane_row() + 8));
    while (page < pages) {
        const int position = page * PAGE;
        mine.copy_page(cache.data(ready), key_head, shape.heads, block, length - position);
        page += splits * WARPS;
        if (page < pages) block = table[page];
        finish_copies();
        mine.attend(mine.own_page, position);
        __syncwarp();
    }
    mine.store_partials();
    __syncthreads();

    const auto for_each_quad = [&](auto work) {
        for (int i = threadIdx.x * 4; i < group * SIZE; i += WARPS * WARP * 4) work(i / SIZE, i % SIZE);
    };
    const auto finish = [&](int head, int dimension, Weighted sum) {
        const float scale = sum.weight == 0 ? 0 : __fdividef(1, sum.weight);
        const auto [x, y, z, w] = sum.values;
        *reinterpret_cast<uint2*>(attended.data(ready) + offset_of(head) + dimension) = {
            pack_pair(x * scale, y * scale), pack_pair(z * scale, w * scale)};
    };
    const float* of_warps = reinterpret_cast<const float*>(shared);
    float* of_splits = split_partials.data(ready) + tile * shape.most_splits * TILE;
    for_each_quad([&](int head, int dimension) {
        const Weighted sum = merge<SIZE>(of_warps + head * PARTIAL, WARPS, mine.SHARE / 2, dimension);
        if (splits == 1) return finish(head, dimension, sum);
        float* partial = of_splits + split * TILE + head * PARTIAL;
        __stcg(reinterpret_cast<float4*>(partial + dimension), sum.values);
        if (dimension == 0) *reinterpret_cast<float2*>(partial + SIZE) = {sum.greatest, sum.weight};
    });
    if (splits == 1 || !arrives_last(arrivals.data(ready) + tile, splits)) return;
    for_each_quad([&](int head, int dimension) {
        finish(head, dimension, merge<SIZE>(of_splits + head * PARTIAL, splits, TILE, dimension));
    });
}

// Consecutive tokens of one sequence, from position `start`. The grid is (tiles, key/value heads).
// Each warp has queries of its own, copies one page of each round, and attends to them all.
template <int SIZE>
__device__ void attend_prompt(Const<int> table, In<__nv_bfloat16> queries, In<__nv_bfloat16> cache, int group,
                              int start, int tokens, Out<__nv_bfloat16> attended) {
    Attender<SIZE> mine;
    constexpr int WARPS = mine.WARPS;
    const Ready ready = wait();

    // Later tokens have more to do, so they start first. Queries past the last repeat it.
    const int first = (gridDim.x - 1 - blockIdx.x) * WARPS * TILE_QUERIES, warp = threadIdx.x / WARP;
    const auto clamped = [&](int query) { return min(first + query, tokens * group - 1); };
    const auto length_of = [&](int query) { return start + clamped(query) / group + 1; };
    size_t offsets[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int query = warp * TILE_QUERIES + half * 8 + lane_row();
        const size_t token = clamped(query) / group;
        mine.lengths[half] = length_of(query);
        offsets[half] = ((token * gridDim.y + blockIdx.y) * group + clamped(query) % group) * SIZE;
    }
    mine.load_queries(queries.data(ready) + offsets[0], queries.data(ready) + offsets[1]);

    const int longest = length_of(WARPS * TILE_QUERIES - 1), own_longest = length_of((warp + 1) * TILE_QUERIES - 1);
    for (int round = 0; round < longest; round += WARPS * PAGE) {
        const int position = round + warp * PAGE;
        if (position < longest) {
            mine.copy_page(cache.data(ready), blockIdx.y, gridDim.y, table.data()[position / PAGE], longest - position);
        }
        finish_copies();
        __syncthreads();
#pragma unroll 1
        for (int page = 0; page < WARPS && round + page * PAGE < own_longest; ++page) {
            mine.attend(shared + page * mine.SHARE, round + page * PAGE);
        }
        __syncthreads();
    }
    mine.store_results(attended.data(ready) + offsets[0], attended.data(ready) + offsets[1]);
}

// A step's block must leave enough registers for a block of a projection beside it.
#define ATTENTION_KERNELS(SIZE, STEP_REGISTERS)                                                           \
    extern "C" __global__ void __maxnreg__(STEP_REGISTERS)                                                \
        attend_step_##SIZE(Const<int> lengths, Const<int> tables, In<__nv_bfloat16> queries,              \
                           In<__nv_bfloat16> cache, StepShape shape, Out<float> partials,                 \
                           Out<unsigned> arrivals, Out<__nv_bfloat16> attended) {                         \
        attend_step<SIZE>(lengths, tables, queries, cache, shape, partials, arrivals, attended);          \
    }                                                                                                     \
    extern "C" __global__ void __launch_bounds__(Attender<SIZE>::WARPS * WARP, 2)                         \
        attend_prompt_##SIZE(Const<int> table, In<__nv_bfloat16> queries, In<__nv_bfloat16> cache,        \
                             int group, int start, int tokens, Out<__nv_bfloat16> attended) {             \
        attend_prompt<SIZE>(table, queries, cache, group, start, tokens, attended);                       \
    }

ATTENTION_KERNELS(64, 112)
ATTENTION_KERNELS(128, 224)
