// A warp's 16 rows of a matrix in the tensor cores' register layout, which mma and wgmma share.
//
// Of each 8 columns, a thread holds two neighbours in two rows 8 apart. Element 4n + 2r + e of its
// array is row fragment_row() + 8r, column 8n + fragment_column() + e. Packed to 16 bits, registers
// 4k to 4k + 3 are the left operand for columns 16k to 16k + 15 of the next product.
#pragma once
#include "common/common.cuh"

DEVICE int fragment_row() { return lane_id() / 4; }
DEVICE int fragment_column() { return lane_id() % 4 * 2; }
constexpr DEVICE int row_half(int element) { return element / 2 % 2; }
constexpr DEVICE int column_offset(int element) { return element / 4 * 8 + element % 2; }

template <int N> DEVICE void pack_fragment(const float (&x)[N], u32 (&packed)[N / 2]) {
    UNROLL
    for (int i = 0; i < N / 2; i++) packed[i] = pack<T>(x[2 * i], x[2 * i + 1]);
}

// Sums 32 columns over the warp's rows. `x` has the thread's 8 of them, already summed over its own
// rows. Each exchange halves what a lane holds, and it ends with the sum of column summed_column().
DEVICE float sum_over_rows(float (&x)[8]) {
    UNROLL
    for (int half = 4; half; half /= 2) {
        bool upper = lane_id() & 4 * half;
        UNROLL
        for (int i = 0; i < half; i++)
            x[i] = (upper ? x[i + half] : x[i]) +
                   __shfl_xor_sync(ALL_LANES, upper ? x[i] : x[i + half], 4 * half);
    }
    return x[0];
}

DEVICE int summed_column() { return fragment_row() / 2 * 8 + fragment_column() + fragment_row() % 2; }

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Four 8 x 8 matrices of 16-bit values. Lane 8m + r gives the address of row r of matrix m.
DEVICE void load_matrices(u32* x, u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(address)
                 : "memory");
}

DEVICE void load_matrices_transposed(u32* x, u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(address)
                 : "memory");
}
