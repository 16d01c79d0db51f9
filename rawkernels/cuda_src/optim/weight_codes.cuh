// An update that also writes its matrices' FP8 copies, as the first launch of fp8.cuh.
//
// A chunk of such a matrix is a tile, whose 32 rows fill a sector of the transpose.
//
// Constants
//     CODES    whether any tensor of the table has a copy
#pragma once
#include "common/fp8.cuh"
#include "optim/update.cuh"

constexpr int TILE_ROWS = 2 * CODE_GROUP, TILE_COLUMNS = CHUNK / TILE_ROWS;

struct TileCodes {
    const Fp8Matrix& m;
    int top, left;

    // By all of the block's threads, once they have filled `bytes`.
    DEVICE void store(const u8 (&bytes)[TILE_ROWS][TILE_COLUMNS]) const {
        constexpr int GROUPS = TILE_COLUMNS / CODE_GROUP;
        int row = threadIdx.x / GROUPS, column = threadIdx.x % GROUPS * CODE_GROUP;
        if (has(row, column))
            *reinterpret_cast<uint4*>(m.out.codes + i64(top + row) * m.columns + left + column) =
                interleave(*reinterpret_cast<const uint4*>(&bytes[row][column]));

        row = threadIdx.x % 2 * CODE_GROUP;
        column = threadIdx.x / 2;
        if (!has(row, column)) return;
        u32 words[4] = {};
        UNROLL
        for (int i = 0; i < CODE_GROUP; i++)
            words[i / 4] |= u32(bytes[row + interleaved(i)][column]) << i % 4 * 8;
        *reinterpret_cast<uint4*>(m.out.transposed + i64(left + column) * m.rows + top + row) =
            uint4{words[0], words[1], words[2], words[3]};
    }

    DEVICE bool has(int row, int column) const { return top + row < m.rows && left + column < m.columns; }
};

// `new_weights(position, x)` gives four neighbours. The codes are those of their working copy.
template <class Give> DEVICE void write_copy(const TensorChunk& chunk, const Fp8Matrix m, Give new_weights) {
    __shared__ alignas(16) u8 bytes[TILE_ROWS][TILE_COLUMNS];
    int number = chunk.start / CHUNK, across = ceil_div(m.columns, TILE_COLUMNS), column = 4 * lane_id();
    TileCodes tile{m, number / across * TILE_ROWS, number % across * TILE_COLUMNS};
    float largest = 0;
    Quantizer<false> quantizer;
    quantizer.try_last_scale(m.out, number == 0 && threadIdx.x == 0);
    UNROLL
    for (int first = 0; first < TILE_ROWS; first += THREADS / 32) {
        int row = first + threadIdx.x / 32;
        float x[4] = {};
        if (tile.has(row, column)) new_weights(i64(tile.top + row) * m.columns + tile.left + column, x);
        UNROLL
        for (int i = 0; i < 4; i++) {
            x[i] = chunk.row.working_type() == FLOAT16 ? float(f16(x[i])) : float(bf16(x[i]));
            largest = fmaxf(largest, fabsf(x[i]));
        }
        *reinterpret_cast<u32*>(&bytes[row][column]) = quantizer.encode(x[0], x[1], x[2], x[3]);
    }
    leave_maximum(m.out, number, largest);  // with a barrier
    tile.store(bytes);
}

// Calls `change(position, Width<N>)`, which stores its `Values` and returns them, unless the update is
// skipped. `copies` has one for each tensor, with no columns for most. A skipped update writes them too,
// since the second launch needs their maxima.
template <class Change>
DEVICE void change_weights(const TensorChunk& chunk, const Update& update, const Fp8Matrix* copies,
                           Change change) {
    bool skipped = CODES && update.skipped();
    if (!CODES || !copies[chunk.index].columns) {
        if (!skipped) chunk.for_each(change);
        return;
    }
    if constexpr (CODES)  // older cards must not even see the conversions
        write_copy(chunk, copies[chunk.index], [&](i64 at, float (&x)[4]) {
            if (skipped) return load_any(chunk.row.working, chunk.row.working_type(), at, x);
            Values<4> changed = change(at, Width<4>());
            UNROLL
            for (int i = 0; i < 4; i++) x[i] = changed.p[i];
        });
}
