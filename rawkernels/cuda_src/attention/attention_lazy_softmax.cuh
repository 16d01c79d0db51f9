// `RunningSoftmax` for 16 bits, in two thirds of the instructions. Any score will do for `top` as long as no
// weight overflows, so after the first step it rises only when a query's weights have grown too large.
#pragma once
#include "attention/attention_softmax.cuh"

struct LazySoftmax : RunningSoftmax {
    using Weights = u32[SCORES / 2];
    static constexpr float LIMIT = same<T, f16> ? 0x1p15f : 0x1p32f;  // of a thread's sum over a step

    DEVICE void start(const Scores& s, Weights& p) {
        raise_top(s, {true, true});
        weigh(s, p, sum);
    }

    // `out` has the earlier steps' products.
    DEVICE void step(const Scores& s, Weights& p, Accumulator& out) {
        float added[2];
        weigh(s, p, added);
        auto is_stale = [&](int r) { return !(added[r] < LIMIT) || is_masked(top[r]); };
        if (__builtin_expect(__any_sync(ALL_LANES, is_stale(0) || is_stale(1)), 0)) {
            // Other queries keep their top, so that their bits do not depend on their neighbours.
            raise_top(s, {warp_sum<4>(int(is_stale(0))) > 0, warp_sum<4>(int(is_stale(1))) > 0});
            rescale(out);
            UNROLL
            for (int r = 0; r < 2; r++) sum[r] *= shrink[r];
            weigh(s, p, added);
        }
        UNROLL
        for (int r = 0; r < 2; r++) sum[r] += added[r];
    }

private:
    DEVICE void weigh(const Scores& s, Weights& p, float (&sums)[2]) const {
        UNROLL
        for (int i = 0; i < SCORES; i += 2) {
            float left = weight(s, i), right = weight(s, i + 1);
            p[i / 2] = pack<T>(left, right);
            sums[row_half(i)] = (i < 4 ? left : sums[row_half(i)] + left) + right;
        }
    }
};
