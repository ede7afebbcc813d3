// What projections and attention share: copies to shared memory, and products on the tensor cores.
#pragma once

#include <cuda_bf16.h>
#include <cuda_replay.cuh>

using namespace cuda_replay;

constexpr int WARP = 32;
// Values in one 16-byte copy. A tile's rows are padded by as many, which spreads them over the banks.
constexpr int VECTOR = 8;

extern __shared__ __align__(128) __nv_bfloat16 shared[];

__device__ inline int lane() { return threadIdx.x % WARP; }
// In a 16 x 8 product, a lane holds the columns from 2 * lane_pair() of two rows:
// (x, y) of row lane_row(), and (z, w) of the row 8 below.
__device__ inline int lane_row() { return lane() / 4; }
__device__ inline int lane_pair() { return lane() % 4; }

__device__ inline unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Makes the compiler work a value out here and keep it. Left alone, it works addresses out where
// they are used, which is after the wait, when every instruction delays the next kernel.
__device__ inline unsigned settled(unsigned value) { return __shfl_sync(~0u, value, lane()); }

template <typename T>
__device__ T* settled(T* in_shared_memory) {
    return static_cast<T*>(__cvta_shared_to_generic(settled(shared_address(in_shared_memory))));
}

// Starts copying a vector, or zeros if it is not `present`.
__device__ inline void start_copy(__nv_bfloat16* to, const __nv_bfloat16* from, bool present = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(present ? 16 : 0)
                 : "memory");
}

__device__ inline void finish_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncwarp();
}

// Loads four 8 x 8 matrices as tensor-core operands. Lanes 8 i to 8 i + 7 point at the rows of the ith.
__device__ inline uint4 load_matrices(const __nv_bfloat16* row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(shared_address(row))
                 : "memory");
    return m;
}

__device__ inline uint4 load_transposed_matrices(const __nv_bfloat16* row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(shared_address(row))
                 : "memory");
    return m;
}

// Adds to `sum` the 16 x 8 dot products of 16 rows with 8 rows, over a depth of 16.
__device__ inline void multiply(float4& sum, uint4 rows, uint2 other) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sum.x), "+f"(sum.y), "+f"(sum.z), "+f"(sum.w)
        : "r"(rows.x), "r"(rows.y), "r"(rows.z), "r"(rows.w), "r"(other.x), "r"(other.y));
}

// The same over a depth of 32, of which `near` and `far` are the halves.
__device__ inline void multiply(float4& sum, uint4 near, uint4 far, uint4 other) {
    multiply(sum, near, {other.x, other.y});
    multiply(sum, far, {other.z, other.w});
}

__device__ inline unsigned pack_pair(float low, float high) {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
    return pair.x | unsigned(pair.y) << 16;
}

__device__ inline void store_pair(__nv_bfloat16* to, float2 pair) {
    *reinterpret_cast<unsigned*>(to) = pack_pair(pair.x, pair.y);
}
