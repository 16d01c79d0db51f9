// The activation and its slope.
//
// Constants
//     ACTIVATION    one of the enumeration below
#pragma once
#include "common/common.cuh"

enum { identity, gelu_tanh, gelu_erf, plain_tanh, relu, silu };

struct Activated {
    float value, slope;
};

// For 16-bit results, the hardware's tanh: its relative error of 2^-11 is that of rounding to float16.
DEVICE float tanh_for_storage(float x) {
    if (sizeof(T) > 2) return tanhf(x);
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

// x (1 + tanh u) / 2, given u and its derivative.
DEVICE Activated gate_by_tanh(float x, float u, float du) {
    float t = tanh_for_storage(u), gate = fmaf(t, 0.5f, 0.5f), value = x * gate;
    return {value, fmaf(fmaf(-t, value, value), du, gate)};
}

// In a product's epilogue, every instruction here takes issue slots from the tensor cores.
DEVICE Activated activate(float x) {
    if (ACTIVATION == gelu_tanh) {
        constexpr float A = 0.7978845608f, B = A * 0.044715f;
        float square = x * x;
        return gate_by_tanh(x, x * fmaf(square, B, A), fmaf(square, 3 * B, A));
    }
    if (ACTIVATION == gelu_erf && sizeof(T) == 2) {
        // A minimax fit of the same form with one more term: within 4e-5 of the value and 1e-4 of the slope.
        constexpr float A = 0.79742267f, B = 0.037004614f, C = -0.00034798833f;
        float square = fminf(x * x, 36);
        return gate_by_tanh(x, x * fmaf(fmaf(square, C, B), square, A),
                            fmaf(fmaf(square, 5 * C, 3 * B), square, A));
    }
    if (ACTIVATION == gelu_erf) {
        float gate = normcdff(x);
        return {x * gate, fmaf(x * 0.3989422804f, expf(-0.5f * x * x), gate)};
    }
    if (ACTIVATION == silu) {  // its tail is too long for the hardware's tanh
        float gate = fast_reciprocal(1 + fast_exp2(-LOG2_E * x)), value = x * gate;
        return {value, fmaf(value, 1 - gate, gate)};
    }
    if (ACTIVATION == plain_tanh) {
        float value = tanhf(x);
        return {value, 1 - value * value};
    }
    if (ACTIVATION == relu) return x <= 0 ? Activated{0, 0} : Activated{x, 1};  // NaN stays NaN
    return {x, 1};
}

// Of value = activation(gate) * up, given its gradient d.
struct GateGradient {
    float dgate, dup, value;
};

DEVICE GateGradient gate_gradient(float d, float gate, float up) {
    Activated a = activate(gate);
    return {d * up * a.slope, d * a.value, a.value * up};
}
