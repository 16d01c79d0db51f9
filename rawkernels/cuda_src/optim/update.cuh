// What Adam and LAMB share: the settings, the step counters and the moments.
#pragma once
#include "optim/tensor_table.cuh"

struct Update {
    float lr;
    float beta1;
    float beta2;
    float rest1;  // 1 - beta and log beta come from the host: in float32 they would lose four digits
    float rest2;
    float log_beta1;  // -inf without bias correction
    float log_beta2;
    float eps;
    float weight_decay;
    float step;
    float grad_factor;
    int skip_size;
    const float* lr_scale;
    const float* grad_scale;
    const u8* skip;

    DEVICE bool skipped() const {
        u32 any = 0;
        for (int i = 0; i < skip_size; i++) any |= skip[i];
        return any;
    }

    DEVICE float rate() const { return lr_scale ? lr * *lr_scale : lr; }
    DEVICE float grad_multiplier() const { return grad_scale ? grad_factor / *grad_scale : grad_factor; }

    // 1 - beta^t, for both moments.
    DEVICE float2 corrections(const TensorRow& row) const {
        float t = fmaxf(row.step ? *row.step : step, 1);
        return {-expm1f(t * log_beta1), -expm1f(t * log_beta2)};
    }

    DEVICE void advance(float g, float& m, float& v) const {
        m = beta1 * m + rest1 * g;
        v = beta2 * v + rest2 * g * g;
    }
};

template <int N> struct Values {
    float p[N], m[N], v[N];

    DEVICE Values(const TensorRow& row, i64 at) {
        load_any(row.param, row.param_type(), at, p);
        load_any(row.m, row.moment_type(), at, m);
        load_any(row.v, row.moment_type(), at, v);
    }

    DEVICE void store_moments(const TensorRow& row, i64 at) const {
        store_any(row.m, row.moment_type(), at, m);
        store_any(row.v, row.moment_type(), at, v);
    }

    DEVICE void store_param(const TensorRow& row, i64 at) const {
        store_any(row.param, row.param_type(), at, p);
        if (row.working) store_any(row.working, row.working_type(), at, p);
    }
};

// A launch of its own, since all of a tensor's blocks must read the same count.
KERNEL __launch_bounds__(THREADS)
    count_step(const __grid_constant__ Table table, const __grid_constant__ Update update) {
    await_previous_kernel();
    int i = blockIdx.x * THREADS + threadIdx.x;
    if (i < table.count && table.rows[i].step && !update.skipped()) *table.rows[i].step += 1;
}
