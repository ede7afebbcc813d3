// Reads a row of any format and alignment as packs of floats, and shares it out among a cluster.
#pragma once

#include "cluster.cuh"
#include "pack.cuh"

namespace cuda_replay {

// How rows lie in a view of bytes.
struct Layout {
    uint64_t stride_bytes;
    uint32_t width;
    uint32_t format;
};

// An index past every row's packs.
constexpr unsigned NO_PACK = MAX_WIDTH;

// The adjustment that changes nothing. The sampler's applies masks and penalties.
struct Unadjusted {
    struct Notes {};
    __device__ bool is_active() const { return false; }
    __device__ bool changes_values() const { return false; }
    __device__ Notes fetch(unsigned) const { return {}; }
    __device__ void apply(unsigned, Notes, Pack&) const {}
};

// A run of tiles.
struct Slice {
    unsigned first, count;
};

template <typename Adjustment = Unadjusted>
class Row {
  public:
    __device__ Row(const uint8_t* rows, Layout layout, unsigned length, Adjustment adjustment = {})
        : data_(rows + blockIdx.y * layout.stride_bytes),
          length_(length),
          format_(layout.format),
          adjustment_(adjustment) {}

    __device__ unsigned length() const { return length_; }
    __device__ unsigned tiles_per_stripe() const { return divide_up(length_, TILE * STRIPES); }
    __device__ unsigned tiles_per_block() const { return tiles_per_stripe() * stripes_per_block(); }
    __device__ static unsigned stripes_per_block() { return STRIPES >> __popc(Cluster::size() - 1); }

    // This block's tiles.
    __device__ Slice slice() const { return own_part_of(divide_up(length_, TILE)); }

    // The same, without a last tile that the row does not fill.
    __device__ Slice whole_tiles() const { return own_part_of(length_ / TILE); }

    // The index of the first element of this lane's pack in a tile of the slice.
    __device__ unsigned first_index(unsigned tile) const {
        return (slice().first + tile) * TILE + warp::lane() * PACK;
    }

    // How many low bits are zero in every key.
    __device__ unsigned idle_key_bits() const {
        if (format_ == FORMAT_F32 || adjustment_.changes_values()) return 0;
        return format_ == FORMAT_BF16 ? 16 : 13;
    }

    // Reads any packs, with all the loads in flight at once. NaN reads as -inf.
    template <unsigned N>
    __device__ __forceinline__ void load(const unsigned (&indices)[N], Pack (&packs)[N]) const {
        typename Adjustment::Notes notes[N] = {};
        bool as_vectors = is_aligned();
#pragma unroll
        for (unsigned j = 0; j < N; ++j) {
            if (adjustment_.is_active() && has(indices[j])) notes[j] = adjustment_.fetch(indices[j]);
            as_vectors &= length_ % PACK == 0 || indices[j] != length_ / PACK;
        }
        if (format_ == FORMAT_F32) {
            load_as<Floats>(as_vectors, indices, packs);
        } else {
            load_as<Halves>(as_vectors, indices, packs);
        }
#pragma unroll
        for (unsigned j = 0; j < N; ++j) {
            if (adjustment_.is_active()) adjustment_.apply(indices[j], notes[j], packs[j]);
#pragma unroll
            for (float& value : packs[j].values) value = nan_as_lowest(value);
        }
    }

    // Calls `visit(tile, pack)` on whole warps, for each tile of this block's slice that
    // `wanted(tile)` accepts. Tiles count from the slice's start, and warps take them in turn.
    // These packs may hold NaN.
    template <typename Wanted, typename Visit>
    __device__ __forceinline__ void sweep(Wanted wanted, Visit visit) const {
        unsigned streamed = 0;
        if (is_aligned() && !adjustment_.is_active()) {
            streamed = whole_tiles().count;
            if (format_ == FORMAT_F32) {
                stream<Floats>(streamed, wanted, visit);
            } else {
                stream<Halves>(streamed, wanted, visit);
            }
        }
        sweep_from(streamed, wanted, visit);
    }

    template <typename Visit>
    __device__ __forceinline__ void sweep(Visit visit) const {
        sweep([](unsigned) { return true; }, visit);
    }

    // A sweep of the tiles from `start` on, that suits every row and compiles to less code.
    template <typename Wanted, typename Visit>
    __device__ __forceinline__ void sweep_from(unsigned start, Wanted wanted, Visit visit) const {
        const unsigned end = slice().count;
        for (unsigned first = start + (warp::index() - start) % WARPS; first < end; first += GATHER * WARPS) {
            unsigned indices[GATHER];
            Pack packs[GATHER];
#pragma unroll
            for (unsigned j = 0; j < GATHER; ++j) {
                const unsigned tile = first + j * WARPS;
                indices[j] = tile < end && wanted(tile) ? first_index(tile) / PACK : NO_PACK;
            }
            load(indices, packs);
#pragma unroll
            for (unsigned j = 0; j < GATHER; ++j) {
                if (indices[j] != NO_PACK) visit(first + j * WARPS, packs[j]);
            }
        }
    }

  private:
    __device__ bool is_aligned() const { return reinterpret_cast<uintptr_t>(data_) % sizeof(uint4) == 0; }
    __device__ bool has(unsigned pack) const { return pack * PACK < length_; }

    __device__ Slice own_part_of(unsigned tiles) const {
        const unsigned first = Cluster::block() * tiles_per_block();
        return {first, min(tiles_per_block(), tiles - min(first, tiles))};
    }

    // The sweep of whole, aligned tiles, where nearly all the time goes.
    template <typename Stored, typename Wanted, typename Visit>
    __device__ __forceinline__ void stream(unsigned end, Wanted wanted, Visit visit) const {
        const Stored* own = reinterpret_cast<const Stored*>(data_) + first_index(0) / PACK;
#pragma unroll 1
        for (unsigned first = warp::index(); first < end; first += BATCH * WARPS) {
            Stored stored[BATCH];
            bool is_wanted[BATCH];
#pragma unroll
            for (unsigned j = 0; j < BATCH; ++j) {
                is_wanted[j] = first + j * WARPS < end && wanted(first + j * WARPS);
                stored[j] = is_wanted[j] ? (own + first * LANES)[j * WARPS * LANES] : Stored{};
            }
#pragma unroll
            for (unsigned j = 0; j < BATCH; ++j) {
                if (is_wanted[j]) visit(first + j * WARPS, stored[j].unpack(format_));
            }
        }
    }

    template <typename Stored, unsigned N>
    __device__ __forceinline__ void load_as(bool as_vectors, const unsigned (&indices)[N], Pack (&packs)[N]) const {
        const Stored* all = reinterpret_cast<const Stored*>(data_);
        Stored stored[N];
        if (as_vectors) {
#pragma unroll
            for (unsigned j = 0; j < N; ++j) stored[j] = has(indices[j]) ? all[indices[j]] : Stored::absent();
        } else {
#pragma unroll
            for (unsigned j = 0; j < N; ++j) {
                stored[j] = Stored::gather(data_ + indices[j] * sizeof(Stored), length_ - indices[j] * PACK);
            }
        }
#pragma unroll
        for (unsigned j = 0; j < N; ++j) packs[j] = stored[j].unpack(format_);
    }

    const uint8_t* data_;
    unsigned length_;
    unsigned format_;
    Adjustment adjustment_;
};

// The rank of the row's first element in order, for every thread.
template <typename Row>
__device__ __forceinline__ Rank best_of(const Row& row, Cluster& cluster) {
    float best = -INFINITY;
    unsigned best_index = 0;
    row.sweep([&](unsigned tile, const Pack& pack) {
        const float top = pack.max();
        if (top <= best) return;
        unsigned first = PACK - 1;
#pragma unroll
        for (int i = PACK - 2; i >= 0; --i) first = pack.values[i] == top ? i : first;
        best = top;
        best_index = row.first_index(tile) + first;
    });
    return cluster.max(rank_of(key_of(best), best_index));
}

}  // namespace cuda_replay
