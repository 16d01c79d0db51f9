// The dropout bits, 32 decisions to a word. rawkernels/numpy/dropout.py defines and explains them.
#pragma once
#include "common/common.cuh"

struct Dropout {
    const u32* key;
    u32 site;
    float scale;    // 1 / (1 - p)
    u32 tie;        // the probability's bits below its top eight
    u32 levels[8];  // those eight, lowest first, each spread over a word
};

struct DropoutBits {
    const Dropout& dropout;
    u32 key[2];

    DEVICE DropoutBits(const Dropout& d) : dropout(d) {
        if (d.key) {
            key[0] = d.key[0] + d.site;
            key[1] = d.key[1];
        }
    }

    DEVICE u32 keep_word(u32 row, u32 word) const {
        u32 high[4] = {word, row, key[0], key[1]};
        UNROLL
        for (int i = 0; i < 7; i++) philox_round(high, i);
        u32 low[4] = {high[0], high[1], high[2], high[3]};
        UNROLL
        for (int i = 7; i < 9; i++) philox_round(low, i);

        u32 drop = (high[0] ^ low[3]) * 0x9E3779B9u < dropout.tie ? ~0u : 0u;
        UNROLL
        for (int i = 0; i < 8; i++) drop = majority(drop, i < 4 ? low[i] : high[i - 4], dropout.levels[i]);
        return ~drop;
    }

    // The decisions for an activation's columns from `column` on, the first in bit 0.
    DEVICE u32 keep_columns(u32 row, u32 column) const { return keep_word(row, column / 32) >> column % 32; }

    DEVICE float apply(float x, u32 keep, int bit) const { return keep >> bit & 1 ? x * dropout.scale : 0.f; }

private:
    static DEVICE void philox_round(u32 (&c)[4], u32 round) {
        u32 high[2], low[2];
        multiply_wide(c[0], 0xD2511F53u, high[0], low[0]);
        multiply_wide(c[2], 0xCD9E8D57u, high[1], low[1]);
        c[0] = high[1] ^ c[1] ^ round * 0x9E3779B9u;
        c[2] = high[0] ^ c[3] ^ round * 0xBB67AE85u;
        c[1] = low[1];
        c[3] = low[0];
    }

    static DEVICE void multiply_wide(u32 a, u32 b, u32& high, u32& low) {
        asm("{.reg .b64 p; mul.wide.u32 p, %2, %3; mov.b64 {%0, %1}, p;}"
            : "=r"(low), "=r"(high)
            : "r"(a), "r"(b));
    }

    static DEVICE u32 majority(u32 a, u32 b, u32 c) {
        asm("lop3.b32 %0, %0, %1, %2, 0xe8;" : "+r"(a) : "r"(b), "r"(c));
        return a;
    }
};
