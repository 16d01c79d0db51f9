// attention.cu with DeBERTa's scores, q . k + q . K[distance] + k . Q[distance]. A block takes a tile of
// queries, and pairs it with each tile of keys.
#include "attention/attention_pair.cuh"

KERNEL __launch_bounds__(THREADS, BLOCKS)
    attention_distance(const Inputs inputs, T* out, const __grid_constant__ Attention a) {
    await_previous_kernel();
    Tile tile(a, gridDim.x - 1 - blockIdx.x);  // the last tokens are the ones still in L2
    if (tile.empty()) return;

    PairMemory& memory = PairMemory::open();
    Bands bands(memory, inputs, tile.hidden(), tile.head);
    Pair pair(memory, bands, inputs, tile);
    QueryBits bits;
    RunningSoftmax softmax;
    Accumulator context[1] = {};

#pragma unroll 1
    for (int step = 0; step < tile.key_steps(); step++) {
        Scores s[1];
        pair.move_to<false>(tile.index, step, [&] { bits.draw(DropoutBits(a.dropout), tile, step * STEP); });
        pair.scores(s);
        softmax.step(s[0]);
        softmax.rescale(context[0]);
        bits.apply(s[0]);
        pair.add_context(context, s[0]);
    }
    softmax.finish(context[0], tile);
    tile.store_rows(context[0], out, tile.hidden(), tile.head, first_column());
}
