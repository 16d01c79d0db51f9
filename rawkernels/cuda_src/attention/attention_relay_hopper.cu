// Attention's backward in five products, for sequences too long to give a block a whole head. A block takes
// a tile of keys, and adds its share of each step's dq to sums in L2. There it waits for its turn, which
// comes after the tile before it, so the sums have a fixed order.
//
// With ANY_ORDER it does not wait. And the last tiles, which would leave some blocks idle, are then cut into
// parts by queries, which add up their dk and dv in L2 too.
//
// `attention_start_relay` comes before the main kernel, and `attention_finish_relay` after it.
//
// Roles
//     keys           warpgroups 0 and 1 compute dk and dv, and leave each step's ds in shared memory
//     queries        warpgroup 2 adds ds k to the sums
//     producer       one thread of warpgroup 3, which takes tiles and issues all loads
// Barriers
//     tiles          a ring of TILE_BUFFERS: a tile's place, k and v, from the producer to keys and queries
//     steps          a ring of STAGES: q, dout, dropout bits, lse and delta
//     ds_ring        a ring of DS_BUFFERS, from keys to queries
//     named 1 + g    joins warpgroup g's four warps, before they reuse v or add up the bias sums
//
// Constants
//     ANY_ORDER    whether tiles add to the sums as they come, so that the results' last bits vary
#include "attention/attention_handover.cuh"

constexpr int KEY_REGISTERS = 208, QUERY_REGISTERS = 64, PRODUCER_REGISTERS = 32;
constexpr int DS_BUFFERS = 3;
constexpr int TURN_STEPS = 4;  // a turn needs a fence, which takes most of a step's time

struct Place {
    int sequence, head, index;  // a sequence of -1 says that no tile is left
    int cut;                    // which of the tiles that are cut, or negative for a whole one
    int2 part;                  // for `Tile`
};

struct Memory : SplitMemory {
    SharedGradient ds[DS_BUFFERS];
    Ring<DS_BUFFERS> ds_ring;
    Place places[TILE_BUFFERS];
};

// The gradient of 16 rows, as a warp's registers hold it.
struct alignas(128) Sums {
    static constexpr int QUADS = WIDTH / 8;

    float4 quads[QUADS][32];
    u32 turn;  // the index of the tile that is to add next

    DEVICE void write(const Accumulator& x) {
        UNROLL
        for (int n = 0; n < QUADS; n++) __stcg(&quads[n][lane_id()], reinterpret_cast<const float4*>(x)[n]);
    }

    DEVICE void add(const Accumulator& x) {
        UNROLL
        for (int n = 0; n < QUADS; n++)
            asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(
                             __cvta_generic_to_global(&quads[n][lane_id()])),
                         "f"(x[4 * n]), "f"(x[4 * n + 1]), "f"(x[4 * n + 2]), "f"(x[4 * n + 3])
                         : "memory");
    }

    DEVICE void read(Accumulator& x) const {
        UNROLL
        for (int n = 0; n < QUADS; n++) reinterpret_cast<float4*>(x)[n] = __ldcs(&quads[n][lane_id()]);
    }

    DEVICE u32 read_turn() const {
        u32 index;
        asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];"
                     : "=r"(index)
                     : "l"(__cvta_generic_to_global(&turn))
                     : "memory");
        return index;
    }

    DEVICE void set_turn(u32 index) {
        if (lane_id() == 0)
            asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(__cvta_generic_to_global(&turn)),
                         "r"(index)
                         : "memory");
    }
};

struct CutTile {
    Sums dk[WARPS], dv[WARPS];
};

DEVICE Tile tile_at(const Attention& a, const Place& place) {
    Tile tile(a, place.sequence, place.head);
    tile.index = place.index;
    if (ANY_ORDER) tile.part = place.part;
    return tile;
}

struct Relay {
    Sums* sums;  // of dq: one for each of `Gradients::queries`
    CutTile* cut_tiles;
    u32* taken;  // how many tiles and parts
    u32 band;    // heads whose tiles are taken in turn
    u32 whole;   // tiles that are not cut
    u32 parts;   // of each later one

    DEVICE Sums& of(const Tile& tile, const Gradients& g, int query) const {
        return sums[tile.queries(g, query) - g.queries];
    }

    // A tile waits only for one that a running block has taken before, so there is no deadlock even if the
    // card is shared. That one is `band` tiles ahead, and seldom keeps it waiting.
    DEVICE Place place(const Attention& a, u32 number) const {
        u32 heads = a.sequences * a.heads.value;
        if (number >= heads * a.tiles.value) return {-1};
        u32 first = number / (band * a.tiles.value) * band, width = min(band, heads - first);
        u32 in_band = number - first * a.tiles.value, head;
        u32 sequence = a.heads.divide(first + in_band % width, head);
        return {int(sequence), int(head), int(in_band / width), int(number - whole)};
    }

    DEVICE Place take(const Attention& a) const {
        while (true) {
            u32 ticket = atomicAdd(taken, 1);
            if (!ANY_ORDER || ticket < whole) return place(a, ticket);
            Place found = place(a, whole + (ticket - whole) / parts);
            if (found.sequence < 0) return found;
            Tile tile = tile_at(a, found);
            if (tile.empty()) continue;
            int end = tile.query_steps(), each = ceil_div(end - tile.first_query_step(), parts);
            int first = tile.first_query_step() + (ticket - whole) % parts * each;
            found.part = {first, min(first + each, end)};
            if (first < end) return found;
        }
    }
};

// For a tile of queries: stores their lse and delta = dout . out, and prepares their sums.
KERNEL __launch_bounds__(32 * WARPS)
    attention_start_relay(const T* out, const T* dout, const __grid_constant__ Attention a,
                          const __grid_constant__ Gradients g, const Relay relay) {
    await_previous_kernel();
    if (blockIdx.x == 0 && threadIdx.x == 0) *relay.taken = 0;
    alignas(16) Accumulator zeros = {};
    if (ANY_ORDER && blockIdx.x >= relay.whole) {
        CutTile& cut = relay.cut_tiles[blockIdx.x - relay.whole];
        cut.dk[threadIdx.x / 32].write(zeros);
        cut.dv[threadIdx.x / 32].write(zeros);
    }
    Tile tile(a, gridDim.x - 1 - blockIdx.x);
    if (tile.empty()) return;
    float dots[2] = {};
    UNROLL
    for (int i = 0; i < WIDTH / 16; i++) {
        int r = i % 2, column = i / 2 * 32 + lane_id() % 4 * 8;
        if (tile.row(r) >= tile.length || column >= HEAD) continue;
        i64 at = i64(tile.start + tile.row(r)) * tile.hidden() + tile.head * HEAD + column;
        auto x = load_once<8>(out + at), y = load<8>(dout + at);
        UNROLL
        for (int j = 0; j < 8; j++) dots[r] = fmaf(x[j], y[j], dots[r]);
    }
    QueryGradient(tile).set_delta(dots, tile, g);

    Sums& sums = relay.of(tile, g, tile.row(0));
    if (ANY_ORDER)
        sums.write(zeros);
    else
        sums.set_turn(0);
}

DEVICE void produce(Memory& m, const Attention& a, const Gradients& g, const Relay& relay,
                    const TensorMap& qkv_tiles, const TensorMap& qkv_steps, const TensorMap& dout_steps) {
    KeyPipeline<Memory> keys{m};
    while (true) {
        m.rings.tiles.wait_until_free(keys.buffer);
        Place place = m.places[keys.buffer.index] = relay.take(a);
        if (place.sequence < 0) break;
        keys.load_with_queries(tile_at(a, place), qkv_tiles, qkv_steps, dout_steps, g);  // unless it is empty
    }
    m.rings.tiles.full[keys.buffer.index].arrive();
}

// `visit` releases the tile, and advances `buffer`.
template <class Visit>
DEVICE void for_each_taken_tile(Memory& m, const Attention& a, const PipelineState<TILE_BUFFERS>& buffer,
                                Visit visit) {
    while (true) {
        m.rings.tiles.wait(buffer);
        Place place = m.places[buffer.index];
        if (place.sequence < 0) return;
        visit(tile_at(a, place));
    }
}

DEVICE void multiply_keys(Memory& m, const Attention& a, const Gradients& g, const Relay& relay) {
    KeyPipeline<Memory> keys{m};
    Handover<Memory, DS_BUFFERS> handover(m);
    for_each_taken_tile(m, a, keys.buffer, [&](const Tile& tile) {
        TurnBack turn_back(tile, g);
        Accumulator dk = {}, dv = {};
        keys.multiply(dk, dv, tile, handover);
        if (int cut = m.places[keys.buffer.index].cut; ANY_ORDER && cut >= 0) {
            keys.release_tile();
            relay.cut_tiles[cut].dk[warp_id()].add(dk);
            relay.cut_tiles[cut].dv[warp_id()].add(dv);
        } else {
            turn_back(dk);
            keys.store(dk, dv, tile, g);
        }
    });
}

// After it, the whole card sees this warp's additions, and the warp sees those that came before its turn.
DEVICE void fence_sums() {
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
    __syncwarp();
}

DEVICE void multiply_queries(Memory& m, const Attention& a, const Gradients& g, const Relay& relay) {
    PipelineState<TILE_BUFFERS> buffer;
    PipelineState<DS_BUFFERS> ds_stage;
    for_each_taken_tile(m, a, buffer, [&](const Tile& tile) {
        constexpr int NEXT = STEP / 16;
        int first = tile.first_query_step(), end = tile.query_steps();
        Sums* sums = &relay.of(tile, g, first * STEP + tile.warp % 4 * 16);
#pragma unroll 1
        for (u32 step = first; step < end; step++, ds_stage.advance(), sums += NEXT) {
            bool starts_turn = !ANY_ORDER && (step == first || step % TURN_STEPS == 0);
            Sums* leader = sums - step % TURN_STEPS * NEXT;  // whose counter stands for the turn's steps
            u32 turn = starts_turn ? leader->read_turn() : 0;
            alignas(16) Accumulator dq;
            m.ds_ring.wait(ds_stage);
            multiply_by_keys(dq, m.ds[ds_stage.index], m.k[buffer.index], false);
            m.ds_ring.release(ds_stage.index);
            if (starts_turn) {
                while (turn != tile.index) turn = leader->read_turn();
                // The last turn ends only now, when its additions have had time to arrive.
                fence_sums();
                if (step > first) sums[-TURN_STEPS * NEXT].set_turn(tile.index + 1);
            }
            if (!ANY_ORDER && tile.index == 0)
                sums->write(dq);
            else
                sums->add(dq);
        }
        m.rings.tiles.release(buffer.index);
        buffer.advance();
        if (!ANY_ORDER) {
            fence_sums();
            sums[-((end - 1) % TURN_STEPS + 1) * NEXT].set_turn(tile.index + 1);
        }
    });
}

KERNEL __launch_bounds__(JOINT_THREADS, 1)
    attention_relay_hopper(const __grid_constant__ TensorMap qkv_tiles,
                           const __grid_constant__ TensorMap qkv_steps,
                           const __grid_constant__ TensorMap dout_steps, const __grid_constant__ Attention a,
                           const __grid_constant__ Gradients g, const Relay relay) {
    Memory& m = shared_memory<Memory>();
    if (threadIdx.x == 0) {
        m.rings.init(32 * WARPS + 128);
        m.ds_ring.init(128, 32 * WARPS);
        publish_barriers();
    }
    __syncthreads();
    await_previous_kernel();

    int warp = warp_id();
    if (warp < QUERY_WARP) {
        grow_registers<KEY_REGISTERS>();
        multiply_keys(m, a, g, relay);
    } else if (warp < PRODUCER_WARP) {
        shrink_registers<QUERY_REGISTERS>();
        multiply_queries(m, a, g, relay);
    } else {
        shrink_registers<PRODUCER_REGISTERS>();
        if (warp == PRODUCER_WARP && elect_one()) produce(m, a, g, relay, qkv_tiles, qkv_steps, dout_steps);
    }
}

// From a warp's sums to dqkv.
template <Third third> DEVICE void finish(const Sums& sums, const Tile& tile, const Gradients& g) {
    TurnBack turn_back(tile, g);
    alignas(16) Accumulator x;
    sums.read(x);  // past the sequence's end it may hold anything
    if (third != VALUE) turn_back(x);
    tile.store_gradient(x, (third == VALUE ? 1 : SCALE) * dropout_scale(tile.a), g, third);
    __shared__ float column_sums[WARPS][WIDTH];
    if (BIAS_SUMS && third != KEY) tile.store_column_sums(x, g, third, column_sums, [] { __syncthreads(); });
}

// For a tile of queries, and in the first blocks also for a tile of keys that was cut.
KERNEL __launch_bounds__(32 * WARPS)
    attention_finish_relay(const __grid_constant__ Attention a, const __grid_constant__ Gradients g,
                           const Relay relay) {
    await_previous_kernel();
    Tile queries(a, gridDim.x - 1 - blockIdx.x);
    queries.clear_spare_slot(g);
    if (!queries.empty()) finish<QUERY>(relay.of(queries, g, queries.row(0)), queries, g);

    if (!ANY_ORDER || relay.whole + blockIdx.x >= gridDim.x) return;
    Tile keys = tile_at(a, relay.place(a, relay.whole + blockIdx.x));
    if (keys.empty()) return;
    finish<KEY>(relay.cut_tiles[blockIdx.x].dk[keys.warp], keys, g);
    finish<VALUE>(relay.cut_tiles[blockIdx.x].dv[keys.warp], keys, g);
}
