// finish(a bᵀ), for the CPUs on which this is faster than oneMKL and a pass after it.
//
// A team takes a run of rows and a band of columns. It packs that band of `b`, a slab of the depth at a
// time, into panels that stay in the L2 cache, and passes strips of `a` over them from where they lie.
#include "finish.hpp"
#include "tiles.hpp"

// Twelve sums, two vectors of `b` and one of `a` fit AVX2's sixteen registers. As in sycl/product.py.
constexpr int STRIP = 6;

struct Product {
    Index rows, columns, depth;
    Index run, band, slab;
};

// A panel is [depth, BLOCK_COLUMNS]. Columns past the end repeat the last, and are not stored.
SHARED void pack(Tile panel, Tensor b, const Product& shape, Index column, Index first, int depth) {
    int columns = least<Index>(BLOCK_COLUMNS, shape.columns - column);
    for (int k : my_vectors(depth))
        for (int c = 0; c < BLOCK_COLUMNS; c += WIDTH) {
            Floats square[WIDTH];
#pragma unroll
            for (int i = 0; i < WIDTH; ++i)
                square[i] = b.load((column + least(c + i, columns - 1)) * shape.depth + first + k, depth - k);
#pragma unroll
            for (int j = 0; j < WIDTH; ++j) {
                Floats x;
#pragma unroll
                for (int i = 0; i < WIDTH; ++i) x[i] = square[i][j];
                write(panel.at(k + j, c), x);
            }
        }
}

// Finishes sums + before. Summing each slab by itself keeps the rounding error of a deep product small.
INLINE void store_any(Tile sums, Tensor before, const Finish& finish, HeadRows place, Index column) {
    for_vectors(place.rows, place.columns, [&](int row, int c) {
        Index at = place.start + row * place.pitch + c, n = place.columns - c;
        Floats value = read(sums.at(row, c));
        if (before) value += Tensor{before.address, FLOAT32}.load(at, n);
        finish.store(at, column + c, n, value);
    });
}

// The branches look alike, but the compiler frees the first of the tests of types and of the row's end.
SHARED void store(Tile sums, Tensor before, Finish finish, HeadRows place, Index column) {
    if (place.columns == BLOCK_COLUMNS && finish.is_float32())
        store_any(sums, before, finish, place, column);
    else
        store_any(sums, before, finish, place, column);
}

// `partial` holds the float32 sums between slabs, and may be an output.
KERNEL product(Product shape, Tensor a, Tensor b, Tensor partial, Finish finish, LocalMemory local) {
    Index bands = divide_up(shape.columns, shape.band);
    Index top = team_index() / bands * shape.run, bottom = least(top + shape.run, shape.rows);
    Index left = team_index() % bands * shape.band, right = least(left + shape.band, shape.columns);
    Tile sums{&local[0], BLOCK_COLUMNS};
    auto panel = [&](Index column) {
        return Tile{sums.at(STRIP, 0) + (column - left) * shape.slab, BLOCK_COLUMNS};
    };
    Range<Index> panels{left, right, BLOCK_COLUMNS};

    for (Index first = 0; first < shape.depth; first += shape.slab) {
        int depth = least(shape.slab, shape.depth - first);
        Finish next = first + depth < shape.depth ? Finish{.out = partial} : finish;
        for (Index column : panels) pack(panel(column), b, shape, column, first, depth);
        team_barrier();
        for (Index row = top; row < bottom; row += STRIP) {
            Tile strip{a.as<float>() + row * shape.depth + first, int(shape.depth)};
            // Each block is stored at once, so that its stores drain while the next one is computed.
            for (Index column : panels) {
                HeadRows place{next.out, row * shape.columns + column, shape.columns,
                               least<int>(STRIP, bottom - row), least<int>(BLOCK_COLUMNS, right - column)};
                place.prefetch();
                multiply<PLAIN, STRIP>(sums, strip, panel(column), place.rows, BLOCK_COLUMNS, depth, false);
                team_barrier();
                store(sums, first ? partial : Tensor{}, next, place, column);
                team_barrier();
            }
        }
    }
}
