// What follows a oneMKL product in a gated feed-forward, forward and backward.
// `rows` describes the narrow arrays. A row of the wide ones holds the gate and then what it multiplies.
#include "activation.hpp"
#include "dropout.hpp"

// preactivation = product + bias;  out = dropout(activation(gate) · up). `preactivation` may be `product`.
KERNEL finish_gated(Rows rows, Tensor product, Tensor bias, Activation activation, Dropout dropout,
                    Tensor preactivation, Tensor out) {
    for (Index row : rows.of_team()) {
        RowDropout drop{dropout, row};
        for (Index c : my_vectors(rows.columns)) {
            Index n = rows.columns - c;
            auto finish = [&](Index column) {
                Index at = 2 * row * rows.columns + column;
                Floats value = product.load(at, n);
                if (bias) value += bias.load(column, n);
                if (preactivation) preactivation.store(at, n, value);
                return out.rounded(value);  // as backward will see it
            };
            Floats gate = finish(c), up = finish(rows.columns + c);
            out.store(row * rows.columns + c, n, drop(activate(activation, gate).value * up, c));
        }
    }
}

KERNEL gated_backward(Rows rows, Tensor dy, Tensor preactivation, Activation activation, Dropout dropout,
                      Tensor out, Tensor rebuilt) {
    for (Index row : rows.of_team()) {
        RowDropout drop{dropout, row};
        for (Index c : my_vectors(rows.columns)) {
            Index n = rows.columns - c, at = row * rows.columns + c;
            Index gate_at = at + row * rows.columns, up_at = gate_at + rows.columns;
            Activated gate = activate(activation, preactivation.load(gate_at, n));
            Floats up = preactivation.load(up_at, n), d = drop(dy.load(at, n), c);
            out.store(gate_at, n, d * up * gate.slope);
            out.store(up_at, n, d * gate.value);
            if (rebuilt) rebuilt.store(at, n, drop(gate.value * up, c));
        }
    }
}
