// The norm of a row that the team has just written, and that is therefore in cache.
#pragma once

#include "dropout.hpp"

struct Norm {
    Tensor gain, shift;  // no gain for no norm
    Index centred;
    float eps;
};

// out = dropout(norm(total)) for one row. `sum` is this work-item's part of the row's sum, and `out`
// may be `total`. Two passes keep the variance exact when the mean is large.
template <class T>
INLINE void normalize_row(T total, Floats sum, Index row, Index columns, Norm norm, Dropout dropout, T out,
                          Tensor stats) {
    Index start = row * columns;
    float mean = norm.centred ? team_sum(sum_lanes(sum)) / columns : 0.0f;
    Floats squares = 0.0f;
    for (Index c : my_vectors(columns)) {
        Floats centred = first_lanes(total.load(start + c, columns - c) - mean, columns - c);
        squares += centred * centred;
    }
    float inverse = 1.0f / sycl::sqrt(team_sum(sum_lanes(squares)) / columns + norm.eps);
    RowDropout drop{dropout, row};
    for (Index c : my_vectors(columns)) {
        Index n = columns - c;
        Floats normed = (total.load(start + c, n) - mean) * inverse;
        Floats shift = norm.shift ? T{norm.shift}.load(c, n) : 0.0f;
        out.store(start + c, n, drop(normed * T{norm.gain}.load(c, n) + shift, c));
    }
    if (stats && lane() == 0) {
        stats.as<float>()[2 * row] = mean;
        stats.as<float>()[2 * row + 1] = inverse;
    }
}
