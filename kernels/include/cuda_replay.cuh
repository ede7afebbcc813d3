// Kernel parameters that say what a kernel touches, and when it may.
//
//     extern "C" __global__ void scale(In<float> x, Const<float> weight, Out<float> y) {
//         const size_t i = blockIdx.x * blockDim.x + threadIdx.x;
//         const float w = weight.data()[0];  // overlaps the kernel before this one
//         const Ready ready = wait();
//         launch_dependents();
//         if (i < y.size()) y.data(ready)[i] = w * x.data(ready)[i];
//     }
//
// A kernel with no raw pointer, that waits on every path, gets programmatic edges in a graph.
#pragma once

#include <stddef.h>

namespace cuda_replay {

// Proof that the kernels before this one have finished. Only wait() makes one.
class Ready {
    __device__ Ready() {}
    friend __device__ Ready wait();
};

// Blocks until the kernels before this one have finished and their writes are visible.
// Call it before any early return: later kernels count on this one having waited.
__device__ __forceinline__ Ready wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    return Ready();
}

// Lets the kernels after this one start, as far as their own wait(). It is correct anywhere,
// before this kernel's stores too, and happens by itself when the kernel ends.
__device__ __forceinline__ void launch_dependents() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

namespace detail {

// What the host passes for every view: an address, then a count of elements.
template <typename T>
class View {
  public:
    __device__ size_t size() const { return size_; }
    // An optional argument that is absent is an empty view.
    __device__ bool empty() const { return size_ == 0; }

  protected:
    T* data_;
    size_t size_;
};

static_assert(sizeof(View<char>) == 16, "the host passes two 64-bit words");

}  // namespace detail

// Memory that the kernel reads after wait(), and not through __ldg or __restrict__, whose
// loads the compiler may move above the wait.
template <typename T>
struct In : detail::View<const T> {
    __device__ const T* data(Ready) const { return this->data_; }
};

// Memory that the kernel writes, and may read, after wait().
template <typename T>
struct Out : detail::View<T> {
    __device__ T* data(Ready) const { return this->data_; }
};

// Memory that the kernel may read at any time and in any way, such as weights. The kernel does
// not start until whatever writes this memory has finished.
template <typename T>
struct Const : detail::View<const T> {
    __device__ const T* data() const { return this->data_; }
};

}  // namespace cuda_replay
