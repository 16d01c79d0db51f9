// A loss and its gradient for logits that each have a target of their own, one warp to a row.
// A target of NaN counts for nothing.
//
// Constants
//     ELEMENT    the type of the logits
//     LOSS       binary_cross_entropy or squared_error
#include "common/common.cuh"

struct Cell {
    float term, slope;
};

DEVICE Cell squared_error(float x, float target, float) {
    return {(x - target) * (x - target), 2 * (x - target)};
}

// The two sides are kept apart, so that neither cancels far from zero.
DEVICE Cell binary_cross_entropy(float x, float target, float positive_weight) {
    float e = expf(-fabsf(x)), tail = log1pf(e);
    float upper = 1 / (1 + e), lower = e * upper;  // the sigmoids of |x| and -|x|
    float positive = target * positive_weight, negative = 1 - target;
    return {positive * (fmaxf(-x, 0) + tail) + negative * (fmaxf(x, 0) + tail),
            x < 0 ? negative * lower - positive * upper : negative * upper - positive * lower};
}

KERNEL __launch_bounds__(128)
    cell_loss(const T* logits, const float* targets, const float* positive_weights, const float* loss_weight,
              const float* loss_scale, float* losses, T* dlogits, int rows, int columns, int classes) {
    await_previous_kernel();
    i64 row = blockIdx.x * 4 + threadIdx.x / 32;
    if (row >= rows) return;
    float scale = *loss_weight * (loss_scale ? *loss_scale : 1), sum = 0;
    for (int c = lane_id(); c < columns; c += 32) {
        float gradient = 0;
        if (c < classes && !isnan(targets[row * classes + c])) {
            float positive_weight = positive_weights ? positive_weights[c] : 1;
            Cell cell = LOSS(logits[row * columns + c], targets[row * classes + c], positive_weight);
            sum += cell.term;
            gradient = cell.slope * scale;
        }
        if (dlogits) dlogits[row * columns + c] = gradient;
    }
    sum = warp_sum(sum);
    if (lane_id() == 0) losses[row] = *loss_weight * sum;
}
