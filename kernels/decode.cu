// The end of a decode step: takes each row's draw, tells the host, and decides whether to go on.
#include <cuda_replay.cuh>

using namespace cuda_replay;

// A row's status, which is 0 if it is free. Only a running row is fed to the model.
constexpr int RUNNING = 1;
constexpr int STOPPED = 2;
constexpr int AT_LENGTH = 3;
constexpr int NO_CANDIDATE = 4;
constexpr int NEEDS_BLOCK = 5;

constexpr int MOST_STOP_TOKENS = 64;
// An entry of the log is the row's new status, above its token. So no entry is 0.
constexpr int TOKEN_BITS = 24;

struct Sequence {
    int status;
    unsigned token;  // the next to feed
    int position;    // of that token
    int end;         // the position of the last token that it may make
    int reserved;    // positions that its blocks hold
    int stop_count;
};

struct Layout {
    int block_size;
    int table_width;
};

__device__ inline int take_draw(Sequence& sequence, int draw, const unsigned* stop_tokens) {
    if (draw < 0) return NO_CANDIDATE;
    sequence.token = draw;
    sequence.position += 1;
    bool stop = false;
    for (int i = 0; i < sequence.stop_count; ++i) stop |= stop_tokens[i] == sequence.token;
    if (stop) return STOPPED;
    if (sequence.position >= sequence.end) return AT_LENGTH;
    return sequence.position >= sequence.reserved ? NEEDS_BLOCK : RUNNING;
}

// One block, with a thread for each row. With no draws it starts a run: it only derives the first
// step's inputs from the sequences. `step_limit`, `log` and `finished` are the host's memory.
extern "C" __global__ void __launch_bounds__(1024)
    advance(Layout layout, Const<unsigned> step_limit, Const<unsigned> stop_tokens, Const<int> tables,
            In<int> draws, Out<Sequence> sequences, Out<unsigned> steps, Out<unsigned> tokens,
            Out<int> positions, Out<int> lengths, Out<int> cache_slots, Out<int> sampler_slots,
            Out<unsigned> log, Out<unsigned> finished, Out<unsigned> go) {
    const size_t row = threadIdx.x;
    // This read crosses the bus, which takes microseconds. Here they pass while the sampler runs.
    const unsigned limit = row == 0 ? *static_cast<const volatile unsigned*>(step_limit.data()) : 0;
    launch_dependents();
    const Ready ready = wait();

    const bool starting = draws.empty();
    const unsigned done = starting ? 0 : *steps.data(ready) + 1;
    Sequence sequence = sequences.data(ready)[row];
    const int draw = starting ? 0 : draws.data(ready)[row];
    const int last_slot = cache_slots.data(ready)[row];
    const bool sampled = !starting && sequence.status == RUNNING;
    if (sampled) {
        sequence.status = take_draw(sequence, draw, stop_tokens.data() + row * MOST_STOP_TOKENS);
        sequences.data(ready)[row] = sequence;
        log.data(ready)[size_t(done - 1) * blockDim.x + row] = sequence.status << TOKEN_BITS | sequence.token;
    }

    const bool running = sequence.status == RUNNING;
    const int position = running ? sequence.position : 0;
    const int offset = position % layout.block_size;
    int slot = running ? last_slot + 1 : -1;
    if (running && (starting || offset == 0)) {
        slot = tables.data()[row * layout.table_width + position / layout.block_size] * layout.block_size + offset;
    }
    tokens.data(ready)[row] = running ? sequence.token : 0;
    positions.data(ready)[row] = position;
    lengths.data(ready)[row] = running ? position + 1 : 0;
    cache_slots.data(ready)[row] = slot;
    sampler_slots.data(ready)[row] = running ? int(row) : -1;

    const bool needs_host = __syncthreads_or(sampled && !running);
    if (row != 0) return;
    const bool again = !needs_host && done < limit;
    *steps.data(ready) = done;
    *go.data(ready) = again;
    if (!again) *finished.data(ready) = 1;
}
