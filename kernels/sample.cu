// From logits to a token in one launch, with a cluster of blocks to a row.
#include <cuda_replay.cuh>

#include "sample/filter.cuh"
#include "sample/shortlist.cuh"
#include "sample/whole_row.cuh"

using namespace cuda_replay;

constexpr int NO_CANDIDATE = -1;
constexpr int BAD_SLOT = -2;

namespace {

struct Shared {
    Cluster::Shared cluster;
    SlotSettings settings;
    union {
        TopKShared top_k;
        WholeRowShared whole_row;
    };
};
static_assert(sizeof(Shared) <= SELECT_SHARED_BYTES + MAX_SPANS / LANES * TILE_SHARED_BYTES);

// Not a lambda, which the compiler may decline to inline.
struct Chooser {
    uint64_t draw;
    Cluster& cluster;
    Shared& shared;
    uint64_t* paths;

    template <typename Row>
    __device__ __forceinline__ Rank operator()(const Row& row) const;
};

// Returns the token's rank to exactly one thread of the cluster, and 0 to the rest. A row with no
// candidate gives the rank of some -inf.
template <typename Row>
__device__ __forceinline__ Rank Chooser::operator()(const Row& row) const {
    const SlotSettings& settings = shared.settings;
    const auto once = [](Rank rank) { return Cluster::is_first_thread() ? rank : 0; };
    const Rank none = rank_of(LOWEST_KEY, 0);
    const unsigned k = settings.top_k;
    if (k == 1) return once(best_of(row, cluster));

    Fractions fractions(settings.seed, draw);
    Rank limit = 0;
    if (k != 0) {
        TopK top_k(row, k, cluster, shared.top_k, paths);
        if (k <= MAX_SHORTLIST) {
            const bool holds_tokens =
                Cluster::block() == 0 && warp::index() * Shortlist::PER_WARP < k;
            const unsigned* indices = gather(top_k, k, cluster, [&] {
                if (holds_tokens) fractions.prepare();
            });
            if (!holds_tokens) return 0;
            Shortlist tokens(row, indices, k, settings.scale, cluster);
            if (tokens.top() == -INFINITY) return once(none);
            return once(draw_filtered(tokens, 0, settings, fractions, paths));
        }
        limit = top_k.limit();
    }

    const bool is_filtered = limit || settings.top_p < 1 || settings.min_p_gap > -INFINITY;
    WholeRow tokens(row, settings.scale, cluster, shared.whole_row, [&] {
        if (proposer() < WholeRow<Row>::PROPOSALS) fractions.prepare();
    });
    if (tokens.top() == -INFINITY) return once(none);
    if (is_filtered) return once(draw_filtered(tokens, limit, settings, fractions, paths));
    if (proposer() != 0) return 0;
    const Rank token = tokens.template find<false>(fractions.of(0));
    return warp::lane() == 0 ? token : 0;
}

__device__ __forceinline__ unsigned path_of(unsigned top_k) {
    if (top_k <= 1) return top_k ? PATH_GREEDY : PATH_WHOLE_ROW;
    return top_k <= MAX_SHORTLIST ? PATH_SHORTLIST : PATH_WIDE_TOP_K;
}

// Whether an earlier row names `slot` too. The two would race for its state.
__device__ __forceinline__ bool is_taken(const int* slots, int slot) {
    bool taken = false;
#pragma unroll 1
    for (unsigned row = threadIdx.x; row < blockIdx.y; row += THREADS) taken |= slots[row] == slot;
    return blockIdx.y > 0 && __syncthreads_or(taken);
}

}  // namespace

// `slots`, `allowed` and `histories` may be empty.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    sample(In<uint8_t> logits, Layout layout, In<int> slots, In<uint32_t> allowed,
           Const<SlotSettings> settings, Out<uint64_t> draw_counts, Out<uint32_t> histories,
           Out<uint64_t> paths, Out<int> draws) {
    Shared& shared = ptx::dynamic_shared<Shared>();
    // A row's slot is most often its own number.
    if (threadIdx.x == 0 && blockIdx.y < settings.size()) {
        shared.settings = settings.data()[blockIdx.y];
    }
    const Slice slice(layout.width);
    Cluster cluster(shared.cluster);
    __syncthreads();
    const Ready ready = wait();
    launch_dependents();

    int& result = draws.data(ready)[blockIdx.y];
    int slot = blockIdx.y;
    if (!slots.empty()) {
        slot = slots.data(ready)[blockIdx.y];
        const bool is_shared = is_taken(slots.data(ready), slot);
        if (slot < 0) return;
        if (size_t(slot) >= settings.size() || is_shared) {
            if (Cluster::is_first_thread()) result = BAD_SLOT;
            return;
        }
        if (slot != int(blockIdx.y)) {
            if (threadIdx.x == 0) shared.settings = settings.data()[slot];
            __syncthreads();
        }
    }

    const unsigned width = layout.width;
    const Adjustment adjustment(
        &shared.settings,
        allowed.empty() ? nullptr : allowed.data(ready) + blockIdx.y * divide_up(width, 32),
        shared.settings.has_history
            ? histories.data(ready) + slot * Adjustment::history_words(width)
            : nullptr,
        width);
    const uint64_t draw = draw_counts.data(ready)[slot];
    const Chooser choose{draw, cluster, shared, paths.data(ready)};
    const Rank token = with_row(logits.data(ready), layout, slice, choose, adjustment);
    if (token == 0) return;
    count(paths.data(ready), path_of(shared.settings.top_k));
    if (key_in(token) == LOWEST_KEY) {
        result = NO_CANDIDATE;
        return;
    }
    result = index_in(token);
    draw_counts.data(ready)[slot] = draw + 1;
    adjustment.record(index_in(token));
}

struct Detail {
    uint32_t token;
    uint32_t word;
};

// Scatters detail words into one slot's history.
extern "C" __global__ void set_details(In<Detail> details, Out<uint32_t> history,
                                       unsigned vocabulary) {
    const Ready ready = wait();
    const size_t i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= details.size()) return;
    const Detail detail = details.data(ready)[i];
    Adjustment(nullptr, nullptr, history.data(ready), vocabulary).detail(detail.token) =
        detail.word;
}
