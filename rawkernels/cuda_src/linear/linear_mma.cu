// A matrix product with the activation in its epilogue, on mma.sync: for all that wgmma does not serve.
//
//     forward     preactivation = x weightᵀ + bias;  out = value(preactivation)
//     BACKWARD    out = (x weight) * slope(preactivation), and its column sums;
//                 rebuilt = value(preactivation)
//
// Constants
//     SECOND_OUTPUT    whether forward stores preactivation, or backward rebuilt
#include "linear/linear_mma.cuh"
#include "linear/activation.cuh"

struct Results {
    T* preactivation;
    T* rebuilt;
    T* out;
    float* partial;  // [one for each WARP_M rows][columns]
};

DEVICE void store_column_sums(float (&sums)[PIECE], const Pieces& pieces, const Product& p, float* partial) {
    UNROLL
    for (int i = 0; i < PIECE; i++) {
        UNROLL
        for (int step = Pieces::ACROSS; step < 32; step *= 2)
            sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], step);
    }
    if (lane_id() < Pieces::ACROSS && pieces.inside(p, 0))
        store<PIECE>(partial + i64(pieces.corner.y / WARP_M) * p.columns + pieces.column(), sums);
}

KERNEL __launch_bounds__(THREADS, BLOCKS)
    linear_mma(const __grid_constant__ Product p, const __grid_constant__ Results r) {
    Matrix stored{r.preactivation, p.columns, p.rows, p.columns};
    auto prepare = [&](int2 corner) {
        if (BACKWARD) prefetch_part(stored, corner);
    };
    run_tile(p, prepare, [&](const Sums& sums, int2 corner, Patch& patch) {
        Pieces pieces(sums, corner);
        Piece preactivations[Pieces::COUNT];
        UNROLL
        for (int i = 0; BACKWARD && i < Pieces::COUNT; i++)
            preactivations[i] = stored.piece(pieces.row(i), pieces.column());

        float column_sums[PIECE] = {};
        pieces.for_each(patch, [&](int i, const Piece* product) {
            float values[PIECE], gradients[PIECE];
            UNROLL
            for (int j = 0; j < PIECE; j++) {
                Activated a = activate(BACKWARD ? preactivations[i][j] : (*product)[j]);
                values[j] = a.value;
                gradients[j] = (*product)[j] * a.slope;
                column_sums[j] += gradients[j];
            }
            Piece value, gradient;
            value.set(values);
            gradient.set(gradients);
            i64 at = i64(pieces.row(i)) * p.columns + pieces.column();
            bool inside = pieces.inside(p, i);
            store_piece_if(inside, r.out + at, BACKWARD ? gradient : value);
            if (SECOND_OUTPUT)
                store_piece_if(inside, (BACKWARD ? r.rebuilt : r.preactivation) + at,
                               BACKWARD ? value : *product);
        });
        if (BACKWARD) store_column_sums(column_sums, pieces, p, r.partial);
    });
}
