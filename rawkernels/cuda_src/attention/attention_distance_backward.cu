// attention_dq.cu and attention_dkv.cu with DeBERTa's scores. Beside ds k, dq gets ds K[distance], and
// beside dsᵀ q, dk gets dsᵀ Q[distance]. Both follow `attention_deltas` of attention_diagonals.cu.
#include "attention/attention_pair.cuh"

KERNEL __launch_bounds__(THREADS, BLOCKS)
    attention_distance_dq(const Inputs inputs, const __grid_constant__ Attention a,
                          const __grid_constant__ Gradients g) {
    await_previous_kernel();
    Tile tile(a, blockIdx.x);
    if (tile.empty()) return;

    PairMemory& memory = PairMemory::open();
    Bands bands(memory, inputs, tile.hidden(), tile.head);
    Pair pair(memory, bands, inputs, tile);
    Accumulator dq[1] = {};

#pragma unroll 1
    for (int step = 0; step < tile.key_steps(); step++) {
        Scores p[1], ds[1];
        pair.gradient(tile.index, step, p, ds, g);
        pair.add_dq(dq, ds[0]);
    }
    tile.store_gradient(dq[0], SCALE * dropout_scale(a), g, QUERY, first_column());
}

KERNEL __launch_bounds__(THREADS, BLOCKS)
    attention_distance_dkv(const Inputs inputs, const __grid_constant__ Attention a,
                           const __grid_constant__ Gradients g) {
    await_previous_kernel();
    Tile tile(a, gridDim.x - 1 - blockIdx.x);
    if (tile.empty()) return;

    PairMemory& memory = PairMemory::open();
    Bands bands(memory, inputs, tile.hidden(), tile.head);
    Pair pair(memory, bands, inputs, tile);
    Accumulator dk[1] = {}, dv[1] = {};

#pragma unroll 1
    for (int step = 0; step < tile.query_steps(); step++) {
        Scores p[1], ds[1];
        pair.gradient(step, tile.index, p, ds, g);
        pair.add_dkv(dk, dv, p[0], ds[0]);
    }
    tile.store_gradient(dk[0], SCALE * dropout_scale(a), g, KEY, first_column());
    tile.store_gradient(dv[0], dropout_scale(a), g, VALUE, first_column());
}
