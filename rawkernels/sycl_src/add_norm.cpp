// Bias, dropout, residual and LayerNorm in one trip through memory.
#include "norm.hpp"

KERNEL add_norm(Rows rows, Tensor x, Tensor bias, Dropout dropout, Tensor residual, Tensor total, Norm norm,
                Tensor out, Tensor stats) {
    Tensor kept = total ? total : out;  // holds the rounded sum for the norm's passes
    for (Index row : rows.of_team()) {
        RowDropout drop{dropout, row};
        Floats sum = 0.0f;
        for (Index c : my_vectors(rows.columns)) {
            Index at = row * rows.columns + c, n = rows.columns - c;
            Floats value = x.load(at, n);
            if (bias) value += bias.load(c, n);
            value = drop(value, c);
            if (residual) value += residual.load(at, n);
            kept.store(at, n, value);
            sum += kept.rounded(value);
        }
        if (out) normalize_row(kept, sum, row, rows.columns, norm, Dropout{}, out, stats);
    }
}
