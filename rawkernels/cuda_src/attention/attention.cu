// Flash attention on packed tokens, forward. A block takes a tile of queries and streams the keys and
// values past it, so scores never leave the registers. It reads QKV in place.
#include "attention/attention_operands.cuh"

KERNEL __launch_bounds__(THREADS, BLOCKS)
    attention(const T* qkv, T* out, const __grid_constant__ Attention a) {
    await_previous_kernel();
    Tile tile(a, gridDim.x - 1 - blockIdx.x);  // the last tokens are the ones still in L2
    if (tile.empty()) return;

    Operands<1> operands{dynamic_memory<Operands<1>::Memory>(),
                         {third_of(qkv, tile, QUERY)},
                         {third_of(qkv, tile, KEY), third_of(qkv, tile, VALUE)}};
    DropoutBits source(a.dropout);
    QueryBits bits[FRAGMENTS];
    RunningSoftmax softmax[FRAGMENTS];
    Accumulator context[FRAGMENTS] = {};

    auto attend = [&](int first_key) {
        Scores s[FRAGMENTS];
        Weights p[FRAGMENTS];
        operands.scores(s, 0);
        if (WINDOWED || first_key % KEY_BLOCK == 0) {  // tested here once, so that the draws can overlap
            UNROLL
            for (int f = 0; f < FRAGMENTS; f++) bits[f].draw(source, fragment_of(tile, f), first_key);
        } else {
            UNROLL
            for (int f = 0; f < FRAGMENTS; f++) bits[f].next_step();
        }
        UNROLL
        for (int f = 0; f < FRAGMENTS; f++) mask_scores(s[f], fragment_of(tile, f), first_key);
        UNROLL
        for (int f = 0; f < FRAGMENTS; f++) {
            softmax[f].step(s[f]);
            softmax[f].rescale(context[f]);
            p[f].set(s[f]);
            bits[f].apply(p[f].words);
        }
        operands.accumulate(context, p, 1);
    };

    operands.start_tile(tile.first_row(), tile.first_key_step());
    operands.await_tile();
    for (int step = tile.first_key_step(), steps = tile.key_steps(); step < steps; step++) {
        bool more = step + 1 < steps;
        if (more) operands.start_step(step + 1);
        if (has_work(tile, step)) attend(step * STEP);
        if (more) operands.await_step();
    }

    UNROLL
    for (int f = 0; f < FRAGMENTS; f++) {
        Tile rows = fragment_of(tile, f);
        softmax[f].finish(context[f], rows);
        rows.store_rows(context[f], out, tile.hidden(), tile.head, first_column());
    }
}
