// The gradient of a table by distance, without atomics and without an array of scores.
//
// All pairs of tiles on one diagonal have the same band of the table, in every sequence. So a block takes
// one diagonal of one head, for a share of the sequences: it computes each pair's ds again, and keeps the
// band's sums in its registers. `finish_diagonals` then adds up the shares, and the bands where they overlap.
#include "attention/attention_pair.cuh"
#include "common/any_float.cuh"

struct BandSums {
    float* values;  // [share][diagonal][2 * SIDE][columns]
    int shares;
    int diagonals;
    int columns;  // those of the table

    DEVICE float* row(int share, int diagonal, int row) const {
        return values + (i64(share * diagonals + diagonal + diagonals / 2) * 2 * SIDE + row) * columns;
    }
};

// Stores each query's delta = dout . out, for `Pair::gradient`.
KERNEL __launch_bounds__(THREADS)
    attention_deltas(const T* out, const T* dout, const __grid_constant__ Attention a,
                     const __grid_constant__ Gradients g) {
    await_previous_kernel();
    Tile tile(a, blockIdx.x);
    if (tile.empty()) return;
    HeadMatrix outs = head_of(out, tile, tile.hidden()), douts = head_of(dout, tile, tile.hidden());
    QueryGradient query(tile);
    query.set_delta({share_of_dot(outs, douts, tile.row(0)), share_of_dot(outs, douts, tile.row(1))}, tile,
                    g);
}

#if DISTANCE_QK
struct DistanceGradient {
    BandAccumulators sums = {};

    DEVICE void add(Pair& pair, const Scores& ds) { pair.add_bands(sums, ds); }

    DEVICE void store(PairMemory&, const Attention& a, int head, float* band, int columns) const {
        UNROLL
        for (int part = 0; part < 4; part++) {
            int table = part / 2, half = part % 2, row = half * SIDE + first_of_warp() + fragment_row();
            float* to = band + row * columns + table * (columns / 2) + head * HEAD;
            UNROLL
            for (int n = 0; n < WIDTH / 2; n++) {
                int column = first_column() + fragment_column() + column_offset(n);
                if (column < HEAD)
                    to[8 * row_half(n) * columns + column] =
                        sums[table][half][0][n] * (SCALE * dropout_scale(a));
            }
        }
    }
};
#else
// A bias's gradient is the sum of ds over a distance. That waits until all pairs have been added.
struct DistanceGradient {
    Scores sums = {};

    DEVICE void add(Pair&, const Scores& ds) {
        UNROLL
        for (int n = 0; n < SCORES; n++) sums[n] += ds[n];
    }

    // Thread n takes row n of the band.
    DEVICE void store(PairMemory& memory, const Attention& a, int head, float* band, int columns) const {
        memory.exchange.publish(sums);
        band[threadIdx.x * columns + head] = memory.exchange.sum_of_band_row(threadIdx.x) * dropout_scale(a);
    }
};
#endif

// The diagonals of one head and share are neighbours, so that they meet in L2.
KERNEL __launch_bounds__(THREADS, BLOCKS)
    attention_diagonals(const Inputs inputs, const __grid_constant__ Attention a,
                        const __grid_constant__ Gradients g, const BandSums sums) {
    await_previous_kernel();
    int diagonal = int(blockIdx.x % sums.diagonals) - sums.diagonals / 2;
    u32 head, share = a.heads.divide(blockIdx.x / sums.diagonals, head);
    PairMemory& memory = PairMemory::open();
    Bands bands(memory, inputs, a.heads.value * HEAD, head);
    DistanceGradient gradient;

#pragma unroll 1
    for (int sequence = share; sequence < a.sequences; sequence += sums.shares) {
        Pair pair(memory, bands, inputs, Tile(a, sequence, head));
        int end = pair.tile.query_steps() + min(diagonal, 0);
#pragma unroll 1
        for (int query_tile = max(diagonal, 0); query_tile < end; query_tile++) {
            Scores p[1], ds[1];
            pair.gradient(query_tile, query_tile - diagonal, p, ds, g);
            gradient.add(pair, ds[0]);
        }
    }
    gradient.store(memory, a, head, sums.row(share, diagonal, 0), sums.columns);
}

// A thread takes one value of `out`, whose row lies in the bands of two diagonals. Layers share a bias, so
// its gradient is added to.
KERNEL __launch_bounds__(THREADS) finish_diagonals(const BandSums sums, void* out, int type, int max_length) {
    await_previous_kernel();
    u32 own = blockIdx.x * THREADS + threadIdx.x;
    int row = own / sums.columns, column = own % sums.columns;
    if (row >= 2 * max_length) return;
    int in_band = row - max_length + SIDE - 1;  // that of diagonal 0, if it went on in both directions
    int upper = (in_band + SIDE * sums.diagonals) / SIDE - sums.diagonals;  // rounded down

    float total[1] = {0};
    if (!DISTANCE_QK) load_any(out, type, own, total);
    for (int diagonal = upper - 1; diagonal <= upper; diagonal++) {
        if (abs(diagonal) > sums.diagonals / 2) continue;
        for (int share = 0; share < sums.shares; share++)
            total[0] += sums.row(share, diagonal, in_band - diagonal * SIDE)[column];
    }
    store_any(out, type, own, total);
}
