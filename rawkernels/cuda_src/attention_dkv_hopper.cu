// attention_dkv.cu on wgmma and TMA; attention_pipeline.cuh lists the roles and barriers.
// Dropout bits are stored by query and needed by key: ldmatrix transposes them on the way in.
#include "attention_pipeline.cuh"

static_assert(ROWS == KEY_BLOCK);

// Whether the registers can hold all of a step's inputs while the last step's products still run.
constexpr bool ROOMY = WIDTH + 2 * STEP <= 192;

struct Memory {
    TileOperand k[TILE_BUFFERS], v[TILE_BUFFERS];
    StepOperand q[STAGES], dout[STAGES];
    uint4 bits[STAGES][STEP];
    Queries queries[STAGES][STEP / 16];
    float sums[2][WARPS][WIDTH];
    Rings rings;
};

KERNEL __launch_bounds__(THREADS, 1) attention_dkv_hopper(
    const __grid_constant__ TensorMap qkv_tiles, const __grid_constant__ TensorMap qkv_steps,
    const __grid_constant__ TensorMap dout_steps, const __grid_constant__ Attention a,
    const __grid_constant__ Gradients g) {
    Memory& m = shared_memory<Memory>();
    Cursor<TILE_BUFFERS> buffer;
    Cursor<STAGES> stage;
    int first_row = warp_id() / 4 * 64;
    int turn = 0;

    auto produce = [&](const Tile& tile) {
        if (tile.empty()) return;
        Barrier& loaded = m.rings.tiles.acquire(buffer, 2 * sizeof(TileOperand));
        load_head(m.k[buffer.index], qkv_tiles, loaded, tile, KEY, tile.first_row());
        load_head(m.v[buffer.index], qkv_tiles, loaded, tile, VALUE, tile.first_row());
        buffer.advance();
#pragma unroll 1
        for (int step = tile.first_query_step(); step < tile.query_steps(); step++, stage.advance()) {
            constexpr int BYTES = 2 * sizeof(StepOperand) + sizeof(m.queries[0]) + DROPOUT * sizeof(m.bits[0]);
            Barrier& done = m.rings.steps.acquire(stage, BYTES);
            load_head(m.q[stage.index], qkv_steps, done, tile, QUERY, step * STEP);
            load_head(m.dout[stage.index], dout_steps, done, tile, 0, step * STEP);
            load_bytes(m.queries[stage.index], tile.queries(g, step * STEP), sizeof(m.queries[0]), done);
            if (DROPOUT) load_bytes(m.bits[stage.index], tile.bits(step * STEP, tile.first_row()), sizeof(m.bits[0]), done);
        }
    };

    auto consume = [&](const Tile& tile) {
        if (tile.empty()) return;
        KeyGradient key(tile);
        m.rings.tiles.wait(buffer);

        int previous = -1;
        Accumulator dk = {}, dv = {};
        int first = tile.first_query_step(), end = tile.query_steps();
        __builtin_assume(first < end);
        for (int step = first; step < end; step++, stage.advance()) {
            Scores s, dp;
            Packed p, ds;
            Columns lse, delta;
            u32 bits[STEP / 8];
            auto read_for_gradient = [&] {
                delta.read(m.queries[stage.index], &Queries::delta);
                if (DROPOUT) UNROLL for (int n = 0; n < STEP / 8; n += 4)
                    load_matrices_transposed(bits + n, shared_address(&m.bits[stage.index][8 * n + lane_id()]));
            };

            m.rings.steps.wait(stage);
            lse.read(m.queries[stage.index], &Queries::lse);  // early: products keep shared memory busy
            if (ROOMY) read_for_gradient();
            start_scores(s, m.k[buffer.index], first_row, m.q[stage.index]);
            start_scores(dp, m.v[buffer.index], first_row, m.dout[stage.index]);
            await_products<1>(), pin(s);
            if (ROOMY && previous >= 0) m.rings.steps.release(previous);
            key.weights(s, lse, step * STEP);
            if (!ROOMY) read_for_gradient();
            await_products<0>(), pin(dp);
            key.gradient(s, dp, delta, bits);
            pack_fragment(s, p), pack_fragment(dp, ds);
            start_accumulate(dv, p, m.dout[stage.index]);
            start_accumulate(dk, ds, m.q[stage.index]);
            previous = stage.index;
            if (!ROOMY) await_products<0>(), pin(dv), pin(dk), m.rings.steps.release(previous);
        }
        if (ROOMY) await_products<0>(), pin(dv), pin(dk), m.rings.steps.release(previous);
        m.rings.tiles.release(buffer.index);
        buffer.advance();

        tile.store_gradient(dk, SCALE * dropout_scale(a), g, KEY);
        tile.store_gradient(dv, dropout_scale(a), g, VALUE);
        tile.store_column_sums(dv, g, VALUE, m.sums[turn ^= 1], sync_warpgroup);
    };

    run_roles(m.rings, [&] { for_each_tile<FIRST_TO_LAST>(a, produce); }, [&] { for_each_tile<FIRST_TO_LAST>(a, consume); });
}
