// The dropout bits that rawkernels/numpy/dropout.py defines: 32 decisions from nine rounds of Philox.
#pragma once

#include "tensor.hpp"

using Word = std::uint32_t;

INLINE Word high_product(Word a, Word b) { return std::uint64_t(a) * b >> 32; }
INLINE Words high_product(Words a, Word b) {
    return convert<Words>(convert<Vector<std::uint64_t>>(a) * std::uint64_t(b) >> 32);
}

INLINE Word all_if_below(Word a, Word b) { return a < b ? ~0u : 0u; }
INLINE Words all_if_below(Words a, Word b) { return same_bits<Words>(a < b); }

template <class W> struct Philox {
    static constexpr Word MULTIPLIER0 = 0xD2511F53, MULTIPLIER1 = 0xCD9E8D57;
    static constexpr Word KEY_STEP0 = 0x9E3779B9, KEY_STEP1 = 0xBB67AE85;
    W state[4];

    INLINE Philox after(Word first_round, Word last_round) const {
        Philox x = *this;
#pragma unroll
        for (Word i = first_round; i < last_round; ++i) {
            auto& s = x.state;
            x = {{high_product(s[2], MULTIPLIER1) ^ s[1] ^ i * KEY_STEP0, s[2] * MULTIPLIER1,
                  high_product(s[0], MULTIPLIER0) ^ s[3] ^ i * KEY_STEP1, s[0] * MULTIPLIER0}};
        }
        return x;
    }
};

struct Dropout {
    std::uint64_t key;  // address of two words; 0 for no dropout
    Word site, threshold;
    float scale;

    INLINE explicit operator bool() const { return key != 0; }

    // A set bit keeps its value. `row` is one row or a vector of them.
    template <class W> INLINE W keep_words(W row, Word word) const {
        const Word* seed = pointer_to<Word>(key);
        Philox<W> high = Philox<W>{{W(word), row, W(seed[0] + site), W(seed[1])}}.after(0, 7);
        Philox<W> low = high.after(7, 9);
        W drop = all_if_below((high.state[0] ^ low.state[3]) * Philox<W>::KEY_STEP0, threshold << 8);
#pragma unroll
        for (int level = 0; level < 8; ++level) {
            W bits = level < 4 ? low.state[level] : high.state[level - 4];
            Word set = -(threshold >> (24 + level) & 1);
            drop = (drop & bits) | ((drop | bits) & set);
        }
        return ~drop;
    }
};

// Dropout along one row of activations. A word is drawn once for all its vectors that come in turn.
struct RowDropout {
    Dropout dropout;
    Index row, word = -1;
    Word bits = 0;

    INLINE Floats operator()(Floats x, Index column) {
        if (!dropout) return x;
        if (column / 32 != word) {
            word = column / 32;
            bits = dropout.keep_words(Word(row), Word(word));
        }
        Ints keep = (int(bits >> (column & 31)) & (Ints(1) << lane_numbers())) != 0;
        return where(keep, x * dropout.scale);
    }
};
