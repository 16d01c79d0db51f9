// attention_dkv.cu on wgmma and TMA. The arithmetic is in attention_keys.cuh.
//
// Roles
//     consumers      ROWS / 64 warpgroups, 64 keys each
//     producer       one thread of the last warpgroup, which issues all loads
// Barriers
//     tiles          a ring of TILE_BUFFERS: k and v
//     steps          a ring of STAGES: q, dout, dropout bits, lse and delta
//     named 1 + g    joins warpgroup g's four warps, before they reuse v or add up the bias sums
#include "attention/attention_keys.cuh"

KERNEL __launch_bounds__(THREADS, 1)
    attention_dkv_hopper(const __grid_constant__ TensorMap qkv_tiles,
                         const __grid_constant__ TensorMap qkv_steps,
                         const __grid_constant__ TensorMap dout_steps, const __grid_constant__ Attention a,
                         const __grid_constant__ Gradients g, int again) {
    SplitMemory& m = shared_memory<SplitMemory>();
    if (CODES && !GradientCodes::begin(m.writer, a, g, again, false)) return;
    KeyPipeline<SplitMemory> keys{m};
    NoHandover handover;

    auto produce = [&](const Tile& tile) {
        keys.load_with_queries(tile, qkv_tiles, qkv_steps, dout_steps, g);
    };
    auto consume = [&](const Tile& tile) {
        if (tile.empty()) return;
        TurnBack turn_back(tile, g);
        Accumulator dk = {}, dv = {};
        keys.multiply(dk, dv, tile, handover);
        turn_back(dk);
        keys.store(dk, dv, tile, g);
    };
    run_roles(
        m.rings, [&] { for_each_tile<FIRST_TO_LAST>(a, produce); },
        [&] { for_each_tile<FIRST_TO_LAST>(a, consume); });
}
