// What Adam and LAMB share.
#pragma once

#include "table.hpp"

// 1 - β and ln β come from the host's float64: taken from a float32 β they would lose three digits.
struct Beta {
    float value, complement, log;

    INLINE Floats blend(Floats old, Floats x) const { return value * old + complement * x; }
};

struct Update {
    Tensor lr_scale, grad_scale, skip;
    Index bias_correction, step;
    Beta beta1, beta2;
    float lr, eps, weight_decay, grad_factor;

    INLINE bool skipped() const { return skip && load_bits(skip); }
    INLINE float rate() const { return lr_scale ? lr * *lr_scale.as<float>() : lr; }
    INLINE float gradient_factor() const {
        return grad_scale ? grad_factor / *grad_scale.as<float>() : grad_factor;
    }

    // 1 - βᵗ
    INLINE float correction(Beta beta, const TensorRow& row) const {
        if (!bias_correction) return 1.0f;
        return -sycl::expm1(beta.log * (row.step ? *pointer_to<float>(row.step) : float(step)));
    }
};

// Stores the new second moment, and returns the one that the update divides by.
INLINE Floats store_second_moment(const Chunk& chunk, Index at, Index n, Floats v) {
    chunk.v().store(at, n, v);
    if (!chunk.v_max()) return v;
    v = larger(v, chunk.v_max().load(at, n));
    chunk.v_max().store(at, n, v);
    return v;
}
