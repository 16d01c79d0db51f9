// Adam and AdamW for any number of tensors in one launch: each value is read once and written once.
#include "update.hpp"

// A launch of its own, so that all of a tensor's teams read the same count.
KERNEL advance_steps(Table table, Update update) {
    if (update.skipped()) return;
    for (Index i : my_items(table.tensors))
        if (std::uint64_t step = table.rows()[i].step) *pointer_to<float>(step) += 1.0f;
}

KERNEL adam(Table table, Update update, Index decoupled) {
    if (update.skipped()) return;
    Chunk chunk = table.team_chunk();
    float factor = update.gradient_factor(), rate = update.rate();
    float step_size = rate / update.correction(update.beta1, chunk.row);
    float v_scale = 1.0f / sycl::sqrt(update.correction(update.beta2, chunk.row));
    float penalty = decoupled ? 0.0f : update.weight_decay,
          decay = decoupled ? rate * update.weight_decay : 0.0f;

    auto step = [&](const Chunk& chunk, Index at, Index n) __attribute__((always_inline)) {
        Floats p = chunk.param().load(at, n), g = chunk.grad().load(at, n) * factor + penalty * p;
        Floats m = update.beta1.blend(chunk.m().load(at, n), g);
        Floats v = update.beta2.blend(chunk.v().load(at, n), g * g);
        chunk.m().store(at, n, m);
        v = store_second_moment(chunk, at, n, v);
        chunk.store_param(at, n, p - (step_size * m / (square_root(v) * v_scale + update.eps) + decay * p));
    };

    // The usual case gets a loop of its own, from which the compiler drops every test of type and length.
    TensorRow& row = chunk.row;
    Index done = 0;
    if (!(row.grad_type | row.param_type | row.moment_type | row.v_max | row.working)) {
        Chunk plain{0, 0, 0, {row.grad, row.param, row.m, row.v}};
        done = chunk.count / WIDTH * WIDTH;
        for (Index i : my_vectors(done)) step(plain, chunk.first + i, WIDTH);
    }
    for (Index i : my_vectors(chunk.count - done))
        step(chunk, chunk.first + done + i, chunk.count - done - i);
}
