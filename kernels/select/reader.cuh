// Ways to read a row's packs. `fetch` only starts the loads, so that several can be in flight, and
// `decode` gives the floats. Whatever lies past the row's length is fetched from within it.
#pragma once

#include "pack.cuh"

namespace cuda_replay {

// Reads a row that is aligned, is whole packs wide, and needs no adjustment.
template <typename Stored>
struct PlainReader {
    using Fetched = Stored;
    static constexpr bool IS_PLAIN = true;

    const uint8_t* data;
    unsigned format;

    __device__ bool keeps_low_bits_zero() const { return sizeof(Stored) == sizeof(Halves); }

    __device__ __forceinline__ Fetched fetch(unsigned pack, unsigned) const {
        return reinterpret_cast<const Stored*>(data)[pack];
    }

    __device__ __forceinline__ Pack decode(unsigned, const Fetched& fetched) const {
        return fetched.unpack(format);
    }
};

// The adjustment that changes nothing. The sampler's applies masks and penalties.
struct Unadjusted {
    struct Notes {};
    __device__ bool is_active() const { return false; }
    __device__ bool changes_values() const { return false; }
    __device__ Notes fetch(unsigned) const { return {}; }
    __device__ void apply(unsigned, Notes, Pack&) const {}
};

// Reads any row.
template <typename Adjustment>
struct GeneralReader {
    struct Fetched {
        Floats words;  // an element each, except for a whole, aligned pack of halves
        typename Adjustment::Notes notes;
    };
    static constexpr bool IS_PLAIN = false;

    const uint8_t* data;
    unsigned format;
    unsigned aligned_packs;  // those that vector loads can read
    Adjustment adjustment;

    __device__ bool keeps_low_bits_zero() const {
        return format != FORMAT_F32 && !adjustment.changes_values();
    }

    __device__ __forceinline__ Fetched fetch(unsigned pack, unsigned length) const {
        Fetched fetched{{}, adjustment.fetch(pack)};
        if (pack >= aligned_packs) {
            const unsigned count = length - pack * PACK;
            fetched.words = format == FORMAT_F32 ? one_by_one<uint32_t>(pack, count)
                                                 : one_by_one<uint16_t>(pack, count);
        } else if (format == FORMAT_F32) {
            fetched.words = reinterpret_cast<const Floats*>(data)[pack];
        } else {
            fetched.words.low = reinterpret_cast<const uint4*>(data)[pack];
        }
        return fetched;
    }

    __device__ __forceinline__ Pack decode(unsigned index, const Fetched& fetched) const {
        const auto [a, b] = fetched.words;
        Pack pack = fetched.words.unpack(format);
        if (format != FORMAT_F32) {
            const uint4 pairs{a.x | a.y << 16, a.z | a.w << 16, b.x | b.y << 16, b.z | b.w << 16};
            pack = Halves{index < aligned_packs ? a : pairs}.unpack(format);
        }
        adjustment.apply(index, fetched.notes, pack);
        return pack;
    }

    template <typename Element>
    __device__ __forceinline__ Floats one_by_one(unsigned pack, unsigned count) const {
        const Element* first = reinterpret_cast<const Element*>(data) + pack * PACK;
        const auto at = [&](unsigned i) -> uint32_t { return i < count ? first[i] : 0; };
        return {{at(0), at(1), at(2), at(3)}, {at(4), at(5), at(6), at(7)}};
    }
};

}  // namespace cuda_replay
