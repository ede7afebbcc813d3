// The shapes and capacities of the selection kernels. The host reads these constants too.
#pragma once

namespace cuda_replay {

constexpr unsigned LANES = 32;
constexpr unsigned WARPS = 16;
constexpr unsigned THREADS = WARPS * LANES;
constexpr unsigned BLOCKS_PER_MULTIPROCESSOR = 2;

// A thread reads a pack and a warp a tile. A row is cut into stripes of whole tiles, and each block
// of a cluster takes an equal number of stripes. None of the three depends on the launch or on the
// row's address, so neither does any floating-point sum over them.
constexpr unsigned PACK = 8;
constexpr unsigned TILE = LANES * PACK;
constexpr unsigned STRIPES = 16;
constexpr unsigned MAX_CLUSTER = STRIPES;
constexpr unsigned MAX_WIDTH = 1 << 20;

// The packs that a thread has in flight: of a plain, aligned row, and in any other read.
constexpr unsigned BATCH = 4;
constexpr unsigned GATHER = 2;

// A block remembers the maxima of this many spans of its slice, and lists this many candidates.
constexpr unsigned MAX_SPANS = 4096;
constexpr unsigned MAX_CANDIDATES = 4096;
// The bins of one histogram: four to a lane.
constexpr unsigned BINS = 4 * LANES;

// What one exchange can deliver to a block: every block's histogram, padded against bank conflicts.
constexpr unsigned INBOX_BYTES = MAX_CLUSTER * (BINS + 4) * 4;

// Dynamic shared memory, for kernels that only reduce and for those that select.
constexpr unsigned REDUCE_SHARED_BYTES = 2 * INBOX_BYTES + 1024;
constexpr unsigned SELECT_SHARED_BYTES =
    REDUCE_SHARED_BYTES + 8 * MAX_CANDIDATES + 6 * MAX_SPANS + MAX_SPANS / 8 + 2048;

}  // namespace cuda_replay
