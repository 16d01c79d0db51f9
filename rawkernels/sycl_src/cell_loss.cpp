// A loss and its gradient for logits that each have a target of their own. A target of NaN counts for
// nothing.
#include "tensor.hpp"

struct Cells {
    Floats terms, slopes;
};

INLINE Cells squared_error(Floats x, Floats target) {
    return {(x - target) * (x - target), 2.0f * (x - target)};
}

// The two sides are kept apart, so that neither cancels far from zero.
INLINE Cells binary_cross_entropy(Floats x, Floats target, Floats positive_weight) {
    Floats e = exponential(-magnitude(x)), tail;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) tail[i] = sycl::log1p(float(e[i]));
    Floats upper = 1.0f / (1.0f + e), lower = e * upper;  // σ(|x|) and σ(-|x|)
    Floats positive = target * positive_weight, negative = 1.0f - target;
    return {positive * (larger(-x, 0.0f) + tail) + negative * (larger(x, 0.0f) + tail),
            x < 0.0f ? negative * lower - positive * upper : negative * upper - positive * lower};
}

KERNEL cell_loss(Rows rows, Tensor logits, Tensor targets, Index classes, Index squared,
                 Tensor positive_weights, Tensor loss_weight, Tensor loss_scale, Tensor row_losses,
                 Tensor dlogits) {
    float factor = *loss_weight.as<float>() * (loss_scale ? *loss_scale.as<float>() : 1.0f);
    for (Index row : rows.of_team()) {
        Floats sums = 0.0f;
        for (Index c : my_vectors(rows.columns)) {
            Index at = row * rows.columns + c, n = classes - c;
            Floats d = 0.0f;
            if (n > 0) {
                Floats x = logits.load(at, n), target = targets.load(row * classes + c, n);
                Floats positive_weight = positive_weights ? positive_weights.load(c, n) : Floats(1.0f);
                Cells cells =
                    squared ? squared_error(x, target) : binary_cross_entropy(x, target, positive_weight);
                Ints counted = target == target;
                sums += first_lanes(where(counted, cells.terms), n);
                d = first_lanes(where(counted, cells.slopes * factor), n);
            }
            if (dlogits) dlogits.store(at, rows.columns - c, d);
        }
        float sum = team_sum(sum_lanes(sums));
        if (lane() == 0) row_losses.as<float>()[row] = sum;
    }
}
