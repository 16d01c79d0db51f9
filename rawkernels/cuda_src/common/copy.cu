// out = x between any strides and any two types.
//
// Constants
//     FROM      the type of x
//     TO        the type of out
//     AXES      how many of `Axes` are in use
//     SCALED    whether values are multiplied by `factor`
#include "common/common.cuh"

struct Axes {
    i64 sizes[8];         // innermost first
    i64 from_strides[8];  // in bytes
    i64 to_strides[8];
};

template <class E> constexpr bool is_16_bit_float = same<E, f16> || same<E, bf16>;

template <class To, class From> DEVICE To convert(From x) {
    if constexpr (!same<To, From> && (is_16_bit_float<From> || is_16_bit_float<To>))
        return To(float(x));
    else
        return To(x);
}

KERNEL __launch_bounds__(256)
    copy(const u8* x, u8* out, i64 size, const __grid_constant__ Axes axes, const float* factor) {
    await_previous_kernel();
    auto offset = [&](i64 i, const i64* strides) {
        i64 bytes = 0;
        UNROLL
        for (int a = 0; a < AXES - 1; a++) {
            bytes += i % axes.sizes[a] * strides[a];
            i /= axes.sizes[a];
        }
        return bytes + i * strides[AXES - 1];
    };
    i64 first = i64(blockIdx.x) * 1024 + threadIdx.x;
    FROM values[4];
    UNROLL
    for (int k = 0; k < 4; k++)
        if (i64 i = first + 256 * k; i < size)
            values[k] = *reinterpret_cast<const FROM*>(x + offset(i, axes.from_strides));
    UNROLL
    for (int k = 0; k < 4; k++)
        if (i64 i = first + 256 * k; i < size)
            *reinterpret_cast<TO*>(out + offset(i, axes.to_strides)) =
                SCALED ? convert<TO>(float(values[k]) * *factor) : convert<TO>(values[k]);
}
