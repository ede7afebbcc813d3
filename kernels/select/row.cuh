// A row of any format and alignment as packs of floats, shared out among a cluster.
#pragma once

#include "cluster.cuh"
#include "reader.cuh"

namespace cuda_replay {

// How rows lie in a view of bytes.
struct Layout {
    uint64_t stride_bytes;
    uint32_t width;
    uint32_t format;
};

// A block's part of a row, in whole stripes. A kernel that knows the length before it waits
// makes this then.
struct Slice {
    unsigned length;  // of the row
    unsigned tiles_per_stripe;
    unsigned tiles, whole_tiles;
    unsigned first_pack;
    unsigned own_tile;  // the warp's number, as a value that the compiler knows to be uniform
    unsigned own_pack;  // this lane's, in tile 0

    __device__ __forceinline__ explicit Slice(unsigned row_length)
        : length(row_length), tiles_per_stripe(divide_up(row_length, TILE * STRIPES)) {
        tiles = share_of(divide_up(length, TILE));
        whole_tiles = share_of(length / TILE);
        first_pack = Cluster::block() * tiles_per_block() * LANES;
        own_pack = first_pack + warp::lane();
        ptx::settle(tiles), ptx::settle(whole_tiles), ptx::settle(own_pack);
        own_tile = warp::from_lane(0, warp::index());
    }

    __device__ static unsigned stripes() { return STRIPES >> Cluster::size_bits(); }
    __device__ unsigned tiles_per_block() const { return tiles_per_stripe * stripes(); }
    __device__ unsigned packs() const { return tiles * LANES; }

    // This lane's pack in a tile. Tiles count from the slice's start, and packs from the row's.
    __device__ unsigned pack_in(unsigned tile) const { return own_pack + tile * LANES; }

  private:
    __device__ unsigned share_of(unsigned row_tiles) const {
        const unsigned before = Cluster::block() * tiles_per_block();
        return min(tiles_per_block(), row_tiles - min(before, row_tiles));
    }
};

template <typename Reader>
class Row {
  public:
    using Fetched = typename Reader::Fetched;

    // The row is not empty.
    __device__ Row(Reader reader, Layout layout, Slice slice)
        : reader_(reader), layout_(layout), slice_(slice) {}

    __device__ const Slice& slice() const { return slice_; }
    __device__ unsigned length() const { return slice_.length; }

    // How many low bits are zero in every key.
    __device__ unsigned idle_key_bits() const {
        if (!reader_.keeps_low_bits_zero()) return 0;
        return reader_.format == FORMAT_BF16 ? 16 : 13;
    }

    __device__ __forceinline__ Fetched fetch(unsigned index) const {
        return reader_.fetch(within(index), length());
    }

    // The pack may hold NaN, and anything past the row's end.
    __device__ __forceinline__ Pack decode_unchecked(unsigned index, const Fetched& fetched) const {
        return reader_.decode(within(index), fetched);
    }

    // What lies past the row's end reads as -inf.
    __device__ __forceinline__ Pack decode(unsigned index, const Fetched& fetched) const {
        Pack pack = decode_unchecked(index, fetched);
        if (__builtin_expect(index >= length() / PACK, false)) {
#pragma unroll
            for (unsigned i = 0; i < PACK; ++i) {
                if (index * PACK + i >= length()) pack.values[i] = -INFINITY;
            }
        }
        return pack;
    }

    __device__ __forceinline__ Pack load(unsigned index) const {
        return decode(index, fetch(index));
    }

    // Never NaN.
    __device__ __forceinline__ float element(unsigned index) const {
        if constexpr (Reader::IS_PLAIN) {
            return nan_as_lowest(Fetched::element(reader_.data, index, reader_.format));
        }
        return nan_as_lowest(load(index / PACK).get(index % PACK));
    }

    __device__ __forceinline__ Rank rank_at(unsigned index) const {
        return rank_of(key_of(element(index)), index);
    }

    // Calls `visit(tile, pack)` on whole warps, for each tile of the slice. Warps take them in
    // turn.
    template <typename Visit>
    __device__ __forceinline__ void sweep(Visit visit) const {
        const auto all = [](unsigned) { return true; };
        unsigned tile = slice_.own_tile;
        if constexpr (Reader::IS_PLAIN) {
#pragma unroll 1
            for (; tile + (DEPTH - 1) * WARPS < slice_.whole_tiles; tile += DEPTH * WARPS) {
                stream<DEPTH>(tile, visit);
            }
            static_assert(DEPTH == 4);
            if (tile + 2 * WARPS < slice_.whole_tiles) {
                stream<3>(tile, visit), tile += 3 * WARPS;
            } else if (tile + WARPS < slice_.whole_tiles) {
                stream<2>(tile, visit), tile += 2 * WARPS;
            }
        }
        sweep_from<Reader::IS_PLAIN ? 1 : DEPTH>(tile, all, visit);
    }

    // The same, once the whole block has called `prepare` with the first loads in flight. Each load
    // starts as the one `N` before it is used, so that little is left to do when the last arrives.
    template <unsigned N, typename Prepare, typename Visit>
    __device__ __forceinline__ void sweep_after(Prepare prepare, Visit visit) const {
        Fetched fetched[N] = {};
        const auto start = [&](unsigned j, unsigned tile) {
            if (tile < slice_.tiles) fetched[j] = fetch(slice_.pack_in(tile));
        };
        unsigned tile = slice_.own_tile;
#pragma unroll
        for (unsigned j = 0; j < N; ++j) start(j, tile + j * WARPS);
        prepare();
        if constexpr (Reader::IS_PLAIN) {
            const Fetched* next =
                reinterpret_cast<const Fetched*>(reader_.data) + slice_.pack_in(tile);
#pragma unroll 1
            while (tile + (2 * N - 1) * WARPS < slice_.whole_tiles) {
                next += N * THREADS;
#pragma unroll
                for (unsigned j = 0; j < N; ++j, tile += WARPS) {
                    visit(tile, fetched[j].unpack(reader_.format));
                    fetched[j] = next[j * THREADS];
                }
            }
        }
#pragma unroll 1
        while (true) {
#pragma unroll
            for (unsigned j = 0; j < N; ++j, tile += WARPS) {
                if (tile >= slice_.tiles) return;
                visit(tile, decode(slice_.pack_in(tile), fetched[j]));
                start(j, tile + N * WARPS);
            }
        }
    }

    // The same for the tiles that `wanted(tile)` accepts.
    template <typename Wanted, typename Visit>
    __device__ __forceinline__ void sweep_some(Wanted wanted, Visit visit) const {
        sweep_from<DEPTH>(slice_.own_tile, wanted, visit);
    }

    // Where rows outnumber the multiprocessors, every block ends its sweep at about the same time,
    // and memory would then sit idle. This starts on the row that comes next in this one's place.
    __device__ __forceinline__ void prefetch_next_wave() const {
        const unsigned wave = ptx::multiprocessors();
        if (threadIdx.x != THREADS - 1 || blockIdx.y + wave >= gridDim.y || Cluster::size() > 1)
            return;
        const uint8_t* next = reader_.data + wave * layout_.stride_bytes;
        const unsigned skipped = -reinterpret_cast<uintptr_t>(next) % 16;
        const unsigned bytes =
            min(length() * (layout_.format == FORMAT_F32 ? 4 : 2), PREFETCH_BYTES);
        if (bytes >= 32) ptx::prefetch_into_l2(next + skipped, (bytes - skipped) / 16 * 16);
    }

  private:
    __device__ unsigned within(unsigned index) const { return min(index, (length() - 1) / PACK); }

    // Whole tiles of a plain row, with no checks or branches. Nearly all the time goes here.
    template <unsigned N, typename Visit>
    __device__ __forceinline__ void stream(unsigned first, Visit visit) const {
        const Fetched* own = reinterpret_cast<const Fetched*>(reader_.data) + slice_.pack_in(first);
        Fetched fetched[N];
#pragma unroll
        for (unsigned j = 0; j < N; ++j) fetched[j] = own[j * WARPS * LANES];
#pragma unroll
        for (unsigned j = 0; j < N; ++j) {
            visit(first + j * WARPS, fetched[j].unpack(reader_.format));
        }
    }

    template <unsigned N, typename Wanted, typename Visit>
    __device__ __forceinline__ void sweep_from(unsigned first, Wanted wanted, Visit visit) const {
#pragma unroll 1
        for (; first < slice_.tiles; first += N * WARPS) {
            Fetched fetched[N] = {};
            bool is_fetched[N];
#pragma unroll
            for (unsigned j = 0; j < N; ++j) {
                const unsigned tile = first + j * WARPS;
                is_fetched[j] = tile < slice_.tiles && wanted(tile);
                if (is_fetched[j]) fetched[j] = fetch(slice_.pack_in(tile));
            }
#pragma unroll
            for (unsigned j = 0; j < N; ++j) {
                const unsigned tile = first + j * WARPS;
                if (is_fetched[j]) visit(tile, decode(slice_.pack_in(tile), fetched[j]));
            }
        }
    }

    Reader reader_;
    Layout layout_;
    Slice slice_;
};

__device__ __forceinline__ const uint8_t* own_row(const uint8_t* rows, Layout layout) {
    return rows + blockIdx.y * layout.stride_bytes;
}

__device__ __forceinline__ bool is_aligned(const uint8_t* data) {
    return reinterpret_cast<uintptr_t>(data) % sizeof(uint4) == 0;
}

// This block's row, whatever its kind.
template <typename Adjustment = Unadjusted>
__device__ __forceinline__ auto general_row(const uint8_t* rows, Layout layout, Slice slice,
                                            Adjustment adjustment = {}) {
    const uint8_t* data = own_row(rows, layout);
    const unsigned aligned_packs = is_aligned(data) ? slice.length / PACK : 0;
    return Row(GeneralReader<Adjustment>{data, layout.format, aligned_packs, adjustment}, layout,
               slice);
}

// Returns `use(row)`, with the fastest kind of Row that can read this block's.
template <typename Use, typename Adjustment = Unadjusted>
__device__ __forceinline__ auto with_row(const uint8_t* rows, Layout layout, Slice slice, Use use,
                                         Adjustment adjustment = {}) {
    const uint8_t* data = own_row(rows, layout);
    if (!is_aligned(data) || layout.width % PACK != 0 || adjustment.is_active()) {
        return use(general_row(rows, layout, slice, adjustment));
    }
    if (layout.format != FORMAT_F32) {
        return use(Row(PlainReader<Halves>{data, layout.format}, layout, slice));
    }
    return use(Row(PlainReader<Floats>{data, layout.format}, layout, slice));
}

// The rank of the row's first element in order, for every thread.
template <typename Row>
__device__ __forceinline__ Rank best_of(const Row& row, Cluster& cluster) {
    float best = -INFINITY;
    unsigned best_tile = row.slice().own_tile;
    Pack best_pack{};
    row.sweep([&](unsigned tile, const Pack& pack) {
        const float top = pack.max();
        if (top > best) best = top, best_tile = tile, best_pack = pack;
    });
    unsigned first = PACK - 1;
#pragma unroll
    for (int i = PACK - 2; i >= 0; --i) first = best_pack.values[i] == best ? i : first;
    return cluster.max(rank_of(
        key_of(best), best == -INFINITY ? 0 : row.slice().pack_in(best_tile) * PACK + first));
}

}  // namespace cuda_replay
