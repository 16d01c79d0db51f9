// A pair's products on any multiplier. See attention_pair.cuh.
//
// A warp multiplies its queries, and its keys, by only those rows of a band that they reach. The results find
// their scores through the exchange, and gradients go the other way.
#pragma once
#include "attention/attention_exchange.cuh"

struct PairMemory : OperandMemory {
    Exchange exchange;

    static DEVICE PairMemory& open() { return dynamic_memory<PairMemory>(); }
};

// Before a product that reads WIDTH columns of these operands, from `column` on.
template <class... Operand> DEVICE void need(int column, const Operand&... operands) {
    if (RESIDENT) return;
    __syncthreads();
    (operands.fetch(column), ...);
    await_copies();
    __syncthreads();
}

// out += part n of a fragment, times the rows of `matrix` from `row` on. Every multiplier takes such parts.
constexpr int PART = 32;

template <int N>
DEVICE void add_part(Accumulator (&out)[1], const float (&x)[N], int n, const StepOperand& matrix, int row) {
    float values[PART / 2];
    Rounded<PART> weights[1];
    UNROLL
    for (int i = 0; i < PART / 2; i++) values[i] = x[n * PART / 2 + i];
    weights[0].set(values);
    add_weighted(out, weights, matrix, row);
}

// out += weights rows, for this block's WIDTH columns.
DEVICE void add_rows(Accumulator (&out)[1], const Scores& weights, const Rows& rows) {
    need(first_column(), rows);
    UNROLL
    for (int n = 0; n < SIDE / PART; n++) add_part(out, weights, n, rows.shared, n * PART);
}

// The same, where the weights are a view of the exchange.
template <class View>
DEVICE void add_rows(Accumulator (&out)[1], Exchange& exchange, View view, const Rows& rows) {
    Scores weights;
    exchange.read(weights, view);
    add_rows(out, weights, rows);
}

// out += the exchange, seen by distance, times the band.
template <class View> DEVICE void add_band(Accumulator (&out)[1], Exchange& exchange, const Band& band) {
    constexpr int PARTS = ceil_div(REACH, PART);
    View view{opaque(View::first_reached() / PART * PART)};
    float weights[PARTS * PART / 2];
    need(first_column(), band);
    exchange.read(weights, view);
    UNROLL
    for (int n = 0; n < PARTS; n++) {
        u32 row = view.first_row + n * PART;
        add_part(out, weights, n, band.half_with(row), row & PART);
    }
}

struct PairProducts : PairOperands {
    Exchange& exchange;

    DEVICE PairProducts(PairMemory& memory, Bands& bands, const Inputs& inputs, const Tile& head)
        : PairOperands(memory, bands, inputs, head), exchange(memory.exchange) {}

    static DEVICE void await_operands() { await_copies(); }

    DEVICE void set_scores(Scores (&s)[1]) {
        set_dots(s, q, k, [&](int column) {
            if (!DISTANCE_QK) return;
            multiply_by_band<KeysByBand>(k, bands.q, column);
            __syncthreads();
            exchange.add_to(s[0]);
            __syncwarp();  // from here on, each warp keeps to its own queries' rows
            multiply_by_band<QueriesByBand>(q, bands.k, column);
            __syncwarp();
            exchange.add_to(s[0]);
        });
    }

    template <class Work> DEVICE void set_dp(Scores (&dp)[1], Work meanwhile) {
        meanwhile();
        set_dots(dp, dout, v, [](int) {});
    }

    DEVICE void add_context(Accumulator (&context)[1], const Scores& p) { add_rows(context, p, v); }

    DEVICE void add_dq(Accumulator (&dq)[1], const Scores& ds) {
        exchange.publish(ds);
        add_rows(dq, ds, k);
        add_band<QueriesByBand>(dq, exchange, bands.k);
    }

    DEVICE void add_dkv(Accumulator (&dk)[1], Accumulator (&dv)[1], const Scores& p, const Scores& ds) {
        exchange.publish(p);
        add_rows(dv, exchange, ByKey(), dout);
        exchange.publish(ds);
        add_rows(dk, exchange, ByKey(), q);
        add_band<KeysByBand>(dk, exchange, bands.q);
    }

    DEVICE void add_bands(BandAccumulators& sums, const Scores& ds) {
        exchange.publish(ds);
        UNROLL
        for (int half = 0; half < 2; half++) {
            int row = half * SIDE + first_of_warp();
            add_rows(sums[QUERY][half], exchange, BandByKey{row}, k);
            add_rows(sums[KEY][half], exchange, BandByQuery{row}, q);
        }
    }

private:
    // s = left rightᵀ. `more(column)` may add to it, with each WIDTH columns of them.
    template <class More>
    static DEVICE void set_dots(Scores (&s)[1], const Rows& left, const Rows& right, More more) {
        UNROLL
        for (int n = 0; n < SCORES; n++) s[0][n] = 0;
#pragma unroll 1
        for (int column = 0; column < HEAD; column += WIDTH) {
            need(column, left, right);
            add_product<USED_WIDTH, SIDE>(
                s, [&](int, int depth) { return Left::load(left.shared, first_of_warp(), depth); },
                [&](int depth, int row) { return Right::load_transposed(right.shared, row, depth); });
            more(column);
        }
    }

    // Leaves a term of the scores in the exchange.
    template <class View> DEVICE void multiply_by_band(const Rows& rows, const Band& band, int column) {
        float terms[1][REACH / 2];
        View view{opaque(View::first_reached())};
        need(column, band);
        set_product<USED_WIDTH, REACH>(
            terms, [&](int, int depth) { return Left::load(rows.shared, first_of_warp(), depth); },
            [&](int depth, int offset) {
                u32 row = view.first_row + offset;
                return Right::load_transposed(band.half_with(row), row % SIDE, depth);
            });
        exchange.write(terms[0], view);
    }
};
