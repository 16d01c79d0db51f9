// LayerNorm of a row that the team has just written, and that is therefore in cache.
#pragma once

#include "dropout.hpp"

// out = dropout(norm(total)) for one row. `sum` is this work-item's part of the row's sum, and `out`
// may be `total`. Two passes keep the variance exact when the mean is large.
INLINE void normalize_row(Tensor total, Floats sum, Index row, Index columns, Tensor gain, Tensor shift,
                          float eps, Dropout dropout, Tensor out, Tensor stats) {
    Index start = row * columns;
    float mean = team_sum(sum_lanes(sum)) / columns;
    Floats squares = 0.0f;
    for (Index c : my_vectors(columns)) {
        Floats centred = first_lanes(total.load(start + c, columns - c) - mean, columns - c);
        squares += centred * centred;
    }
    float inverse = 1.0f / sycl::sqrt(team_sum(sum_lanes(squares)) / columns + eps);
    RowDropout drop{dropout, row};
    for (Index c : my_vectors(columns)) {
        Index n = columns - c;
        Floats normed = (total.load(start + c, n) - mean) * inverse;
        out.store(start + c, n, drop(normed * gain.load(c, n) + shift.load(c, n), c));
    }
    if (stats && lane() == 0) {
        stats.as<float>()[2 * row] = mean;
        stats.as<float>()[2 * row + 1] = inverse;
    }
}
