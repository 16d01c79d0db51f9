// Attention backward, second half: dk and dv for a tile of keys, with their bias sums. Scores are
// computed transposed, so that they are the next products' left operands as they lie in the registers.
#include "attention/attention_products.cuh"

KERNEL __launch_bounds__(32 * WARPS, 1)
    attention_dkv(const T* qkv, const T* dout, const __grid_constant__ Attention a,
                  const __grid_constant__ Gradients g) {
    await_previous_kernel();
    Tile tile(a, blockIdx.x);
    if (tile.empty()) return;

    int first = tile.first_query_step(), end = tile.query_steps();
    Products<2> products(tile, {third_of(qkv, tile, KEY), third_of(qkv, tile, VALUE)},
                         third_of(qkv, tile, QUERY), head_of(dout, tile, tile.hidden()), first, end);
    KeyGradient key(tile);
    Accumulator dk = {}, dv = {};

    for (int step = first; step < end; step++) {
        u32 bits[STEP / 8];
        if (DROPOUT) {
            auto halves =
                reinterpret_cast<const u16*>(tile.bits(step * STEP + fragment_column(), tile.first_row())) +
                fragment_row();
            UNROLL
            for (int n = 0; n < STEP / 8; n++) bits[n] = halves[64 * n] | u32(halves[64 * n + 8]) << 16;
        }
        const Queries* queries = tile.queries(g, step * STEP);
        Columns lse, delta;
        Scores s, dp;
        lse.read(queries, &Queries::lse);
        products.begin(step);
        products.scores(s, 0);
        key.weights(s, lse, step * STEP);
        delta.read(queries, &Queries::delta);
        products.scores(dp, 1);
        key.gradient(s, dp, delta, bits);
        products.accumulate(dv, s, 1);
        products.accumulate(dk, dp, 0);
    }

    __shared__ float sums[WARPS][WIDTH];
    tile.store_gradient(dk, SCALE * dropout_scale(a), g, KEY, first_column());
    tile.store_gradient(dv, dropout_scale(a), g, VALUE, first_column());
    tile.store_column_sums(dv, g, VALUE, sums, [] { __syncthreads(); }, first_column());
}
