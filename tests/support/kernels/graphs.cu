// Kernels whose results depend on every input and on the order of launches.
// Each stays inside its views with any launch configuration.
#include <cuda_replay.cuh>

#include "graphs.cuh"

using namespace cuda_replay;

static __device__ unsigned scramble(unsigned x) {
    x = (x ^ x >> 16) * 0x7feb352du;
    x = (x ^ x >> 15) * 0x846ca68bu;
    return x ^ x >> 16;
}

// Element `i` of what `x` contributes. A short `x` repeats, and an empty one counts as zeros.
static __device__ unsigned blend(const unsigned* x, size_t len, size_t i, unsigned salt) {
    return scramble(scramble(len ? x[i % len] : 0) + salt + static_cast<unsigned>(i));
}

// Lets later kernels start, and only then takes its time: the worst case for a missing edge.
static __device__ Ready start_slowly(unsigned delay_us) {
    launch_dependents();
    const Ready ready = wait();
    sleep_us(delay_us);
    return ready;
}

// Overwrites `y`.
extern "C" __global__ void mix(In<unsigned> x, Out<unsigned> y, unsigned salt, unsigned delay_us) {
    const Ready ready = start_slowly(delay_us);
    FOR_EACH(i, y.size()) y.data(ready)[i] = blend(x.data(ready), x.size(), i, salt);
}

// Folds `x` into `y`.
extern "C" __global__ void stir(In<unsigned> x, Out<unsigned> y, unsigned salt, unsigned delay_us) {
    const Ready ready = start_slowly(delay_us);
    unsigned* out = y.data(ready);
    FOR_EACH(i, y.size()) out[i] = out[i] * 31 + blend(x.data(ready), x.size(), i, salt);
}

// `stir`, reading its first element of `x` ahead of the wait.
extern "C" __global__ void stir_early(Const<unsigned> x, Out<unsigned> y, unsigned salt) {
    launch_dependents();
    const size_t first = first_index();
    const unsigned early = blend(x.data(), x.size(), first, salt);
    unsigned* out = y.data(wait());
    FOR_EACH(i, y.size()) {
        out[i] = out[i] * 31 + (i == first ? early : blend(x.data(), x.size(), i, salt));
    }
}

// `stir` as an existing engine would have it: raw pointers, and no wait.
extern "C" __global__ void stir_plain(const unsigned* x, size_t x_len, unsigned* y, size_t y_len,
                                      unsigned salt) {
    FOR_EACH(i, y_len) y[i] = y[i] * 31 + blend(x, x_len, i, salt);
}

// `stir` of four inputs in turn, with salt 0.
extern "C" __global__ void join(In<unsigned> a, In<unsigned> b, In<unsigned> c, In<unsigned> d,
                                Out<unsigned> y) {
    const Ready ready = start_slowly(0);
    FOR_EACH(i, y.size()) {
        unsigned value = y.data(ready)[i];
        value = value * 31 + blend(a.data(ready), a.size(), i, 0);
        value = value * 31 + blend(b.data(ready), b.size(), i, 0);
        value = value * 31 + blend(c.data(ready), c.size(), i, 0);
        y.data(ready)[i] = value * 31 + blend(d.data(ready), d.size(), i, 0);
    }
}

// Holds up whatever uses `y` next, and changes nothing.
extern "C" __global__ void stall(Out<unsigned> y, unsigned delay_us) { start_slowly(delay_us); }

// Counts a trip, and goes on while the count is under the target.
extern "C" __global__ void count_trip(Out<unsigned> trips, In<unsigned> target, Out<unsigned> go) {
    const Ready ready = start_slowly(0);
    if (first_index() != 0 || trips.empty() || target.empty() || go.empty()) return;
    *go.data(ready) = ++*trips.data(ready) < *target.data(ready);
}

// Makes a branch's selector from the first element of `x`.
extern "C" __global__ void pick(In<unsigned> x, Out<unsigned> selector, unsigned choices) {
    const Ready ready = start_slowly(0);
    if (first_index() != 0 || x.empty() || selector.empty() || choices == 0) return;
    *selector.data(ready) = *x.data(ready) % choices;
}

// Appends the last element of `x` to `log`, whose first element is the count so far.
extern "C" __global__ void log_last(In<unsigned> x, Out<unsigned> log) {
    const Ready ready = start_slowly(0);
    if (first_index() != 0 || x.empty() || log.empty()) return;
    const unsigned at = ++*log.data(ready);
    if (at < log.size()) log.data(ready)[at] = x.data(ready)[x.size() - 1];
}

// A block to each token of a cache: triggers, sleeps, and only then stores the token's bytes.
extern "C" __global__ void store_tokens(Out<unsigned char> cache, unsigned round) {
    const Ready ready = start_slowly(20);
    FOR_EACH(i, cache.size()) cache.data(ready)[i] = round;
}

extern "C" __global__ void count_stale(In<unsigned char> cache, unsigned round, Out<unsigned> stale) {
    const Ready ready = start_slowly(0);
    FOR_EACH(i, cache.size()) {
        if (cache.data(ready)[i] != round && !stale.empty()) atomicAdd(stale.data(ready), 1);
    }
}

// `count_stale` with no wait.
extern "C" __global__ void count_stale_plain(const unsigned char* cache, size_t len, unsigned round,
                                             unsigned* stale) {
    FOR_EACH(i, len) {
        if (cache[i] != round) atomicAdd(stale, 1);
    }
}
