// Rotary positions: in a head of size d, columns c and c + d / 2 turn by position * frequencies[c].
#pragma once
#include "common/fragment.cuh"

struct Rotary {
    const int* positions;      // [token]
    const float* frequencies;  // [d / 2]
};

// A negative position turns back.
struct Turn {
    float cos, sin;

    // The hardware's sine is good to 2^-21 only near zero, so whole turns go first. Their length comes in
    // two parts, which keeps that accuracy for angles up to 2^21.
    DEVICE Turn(float position, float frequency) {
        constexpr float ROUNDER = 0x1.8p23f, TURN_HIGH = 6.2831854820251465f, TURN_LOW = -1.7484556e-7f;
        float angle = __fmul_rn(position, frequency);
        float turns = fmaf(angle, 1 / TURN_HIGH, ROUNDER) - ROUNDER;
        float rest = fmaf(turns, -TURN_LOW, fmaf(turns, -TURN_HIGH, angle));
        cos = __cosf(rest);
        sin = __sinf(rest);
    }

    DEVICE void apply(float& u, float& w) const {
        float turned = u * cos - w * sin;
        w = w * cos + u * sin;
        u = turned;
    }
};

// Turns the first `heads` of the heads that lie side by side in a fragment, whose two rows have these
// positions. A thread holds both columns of each pair, and one `Turn` serves all heads.
template <int SIZE, int N>
DEVICE void turn_fragment(float (&x)[N], const float (&positions)[2], const float* frequencies, int heads) {
    static_assert(SIZE % 16 == 0 && SIZE <= 2 * N);
    UNROLL
    for (int n = 0; n < SIZE / 16; n++) {
        auto pair = load<2>(frequencies + 8 * n + fragment_column());
        UNROLL
        for (int i = 4 * n; i < 4 * n + 4; i++) {
            Turn turn(positions[row_half(i)], pair[i % 2]);
            UNROLL
            for (int head = 0; head < 2 * N / SIZE; head++)
                if (head < heads) turn.apply(x[head * SIZE / 2 + i], x[head * SIZE / 2 + SIZE / 4 + i]);
        }
    }
}
