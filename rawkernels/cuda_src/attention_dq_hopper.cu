// attention_dq.cu on wgmma and TMA; attention_pipeline.cuh lists the roles and barriers.
// The exponentials run while dp is multiplied.
#include "attention_pipeline.cuh"

struct Memory {
    TileOperand q[TILE_BUFFERS], dout[TILE_BUFFERS], out[TILE_BUFFERS];
    StepOperand k[STAGES], v[STAGES];
    uint4 bits[STAGES][ROWS];
    float sums[2][WARPS][WIDTH];
    Rings rings;
};

// A thread's share of the dot products of its two rows.
DEVICE void row_dots(float (&dots)[2], const TileOperand& left, const TileOperand& right) {
    u32 x[DEPTH][4], y[DEPTH][4];
    load_fragments(x, left), load_fragments(y, right);
    UNROLL for (int i = 0; i < 4 * DEPTH; i++) {
        float2 a = unpack<T>(x[i / 4][i % 4]), b = unpack<T>(y[i / 4][i % 4]);
        dots[i % 2] = fmaf(a.x, b.x, fmaf(a.y, b.y, dots[i % 2]));
    }
}

KERNEL __launch_bounds__(THREADS, 1) attention_dq_hopper(
    const __grid_constant__ TensorMap qkv_tiles, const __grid_constant__ TensorMap qkv_steps,
    const __grid_constant__ TensorMap out_tiles, const __grid_constant__ TensorMap dout_tiles,
    const __grid_constant__ Attention a, const __grid_constant__ Gradients g) {
    Memory& m = shared_memory<Memory>();
    Cursor<TILE_BUFFERS> buffer;
    Cursor<STAGES> stage;
    int turn = 0;

    auto produce = [&](const Tile& tile) {
        if (tile.empty()) return;
        Barrier& loaded = m.rings.tiles.acquire(buffer, 3 * sizeof(TileOperand));
        load_head(m.q[buffer.index], qkv_tiles, loaded, tile, QUERY, tile.first_row());
        load_head(m.dout[buffer.index], dout_tiles, loaded, tile, 0, tile.first_row());
        load_head(m.out[buffer.index], out_tiles, loaded, tile, 0, tile.first_row());
        buffer.advance();
#pragma unroll 1
        for (int step = 0; step < tile.key_steps(); step++, stage.advance()) {
            Barrier& done = m.rings.steps.acquire(stage, 2 * sizeof(StepOperand) + DROPOUT * sizeof(m.bits[0]));
            load_head(m.k[stage.index], qkv_steps, done, tile, KEY, step * STEP);
            load_head(m.v[stage.index], qkv_steps, done, tile, VALUE, step * STEP);
            if (DROPOUT) load_bytes(m.bits[stage.index], tile.bits(tile.first_row(), step * STEP), sizeof(m.bits[0]), done);
        }
    };

    auto consume = [&](const Tile& tile) {
        tile.clear_spare_slot(g);
        if (tile.empty()) return;
        QueryGradient query(tile);
        m.rings.tiles.wait(buffer);
        float dots[2] = {};
        row_dots(dots, m.out[buffer.index], m.dout[buffer.index]);
        Resident q(m.q[buffer.index]), dout(m.dout[buffer.index]);
        if (IN_REGISTERS) m.rings.tiles.release(buffer.index);
        query.set_delta(dots, tile, g);

        int previous = -1;
        Accumulator dq = {};
        int steps = tile.key_steps();
        __builtin_assume(steps > 0);
        for (int step = 0; step < steps; step++, stage.advance()) {
            Scores s, dp;
            Packed ds;
            QueryBits bits;
            m.rings.steps.wait(stage);
            take_turn();
            q.start_scores(s, m.k[stage.index]);
            dout.start_scores(dp, m.v[stage.index]);
            pass_turn();
            bits.read(&m.bits[stage.index][0].x, step * STEP);
            await_products<1>(), pin(s);
            if (OVERLAP && previous >= 0) m.rings.steps.release(previous);
            mask_scores(s, tile, step * STEP);
            query.weights(s);
            await_products_after(s, m.rings, stage), pin(dp);
            query.gradient(s, dp, bits);
            pack_fragment(dp, ds);
            start_accumulate(dq, ds, m.k[stage.index]);
            previous = stage.index;
            if (!OVERLAP) await_products<0>(), pin(dq), m.rings.steps.release(stage.index);
        }
        if (OVERLAP) await_products<0>(), pin(dq), m.rings.steps.release(previous);
        if (!IN_REGISTERS) m.rings.tiles.release(buffer.index);
        buffer.advance();

        tile.store_gradient(dq, SCALE * dropout_scale(a), g, QUERY);
        tile.store_column_sums(dq, g, QUERY, m.sums[turn ^= 1], sync_consumers);
    };

    run_roles(m.rings, [&] { for_each_tile(a, produce); }, [&] { for_each_tile(a, consume); });
}
