// The dropout bits that attention's forward pass draws, without the attention.
#include "attention/attention_softmax.cuh"

KERNEL __launch_bounds__(32 * WARPS) attention_bits(const __grid_constant__ Attention a) {
    await_previous_kernel();
    Tile tile(a, blockIdx.x);
    if (tile.empty()) return;
    DropoutBits source(a.dropout);
    QueryBits bits;
    for (int step = tile.first_key_step(); step < tile.key_steps(); step++)
        bits.draw(source, tile, step * STEP);
}
