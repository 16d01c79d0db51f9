// CoSENT in three passes, which store nothing for a pair of rows. No comparison holds for a target of NaN,
// so its row takes no part.
#include "tensor.hpp"

KERNEL cosent_similarities(Rows rows, Tensor first, Tensor second, Tensor similarities) {
    for (Index row : rows.of_team()) {
        Floats sums = 0.0f;
        for (Index c : my_vectors(rows.columns)) {
            Index at = row * rows.columns + c, n = rows.columns - c;
            sums += first.load(at, n) * second.load(at, n);
        }
        float sum = team_sum(sum_lanes(sums));
        if (lane() == 0) similarities.as<float>()[row] = sum;
    }
}

// Of the loss's terms, the sum of those in which a row has the lower target, and the higher.
KERNEL cosent_terms(Rows rows, Tensor similarities, Tensor targets, Tensor as_lower, Tensor as_higher) {
    for (Index row : rows.of_team()) {
        float similarity = similarities.as<float>()[row], target = targets.as<float>()[row];
        Floats lowers = 0.0f, highers = 0.0f;
        for (Index j : my_vectors(rows.count)) {
            Index n = rows.count - j;
            Floats gap = similarity - similarities.load(j, n), others = targets.load(j, n);
            lowers += first_lanes(where(target < others, exponential(gap)), n);
            highers += first_lanes(where(target > others, exponential(-gap)), n);
        }
        float lower = team_sum(sum_lanes(lowers)), higher = team_sum(sum_lanes(highers));
        if (lane() == 0) {
            as_lower.as<float>()[row] = lower;
            as_higher.as<float>()[row] = higher;
        }
    }
}

// Every team adds up the terms for itself, in the same order.
KERNEL cosent(Rows rows, Tensor first, Tensor second, Tensor targets, Tensor as_lower, Tensor as_higher,
              Tensor loss_weight, Tensor loss_scale, Tensor loss, Tensor dfirst, Tensor dsecond) {
    float total = sum_floats(as_lower, 0, rows.count);
    if (team_index() == 0 && lane() == 0) *loss.as<float>() = *loss_weight.as<float>() * sycl::log1p(total);
    if (!dfirst) return;

    float factor = *loss_weight.as<float>() * (loss_scale ? *loss_scale.as<float>() : 1.0f);
    for (Index row : rows.of_team()) {
        float slope = (as_lower.as<float>()[row] - as_higher.as<float>()[row]) / (1.0f + total) * factor;
        Floats target = targets.as<float>()[row];
        Ints counted = target == target;
        for (Index c : my_vectors(rows.columns)) {
            Index at = row * rows.columns + c, n = rows.columns - c;
            dfirst.store(at, n, where(counted, slope * second.load(at, n)));
            dsecond.store(at, n, where(counted, slope * first.load(at, n)));
        }
    }
}
