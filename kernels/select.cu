// Argmax, top-k indices and log-probabilities, with a cluster of blocks to a row.
#include <cuda_replay.cuh>

#include "sample/shortlist.cuh"
#include "sample/whole_row.cuh"

using namespace cuda_replay;

[[maybe_unused]] constexpr unsigned MAX_TOP_LOGPROBS = 20;

struct Logprob {
    int32_t token;
    float logprob;
};

namespace {

struct Shared {
    Cluster::Shared cluster;
    union {
        TopKShared top_k;
        WholeRowShared whole_row;
    };
};
static_assert(sizeof(Shared) <= SELECT_SHARED_BYTES + MAX_SPANS / LANES * TILE_SHARED_BYTES);

// Waits, and gives the block's slice of a row of its own length, which is 0 for padding.
struct Start {
    Slice slice;
    Ready ready;
};

__device__ __forceinline__ Start wait_for_row(In<int> lengths, Slice slice) {
    const Ready ready = wait();
    launch_dependents();
    if (!lengths.empty()) {
        const int length = lengths.data(ready)[blockIdx.y];
        if (length < int(slice.length)) slice = Slice(max(length, 0));
    }
    return {slice, ready};
}

template <typename Row>
__device__ __forceinline__ void write_logprobs(const Row& row, int token, unsigned top,
                                               Cluster& cluster, Shared& shared, Logprob* entries) {
    constexpr float LOG2_E = 1.44269504f;
    const WholeRow whole(row, LOG2_E, cluster, shared.whole_row, [] {});
    const float log_mass = logf(whole.mass());
    const auto entry = [&](int token, float logit) {
        return Logprob{token,
                       logit > -INFINITY ? fminf(logit - whole.top(), 0.0f) - log_mass : -INFINITY};
    };
    if (Cluster::is_first_thread()) {
        const bool is_token = unsigned(token) < row.length();
        entries[0] = entry(token, is_token ? row.element(token) : -INFINITY);
    }
    if (top == 0) return;

    __syncthreads();
    const unsigned k = min(top, row.length());
    TopK likeliest(row, k, cluster, shared.top_k, nullptr);
    const unsigned* indices = gather(likeliest, k, cluster, [] {});
    if (Cluster::block() != 0 || warp::index() != 0) return;
    static_assert(MAX_TOP_LOGPROBS <= LANES);
    const Rank own = threadIdx.x < k ? row.rank_at(indices[threadIdx.x]) : 0;
    unsigned ahead = 0;
    for (unsigned i = 0; i < k; ++i) ahead += warp::from_lane(i, own) > own;
    if (threadIdx.x < k) {
        entries[1 + ahead] = entry(index_in(own), value_in(own));
    } else if (threadIdx.x < top) {
        entries[1 + threadIdx.x] = entry(-1, -INFINITY);
    }
}

}  // namespace

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    argmax(In<uint8_t> values, Layout layout, In<int> lengths, Out<int> indices) {
    const Slice at_full_width(layout.width);
    Cluster cluster(ptx::dynamic_shared<Cluster::Shared>());
    const Start start = wait_for_row(lengths, at_full_width);
    const Ready ready = start.ready;
    const unsigned length = start.slice.length;
    if (length == 0) return;
    with_row(values.data(ready), layout, start.slice, [&](const auto& row) {
        const Rank best = best_of(row, cluster);
        if (Cluster::is_first_thread()) indices.data(ready)[blockIdx.y] = index_in(best);
    });
}

// `lengths`, `page_table` and `paths` may be empty. A page has 2^page_bits elements.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    top_k(In<uint8_t> scores, Layout layout, In<int> lengths, unsigned k, In<int> page_table,
          unsigned pages_per_row, unsigned page_bits, Out<uint64_t> paths, Out<int> indices) {
    Shared& shared = ptx::dynamic_shared<Shared>();
    const Slice at_full_width(layout.width);
    Cluster cluster(shared.cluster);
    const Start start = wait_for_row(lengths, at_full_width);
    const Ready ready = start.ready;
    const unsigned length = start.slice.length;
    if (length == 0) return;

    int* out = indices.data(ready) + size_t(blockIdx.y) * k;
    const auto mapped = [&](unsigned index) -> int {
        if (page_table.empty()) return index;
        const int page =
            page_table.data(ready)[size_t(blockIdx.y) * pages_per_row + (index >> page_bits)];
        if (unsigned(page) > unsigned(INT32_MAX) >> page_bits) return -1;
        return page << page_bits | (index & ((1u << page_bits) - 1));
    };
    if (length <= k) {
        for (unsigned i = Cluster::block() * THREADS + threadIdx.x; i < k;
             i += Cluster::size() * THREADS) {
            out[i] = i < length ? mapped(i) : -1;
        }
        return;
    }
    with_row(scores.data(ready), layout, start.slice, [&](const auto& row) {
        TopK(row, k, cluster, shared.top_k, paths.empty() ? nullptr : paths.data(ready))
            .for_each([&](unsigned at, unsigned index) { out[at] = mapped(index); });
    });
}

// For each row that has a token, writes that token's entry and then those of the `top` likeliest.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    logprobs(In<uint8_t> logits, Layout layout, In<int> slots, In<int> tokens, unsigned top,
             Out<Logprob> entries) {
    Shared& shared = ptx::dynamic_shared<Shared>();
    Cluster cluster(shared.cluster);
    const Ready ready = wait();
    launch_dependents();
    if (!slots.empty() && slots.data(ready)[blockIdx.y] < 0) return;

    write_logprobs(general_row(logits.data(ready), layout, Slice(layout.width)),
                   tokens.data(ready)[blockIdx.y], top, cluster, shared,
                   entries.data(ready) + size_t(blockIdx.y) * (top + 1));
}
