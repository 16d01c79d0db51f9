// Float32 tiles in a team's own memory, and their products.
#pragma once

#include "tensor.hpp"

// A work-item holds BLOCK_ROWS × BLOCK_VECTORS vectors of a product in registers. On a CPU, eight
// independent sums keep two multiply-add units of four cycles' latency busy.
constexpr int BLOCK_ROWS = 4, BLOCK_VECTORS = FOR_GPU ? 1 : 2, BLOCK_COLUMNS = BLOCK_VECTORS * WIDTH;

// Tiles are padded to a multiple of this many columns, as PADDING in sycl/attention.py.
constexpr int PADDING = 16;
static_assert(PADDING % BLOCK_COLUMNS == 0);

struct Tile {
    float* values;
    int pitch;

    INLINE float* at(int row, int column) const { return values + Index(row) * pitch + column; }
};

using LocalMemory = oneapi::experimental::work_group_memory<float[]>;

#ifndef TILES_IN_SCRATCH
#define TILES_IN_SCRATCH 0
#endif

// Hands out consecutive parts of a team's memory: local memory, or else the team's share of `spill`.
struct TileMemory {
    float* next;

    INLINE TileMemory(float* local, Tensor spill, Index floats)
        : next(TILES_IN_SCRATCH ? spill.as<float>() + team_index() * floats : local) {}

    INLINE Tile take(int rows, int columns) {
        Tile tile{next, columns};
        next += rows * columns;
        return tile;
    }
};

// Calls `body(row, column)` for this work-item's vectors of a rows × columns tile.
template <class Body> INLINE void for_vectors(int rows, int columns, Body body) {
#if FOR_GPU
    int across = divide_up(columns, WIDTH);
    for (int i : my_items(rows * across)) body(i / across, i % across * WIDTH);
#else
    for (int row = 0; row < rows; ++row)
        for (int column = 0; column < columns; column += WIDTH) body(row, column);
#endif
}

// One head's columns of some consecutive tokens.
struct HeadRows {
    Tensor tensor;
    Index start, pitch;
    int rows, columns;

    INLINE Floats load(int row, int column) const {
        return tensor.load(start + row * pitch + column, columns - column);
    }
    INLINE void store(int row, int column, Floats x) const {
        tensor.store(start + row * pitch + column, columns - column, x);
    }

    // Asks for the same rows, `ahead` columns on. A CPU does not foresee a walk with so long a pitch.
    INLINE void prefetch(Index ahead = 0) const {
        if (FOR_GPU) return;
        int size = item_size(tensor.type);
        for (int row = 0; row < rows; ++row)
            for (int byte = 0; byte < columns * size; byte += 64)
                sycl::address_space_cast<sycl::access::address_space::global_space,
                                         sycl::access::decorated::yes>(
                    tensor.as<char>() + (start + row * pitch + ahead) * size + byte)
                    .prefetch(1);
    }
};

// The tile's padding columns become zeros.
SHARED void load_tile(Tile tile, HeadRows from, float scale = 1.0f) {
    for_vectors(from.rows, tile.pitch,
                [&](int row, int c) { write(tile.at(row, c), from.load(row, c) * scale); });
}

// out = tileᵀ, with zeros up to the next multiple of PADDING columns.
SHARED void transpose(Tile out, Tile tile, int rows, int columns) {
    for_vectors(columns, divide_up(rows, PADDING) * PADDING, [&](int column, int row) {
        Floats x = 0.0f;
        if (row + WIDTH <= rows) {
#pragma unroll
            for (int i = 0; i < WIDTH; ++i) x[i] = *tile.at(row + i, column);
        } else {
#pragma unroll
            for (int i = 0; i < WIDTH; ++i) x[i] = row + i < rows ? *tile.at(row + i, column) : 0.0f;
        }
        write(out.at(column, row), x);
    });
}

enum Left { PLAIN, TRANSPOSED };

// out = a b, or out += a b, where `out` is rows × columns and `a` is stored as LEFT says.
// `columns` is a multiple of BLOCK_COLUMNS.
template <Left LEFT, int ROWS = BLOCK_ROWS>
SHARED void multiply(Tile out, Tile a, Tile b, int rows, int columns, int depth, bool add) {
    int down = divide_up(rows, ROWS), across = columns / BLOCK_COLUMNS;
    for (int block : my_items(down * across)) {
        int row = block / across * ROWS, column = block % across * BLOCK_COLUMNS;
        const float *left[ROWS], *right = b.at(0, column);
        Floats sums[ROWS][BLOCK_VECTORS];
#pragma unroll
        for (int i = 0; i < ROWS; ++i) {
            int r = least(row + i, rows - 1);  // rows past the end repeat the last, and are not stored
            left[i] = LEFT == PLAIN ? a.at(r, 0) : a.at(0, r);
#pragma unroll
            for (int j = 0; j < BLOCK_VECTORS; ++j)
                sums[i][j] = add ? read(out.at(r, column + j * WIDTH)) : 0.0f;
        }
#pragma unroll 4
        for (Index k = 0; k < depth; ++k) {
            Floats y[BLOCK_VECTORS];
#pragma unroll
            for (int j = 0; j < BLOCK_VECTORS; ++j) y[j] = read(right + k * b.pitch + j * WIDTH);
#pragma unroll
            for (int i = 0; i < ROWS; ++i) {  // in this order only one value of `a` is held at a time
                Floats x = left[i][LEFT == PLAIN ? k : k * a.pitch];
#pragma unroll
                for (int j = 0; j < BLOCK_VECTORS; ++j)
                    sums[i][j] = __builtin_elementwise_fma(x, y[j], sums[i][j]);
            }
        }
#pragma unroll
        for (int i = 0; i < ROWS; ++i)
#pragma unroll
            for (int j = 0; j < BLOCK_VECTORS; ++j)
                if (row + i < rows) write(out.at(row + i, column + j * WIDTH), sums[i][j]);
    }
}
