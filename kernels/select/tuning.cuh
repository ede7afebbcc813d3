// The shapes and capacities of the selection kernels. The host reads these constants too.
#pragma once

namespace cuda_replay {

constexpr unsigned LANES = 32;
constexpr unsigned WARPS = 16;
constexpr unsigned THREADS = WARPS * LANES;

// A thread reads a pack and a warp a tile. A row is cut into stripes of whole tiles, and each block
// of a cluster takes an equal number of stripes. None of the three depends on the launch or on the
// row's address, so neither does any floating-point sum over them.
constexpr unsigned PACK = 8;
constexpr unsigned TILE = LANES * PACK;
constexpr unsigned STRIPES = 16;
constexpr unsigned MAX_CLUSTER = STRIPES;
constexpr unsigned MAX_WIDTH = 1 << 20;

// The packs that a thread has in flight: in a plain sweep, in a top-k's survey, and in a second
// read.
constexpr unsigned DEPTH = 4;
constexpr unsigned SURVEY_DEPTH = 3;
constexpr unsigned OPEN_DEPTH = 2;

// How much of the next wave's row a block fetches into L2 while it finishes its own.
constexpr unsigned PREFETCH_BYTES = 64 << 10;

// In a slice of up to this many packs, sharing uneven work out costs more than it saves.
constexpr unsigned SHORT_SLICE = 4 * THREADS;

// What a block holds at once: maxima of spans, marks of packs, items of work, and finalists.
constexpr unsigned MAX_SPANS = 8192;
constexpr unsigned MAX_MARKED_PACKS = 32768;
constexpr unsigned MAX_LISTED = 4096;
constexpr unsigned MAX_FINALISTS = 256;

// The bins of one histogram: four to a lane.
constexpr unsigned BINS = 4 * LANES;

// What one exchange can deliver to a block: every block's histogram.
constexpr unsigned INBOX_BYTES = MAX_CLUSTER * BINS * 4;

// Dynamic shared memory, for kernels that only reduce and for those that select. The latter also
// need TILE_SHARED_BYTES for each tile of a slice, from SHORT_SLICE up to MAX_SPANS packs.
constexpr unsigned REDUCE_SHARED_BYTES = 2 * INBOX_BYTES + 640;
constexpr unsigned SELECT_SHARED_BYTES =
    REDUCE_SHARED_BYTES + MAX_MARKED_PACKS + 2 * MAX_LISTED + 20 * BINS + 8 * MAX_FINALISTS + 256;
constexpr unsigned TILE_SHARED_BYTES = 4 * (LANES + 4);

}  // namespace cuda_replay
