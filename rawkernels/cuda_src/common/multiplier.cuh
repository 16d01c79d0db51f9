// How a warp multiplies without wgmma. Every multiplier defines the same few things:
//
//     DEPTH                       the inner size of one `multiply`
//     Word                        what a register of a rounded fragment holds
//     Left                        16 x DEPTH values
//         load(m, row, k)             from a shared matrix that is [row][k]
//         load_transposed(m, k, row)  from one that is [k][row]
//         take(words, k)              from a rounded fragment
//         load_as_fragment(m, row, k) as `load`, but with k in `take`'s order; only on tensor cores
//     Right                       DEPTH x 16 values
//         load(m, k, column)              from a shared matrix that is [k][column]
//         load_transposed(m, column, k)   from one that is [column][k]
//     multiply(sums, left, right) adds their product to eight sums
//     exchange(sum)               turns one of those sums into an element of a fragment, or back
//
// A product may take k in any order that both operands share, and a multiplier may have one order for
// operands that lie along k and another for the rest. So `Left::load` goes with `Right::load_transposed`,
// and `Right::load` with the others, unless the multiplier is one for 16 bits.
//
// Constants
//     MULTIPLIER  one of the four below
#pragma once
#include "common/matrix.cuh"

#define MMA_K16 1     // 16 bits on the tensor cores of sm_80 and later
#define MMA_K8 2      // 16 bits on Turing's
#define SPLIT_TF32 3  // float32 on tensor cores, as three products
#define FMA 4         // float32 in multiply-adds

#if MULTIPLIER == SPLIT_TF32
#include "common/multiplier_tf32.cuh"
#elif MULTIPLIER == FMA
#include "common/multiplier_fma.cuh"
#else
#include "common/multiplier_mma.cuh"
#endif

// A fragment of COLUMNS columns in the storage type, as the left operand of another product.
template <int COLUMNS> struct Rounded {
    static_assert(MULTIPLIER != FMA || COLUMNS == 32);
    Word words[COLUMNS * sizeof(T) / 8];

    DEVICE void set(const float (&x)[COLUMNS / 2]) {
        if constexpr (sizeof(T) == 2) {
            pack_fragment(x, words);
        } else {
            UNROLL
            for (int i = 0; i < COLUMNS / 2; i++) words[i] = x[i];
        }
    }

    template <class Matrix> DEVICE void store(Matrix& to, int row, int column = 0) const {
        UNROLL
        for (int i = 0; i < COLUMNS / 2; i += 2) {
            T* pair =
                to.at(row + 8 * row_half(i), column + column_offset(i), fragment_row(), fragment_column());
            if constexpr (sizeof(T) == 2) {
                *reinterpret_cast<Word*>(pair) = words[i / 2];
            } else {
                *reinterpret_cast<float2*>(pair) = {words[i], words[i + 1]};
            }
        }
    }
};

// Adds left right to the multiplier's sums in `out`, and leaves a fragment there. The inner size is INNER,
// and only the first COLUMNS columns are multiplied. `left(f, k)` and `right(k, column)` load the operands. A
// warp's STACKED fragments lie one above the other, and share each right operand.
template <int INNER, int COLUMNS, int STACKED, int N, class LoadLeft, class LoadRight>
DEVICE void multiply_into(float (&out)[STACKED][N], LoadLeft left, LoadRight right) {
    // Multiply-adds take so many instructions that whole products would not fit the instruction cache.
    constexpr int UNROLLED = MULTIPLIER == FMA ? 1 : ceil_div(INNER, DEPTH);
#pragma unroll UNROLLED
    for (int k = 0; k < INNER; k += DEPTH) {
        Left lefts[STACKED];
        UNROLL
        for (int f = 0; f < STACKED; f++) lefts[f] = left(f, k);
        UNROLL
        for (int column = 0; column < COLUMNS; column += 16) {
            Right shared = right(k, column);
            UNROLL
            for (int f = 0; f < STACKED; f++) multiply(out[f] + column / 2, lefts[f], shared);
        }
    }
    UNROLL
    for (int i = 0; i < STACKED * N; i++) out[i / N][i % N] = exchange(out[i / N][i % N]);
}

// out = left right, with zeros beyond COLUMNS.
template <int INNER, int COLUMNS, int STACKED, int N, class... Loads>
DEVICE void set_product(float (&out)[STACKED][N], Loads... loads) {
    UNROLL
    for (int i = 0; i < STACKED * N; i++) out[i / N][i % N] = 0;
    multiply_into<INNER, COLUMNS>(out, loads...);
}

// out += left right.
template <int INNER, int COLUMNS, int STACKED, int N, class... Loads>
DEVICE void add_product(float (&out)[STACKED][N], Loads... loads) {
    if constexpr (MULTIPLIER == SPLIT_TF32) {
        // Tensor cores round their sums towards zero, which float32 would notice over a long sequence.
        float product[STACKED][N];
        set_product<INNER, COLUMNS>(product, loads...);
        UNROLL
        for (int i = 0; i < STACKED * N; i++) out[i / N][i % N] += product[i / N][i % N];
    } else {
        UNROLL
        for (int i = 0; i < STACKED * N; i++) out[i / N][i % N] = exchange(out[i / N][i % N]);
        multiply_into<INNER, COLUMNS>(out, loads...);
    }
}
