// Softmax, loss and gradient while a row of logits is in cache.
#include "tensor.hpp"

KERNEL cross_entropy(Rows rows, Tensor logits, Tensor labels, Index classes, Tensor class_weights,
                     Tensor loss_weight, Tensor loss_scale, Tensor row_losses, Tensor dlogits) {
    float factor = *loss_weight.as<float>() * (loss_scale ? *loss_scale.as<float>() : 1.0f);
    for (Index row : rows.of_team()) {
        Index start = row * rows.columns, label = labels.as<int>()[row];
        Index scored = label < 0 ? 0 : classes;
        float row_weight = class_weights && scored ? class_weights.as<float>()[label] : 1.0f;
        auto load = [&](Index c) {
            return first_lanes(logits.load(start + c, scored - c), scored - c, -INFINITE);
        };

        Floats tops = -INFINITE, sums = 0.0f;
        for (Index c : my_vectors(scored)) tops = larger(tops, load(c));
        float top = team_max(max_lane(tops));
        for (Index c : my_vectors(scored)) sums += exponential(load(c) - top);
        float sum = team_sum(sum_lanes(sums));
        if (lane() == 0)
            row_losses.as<float>()[row] =
                scored ? row_weight * (sycl::log(sum) + (top - logits.load(start + label, 1)[0])) : 0.0f;
        if (!dlogits) continue;

        team_barrier();  // `dlogits` may be `logits`
        for (Index c : my_vectors(rows.columns)) {
            Floats d = 0.0f;
            if (c < scored) {
                Floats target = where(lane_numbers() == int(label - c), 1.0f);
                d = first_lanes((exponential(load(c) - top) * (1.0f / sum) - target) * (factor * row_weight),
                                scored - c);
            }
            dlogits.store(start + c, rows.columns - c, d);
        }
    }
}

// One team.
KERNEL finish_loss(Tensor row_losses, Index count, Tensor loss_weight, Tensor loss) {
    float sum = sum_floats(row_losses, 0, count);
    if (lane() == 0) *loss.as<float>() = sum * *loss_weight.as<float>();
}
