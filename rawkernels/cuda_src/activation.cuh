// The ACTIVATION and its slope. Both GELUs cost one exponential and one reciprocal, to within 3e-7.
#pragma once
#include "common.cuh"

enum { identity, gelu_tanh, gelu_erf, plain_tanh };

struct Activated {
    float value, slope;
};

DEVICE Activated activate(float x) {
    if (ACTIVATION == gelu_tanh) {
        // (1 + tanh u) / 2 is the logistic function of 2u, which keeps its precision in the left tail.
        constexpr float A = 2 * 0.7978845608028654f, B = A * 0.044715f;
        float square = x * x;
        float gate = fast_reciprocal(1 + fast_exp2(x * fmaf(square, -B * LOG2_E, -A * LOG2_E)));
        float value = x * gate;
        return {value, fmaf(fmaf(-value, gate, value), fmaf(square, 3 * B, A), gate)};
    }
    if (ACTIVATION == gelu_erf) {
        // The normal tail by Abramowitz and Stegun's 26.2.17. It shares the density with the slope.
        float density = fast_exp2(fmaf(x * x, -0.5f * LOG2_E, -1.3257480647361592f));
        float t = fast_reciprocal(fmaf(fabsf(x), 0.2316419f, 1));
        float series = fmaf(fmaf(fmaf(fmaf(1.330274429f, t, -1.821255978f), t, 1.781477937f), t, -0.356563782f), t, 0.319381530f);
        float tail = series * t * density;
        float gate = x < 0 ? tail : 1 - tail;
        return {x * gate, fmaf(x, density, gate)};
    }
    if (ACTIVATION == plain_tanh) {
        float value = tanhf(x);
        return {value, 1 - value * value};
    }
    return {x, 1};
}
