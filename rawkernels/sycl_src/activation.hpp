// The activations and their slopes, from one exponential and one division at most.
#pragma once

#include "vectors.hpp"

// In the order of ACTIVATIONS in sycl/activation_backward.py.
enum Activation : Index { IDENTITY, GELU_TANH, GELU_ERF, TANH, RELU, SILU };

struct Activated {
    Floats value, slope;
};

// x · σ(u), as (1 + tanh(u / 2)) / 2 = σ(u).
INLINE Activated gelu_tanh(Floats x) {
    constexpr float LINEAR = 1.5957691216f, CUBIC = LINEAR * 0.044715f;
    Floats square = x * x;
    Floats e = exponential(-magnitude(x * (CUBIC * square + LINEAR)));
    Floats upper = 1.0f / (1.0f + e), lower = e * upper;  // σ(|u|) and σ(-|u|)
    Floats gate = x < 0.0f ? lower : upper;
    return {x * gate, gate + x * upper * lower * (3 * CUBIC * square + LINEAR)};
}

// x · Φ(x). The normal tail is Abramowitz and Stegun's 26.2.17, within 7.5e-8.
INLINE Activated gelu_erf(Floats x) {
    Floats density = 0.3989422804f * exponential(-0.5f * x * x);
    Floats t = 1.0f / (1.0f + 0.2316419f * magnitude(x));
    Floats series = (((1.330274429f * t - 1.821255978f) * t + 1.781477937f) * t - 0.356563782f) * t;
    Floats tail = density * t * (series + 0.319381530f);
    Floats gate = x < 0.0f ? tail : 1.0f - tail;
    return {x * gate, gate + x * density};
}

INLINE Activated hyperbolic_tangent(Floats x) {
    Floats e = exponential(-2.0f * magnitude(x)), r = 1.0f / (1.0f + e);
    Floats far = (1.0f - e) * r, square = x * x;
    // Near zero 1 - e cancels, and the Taylor series is exact to float32.
    Floats near = x + x * square * ((-17.0f / 315 * square + 2.0f / 15) * square - 1.0f / 3);
    return {square < 0.03f ? near : (x < 0.0f ? -far : far), 4.0f * e * r * r};
}

// x · σ(x)
INLINE Activated silu(Floats x) {
    Floats e = exponential(-magnitude(x)), upper = 1.0f / (1.0f + e), lower = e * upper;
    Floats gate = x < 0.0f ? lower : upper;
    return {x * gate, gate + x * upper * lower};
}

INLINE Activated relu(Floats x) {
    Ints passes = ~(x <= 0.0f);  // NaN stays NaN
    return {where(passes, x), where(passes, 1.0f)};
}

INLINE Activated activate(Activation activation, Floats x) {
    if (activation == GELU_TANH) return gelu_tanh(x);
    if (activation == GELU_ERF) return gelu_erf(x);
    if (activation == TANH) return hyperbolic_tangent(x);
    if (activation == RELU) return relu(x);
    if (activation == SILU) return silu(x);
    return {x, 1.0f};
}
