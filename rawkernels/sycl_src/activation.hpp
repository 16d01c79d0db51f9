// The activations and their slopes. The compiler drops a slope that is not used.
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

// log₂ Φ(-|x|). This minimax fit gives Φ within 2.6e-8, and keeps falling however large x is.
INLINE Floats log2_normal_tail(Floats x) {
    Floats a = magnitude(x);
    Floats series = ((-1.72894215e-6f * a + 2.69051925e-5f) * a - 1.310402e-4f) * a - 2.58837012e-4f;
    series = ((series * a + 0.00720574846f) * a - 0.0525811464f) * a - 0.459185332f;
    return (series * a - 1.15110719f) * a - 1.0f;
}

// x · Φ(x), given Φ(-|x|).
INLINE Activated gelu_erf(Floats x, Floats tail) {
    Floats gate = x < 0.0f ? tail : 1.0f - tail;
    return {x * gate, gate + x * 0.3989422804f * exponential(-0.5f * x * x)};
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
    if (activation == GELU_ERF) return gelu_erf(x, power_of_two(log2_normal_tail(x)));
    if (activation == TANH) return hyperbolic_tangent(x);
    if (activation == RELU) return relu(x);
    if (activation == SILU) return silu(x);
    return {x, 1.0f};
}
