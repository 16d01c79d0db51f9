// attention.cu on wgmma and TMA.
//
// A step's scores are queued together with the previous step's values, and its dropout bits are drawn
// while they multiply. Warpgroups queue in turn, so that one's softmax meets another's products.
// In a window each has steps of its own, and they take no turns.
//
// Roles
//     consumers      ROWS / 64 warpgroups, 64 queries each
//     producer       one thread of the last warpgroup, which issues all loads
// Barriers
//     tiles          a ring of TILE_BUFFERS: q
//     steps          a ring of STAGES: k and v
//     named 1 + g    warpgroup g's turn at the tensor cores
//     named 4 + g    joins warpgroup g's four warps, which stage their CODES in place of q
#include "attention/attention_lazy_softmax.cuh"
#include "attention/attention_pipeline.cuh"

struct Memory {
    TileOperand q[TILE_BUFFERS];
    StepOperand k[STAGES], v[STAGES];
    Rings rings;
    CodeWriter writer;
};

constexpr int WARPGROUPS = WARPS / 4;
// Whether the ring is long enough to wait for the next step's operands while this step's products run.
constexpr bool WAIT_AHEAD = STAGES > 3 && !WINDOWED;

DEVICE void take_turn(int group) {
    if (!WINDOWED) sync_named(1 + group, 256);
}

DEVICE void pass_turn(int group) {
    if (!WINDOWED) arrive_named(group + 1 < WARPGROUPS ? group + 2 : 1, 256);
}

// The codes are those of the stored values, from which quantize.cu writes them again if it must.
DEVICE void store_codes(Accumulator& context, const Tile& tile, const Fp8& codes, Memory& m, u32 buffer) {
    UNROLL
    for (int i = 0; i < WIDTH / 2; i += 2) {
        float2 stored = unpack<T>(pack<T>(context[i], context[i + 1]));
        context[i] = stored.x;
        context[i + 1] = stored.y;
    }
    StagedCodes& staged = StagedCodes::within(m.q[buffer], 0);
    sync_named(4 + warp_id() / 4, 128);
    m.writer.put<false>(context, tile, codes, tile.head * HEAD, tile.hidden(), staged);
    sync_named(4 + warp_id() / 4, 128);
    CodeWriter::send(tile, codes, tile.head * HEAD, staged);
    fence_async();
    m.rings.tiles.release(buffer);
}

KERNEL __launch_bounds__(THREADS, 1)
    attention_hopper(const __grid_constant__ TensorMap qkv_tiles, const __grid_constant__ TensorMap qkv_steps,
                     T* out, const __grid_constant__ Attention a, const __grid_constant__ Fp8 codes) {
    Memory& m = shared_memory<Memory>();
    if (threadIdx.x == 0) {
        prefetch_map(qkv_tiles);
        prefetch_map(qkv_steps);
    }
    if (CODES) m.writer.begin<false>(codes, a.tokens, a.heads.value * HEAD, false, true);
    PipelineState<TILE_BUFFERS> buffer;
    PipelineState<STAGES> stage;
    int group = warp_id() / 4, first_row = group * 64;

    auto produce = [&](const Tile& tile) {
        if (tile.empty()) return;
        load_head(m.q[buffer.index], qkv_tiles, m.rings.tiles.acquire(buffer, sizeof(TileOperand)), tile,
                  QUERY, tile.first_row());
        buffer.advance();
#pragma unroll 1
        for (int step = tile.first_key_step(); step < tile.key_steps(); step++, stage.advance()) {
            Barrier& done = m.rings.steps.acquire(stage, 2 * sizeof(StepOperand));
            load_head(m.k[stage.index], qkv_steps, done, tile, KEY, step * STEP);
            load_head(m.v[stage.index], qkv_steps, done, tile, VALUE, step * STEP);
        }
    };

    auto skip_steps = [&](int first, int end) {
        for (int step = first; step < end; step++, stage.advance()) {
            m.rings.steps.wait(stage);
            take_turn(group);
            pass_turn(group);
            m.rings.steps.release(stage.index);
        }
    };

    // A warpgroup whose rows are all past the sequence's end keeps step, and saves the power.
    auto skip_tile = [&](const Tile& tile) {
        m.rings.tiles.release(buffer.index);
        buffer.advance();
        skip_steps(tile.first_key_step(), tile.key_steps());
    };

    auto consume = [&](const Tile& tile, const DropoutBits& source) {
        if (tile.empty()) return;
        m.rings.tiles.wait(buffer);
        int query = tile.first_row() + first_row;
        if (query >= tile.length) return skip_tile(tile);
        int first = tile.keys_from(query) / STEP;
        int end = WINDOWED ? ceil_div(tile.keys_before(query + 64), STEP) : tile.key_steps();
        skip_steps(tile.first_key_step(), first);
        LazySoftmax softmax;
        QueryBits bits;
        Accumulator context = {};
        Scores s;
        Packed p;
        auto while_multiplying = [&](int step) {
            bits.draw(source, tile, step * STEP);
            auto next = stage;
            next.advance();
            if (WAIT_AHEAD && step + 1 < end) m.rings.steps.wait(next);
        };

        m.rings.steps.wait(stage);
        take_turn(group);
        start_scores(s, m.q[buffer.index], first_row, m.k[stage.index]);
        pass_turn(group);
        while_multiplying(first);
        await_products<0>();
        fence_operand(s);
        mask_scores(s, tile, first * STEP);
        softmax.start(s, p);
        bits.apply(p);

        for (int step = first + 1; step < end; step++) {
            u32 previous = stage.index;
            stage.advance();
            if (!WAIT_AHEAD) m.rings.steps.wait(stage);
            take_turn(group);
            start_scores(s, m.q[buffer.index], first_row, m.k[stage.index]);
            start_accumulate(context, p, m.v[previous]);
            pass_turn(group);
            while_multiplying(step);
            await_products<0>();
            fence_operand(s);
            fence_operand(context);
            m.rings.steps.release(previous);
            mask_scores(s, tile, step * STEP);
            softmax.step(s, p, context);
            bits.apply(p);
        }

        start_accumulate(context, p, m.v[stage.index]);
        u32 own_buffer = buffer.index;
        if (!CODES) m.rings.tiles.release(own_buffer);
        await_products<0>();
        fence_operand(context);
        m.rings.steps.release(stage.index);
        buffer.advance();
        stage.advance();
        softmax.finish(context, tile);
        tile.store_rows(context, out, tile.hidden(), tile.head);
        if (CODES) store_codes(context, tile, codes, m, own_buffer);
        skip_steps(end, tile.key_steps());
    };

    run_roles(
        m.rings, [&] { for_each_tile<LAST_TO_FIRST>(a, produce); },
        [&] {
            DropoutBits source(a.dropout);
            if (group == WARPGROUPS - 1) pass_turn(group);
            for_each_tile<LAST_TO_FIRST>(a, [&](const Tile& tile) { consume(tile, source); });
            if (group == 0) take_turn(group);  // leaves no arrival unanswered
        });
}
