// The gradients' norm, and from it clipping, skipping and the loss scale, with no trip to the host.
#include "table.hpp"

// In the order of rawkernels/_records.py.
struct GradientState {
    float loss_scale, grad_scale, skip, grad_norm, clean_steps, overflows, skipped_steps;
};

KERNEL square_gradients(Table table, Tensor state) {
    Chunk chunk = table.team_chunk();
    float unscale = 1.0f / state.as<GradientState>()->loss_scale;  // first, or the squares could overflow
    Floats squares = 0.0f;
    for (Index i : my_vectors(chunk.count)) {
        Floats g = chunk.grad().load(chunk.first + i, chunk.count - i) * unscale;
        squares += g * g;
    }
    table.store_sum(0, squares);
}

// One team. A `window` of 0 leaves the loss scale alone.
KERNEL check_gradients(Table table, Tensor state, float max_norm, Index window, Index hysteresis,
                       float minimum) {
    float norm = sycl::sqrt(sum_floats(table.sums(), 0, table.chunks));
    if (lane() != 0) return;
    GradientState& s = *state.as<GradientState>();
    s.grad_norm = norm;
    s.skip = !sycl::isfinite(norm);
    s.skipped_steps += s.skip;
    s.grad_scale = s.loss_scale * (max_norm > 0.0f ? sycl::fmax(1.0f, (norm + 1e-6f) / max_norm) : 1.0f);
    if (!window) return;
    if (s.skip) {
        s.clean_steps = 0.0f;
        if (++s.overflows >= hysteresis) s.loss_scale = sycl::fmax(s.loss_scale * 0.5f, minimum);
    } else if (++s.clean_steps >= window) {
        s.loss_scale *= 2.0f;
        s.clean_steps = s.overflows = 0.0f;
    }
}
