// attention_dq.cu on wgmma and TMA.
//
// The exponentials run while dp is multiplied, and a step's scores are queued behind the last one's dq.
//
// Roles
//     consumers      ROWS / 64 warpgroups, 64 queries each
//     producer       one thread of the last warpgroup, which issues all loads
// Barriers
//     tiles          a ring of TILE_BUFFERS: q, dout and out
//     steps          a ring of STAGES: k, v and dropout bits
//     named 1 + g    joins warpgroup g's four warps, before they reuse out or add up the bias sums
#include "attention/attention_pipeline.cuh"

struct Memory {
    TileOperand q[TILE_BUFFERS], dout[TILE_BUFFERS], out[TILE_BUFFERS];
    StepOperand k[STAGES], v[STAGES];
    uint4 bits[STAGES][ROWS];
    float sums[2][WARPS][WIDTH];
    Rings rings;
    CodeWriter writer;
};

// A thread's share of the dot products of its two rows.
DEVICE void row_dots(float (&dots)[2], const TileOperand& left, const TileOperand& right) {
    UNROLL
    for (int k = 0; k < DEPTH; k++) {
        u32 x[4], y[4];
        load_matrices(x, left.fragment_address(threadIdx.x / 32 * 16, 16 * k));
        load_matrices(y, right.fragment_address(threadIdx.x / 32 * 16, 16 * k));
        UNROLL
        for (int i = 0; i < 4; i++) {
            float2 a = unpack<T>(x[i]), b = unpack<T>(y[i]);
            dots[i % 2] = fmaf(a.x, b.x, fmaf(a.y, b.y, dots[i % 2]));
        }
    }
}

KERNEL __launch_bounds__(THREADS, 1)
    attention_dq_hopper(const __grid_constant__ TensorMap qkv_tiles,
                        const __grid_constant__ TensorMap qkv_steps,
                        const __grid_constant__ TensorMap out_tiles,
                        const __grid_constant__ TensorMap dout_tiles, const __grid_constant__ Attention a,
                        const __grid_constant__ Gradients g, int again) {
    Memory& m = shared_memory<Memory>();
    if (CODES && !GradientCodes::begin(m.writer, a, g, again, true)) return;
    PipelineState<TILE_BUFFERS> buffer;
    PipelineState<STAGES> stage;
    int first_row = warp_id() / 4 * 64;
    int sums_buffer = 0;

    auto produce = [&](const Tile& tile) {
        if (tile.empty()) return;
        Barrier& loaded = m.rings.tiles.acquire(buffer, 3 * sizeof(TileOperand));
        load_head(m.q[buffer.index], qkv_tiles, loaded, tile, QUERY, tile.first_row());
        load_head(m.dout[buffer.index], dout_tiles, loaded, tile, QUERY, tile.first_row());
        load_head(m.out[buffer.index], out_tiles, loaded, tile, QUERY, tile.first_row());
        buffer.advance();
#pragma unroll 1
        for (int step = tile.first_key_step(); step < tile.key_steps(); step++, stage.advance()) {
            Barrier& done =
                m.rings.steps.acquire(stage, 2 * sizeof(StepOperand) + DROPOUT * sizeof(m.bits[0]));
            load_head(m.k[stage.index], qkv_steps, done, tile, KEY, step * STEP);
            load_head(m.v[stage.index], qkv_steps, done, tile, VALUE, step * STEP);
            if (DROPOUT)
                load_bytes(m.bits[stage.index], tile.bits(tile.first_row(), step * STEP), sizeof(m.bits[0]),
                           done);
        }
    };

    auto consume = [&](const Tile& tile) {
        tile.clear_spare_slot(g);
        if (tile.empty()) return;
        QueryGradient query(tile);
        TurnBack turn_back(tile, g);
        m.rings.tiles.wait(buffer);
        float dots[2] = {};
        row_dots(dots, m.out[buffer.index], m.dout[buffer.index]);
        query.set_delta(dots, tile, g);

        int previous = -1;
        Accumulator dq = {};
        int first = tile.first_key_step(), end = tile.key_steps();
        __builtin_assume(first < end);
        for (int step = first; step < end; step++, stage.advance()) {
            Scores s, dp;
            Packed ds;
            QueryBits bits;
            m.rings.steps.wait(stage);
            start_scores(s, m.q[buffer.index], first_row, m.k[stage.index]);
            start_scores(dp, m.dout[buffer.index], first_row, m.v[stage.index]);
            bits.read(&m.bits[stage.index][0].x, step * STEP);
            await_products<1>();
            fence_operand(s);
            if (previous >= 0) m.rings.steps.release(previous);
            mask_scores(s, tile, step * STEP);
            query.weights(s);
            fence_operand(s);
            m.rings.scheduling_fence.pass();
            await_products<0>();
            fence_operand(dp);
            query.gradient(s, dp, bits);
            pack_fragment(dp, ds);
            start_accumulate(dq, ds, m.k[stage.index]);
            previous = stage.index;
        }
        await_products<0>();
        fence_operand(dq);
        m.rings.steps.release(previous);
        u32 own_buffer = buffer.index;
        if (!CODES) m.rings.tiles.release(own_buffer);
        buffer.advance();

        turn_back(dq);
        if (CODES) {
            store_query_codes(dq, tile, g, m.writer, StagedCodes::within(m.out[own_buffer], 0));
            fence_async();
            m.rings.tiles.release(own_buffer);
        } else {
            tile.store_gradient(dq, SCALE * dropout_scale(a), g, QUERY);
        }
        if (BIAS_SUMS) tile.store_column_sums(dq, g, QUERY, m.sums[sums_buffer ^= 1], sync_warpgroup);
    };

    run_roles(
        m.rings, [&] { for_each_tile<LAST_TO_FIRST>(a, produce); },
        [&] { for_each_tile<LAST_TO_FIRST>(a, consume); });
}
