// From logits to a token in one launch, with a cluster of blocks to a row.
#include <cuda_replay.cuh>

#include "sample/adjustment.cuh"
#include "sample/random.cuh"
#include "sample/shortlist.cuh"
#include "sample/whole_row.cuh"

using namespace cuda_replay;

constexpr int NO_CANDIDATE = -1;
constexpr int BAD_SLOT = -2;

// Counters of rows by the path that they took, and of the proposals that were turned down.
constexpr unsigned PATH_GREEDY = SELECT_PATHS;
constexpr unsigned PATH_WHOLE_ROW = SELECT_PATHS + 1;
constexpr unsigned PATH_SHORTLIST = SELECT_PATHS + 2;
constexpr unsigned PATH_WIDE_TOP_K = SELECT_PATHS + 3;
constexpr unsigned PATH_REDRAWN = SELECT_PATHS + 4;
[[maybe_unused]] constexpr unsigned SAMPLE_PATHS = SELECT_PATHS + 5;

namespace {

struct Shared {
    Cluster::Shared cluster;
    SlotSettings settings;
    union {
        TopKShared top_k;
        WholeRowShared whole_row;
    };
};
static_assert(sizeof(Shared) <= SELECT_SHARED_BYTES);

__device__ __forceinline__ void count(uint64_t* paths, unsigned path) {
    if (Cluster::is_first_thread()) atomicAdd(reinterpret_cast<unsigned long long*>(paths + path), 1);
}

// Top-p and min-p, with no sort. Each keeps a prefix of the ranking, so a proposal from any longer
// prefix that lands inside both has the right distribution. One that lands outside shortens the
// prefix to what is ahead of it, which halves the mass on average.
// Top-k's `limit`, unless it is 0, comes first.
template <typename Tokens>
__device__ __forceinline__ Rank draw_filtered(Tokens& tokens, Rank limit, const SlotSettings& settings,
                                              uint64_t draw, uint64_t* paths) {
    const Rank least = Rank(key_of(nan_as_lowest(__fadd_ru(tokens.top(), settings.min_p_gap)))) << 32;
    double nucleus = 0;
    Rank proposal = 0;
    for (unsigned attempt = 0;; ++attempt) {
        if (limit) tokens.keep_from(limit);
        const double mass = tokens.mass();
        if (attempt == 0) {
            nucleus = settings.top_p < 1 ? settings.top_p * mass : INFINITY;
        } else if (proposal >= least && mass < nucleus) {
            return proposal;
        } else {
            count(paths, PATH_REDRAWN);
        }
        proposal = tokens.draw(uniform(settings.seed, draw, attempt));
        const double all_others = mass - weight_of(value_in(proposal), tokens.top(), settings.scale);
        if (proposal >= least && all_others < nucleus) return proposal;
        limit = proposal >= least ? proposal + 1 : least;
    }
}

// Returns the token's rank to exactly one thread of the cluster, and 0 to the rest. A row with no
// candidate gives the rank of some -inf.
__device__ __forceinline__ Rank choose(const Row<Adjustment>& row, uint64_t draw, Cluster& cluster,
                                       Shared& shared, uint64_t* paths) {
    const SlotSettings& settings = shared.settings;
    const auto once = [](Rank rank) { return Cluster::is_first_thread() ? rank : 0; };
    const Rank none = rank_of(LOWEST_KEY, 0);
    const unsigned k = settings.top_k;
    if (k == 1) {
        count(paths, PATH_GREEDY);
        return once(best_of(row, cluster));
    }

    Rank limit = 0;
    if (k != 0) {
        count(paths, k <= MAX_SHORTLIST ? PATH_SHORTLIST : PATH_WIDE_TOP_K);
        TopK top_k(row, k, cluster, shared.top_k, paths);
        if (top_k.top() == -INFINITY) return once(none);
        if (k <= MAX_SHORTLIST) {
            const Rank* ranks = gather(top_k, k, cluster);
            if (Cluster::block() != 0) return 0;
            Shortlist tokens(ranks, k, top_k.top(), settings.scale, cluster);
            return once(draw_filtered(tokens, 0, settings, draw, paths));
        }
        Rank last = ~Rank(0);
        top_k.for_each([&](unsigned, Key key, unsigned index) {
            if (rank_of(key, index) < last) last = rank_of(key, index);
        });
        limit = ~cluster.max(~last);
    } else {
        count(paths, PATH_WHOLE_ROW);
    }

    WholeRow tokens(row, settings.scale, cluster, shared.whole_row);
    if (tokens.top() == -INFINITY) return once(none);
    if (limit || settings.top_p < 1 || settings.min_p_gap > -INFINITY) {
        return once(draw_filtered(tokens, limit, settings, draw, paths));
    }
    const Rank token = tokens.find(uniform(settings.seed, draw, 0));
    return threadIdx.x == 0 ? token : 0;
}

// Whether an earlier row names `slot` too. The two would race for its state.
__device__ __forceinline__ bool is_taken(const int* slots, int slot) {
    bool taken = false;
    for (unsigned row = threadIdx.x; row < blockIdx.y; row += THREADS) taken |= slots[row] == slot;
    return blockIdx.y > 0 && __syncthreads_or(taken);
}

}  // namespace

// `slots`, `allowed` and `histories` may be empty.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_MULTIPROCESSOR)
sample(In<uint8_t> logits, Layout layout, In<int> slots, In<uint32_t> allowed, Const<SlotSettings> settings,
       Out<uint64_t> draw_counts, Out<uint32_t> histories, Out<uint64_t> paths, Out<int> draws) {
    Shared& shared = ptx::dynamic_shared<Shared>();
    // A row's slot is most often its own number.
    if (threadIdx.x == 0 && blockIdx.y < settings.size()) shared.settings = settings.data()[blockIdx.y];
    Cluster cluster(shared.cluster);
    __syncthreads();
    const Ready ready = wait();
    launch_dependents();

    int& result = draws.data(ready)[blockIdx.y];
    int slot = blockIdx.y;
    if (!slots.empty()) {
        slot = slots.data(ready)[blockIdx.y];
        if (slot < 0) return;
        if (size_t(slot) >= settings.size() || is_taken(slots.data(ready), slot)) {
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
        shared.settings.has_history ? histories.data(ready) + slot * Adjustment::history_words(width) : nullptr,
        width);
    const Row row(logits.data(ready), layout, width, adjustment);
    const uint64_t draw = draw_counts.data(ready)[slot];
    const Rank token = choose(row, draw, cluster, shared, paths.data(ready));
    if (token == 0) return;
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
extern "C" __global__ void set_details(In<Detail> details, Out<uint32_t> history, unsigned vocabulary) {
    const Ready ready = wait();
    const size_t i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= details.size()) return;
    const Detail detail = details.data(ready)[i];
    Adjustment(nullptr, nullptr, history.data(ready), vocabulary).detail(detail.token) = detail.word;
}
