// What follows a product: bias or addend, rounding and activation.
#pragma once

#include "activation.hpp"
#include "tensor.hpp"

// preactivation = product + bias + add;  out = activation(preactivation). An output may be `add`.
struct Finish {
    Tensor out, bias, add, preactivation;
    Activation activation;

    // `value` is the product at `at`, which lies in `column` and has `n` values of its row left.
    INLINE void store(Index at, Index column, Index n, Floats value) const {
        if (bias) value += bias.load(column, n);
        if (add) value += add.load(at, n);
        if (preactivation) preactivation.store(at, n, value);
        // Backward rebuilds the activation from the rounded `preactivation`, and must get the same.
        out.store(at, n, activate(activation, out.rounded(value)).value);
    }
};
