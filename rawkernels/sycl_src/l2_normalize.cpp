// The first `kept` columns of each row, scaled to one length. Backward measures the row again.
#include "tensor.hpp"

constexpr float LEAST_LENGTH = 1e-12f;  // as in _records.py

INLINE float dot(Tensor a, Index a_start, Tensor b, Index b_start, Index count) {
    Floats sums = 0.0f;
    for (Index c : my_vectors(count)) sums += a.load(a_start + c, count - c) * b.load(b_start + c, count - c);
    return team_sum(sum_lanes(sums));
}

INLINE float inverse_of(float length) { return 1.0f / (length < LEAST_LENGTH ? LEAST_LENGTH : length); }

KERNEL l2_normalize(Rows rows, Tensor x, Tensor out, Index kept, float scale) {
    for (Index row : rows.of_team()) {
        Index start = row * rows.columns;
        float factor = scale * inverse_of(sycl::sqrt(dot(x, start, x, start, kept)));
        for (Index c : my_vectors(kept))
            out.store(row * kept + c, kept - c, x.load(start + c, kept - c) * factor);
    }
}

KERNEL l2_normalize_backward(Rows rows, Tensor dout, Tensor x, Tensor dx, Index kept, float scale,
                             Index accumulate) {
    for (Index row : rows.of_team()) {
        Index start = row * rows.columns;
        float length = sycl::sqrt(dot(x, start, x, start, kept)), inverse = inverse_of(length);
        float along = dot(dout, row * kept, x, start, kept) * inverse;
        if (length < LEAST_LENGTH) along = 0.0f;
        for (Index c : my_vectors(rows.columns)) {
            Floats d = 0.0f;
            if (Index n = kept - c; n > 0) {
                Floats unit = x.load(start + c, n) * inverse;
                d = first_lanes((dout.load(row * kept + c, n) - along * unit) * (scale * inverse), n);
            }
            if (accumulate) d += dx.load(start + c, rows.columns - c);
            dx.store(start + c, rows.columns - c, d);
        }
    }
}
