// Attention backward, first half: dq for a tile of queries, with its bias sums and each query's delta.
//
// dq and dkv each compute the scores. That costs two more products than attention_joint_hopper.cu, but
// a head can be split over any number of blocks, still with no atomics.
#include "attention/attention_products.cuh"

KERNEL __launch_bounds__(32 * WARPS)
    attention_dq(const T* qkv, const T* out, const T* dout, const __grid_constant__ Attention a,
                 const __grid_constant__ Gradients g) {
    await_previous_kernel();
    Tile tile(a, blockIdx.x);
    tile.clear_spare_slot(g);
    if (tile.empty()) return;

    int steps = tile.key_steps();
    HeadMatrix outs = head_of(out, tile, tile.hidden()), douts = head_of(dout, tile, tile.hidden());
    Products<2> products(tile, {third_of(qkv, tile, QUERY), douts}, third_of(qkv, tile, KEY),
                         third_of(qkv, tile, VALUE), 0, steps);

    QueryGradient query(tile);
    float dots[2] = {};
#pragma unroll 8
    for (int column = lane_id() % 4; column < HEAD; column += 4) {
        UNROLL
        for (int r = 0; r < 2; r++) dots[r] += outs.get(tile.row(r), column) * douts.get(tile.row(r), column);
    }
    query.set_delta(dots, tile, g);

    Accumulator dq = {};
    for (int step = 0; step < steps; step++) {
        Scores s, dp;
        QueryBits bits;
        bits.read(tile.bits(tile.first_row(), step * STEP), step * STEP);
        products.begin(step);
        products.scores(s, 0);
        mask_scores(s, tile, step * STEP);
        query.weights(s);
        products.scores(dp, 1);
        query.gradient(s, dp, bits);
        products.accumulate(dq, dp, 0);
    }

    __shared__ float sums[WARPS][WIDTH];
    tile.store_gradient(dq, SCALE * dropout_scale(a), g, QUERY, first_column());
    tile.store_column_sums(dq, g, QUERY, sums, [] { __syncthreads(); }, first_column());
}
