// attention_dkv.cu on wgmma and TMA; attention_pipeline.cuh lists the roles and barriers.
#include "attention/attention_keys.cuh"

KERNEL __launch_bounds__(THREADS, 1)
    attention_dkv_hopper(const __grid_constant__ TensorMap qkv_tiles,
                         const __grid_constant__ TensorMap qkv_steps,
                         const __grid_constant__ TensorMap dout_steps, const __grid_constant__ Attention a,
                         const __grid_constant__ Gradients g) {
    KeyMemory& m = shared_memory<KeyMemory>();
    KeyPipeline keys{m};
    Alone alone;

    auto produce = [&](const Tile& tile) {
        keys.load(tile, qkv_tiles, qkv_steps, dout_steps, USUAL, sizeof(m.queries[0]),
                  [&](int step, Barrier& done) {
                      load_bytes(m.queries[keys.stage.index], tile.queries(g, step * STEP),
                                 sizeof(m.queries[0]), done);
                  });
    };
    auto consume = [&](const Tile& tile) { keys.multiply(tile, g, alone); };
    run_roles(
        m.rings, [&] { for_each_tile<FIRST_TO_LAST>(a, produce); },
        [&] { for_each_tile<FIRST_TO_LAST>(a, consume); });
}
