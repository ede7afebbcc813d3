// The sparse-attention indexer's paged cache of keys: storing into it, and scoring against it.
#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include <cuda_replay.cuh>

#include "select/row.cuh"

using namespace cuda_replay;

constexpr unsigned KEY_WIDTH = 128;
constexpr unsigned ROTATED_WIDTH = 64;
constexpr unsigned MAX_HEADS = 128;
constexpr unsigned INDEXER_WARPS = 4;
constexpr unsigned INDEXER_THREADS = INDEXER_WARPS * LANES;
constexpr unsigned KEYS_PER_WARP = 32;
// A query head in shared memory, padded against bank conflicts.
constexpr unsigned HEAD_STRIDE_BYTES = 2 * KEY_WIDTH + 64;

// A page is 2^page_bits keys, and in fp8 then as many f32 scales.
struct CacheLayout {
    uint32_t pages;
    uint32_t page_bits;
    uint32_t is_fp8;
};

namespace {

constexpr float E4M3_MAX = 448;

struct Offsets {
    size_t key, scale;
};

__device__ __forceinline__ Offsets offsets_of(CacheLayout cache, unsigned page, unsigned in_page) {
    const unsigned key_bytes = cache.is_fp8 ? KEY_WIDTH : 2 * KEY_WIDTH;
    const size_t start = size_t(page) * (key_bytes + (cache.is_fp8 ? 4 : 0)) << cache.page_bits;
    return {start + in_page * key_bytes, start + (key_bytes << cache.page_bits) + in_page * 4};
}

__device__ __forceinline__ unsigned low_bits(unsigned x, unsigned bits) {
    return x & ((1u << bits) - 1);
}

// This lane's four dimensions of a key.
__device__ __forceinline__ float4 load_quarter(const uint8_t* key, unsigned format) {
    if (format == FORMAT_F32) return reinterpret_cast<const float4*>(key)[warp::lane()];
    const uint2 pairs = reinterpret_cast<const uint2*>(key)[warp::lane()];
    const Pack pack = Halves{{pairs.x, pairs.y, 0, 0}}.unpack(format);
    return {pack.values[0], pack.values[1], pack.values[2], pack.values[3]};
}

__device__ __forceinline__ float4 scaled(float4 v, float by) {
    return {v.x * by, v.y * by, v.z * by, v.w * by};
}

__device__ __forceinline__ float4 rms_norm(float4 v, float4 weight, float epsilon) {
    const float squares = warp::sum(v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w);
    v = scaled(v, rsqrtf(squares / KEY_WIDTH + epsilon));
    return {v.x * weight.x, v.y * weight.y, v.z * weight.z, v.w * weight.w};
}

// Two complex products.
__device__ __forceinline__ float4 rotate(float4 v, float4 by) {
    return {v.x * by.x - v.y * by.y, v.x * by.y + v.y * by.x, v.z * by.z - v.w * by.w,
            v.z * by.w + v.w * by.z};
}

__device__ __forceinline__ float4 hadamard(float4 v) {
    v = {v.x + v.y, v.x - v.y, v.z + v.w, v.z - v.w};
    v = {v.x + v.z, v.y + v.w, v.x - v.z, v.y - v.w};
#pragma unroll
    for (unsigned step = 1; step < LANES; step *= 2) {
        const float sign = warp::lane() & step ? -1 : 1;
        const auto butterfly = [&](float x) {
            return fmaf(sign, x, __shfl_xor_sync(warp::ALL_LANES, x, step));
        };
        v = {butterfly(v.x), butterfly(v.y), butterfly(v.z), butterfly(v.w)};
    }
    return scaled(v, rsqrtf(KEY_WIDTH));
}

__device__ __forceinline__ uint32_t bf16_pair(float2 pair) {
    const __nv_bfloat162_raw raw = __float22bfloat162_rn(pair);
    return raw.x | uint32_t(raw.y) << 16;
}

// Eight dimensions of a cached key as bf16, which holds every e4m3 value.
__device__ __forceinline__ uint4 load_eighth(const uint8_t* key, unsigned eighth, bool is_fp8) {
    if (!is_fp8) return reinterpret_cast<const uint4*>(key)[eighth];
    const uint2 bytes = reinterpret_cast<const uint2*>(key)[eighth];
    const auto widen = [](uint32_t two) {
        return bf16_pair(__half22float2(__nv_cvt_fp8x2_to_halfraw2(uint16_t(two), __NV_E4M3)));
    };
    return {widen(bytes.x), widen(bytes.x >> 16), widen(bytes.y), widen(bytes.y >> 16)};
}

// Adds the products of 16 keys and 8 heads over 16 dimensions. Lane 4g + c gives four dimensions
// of keys g and g + 8 and of head g, and holds those keys' sums for heads 2c and 2c + 1.
__device__ __forceinline__ void multiply_add(float4& sums, uint2 key, uint2 other_key, uint2 head) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
        : "r"(key.x), "r"(other_key.x), "r"(key.y), "r"(other_key.y), "r"(head.x), "r"(head.y));
}

// Four lanes share a key, and each such group has this many.
constexpr unsigned KEYS_PER_GROUP = KEYS_PER_WARP / 8;
constexpr unsigned EIGHTHS_PER_LANE = KEY_WIDTH / 8 / 4;

// Adds this lane's share of each key's sum over the heads of weight * max(query . key, 0).
__device__ __forceinline__ void add_heads(float (&scores)[KEYS_PER_GROUP],
                                          const uint4 (&keys)[KEYS_PER_GROUP][EIGHTHS_PER_LANE],
                                          const uint4* query, const float* weights,
                                          unsigned heads) {
    const unsigned group = warp::lane() / 4, member = warp::lane() % 4;
    for (unsigned first = 0; first < heads; first += 8) {
        float4 sums[KEYS_PER_GROUP / 2] = {};
#pragma unroll
        for (unsigned e = 0; e < EIGHTHS_PER_LANE; ++e) {
            const uint4 head = query[(first + group) * (HEAD_STRIDE_BYTES / 16) + 4 * e + member];
#pragma unroll
            for (unsigned j = 0; j < KEYS_PER_GROUP; j += 2) {
                const uint4 a = keys[j][e], b = keys[j + 1][e];
                multiply_add(sums[j / 2], {a.x, a.y}, {b.x, b.y}, {head.x, head.y});
                multiply_add(sums[j / 2], {a.z, a.w}, {b.z, b.w}, {head.z, head.w});
            }
        }
        const float2 weight = reinterpret_cast<const float2*>(weights + first)[member];
#pragma unroll
        for (unsigned j = 0; j < KEYS_PER_GROUP; j += 2) {
            const float4 sum = sums[j / 2];
            scores[j] += weight.x * fmaxf(sum.x, 0) + weight.y * fmaxf(sum.y, 0);
            scores[j + 1] += weight.x * fmaxf(sum.z, 0) + weight.y * fmaxf(sum.w, 0);
        }
    }
}

// A block takes one row's keys in strides.
template <bool IS_FP8>
__device__ __forceinline__ void score_row(const uint4* query, const float* weights, unsigned heads,
                                          const uint8_t* cache, CacheLayout layout,
                                          const int* pages, unsigned length, float* scores) {
    const unsigned group = warp::lane() / 4, member = warp::lane() % 4;
    const unsigned stride = gridDim.x * INDEXER_WARPS * KEYS_PER_WARP;
    layout.is_fp8 = IS_FP8;
    for (unsigned first = (blockIdx.x * INDEXER_WARPS + warp::index()) * KEYS_PER_WARP;
         first < length; first += stride) {
        // Each lane finds one key, and page 0 stands in for one that is missing.
        const unsigned own = first + 8 * member + group;
        const unsigned page = own < length ? pages[own >> layout.page_bits] : layout.pages;
        const bool is_present = page < layout.pages;
        const Offsets offsets =
            offsets_of(layout, is_present ? page : 0, low_bits(own, layout.page_bits));
        const float scale = IS_FP8 ? *reinterpret_cast<const float*>(cache + offsets.scale) : 1;

        uint4 keys[KEYS_PER_GROUP][EIGHTHS_PER_LANE];
#pragma unroll
        for (unsigned j = 0; j < KEYS_PER_GROUP; ++j) {
            const uint8_t* key = cache + warp::from_lane(4 * group + j, offsets.key);
#pragma unroll
            for (unsigned e = 0; e < EIGHTHS_PER_LANE; ++e) {
                keys[j][e] = load_eighth(key, 4 * e + member, IS_FP8);
            }
        }
        float shares[KEYS_PER_GROUP] = {}, score = 0;
        add_heads(shares, keys, query, weights, heads);
#pragma unroll
        for (unsigned j = 0; j < KEYS_PER_GROUP; ++j) {
            shares[j] += __shfl_xor_sync(warp::ALL_LANES, shares[j], 1);
            shares[j] += __shfl_xor_sync(warp::ALL_LANES, shares[j], 2);
            if (j == member) score = shares[j];
        }
        if (own < length) scores[own] = is_present ? score * scale : -INFINITY;
    }
}

}  // namespace

// RMSNorm, RoPE, a Hadamard transform and a store, with a warp to a key.
extern "C" __global__ void __launch_bounds__(INDEXER_THREADS)
    store_keys(In<uint8_t> keys, Layout layout, Const<uint8_t> norm_weight, float epsilon,
               Const<float> rotations, In<int> lengths, unsigned ratio, In<int> slots,
               Out<uint8_t> cache, CacheLayout cache_layout) {
    const float4 weight = load_quarter(norm_weight.data(), layout.format);
    const Ready ready = wait();
    launch_dependents();
    const size_t row = size_t(blockIdx.x) * INDEXER_WARPS + warp::index();
    if (row >= lengths.size()) return;

    const int length = lengths.data(ready)[row], slot = slots.data(ready)[row];
    float4 key = load_quarter(keys.data(ready) + row * layout.stride_bytes, layout.format);
    const unsigned position = length - ratio, page = unsigned(slot) >> cache_layout.page_bits;
    if (length <= 0 || length % ratio != 0 || position >= rotations.size() / ROTATED_WIDTH) return;
    if (slot < 0 || page >= cache_layout.pages) return;

    const int rotated = int(4 * warp::lane()) - int(KEY_WIDTH - ROTATED_WIDTH);
    const float* angles = rotations.data() + size_t(position) * ROTATED_WIDTH;
    const float4 turn =
        rotated >= 0 ? *reinterpret_cast<const float4*>(angles + rotated) : float4{1, 0, 1, 0};
    key = hadamard(rotate(rms_norm(key, weight, epsilon), turn));

    const Offsets offsets = offsets_of(cache_layout, page, low_bits(slot, cache_layout.page_bits));
    uint8_t* out = cache.data(ready);
    if (!cache_layout.is_fp8) {
        reinterpret_cast<uint2*>(out + offsets.key)[warp::lane()] = {bf16_pair({key.x, key.y}),
                                                                     bf16_pair({key.z, key.w})};
        return;
    }
    const float largest =
        fmaxf(fmaxf(fabsf(key.x), fabsf(key.y)), fmaxf(fabsf(key.z), fabsf(key.w)));
    const float scale = warp::max(fmaxf(largest, 1e-4f)) / E4M3_MAX;
    reinterpret_cast<uint32_t*>(out + offsets.key)[warp::lane()] =
        __nv_fp8x4_e4m3(scaled(key, 1 / scale)).__x;
    if (warp::lane() == 0) *reinterpret_cast<float*>(out + offsets.scale) = scale;
}

// The grid's y is the row. Dynamic shared memory holds the heads, rounded up to a multiple of 8.
extern "C" __global__ void __launch_bounds__(INDEXER_THREADS)
    score_keys(In<uint8_t> queries, In<float> head_weights, unsigned heads, In<uint8_t> cache,
               CacheLayout layout, In<int> page_table, unsigned pages_per_row, In<int> lengths,
               unsigned width, Out<float> scores) {
    __shared__ __align__(8) float weights[MAX_HEADS];
    uint4* query = &ptx::dynamic_shared<uint4>();
    const Ready ready = wait();
    launch_dependents();
    const size_t row = blockIdx.y;
    const unsigned length = min(unsigned(max(lengths.data(ready)[row], 0)), width);
    if (blockIdx.x * INDEXER_WARPS * KEYS_PER_WARP >= length) return;

    constexpr unsigned EIGHTHS = KEY_WIDTH / 8;
    const uint4* source =
        reinterpret_cast<const uint4*>(queries.data(ready)) + row * heads * EIGHTHS;
#pragma unroll 4
    for (unsigned i = threadIdx.x; i < divide_up(heads, 8) * 8 * EIGHTHS; i += INDEXER_THREADS) {
        query[i / EIGHTHS * (HEAD_STRIDE_BYTES / 16) + i % EIGHTHS] =
            i < heads * EIGHTHS ? source[i] : uint4{};
    }
    static_assert(MAX_HEADS == INDEXER_THREADS);
    weights[threadIdx.x] =
        threadIdx.x < heads ? head_weights.data(ready)[row * heads + threadIdx.x] : 0;
    __syncthreads();

    const int* pages = page_table.data(ready) + row * pages_per_row;
    float* out = scores.data(ready) + row * width;
    if (layout.is_fp8) {
        score_row<true>(query, weights, heads, cache.data(ready), layout, pages, length, out);
    } else {
        score_row<false>(query, weights, heads, cache.data(ready), layout, pages, length, out);
    }
}
