// CoSENT in three passes, one warp to a row, which store nothing for a pair of rows.
// No comparison holds for a target of NaN, so its row takes no part.
#include "common/common.cuh"

DEVICE i64 row_of_warp() { return blockIdx.x * 4 + threadIdx.x / 32; }

KERNEL __launch_bounds__(128)
    cosent_similarities(const float* first, const float* second, float* similarities, int rows, int columns) {
    await_previous_kernel();
    i64 row = row_of_warp();
    if (row >= rows) return;
    float sum = 0;
    for (int c = lane_id(); c < columns; c += 32) sum += first[row * columns + c] * second[row * columns + c];
    sum = warp_sum(sum);
    if (lane_id() == 0) similarities[row] = sum;
}

// Of the loss's terms, the sum of those in which a row has the lower target, and the higher.
KERNEL __launch_bounds__(128) cosent_terms(const float* similarities, const float* targets, float* as_lower,
                                           float* as_higher, int rows) {
    await_previous_kernel();
    i64 row = row_of_warp();
    if (row >= rows) return;
    float similarity = similarities[row], target = targets[row], lower = 0, higher = 0;
    for (int j = lane_id(); j < rows; j += 32) {
        float gap = similarity - similarities[j];
        if (target < targets[j]) lower += expf(gap);
        if (target > targets[j]) higher += expf(-gap);
    }
    lower = warp_sum(lower);
    higher = warp_sum(higher);
    if (lane_id() == 0) {
        as_lower[row] = lower;
        as_higher[row] = higher;
    }
}

// Every block adds up the terms for itself, in the same order.
KERNEL __launch_bounds__(128)
    cosent(const float* first, const float* second, const float* targets, const float* as_lower,
           const float* as_higher, const float* loss_weight, const float* loss_scale, float* loss,
           float* dfirst, float* dsecond, int rows, int columns) {
    await_previous_kernel();
    float total = 0;
    for (int j = threadIdx.x; j < rows; j += 128) total += as_lower[j];
    total = block_sum(total);
    if (blockIdx.x == 0 && threadIdx.x == 0) *loss = *loss_weight * log1pf(total);
    i64 row = row_of_warp();
    if (!dfirst || row >= rows) return;

    float slope =
        (as_lower[row] - as_higher[row]) / (1 + total) * (*loss_weight * (loss_scale ? *loss_scale : 1));
    bool counted = !isnan(targets[row]);
    for (i64 at = row * columns + lane_id(); at < (row + 1) * columns; at += 32) {
        dfirst[at] = counted ? slope * second[at] : 0;
        dsecond[at] = counted ? slope * first[at] : 0;
    }
}
