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

// The packs that a thread has in flight. A top-k's survey has the registers for more.
constexpr unsigned DEPTH = 4;
constexpr unsigned SURVEY_DEPTH = 8;

// How much of the next wave's row a block fetches into L2 while it finishes its own.
constexpr unsigned PREFETCH_BYTES = 128 << 10;

// A block remembers the maxima of this many spans of its slice, and lists this many candidates.
constexpr unsigned MAX_SPANS = 8192;
constexpr unsigned MAX_CANDIDATES = 4096;
// The bins of one histogram: four to a lane.
constexpr unsigned BINS = 4 * LANES;

// What one exchange can deliver to a block: every block's histogram, padded against bank conflicts.
constexpr unsigned COUNTS_STRIDE = BINS + 4;
constexpr unsigned INBOX_BYTES = MAX_CLUSTER * COUNTS_STRIDE * 4;

// Dynamic shared memory, for kernels that only reduce and for those that select. The latter also
// need TILE_SHARED_BYTES for each tile of a slice, up to MAX_SPANS packs.
constexpr unsigned REDUCE_SHARED_BYTES = 2 * INBOX_BYTES + 512;
constexpr unsigned SELECT_SHARED_BYTES = REDUCE_SHARED_BYTES + 10 * MAX_CANDIDATES + 8 * BINS + 128;
constexpr unsigned TILE_SHARED_BYTES = 4 * (LANES + 4);

}  // namespace cuda_replay
