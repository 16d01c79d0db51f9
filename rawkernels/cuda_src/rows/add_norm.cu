// total = residual + dropout(x + bias);  out = LayerNorm(total)
//
// One pass: the row stays in registers between the sum and the norm. `total` and `stats` may be null.
//
// Rows go from last to first. The product before ends on the last rows and the one after begins on the
// first, so both hand-overs find part of their data in L2.
//
// Constants
//     BIAS        whether there is one
//     DROPOUT     likewise
//     RESIDUAL    likewise
//     NORM        likewise
#include "rows/row.cuh"

KERNEL __launch_bounds__(THREADS)
    add_norm(const T* x, const T* bias, const T* residual, const T* gain, const T* shift, float eps, T* total,
             T* out, float2* stats, int rows, const __grid_constant__ Dropout dropout) {
    await_previous_kernel();
    int row = (gridDim.x - 1 - blockIdx.x) * TEAMS + team_id();
    if (row >= rows) return;  // a team of several warps has its block to itself

    Chunk xs[CHUNKS], residuals[CHUNKS], biases[CHUNKS];
    FOR_CHUNKS (c) {
        xs[c] = load_chunk_once(x, row, c);
        if (RESIDUAL) residuals[c] = load_chunk_once(residual, row, c);
        if (BIAS) biases[c] = load_chunk(bias, 0, c);
    }

    DropoutBits bits(dropout);
    Row sum;
    FOR_CHUNKS (c) {
        FOR_VECTOR (i) sum[c][i] = BIAS ? xs[c][i] + biases[c][i] : xs[c][i];
        if (DROPOUT) drop_chunk(sum[c], bits, row, c);
        if (RESIDUAL)
            FOR_VECTOR (i) sum[c][i] += residuals[c][i];
        if (total) store_chunk(total, row, c, sum[c], !NORM);
        if (BIAS || DROPOUT || RESIDUAL) round_to_storage(sum[c]);
    }

    if (NORM) {
        float2 moments = layer_norm(sum, gain, shift, eps);
        FOR_CHUNKS (c) store_chunk(out, row, c, sum[c]);
        if (stats && threadIdx.x % TEAM == 0) stats[row] = moments;
    }
}
