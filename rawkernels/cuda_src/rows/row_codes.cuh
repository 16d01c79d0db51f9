// A row kernel's result in FP8. Its block gathers a band of rows in shared memory, since it takes 32 of them
// to fill a sector of the transpose.
#pragma once
#include "common/fp8.cuh"
#include "rows/row.cuh"

constexpr int BAND = 2 * CODE_GROUP;

template <bool E5M2> struct RowCodes {
    Quantizer<E5M2> quantizer;
    float largest = 0;

    // The codes of values that are rounded to their type first. A row past the last has zeros.
    DEVICE void put(float (&x)[VECTOR], int row, int chunk, bool counts) {
        static_assert(VECTOR == 8 && COLUMNS % CODE_GROUP == 0 && BAND % TEAMS == 0);
        round_to_storage(x);
        float own = largest;
        FOR_VECTOR (i) own = fmaxf(own, fabsf(x[i]));
        if (counts) largest = own;
        *reinterpret_cast<uint2*>(at(row % BAND, column_of(chunk))) =
            uint2{quantizer.encode(x[0], x[1], x[2], x[3]), quantizer.encode(x[4], x[5], x[6], x[7])};
    }

    // By all of the block's threads, once they have put the band that starts at row `top`.
    DEVICE void store(const Fp8& out, int top, int rows) const {
        __syncthreads();
        if (out.codes) store_rows(out.codes + i64(top) * COLUMNS, min(rows - top, BAND));
        if (out.transposed) store_columns(out.transposed + top, transposed_pitch(rows), rows - top);
        __syncthreads();
    }

private:
    // The second group of rows starts half the banks later, since neighbouring lanes read the two.
    static DEVICE u8* at(u32 row, u32 column) {
        __shared__ alignas(16) u8 band[BAND * COLUMNS + 64];
        return band + row * COLUMNS + row / CODE_GROUP * 64 + column;
    }

    static DEVICE void store_rows(u8* to, int rows) {
        for (u32 i = CODE_GROUP * threadIdx.x; i < rows * COLUMNS; i += CODE_GROUP * THREADS) {
            *reinterpret_cast<uint4*>(to + i) =
                interleave(*reinterpret_cast<uint4*>(at(i / COLUMNS, i % COLUMNS)));
        }
    }

    // A thread turns four columns of one group of rows.
    static DEVICE void store_columns(u8* to, i64 pitch, int rows) {
        int first = threadIdx.x % 2 * CODE_GROUP;
        if (first >= rows) return;
#pragma unroll 1
        for (int column = threadIdx.x / 2 * 4; column < COLUMNS; column += 2 * THREADS) {
            const u8* from = at(first, column);
            u32 words[4][4];
            UNROLL
            for (int j = 0; j < 4; j++) {
                UNROLL
                for (int i = 0; i < 4; i++)
                    words[j][i] = *reinterpret_cast<const u32*>(from + interleaved(4 * j + i) * COLUMNS);
                transpose_bytes(words[j]);
            }
            UNROLL
            for (int i = 0; i < 4; i++)
                *reinterpret_cast<uint4*>(to + (column + i) * pitch + first) =
                    uint4{words[0][i], words[1][i], words[2][i], words[3][i]};
        }
    }
};
