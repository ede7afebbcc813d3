// A bit for each element of a part of a slice. Elements are marked in any order, and come out in
// the row's.
#pragma once

#include "worklist.cuh"

namespace cuda_replay {

struct Marks {
    alignas(16) unsigned words[MAX_MARKED_PACKS / 4];

    // The block synchronises before it marks.
    __device__ __forceinline__ void clear(unsigned packs) {
#pragma unroll
        for (unsigned i = 0; i < MAX_MARKED_PACKS / 16; i += THREADS) {
            if (i + threadIdx.x < packs / 16) reinterpret_cast<uint4*>(words)[i + threadIdx.x] = {};
        }
    }

    __device__ void set_pack(unsigned pack, unsigned mask) {
        reinterpret_cast<uint8_t*>(words)[pack] = mask;
    }

    __device__ void set_element(unsigned index) { atomicOr(&words[index / 32], 1u << index % 32); }

    // Calls `emit(position, index)` for up to `wanted` marks, and returns how many it has met by
    // then. `packs` are whole tiles.
    template <typename Emit>
    __device__ __forceinline__ unsigned read_out(unsigned packs, unsigned wanted, Cluster& cluster,
                                                 Worklist& worklist, Emit emit) const {
        unsigned found = 0, done = 0;
        const auto emit_all = [&](const auto& bits) {
            const unsigned end = min(bits.total(), wanted - found);
            worklist.deal(bits, end, [&](unsigned before, unsigned count) {
#pragma unroll 1
                for (unsigned i = threadIdx.x; i < count; i += THREADS) {
                    emit(found + before + i, done * PACK + worklist.items[i]);
                }
            });
            found += bits.total();
        };
        if (packs <= SHORT_SLICE) {
            const Bits<1> bits({threadIdx.x < packs / 4 ? words[threadIdx.x] : 0}, 32 * threadIdx.x,
                               cluster);
            // Many scattered stores are slower than listing them first.
            if (bits.total() > min(wanted, THREADS)) {
                emit_all(bits);
            } else {
                bits.for_each(emit);
            }
            return bits.total();
        }
#pragma unroll 1
        for (; done < packs && found < wanted; done += 16 * THREADS) {
            const unsigned first = done + 16 * threadIdx.x;
            const uint4 own =
                first < packs ? *reinterpret_cast<const uint4*>(words + first / 4) : uint4{};
            emit_all(Bits<4>({own.x, own.y, own.z, own.w}, 128 * threadIdx.x, cluster));
        }
        return found;
    }
};

}  // namespace cuda_replay
