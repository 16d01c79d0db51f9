// The gradients of LayerNorm, residual, dropout and bias in one trip through memory.
#include "dropout.hpp"
#include "partial_sums.hpp"

KERNEL add_norm_backward(Rows rows, Tensor dout, Tensor gain, Index centred, Tensor total, Tensor stats,
                         Tensor dskip, Dropout of_dout, Dropout dropout, Tensor dtotal, Tensor dx,
                         Tensor gain_sums, Tensor shift_sums, Tensor bias_sums) {
    Index columns = rows.columns;
    PartialSums dgain(gain_sums, columns), dshift(shift_sums, columns), dbias(bias_sums, columns);
    for (Index row : rows.of_team()) {
        Index start = row * columns;
        float mean = 0.0f, inverse = 0.0f, along_ones = 0.0f, along_normed = 0.0f;
        RowDropout drop_dout{of_dout, row}, drop{dropout, row};
        if (gain) {
            mean = stats.as<float>()[2 * row];
            inverse = stats.as<float>()[2 * row + 1];
            Floats sum = 0.0f, dot = 0.0f;
            for (Index c : my_vectors(columns)) {
                Index n = columns - c;
                Floats dy = drop_dout(dout.load(start + c, n), c), scaled = dy * gain.load(c, n);
                Floats normed = (total.load(start + c, n) - mean) * inverse;
                dgain.add(c, dy * normed);
                dshift.add(c, dy);
                sum += scaled;
                dot += scaled * normed;
            }
            along_ones = centred ? team_sum(sum_lanes(sum)) / columns : 0.0f;
            along_normed = team_sum(sum_lanes(dot)) / columns;
        }
        for (Index c : my_vectors(columns)) {
            Index at = start + c, n = columns - c;
            Floats d = drop_dout(dout.load(at, n), c);
            if (gain) {
                Floats normed = (total.load(at, n) - mean) * inverse;
                d = (d * gain.load(c, n) - along_ones - normed * along_normed) * inverse;
            }
            if (dskip) d += dskip.load(at, n);
            if (dtotal) dtotal.store(at, n, d);
            d = drop(d, c);
            if (dx) dx.store(at, n, d);
            dbias.add(c, d);
        }
    }
}
