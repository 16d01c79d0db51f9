// Bias, dropout, residual and LayerNorm in one trip through memory.
#include "norm.hpp"

template <class T>
INLINE void add_norm_rows(Rows rows, T x, T bias, Dropout dropout, T residual, T total, Norm norm, T out,
                          Tensor stats) {
    T kept = total ? total : out;  // holds the rounded sum for the norm's passes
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

KERNEL add_norm(Rows rows, Tensor x, Tensor bias, Dropout dropout, Tensor residual, Tensor total, Norm norm,
                Tensor out, Tensor stats) {
    if (!dropout && are_plain(rows.columns, x, bias, residual, total, norm.gain, norm.shift, out))
        add_norm_rows<PlainTensor>(rows, {x}, {bias}, Dropout{}, {residual}, {total}, norm, {out}, stats);
    else
        add_norm_rows(rows, x, bias, dropout, residual, total, norm, out, stats);
}
