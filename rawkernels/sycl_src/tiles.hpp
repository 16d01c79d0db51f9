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
    INLINE Tile from(int row, int column) const { return {at(row, column), pitch}; }
};

// On a CPU this is a call into the driver, which is too dear for an inner loop.
INLINE void prefetch_bytes(const void* address, Index count) {
    if (FOR_GPU) return;
    sycl::address_space_cast<sycl::access::address_space::global_space, sycl::access::decorated::yes>(
        (const char*)address)
        .prefetch(count);
}

// Pairs of vectors swap lanes, then pairs of lanes, and then halves, as AVX's shuffles do.
INLINE void transpose_square(Floats (&x)[WIDTH]) {
    Floats y[WIDTH];
#if FOR_GPU
#pragma unroll
    for (int i = 0; i < WIDTH * WIDTH; ++i) y[i / WIDTH][i % WIDTH] = x[i % WIDTH][i / WIDTH];
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) x[i] = y[i];
#else
    Floats z[WIDTH];
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
        y[i] = __builtin_shufflevector(x[i], x[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
        y[i + 1] = __builtin_shufflevector(x[i], x[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        int from = i / 2 * 4 + i % 2;
        z[2 * i] = __builtin_shufflevector(y[from], y[from + 2], 0, 1, 8, 9, 4, 5, 12, 13);
        z[2 * i + 1] = __builtin_shufflevector(y[from], y[from + 2], 2, 3, 10, 11, 6, 7, 14, 15);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        x[i] = __builtin_shufflevector(z[i], z[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
        x[i + 4] = __builtin_shufflevector(z[i], z[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
    }
#endif
}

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

// Calls `body(row, column)` for this work-item's blocks, of DOWN × ACROSS values, of a rows × columns tile.
template <int DOWN, int ACROSS, class Body> INLINE void for_blocks(int rows, int columns, Body body) {
#if FOR_GPU
    int across = divide_up(columns, ACROSS);
    for (int i : my_items(divide_up(rows, DOWN) * across)) body(i / across * DOWN, i % across * ACROSS);
#else
    for (int row = 0; row < rows; row += DOWN)
        for (int column = 0; column < columns; column += ACROSS) body(row, column);
#endif
}

template <class Body> INLINE void for_vectors(int rows, int columns, Body body) {
    for_blocks<1, WIDTH>(rows, columns, body);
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

    // Whether `tile` can take the place of `load` and `store`, and spare their tests.
    INLINE bool is_tile() const { return tensor.type == FLOAT32 && columns % PADDING == 0; }
    INLINE Tile tile() const { return {tensor.as<float>() + start, int(pitch)}; }

    // Asks for the same rows, `ahead` columns on. A CPU does not foresee a walk with so long a pitch.
    INLINE void prefetch(Index ahead = 0) const {
        int size = item_size(tensor.type);
        for (int row = 0; row < rows; ++row)
            prefetch_bytes(tensor.as<char>() + (start + row * pitch + ahead) * size, columns * size);
    }
};

// out = tile · scale(row), for a multiple of PADDING columns.
template <class Scale> INLINE void copy_scaled(Tile out, Tile tile, int rows, int columns, Scale scale) {
    for_blocks<1, BLOCK_COLUMNS>(rows, columns, [&](int row, int c) {
#pragma unroll
        for (int j = 0; j < BLOCK_COLUMNS; j += WIDTH)
            write(out.at(row, c + j), read(tile.at(row, c + j)) * scale(row));
    });
}

// The tile's padding columns become zeros.
SHARED void load_tile(Tile tile, HeadRows from, float scale = 1.0f) {
    if (from.is_tile())
        copy_scaled(tile, from.tile(), from.rows, from.columns, [&](int) { return scale; });
    else
        for_vectors(from.rows, tile.pitch,
                    [&](int row, int c) { write(tile.at(row, c), from.load(row, c) * scale); });
}

// Writes the transpose of the WIDTH vectors `row(i)` at the start of `out`.
template <class Row> INLINE void write_transposed(Tile out, Row row) {
    Floats x[WIDTH];
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) x[i] = row(i);
    transpose_square(x);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) write(out.at(i, 0), x[i]);
}

// out = tileᵀ, with zeros up to the next multiple of PADDING columns. `columns` is rounded up to vectors.
SHARED void transpose(Tile out, Tile tile, int rows, int columns) {
    for_blocks<WIDTH, WIDTH>(divide_up(rows, PADDING) * PADDING, columns, [&](int row, int column) {
        write_transposed(out.from(column, row), [&](int i) {
            return row + i < rows ? read(tile.at(row + i, column)) : Floats(0.0f);
        });
    });
}

enum Left { PLAIN, TRANSPOSED };

// out = a b + addend, where `out` is rows × columns and `a` is stored as LEFT says. `columns` is a multiple
// of BLOCK_COLUMNS. The addend may be absent, or `out`, or one row with a pitch of 0.
template <Left LEFT, int ROWS = BLOCK_ROWS>
SHARED void multiply(Tile out, Tile a, Tile b, int rows, int columns, int depth, Tile addend = {}) {
    static_assert(LEFT == PLAIN || PADDING % ROWS == 0);
    for_blocks<ROWS, BLOCK_COLUMNS>(rows, columns, [&](int row, int column) {
        // Rows past the end repeat the last, or are padding, and are not stored.
        const float *left[ROWS], *right = b.at(0, column);
#pragma unroll
        for (int i = 0; i < ROWS; ++i)
            left[i] = LEFT == PLAIN ? a.at(least(row + i, rows - 1), 0) : a.at(0, row) + i;
        Floats sums[ROWS][BLOCK_VECTORS] = {};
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
        for (int i = 0; i < ROWS; ++i) {
            if (row + i >= rows) break;
#pragma unroll
            for (int j = 0; j < BLOCK_VECTORS; ++j) {
                if (addend.values) sums[i][j] += read(addend.at(row + i, column) + j * WIDTH);
                write(out.at(row + i, column) + j * WIDTH, sums[i][j]);
            }
        }
    });
}
