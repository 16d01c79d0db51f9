// Flash attention on packed tokens, forward. A block takes a tile of queries and streams the keys and
// values past it, so scores never leave the registers. It reads QKV in place.
#include "attention/attention_products.cuh"

KERNEL __launch_bounds__(32 * WARPS) attention(const T* qkv, T* out, const __grid_constant__ Attention a) {
    await_previous_kernel();
    Tile tile(a, blockIdx.x);
    if (tile.empty()) return;

    int steps = tile.key_steps();
    Products<1> products(tile, {third_of(qkv, tile, QUERY)}, third_of(qkv, tile, KEY),
                         third_of(qkv, tile, VALUE), 0, steps);
    DropoutBits source(a.dropout);
    QueryBits bits;
    RunningSoftmax softmax;
    Accumulator context = {};

    for (int step = 0; step < steps; step++) {
        Scores s;
        bits.draw(source, tile, step * STEP);
        products.begin(step);
        products.scores(s, 0);
        mask_scores(s, tile, step * STEP);
        softmax.step(s);
        softmax.rescale(context);
        UNROLL
        for (int i = 0; i < SCORES; i++)
            if (!bits.keeps(i)) s[i] = 0;
        products.accumulate(context, s, 1);
    }

    softmax.finish(context, tile);
    tile.store_rows(context, out, tile.hidden(), first_column());
}
