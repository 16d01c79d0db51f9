// What follows a oneMKL product: bias or addend, rounding and activation in one pass.
#include "activation.hpp"
#include "tensor.hpp"

// preactivation = product + bias + add;  out = activation(preactivation). An output may be `product` or
// `add`.
KERNEL finish_linear(Rows rows, Tensor product, Tensor bias, Tensor add, Activation activation,
                     Tensor preactivation, Tensor out) {
    for (Index row : rows.of_team())
        for (Index c : my_vectors(rows.columns)) {
            Index at = row * rows.columns + c, n = rows.columns - c;
            Floats value = product.load(at, n);
            if (bias) value += bias.load(c, n);
            if (add) value += add.load(at, n);
            if (preactivation) preactivation.store(at, n, value);
            // Backward rebuilds the activation from the rounded `preactivation`, and must get the same.
            out.store(at, n, activate(activation, out.rounded(value)).value);
        }
}
