// Arrays whose type is a run-time code: its position in `_dtypes.FLOATS`.
#pragma once
#include "common/common.cuh"

enum { FLOAT32, FLOAT16, BFLOAT16 };

template <int N> DEVICE void load_any(const void* array, int type, i64 at, float (&x)[N]) {
    auto widen = [&](auto v) {
        UNROLL
        for (int i = 0; i < N; i++) x[i] = v[i];
    };
    if (type == FLOAT32)
        widen(load<N>(static_cast<const f32*>(array) + at));
    else if (type == FLOAT16)
        widen(load<N>(static_cast<const f16*>(array) + at));
    else
        widen(load<N>(static_cast<const bf16*>(array) + at));
}

template <int N> DEVICE void store_any(void* array, int type, i64 at, const float (&x)[N]) {
    if (type == FLOAT32)
        store<N>(static_cast<f32*>(array) + at, x);
    else if (type == FLOAT16)
        store<N>(static_cast<f16*>(array) + at, x);
    else
        store<N>(static_cast<bf16*>(array) + at, x);
}
