// The allowed-token mask, logit bias and penalties, applied to logits as they are read.
#pragma once

#include "../select/row.cuh"

namespace cuda_replay {

// A slot's history is a mark of four bits a token, so a pack's marks are one word. A mark is
// 0, MARK_PROMPT, MARK_PROMPT plus the count in the output, or MARK_DETAILED.
constexpr unsigned MARK_BITS = 4;
constexpr unsigned MARK_PROMPT = 1;
constexpr unsigned MARK_DETAILED = 15;

// Only a token with that last mark has a detail word: from the low end, its count, which
// saturates; a bit for the prompt; and 0, or 1 plus its place among the slot's biases.
constexpr unsigned DETAIL_MAX_COUNT = (1 << 20) - 1;
constexpr unsigned DETAIL_PROMPT = 1 << 20;
constexpr unsigned DETAIL_BIAS_SHIFT = 21;
constexpr unsigned MAX_BIASES = 1024;

// One slot's settings, as the host has checked and prepared them.
struct SlotSettings {
    uint64_t seed;
    float scale;     // log2(e) / temperature
    uint32_t top_k;  // 1 is greedy, and 0 is off
    float top_p;
    float min_p_gap;  // temperature * ln(min_p)
    float repetition_penalty;
    float frequency_penalty;
    float presence_penalty;
    uint32_t has_history;
};

// A slot's history is its biases, then its marks, then its detail words.
class Adjustment {
  public:
    struct Notes {
        uint32_t marks;
        uint32_t banned;
    };

    // Either pointer may be null.
    __device__ Adjustment(const SlotSettings* settings, const uint32_t* allowed, uint32_t* history,
                          unsigned vocabulary)
        : settings_(settings),
          allowed_(reinterpret_cast<const uint8_t*>(allowed)),
          history_(history),
          vocabulary_(vocabulary) {}

    __device__ static size_t history_words(unsigned vocabulary) {
        return MAX_BIASES + divide_up(vocabulary, PACK) + vocabulary;
    }

    __device__ bool is_active() const { return allowed_ || history_; }
    __device__ bool changes_values() const { return history_; }

    __device__ __forceinline__ Notes fetch(unsigned pack) const {
        return {history_ ? marks(pack) : 0, allowed_ ? ~uint32_t(allowed_[pack]) : 0};
    }

    __device__ __forceinline__ void apply(unsigned index, Notes notes, Pack& pack) const {
        while (notes.marks) {
            const unsigned i = (__ffs(notes.marks) - 1) / MARK_BITS;
            const unsigned mark = notes.marks >> i * MARK_BITS & MARK_DETAILED;
            notes.marks ^= mark << i * MARK_BITS;
            pack.set(i, adjusted(pack.get(i), index * PACK + i, mark));
        }
        if (!allowed_) return;
#pragma unroll
        for (unsigned i = 0; i < PACK; ++i) {
            if (notes.banned >> i & 1) pack.values[i] = -INFINITY;
        }
    }

    // Counts a token of the output. One thread calls it, once no other reads the history.
    __device__ void record(unsigned token) const {
        if (!history_) return;
        const unsigned shift = token % PACK * MARK_BITS;
        const uint32_t word = marks(token / PACK);
        const unsigned mark = word >> shift & MARK_DETAILED;
        if (mark == MARK_DETAILED) {
            if ((detail(token) & DETAIL_MAX_COUNT) < DETAIL_MAX_COUNT) ++detail(token);
            return;
        }
        const unsigned next = max(mark, MARK_PROMPT) + 1;
        marks(token / PACK) = word + ((next - mark) << shift);
        if (next == MARK_DETAILED) detail(token) = next - MARK_PROMPT;
    }

    __device__ uint32_t& detail(unsigned token) const {
        return history_[MAX_BIASES + divide_up(vocabulary_, PACK) + token];
    }

  private:
    __device__ uint32_t& marks(unsigned pack) const { return history_[MAX_BIASES + pack]; }

    // Each operation rounds once, as it does in a framework's float32 tensors.
    __device__ __forceinline__ float adjusted(float logit, unsigned token, unsigned mark) const {
        unsigned count = mark - MARK_PROMPT;
        if (mark == MARK_DETAILED) {
            const uint32_t word = detail(token);
            if (const unsigned bias = word >> DETAIL_BIAS_SHIFT) {
                logit += __uint_as_float(history_[bias - 1]);
            }
            if (!(word & (DETAIL_PROMPT | DETAIL_MAX_COUNT))) return logit;
            count = word & DETAIL_MAX_COUNT;
        }
        const float penalty = settings_->repetition_penalty;
        logit = logit < 0 ? __fmul_rn(logit, penalty) : __fdiv_rn(logit, penalty);
        if (count == 0) return logit;
        return logit - __fmul_rn(settings_->frequency_penalty, float(count)) -
               settings_->presence_penalty;
    }

    const SlotSettings* settings_;
    const uint8_t* allowed_;
    uint32_t* history_;
    unsigned vocabulary_;
};

}  // namespace cuda_replay
