// Turns a checkpoint's tensors into the bf16 matrices that projections read.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_replay.cuh>

using namespace cuda_replay;

constexpr int STORED_BF16 = 0;
constexpr int STORED_F16 = 1;
constexpr int STORED_F32 = 2;

// Row r of the tensor goes beside row r + `partner`, counting from `first_row` of the matrix.
// So 1 keeps the order, and the tensor's own height leaves every other row free.
struct Packing {
    int stored;
    int gains_stored;
    int columns;
    int first_row;
    int partner;
};

__device__ inline float element(const void* tensor, int stored, size_t at) {
    if (stored == STORED_BF16) return __bfloat162float(static_cast<const __nv_bfloat16*>(tensor)[at]);
    if (stored == STORED_F16) return __half2float(static_cast<const __half*>(tensor)[at]);
    return stored == STORED_F32 ? static_cast<const float*>(tensor)[at] : NAN;
}

// A block a row. Each column is multiplied by its gain, if there are any.
extern "C" __global__ void pack(In<unsigned char> tensor, In<unsigned char> gains, Packing packing,
                                Out<__nv_bfloat16> matrix) {
    const Ready ready = wait();
    const size_t from = blockIdx.x, run = from / packing.partner;
    const size_t to = packing.first_row + (run / 2 * packing.partner + from % packing.partner) * 2 + run % 2;
    for (int column = threadIdx.x; column < packing.columns; column += blockDim.x) {
        float value = element(tensor.data(ready), packing.stored, from * packing.columns + column);
        if (!gains.empty()) value *= element(gains.data(ready), packing.gains_stored, column);
        matrix.data(ready)[to * packing.columns + column] = __float2bfloat16(value);
    }
}
