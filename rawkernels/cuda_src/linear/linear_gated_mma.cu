// A matrix product with a gate in its epilogue, on mma.sync. A row of `preactivation` is gate and then up.
//
//     forward     preactivation = x weightᵀ + bias;  out = value(gate) * up
//     BACKWARD    out = the gradient of preactivation, if x weight is that of forward's result;
//                 rebuilt = value(gate) * up
//
// Constants
//     SECOND_OUTPUT    whether forward stores preactivation, or backward rebuilt
#include "linear/linear_mma.cuh"
#include "linear/activation.cuh"

static_assert(PAIRED != BACKWARD);

struct Results {
    T* preactivation;
    T* rebuilt;
    T* out;
};

DEVICE void gate_forward(const Pieces& pieces, Patch& patch, const Product& p, const Results& r) {
    int width = p.columns / 2;
    pieces.for_each(patch, [&](int i, const Piece* halves) {
        float values[PIECE];
        UNROLL
        for (int j = 0; j < PIECE; j++) values[j] = activate(halves[0][j]).value * halves[HALVES - 1][j];
        Piece value;
        value.set(values);
        i64 row = i64(pieces.row(i)) * width;
        store_piece_if(pieces.inside(p, i), r.out + row + pieces.column(), value);
        UNROLL
        for (int h = 0; SECOND_OUTPUT && h < HALVES; h++)
            store_piece_if(pieces.inside(p, i), r.preactivation + 2 * row + h * width + pieces.column(),
                           halves[h]);
    });
}

DEVICE Matrix stored_half(const Product& p, const Results& r, int half) {
    return {r.preactivation + half * p.columns, 2 * p.columns, p.rows, p.columns};
}

DEVICE void gate_backward(const Pieces& pieces, Patch& patch, const Product& p, const Results& r) {
    constexpr int AHEAD = Pieces::COUNT / 4;  // the rows whose gate and up the registers can hold
    Piece stored[AHEAD][2];
    auto fetch = [&](int i) {
        UNROLL
        for (int h = 0; h < 2; h++)
            stored[i % AHEAD][h] = stored_half(p, r, h).piece(pieces.row(i), pieces.column());
    };
    UNROLL
    for (int i = 0; i < AHEAD; i++) fetch(i);

    pieces.for_each(patch, [&](int i, const Piece* product) {
        float dgates[PIECE], dups[PIECE], values[PIECE];
        UNROLL
        for (int j = 0; j < PIECE; j++) {
            GateGradient gradient =
                gate_gradient((*product)[j], stored[i % AHEAD][0][j], stored[i % AHEAD][1][j]);
            dgates[j] = gradient.dgate;
            dups[j] = gradient.dup;
            values[j] = gradient.value;
        }
        if (i + AHEAD < Pieces::COUNT) fetch(i + AHEAD);
        auto store_to = [&](T* row, const float* x) {
            Piece piece;
            piece.set(x);
            store_piece_if(pieces.inside(p, i), row + pieces.column(), piece);
        };
        i64 row = i64(pieces.row(i)) * p.columns;
        store_to(r.out + 2 * row, dgates);
        store_to(r.out + 2 * row + p.columns, dups);
        if (SECOND_OUTPUT) store_to(r.rebuilt + row, values);
    });
}

KERNEL __launch_bounds__(THREADS, BLOCKS)
    linear_gated_mma(const __grid_constant__ Product p, const __grid_constant__ Results r) {
    auto prepare = [&](int2 corner) {
        for (int h = 0; BACKWARD && h < 2; h++) prefetch_part(stored_half(p, r, h), corner);
    };
    run_tile(p, prepare, [&](const Sums& sums, int2 corner, Patch& patch) {
        if constexpr (BACKWARD)
            gate_backward(Pieces(sums, corner), patch, p, r);
        else
            gate_forward(Pieces(sums, corner), patch, p, r);
    });
}
