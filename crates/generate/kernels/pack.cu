// Turns a checkpoint's tensors into the bf16 matrices that projections read.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_replay.cuh>

using namespace cuda_replay;

// Anything else is bf16.
constexpr int STORED_F16 = 1;
constexpr int STORED_F32 = 2;

// Row r of the tensor goes beside row r + `partner`, counting from `first_row` of the matrix.
// So 1 keeps the order, and the tensor's own height leaves every other row free.
struct Packing {
    int stored;
    int columns;
    int first_row;
    int partner;
};

// A block a row. Each column is multiplied by its gain, if there are any.
extern "C" __global__ void pack(In<unsigned char> tensor, In<__nv_bfloat16> gains, Packing packing,
                                Out<__nv_bfloat16> matrix) {
    const Ready ready = wait();
    const size_t from = blockIdx.x, run = from / packing.partner;
    const size_t to = packing.first_row + (run / 2 * packing.partner + from % packing.partner) * 2 + run % 2;
    const void* stored = tensor.data(ready);
    for (int column = threadIdx.x; column < packing.columns; column += blockDim.x) {
        const size_t at = from * packing.columns + column;
        float value = packing.stored == STORED_F32   ? static_cast<const float*>(stored)[at]
                      : packing.stored == STORED_F16 ? __half2float(static_cast<const __half*>(stored)[at])
                                                     : __bfloat162float(static_cast<const __nv_bfloat16*>(stored)[at]);
        if (!gains.empty()) value *= __bfloat162float(gains.data(ready)[column]);
        matrix.data(ready)[to * packing.columns + column] = __float2bfloat16(value);
    }
}
