// finish(a bᵀ), for the CPUs on which this is faster than oneMKL and a pass after it.
//
// A team takes a run of rows and a band of columns. It packs that band of `b`, a slab of the depth at a
// time, into panels that stay in the L2 cache, and passes strips of `a` over them from where they lie.
// Sums go from registers straight to their place, and a strip is finished while it is in the L1 cache.
#include "finish.hpp"
#include "tiles.hpp"

// Twelve sums, two vectors of `b` and one of `a` fit AVX2's sixteen registers. As in sycl/product.py.
constexpr int STRIP = 6;

struct Product {
    Index rows, columns, depth;
    Index run, band, slab;
};

// A panel is [depth, BLOCK_COLUMNS]. Columns past the end repeat the last, and are not stored.
SHARED void pack(Tile panel, HeadRows b) {
    if (b.is_tile() && b.rows == BLOCK_COLUMNS) return transpose(panel, b.tile(), b.rows, b.columns);
    for_blocks<WIDTH, WIDTH>(BLOCK_COLUMNS, b.columns, [&](int row, int k) {
        write_transposed(panel.from(k, row), [&](int i) { return b.load(least(row + i, b.rows - 1), k); });
    });
}

// to = sums + addend, for a panel that the matrix ends in. `addend` is read only as far as `to` goes.
SHARED void store_ragged(HeadRows to, Tile sums, Tile addend) {
    for_vectors(to.rows, to.columns, [&](int row, int c) {
        Tensor before{std::uint64_t(addend.at(row, c)), FLOAT32};
        to.store(row, c, read(sums.at(row, c)) + before.load(0, to.columns - c));
    });
}

// One GELU is a long chain of steps that wait for each other, so a strip's rows take each stage in turn.
INLINE void gelu_erf_strip(Tile out, Tile sums, int columns) {
    for (int c : my_vectors(columns)) {
        Floats tails[STRIP];
#pragma unroll
        for (int i = 0; i < STRIP; ++i) tails[i] = log2_normal_tail(read(sums.at(i, c)));
#pragma unroll
        for (int i = 0; i < STRIP; ++i) tails[i] = power_of_two(tails[i]);
#pragma unroll
        for (int i = 0; i < STRIP; ++i) write(out.at(i, c), gelu_erf(read(sums.at(i, c)), tails[i]).value);
    }
}

// `sums` already hold the bias. Where there is a float32 preactivation, they are it.
SHARED void finish_strip(HeadRows sums, Finish finish) {
    HeadRows out = sums;
    out.tensor = finish.out;
    if (finish.activation == GELU_ERF && out.is_tile() && out.rows == STRIP && !finish.add)
        return gelu_erf_strip(out.tile(), sums.tile(), sums.columns);
    finish.bias = {};
    for_vectors(sums.rows, sums.columns, [&](int row, int c) {
        finish.store(sums.start + row * sums.pitch + c, c, sums.columns - c, sums.load(row, c));
    });
}

// `partial` holds the float32 sums, and may be an output. Each slab is summed by itself, which keeps the
// rounding error of a deep product small.
KERNEL product(Product shape, Tensor a, Tensor b, Tensor partial, Finish finish, LocalMemory local) {
    Index bands = divide_up(shape.columns, shape.band);
    Index top = team_index() / bands * shape.run, bottom = least(top + shape.run, shape.rows);
    Index left = team_index() % bands * shape.band;
    int columns = least(shape.band, shape.columns - left);
    Tile ragged{&local[0], BLOCK_COLUMNS}, bias{ragged.at(STRIP, 0), 0};
    auto panel = [&](int c) { return Tile{bias.at(0, shape.band) + c * shape.slab, BLOCK_COLUMNS}; };
    Range<int> panels{0, columns, BLOCK_COLUMNS};
    bool is_finished = finish.out.address == partial.address && !finish.add && finish.activation == IDENTITY;

    for (int c : my_vectors(columns))
        write(bias.at(0, c), finish.bias ? finish.bias.load(left + c, columns - c) : 0.0f);
    for (Index first = 0; first < shape.depth; first += shape.slab) {
        int depth = least(shape.slab, shape.depth - first);
        for (int c : panels)
            pack(panel(c), {b, (left + c) * shape.depth + first, shape.depth,
                            least(BLOCK_COLUMNS, columns - c), depth});
        team_barrier();
        for (Index row = top; row < bottom; row += STRIP) {
            int rows = least<Index>(STRIP, bottom - row);
            Tile strip{a.as<float>() + row * shape.depth + first, int(shape.depth)};
            HeadRows sums{
                {partial.address, FLOAT32}, row * shape.columns + left, shape.columns, rows, columns};
            Tile addend = first ? sums.tile() : bias;
            for (int c : panels) {
                // The next strip is asked for a row at a time, so that it arrives beside the work.
                if (int next = STRIP + c / BLOCK_COLUMNS; next < 2 * STRIP)
                    prefetch_bytes(strip.at(next, 0), 4 * depth);
                if (c + BLOCK_COLUMNS <= columns) {
                    multiply<PLAIN, STRIP>(sums.tile().from(0, c), strip, panel(c), rows, BLOCK_COLUMNS,
                                           depth, addend.from(0, c));
                } else {
                    multiply<PLAIN, STRIP>(ragged, strip, panel(c), rows, BLOCK_COLUMNS, depth);
                    team_barrier();
                    store_ragged({sums.tensor, sums.start + c, sums.pitch, rows, columns - c}, ragged,
                                 addend.from(0, c));
                }
            }
            team_barrier();
            if (first + depth == shape.depth && !is_finished) finish_strip(sums, finish);
        }
    }
}
