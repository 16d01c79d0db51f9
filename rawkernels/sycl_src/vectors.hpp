// Vectors of float32, and the arithmetic on them that drivers do slowly or not at all.
#pragma once

#include "team.hpp"

template <class T> using Vector = T __attribute__((ext_vector_type(WIDTH)));
using Floats = Vector<float>;
using Ints = Vector<std::int32_t>;  // comparisons give 0 or -1, and `?:` selects lane by lane
using Words = Vector<std::uint32_t>;

constexpr float INFINITE = __builtin_inff();

template <class To, class From> INLINE To same_bits(From x) { return __builtin_bit_cast(To, x); }
template <class To, class From> INLINE To convert(From x) { return __builtin_convertvector(x, To); }

INLINE Ints lane_numbers() {
    Ints numbers;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) numbers[i] = i;
    return numbers;
}

// `x` where `keep` is -1 and zero where it is 0.
INLINE Floats where(Ints keep, Floats x) { return same_bits<Floats>(keep & same_bits<Ints>(x)); }

// `x` in its first `count` lanes and `rest` in the others.
INLINE Floats first_lanes(Floats x, Index count, float rest = 0.0f) {
    if (count >= WIDTH) return x;
    return lane_numbers() < int(count) ? x : Floats(rest);
}

// A NaN in `a` is returned and one in `b` is ignored.
INLINE Floats larger(Floats a, Floats b) { return b > a ? b : a; }

INLINE float sum_lanes(Floats x) {
#pragma unroll
    for (int half = WIDTH / 2; half; half /= 2)
#pragma unroll
        for (int i = 0; i < half; ++i) x[i] += x[i + half];
    return x[0];
}

INLINE float max_lane(Floats x) {
    float top = x[0];
#pragma unroll
    for (int i = 1; i < WIDTH; ++i) top = x[i] > top ? x[i] : top;
    return top;
}

INLINE Floats magnitude(Floats x) { return same_bits<Floats>(same_bits<Ints>(x) & 0x7fffffff); }
INLINE Floats square_root(Floats x) { return __builtin_elementwise_sqrt(x); }

constexpr float ROUNDER = 0x1.8p23f + 127;  // adding it rounds, and leaves a biased exponent in the low bits

// 2ˣ for x up to 127, with a relative error near 2e-7. It is exactly 0 below -126.5, and NaN stays NaN.
INLINE Floats power_of_two(Floats x) {
    x = larger(x, -127.0f);
    Floats shifted = x + ROUNDER, r = x - (shifted - ROUNDER);
    Floats series = (0.00132647355f * r + 0.00967151579f) * r + 0.0555073358f;  // a minimax fit of 2ʳ
    series = ((series * r + 0.240222424f) * r + 0.693147004f) * r + 1.0f;
    return series * same_bits<Floats>(same_bits<Words>(shifted) << 23);
}

// eˣ for x up to 88, with a relative error near 2e-7. It is exactly 0 below -87, and NaN stays NaN.
INLINE Floats exponential(Floats x) {
    Floats shifted = x * 1.44269504f + ROUNDER;
    Floats n = shifted - ROUNDER;
    Floats r = (x - n * 0.693359375f) + n * 2.12194440e-4f;                   // ln 2 in two parts
    Floats series = (0.00829030612f * r + 0.0418979763f) * r + 0.166676366f;  // a minimax fit of eʳ
    series = ((series * r + 0.499991492f) * r + 0.999999707f) * r + 1.0f;
    return where(~(x < -87.0f), series * same_bits<Floats>(same_bits<Words>(shifted) << 23));
}
