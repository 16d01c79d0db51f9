// LAMB in three launches for any number of tensors: moments and norms, trust ratios, and the step.
// The direction is made again from the stored moments, which is cheaper than keeping it.
#include "update.hpp"

INLINE Floats direction(const Update& update, bool eps_inside_sqrt, Floats p, Floats m, Floats v) {
    Floats denominator = eps_inside_sqrt ? square_root(v + update.eps) : square_root(v) + update.eps;
    return m / denominator + update.weight_decay * p;
}

KERNEL lamb_moments(Table table, Update update, Index eps_inside_sqrt) {
    if (update.skipped()) return;
    Chunk chunk = table.team_chunk();
    float factor = update.gradient_factor();
    Floats p_squares = 0.0f, u_squares = 0.0f;
    for (Index i : my_vectors(chunk.count)) {
        Index at = chunk.first + i, n = chunk.count - i;
        Floats p = chunk.param().load(at, n), g = chunk.grad().load(at, n) * factor;
        Floats m = update.beta1.blend(chunk.m().load(at, n), g);
        chunk.m().store(at, n, m);
        Floats v = store_second_moment(chunk, at, n, update.beta2.blend(chunk.v().load(at, n), g * g));
        Floats u = direction(update, eps_inside_sqrt, p, chunk.m().rounded(m), chunk.v().rounded(v));
        p_squares += p * p;
        u_squares += first_lanes(u * u, n);
    }
    table.store_sum(0, p_squares);
    table.store_sum(1, u_squares);
}

// One team for each tensor.
KERNEL lamb_coefficients(Table table, Update update, float lowest, float highest, Tensor coefficients) {
    if (update.skipped()) return;
    Index first = table.starts()[team_index()], count = table.starts()[team_index() + 1] - first;
    float p_norm = sycl::sqrt(sum_floats(table.sums(), first, count));
    float u_norm = sycl::sqrt(sum_floats(table.sums(), table.chunks + first, count));
    if (lane() == 0)
        coefficients.as<float>()[team_index()] =
            p_norm == 0.0f || u_norm == 0.0f ? 1.0f : sycl::clamp(p_norm / u_norm, lowest, highest);
}

KERNEL lamb_step(Table table, Update update, Index eps_inside_sqrt, Tensor coefficients) {
    if (update.skipped()) return;
    Chunk chunk = table.team_chunk();
    float step_size = update.rate() * coefficients.as<float>()[chunk.tensor] *
                      sycl::sqrt(update.correction(update.beta2, chunk.row)) /
                      update.correction(update.beta1, chunk.row);
    Tensor v = chunk.v_max() ? chunk.v_max() : chunk.v();
    for (Index i : my_vectors(chunk.count)) {
        Index at = chunk.first + i, n = chunk.count - i;
        Floats p = chunk.param().load(at, n);
        Floats u = direction(update, eps_inside_sqrt, p, chunk.m().load(at, n), v.load(at, n));
        chunk.store_param(at, n, p - step_size * u);
    }
}
