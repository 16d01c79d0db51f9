// Where a tile of attention lies among the packed tokens, and how its results leave the registers.
//
// A tile is ROWS rows of one head of one sequence, 16 to a fragment: queries in forward and dq, keys in
// dkv. It meets the other side in steps of STEP.
//
// Constants
//     ELEMENT          the type of q, k, v and their gradients
//     HEAD             the head size
//     SCALE            of the scores: 1 / sqrt(HEAD) for q . k alone
//     WIDTH            the columns of a head that accumulators hold
//     ROWS             of a tile
//     STEP             rows of the other side that a tile meets at once
//     CAUSAL           whether a query sees no later key
//     WINDOW           how far from a query its keys may be, or -1 for any distance
//     MASK             NO_MASK, KEY_MASK or FULL_MASK
//     DROPOUT          whether weights are dropped
//     DISTANCE_BIAS    whether a score gets a bias by its distance
//     GROUP            heads of queries that share one of keys and values
//     TILE_HEADS       heads of queries that a tile works for: GROUP if its rows are keys, otherwise 1
//     ROTARY           whether backward turns dq and dk back
//     BIAS_SUMS        whether backward sums dq and dv over the rows, and takes dk's sums for zero
#pragma once
#include "common/dropout.cuh"
#include "common/fp8.cuh"
#include "common/rotary.cuh"

enum { NO_MASK, KEY_MASK, FULL_MASK };
constexpr int WARPS = ROWS / 16;  // if each has one fragment
constexpr int KEY_BLOCK = 128;    // keys to four words of dropout bits
static_assert(KEY_BLOCK % STEP == 0 && WIDTH % 32 == 0);
static_assert(!BIAS_SUMS || (GROUP == 1 && !ROTARY));

constexpr bool WINDOWED = WINDOW >= 0;
constexpr bool BOUNDED_AHEAD = CAUSAL || WINDOWED;  // whether a query sees only AHEAD keys past its own
constexpr int AHEAD = CAUSAL ? 0 : WINDOW;

// Only the relay cuts tiles into parts, and other kernels have no registers to spare for that.
#ifdef ANY_ORDER
constexpr bool CUT_TILES = ANY_ORDER;
#else
constexpr bool CUT_TILES = false;
#endif

// Division by a number that only the host knows, in two multiplications.
struct Divisor {
    u64 inverse;  // 2^63 / value, rounded up
    u32 value;

    DEVICE u32 divide(u32 x, u32& remainder) const {
        u32 quotient = __umul64hi(2 * x, inverse);
        remainder = x - quotient * value;
        return quotient;
    }
};

struct Attention {
    Divisor heads;  // counted in TILE_HEADS
    Divisor tiles;  // in the longest sequence
    const int* offsets;
    const float* mask;
    i64 mask_sequence_stride;
    i64 mask_head_stride;
    int mask_row_stride;
    int tokens;
    int sequences;
    int key_blocks;  // in the longest sequence
    float* lse;      // [head][token]: log2 of the softmax's normalizer; +inf if the query sees nothing
    u32* bits;       // [head][key block][token][4]
    Dropout dropout;
    const float2* distance_bias;  // from prepare_distance_bias.cu
};

// What the keys' gradients need of 16 queries; padding is (+inf, 0). Query 8n + 2t + e is at [t][2n + e], so
// that a thread gets its four in one load.
struct alignas(16) Queries {
    float lse[4][4], delta[4][4];

    static DEVICE float& of(float (&field)[4][4], u32 query) {
        return field[query % 8 / 2][query / 8 * 2 + query % 2];
    }
};

// What the backward kernels share. Each tile has a slot, see `Tile::slot`.
struct Gradients {
    T* dqkv;
    Queries* queries;  // [head][slot][WARPS], from dq to dkv; Hopper's joint kernel keeps its own
    float* partial;    // rows of column sums of dqkv; on Hopper [slot][ROWS / 64][3 * hidden]
    int slots;
    Rotary rotary;
    Fp8 codes;  // in place of dqkv, for attention_codes.cuh
};

// A predicated store, where the compiler would branch around each one.
DEVICE void store_if(bool wanted, void* to, u32 first, u32 second) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3};}" ::"r"(int(wanted)),
        "l"(__cvta_generic_to_global(to)), "r"(first), "r"(second));
}

enum Third { QUERY, KEY, VALUE };

struct Tile {
    const Attention& a;
    u32 sequence, head, index;  // `head` is one of queries: for a tile of keys, the first of their group
    u32 start;                  // of the sequence
    int length;
    u32 warp = threadIdx.x / 32;  // which 16 of the rows are this thread's
    int2 part = {};  // if a tile of keys is cut: the first step of queries to meet, and their end

    // The first tile of a head.
    DEVICE Tile(const Attention& a, u32 sequence, u32 head)
        : a(a),
          sequence(sequence),
          head(head),
          index(0),
          start(a.offsets[sequence]),
          length(a.offsets[sequence + 1] - start) {}

    // Tiles of one head are neighbours, so that they meet in L2. Late ones are often empty or, if
    // causal, long; heads start at different ones, so that blocks that stride over them get even shares.
    // Of a few tiles a block gets each in turn, and of many a random one.
    DEVICE Tile(const Attention& a, u32 item) : Tile(a, item, bounds(a, item)) {}

    DEVICE Tile(const Attention& a, u32 item, int2 bounds)
        : a(a), start(bounds.x), length(bounds.y - bounds.x) {
        u32 pair = a.tiles.divide(item, index);
        sequence = a.heads.divide(pair, head);
        head *= TILE_HEADS;
        u32 first = __umulhi(pair * 0x9E3779B9u, a.tiles.value);
        if (a.tiles.value <= 4) a.tiles.divide((item - index) / gridDim.x, first);
        index += first;
        if (index >= a.tiles.value) index -= a.tiles.value;
    }

    // Where an item's sequence starts and ends.
    static DEVICE int2 bounds(const Attention& a, u32 item) {
        u32 unused, sequence = a.heads.divide(a.tiles.divide(item, unused), unused);
        return {a.offsets[sequence], a.offsets[sequence + 1]};
    }

    DEVICE int first_row() const { return index * ROWS; }
    DEVICE bool empty() const { return first_row() >= length; }
    DEVICE int row(int half) const { return first_row() + warp * 16 + fragment_row() + 8 * half; }
    DEVICE u32 heads() const { return a.heads.value * TILE_HEADS; }
    DEVICE int hidden() const { return heads() * HEAD; }

    // A tile of keys as another head of its group meets it.
    DEVICE Tile for_member(int member) const {
        Tile other = *this;
        other.head += member;
        return other;
    }

    // The layout of qkv. A third's head starts at column third_start(third) + third_head(third) * HEAD.
    DEVICE int qkv_stride() const { return GROUP == 1 ? 3 * hidden() : hidden() + 2 * (hidden() / GROUP); }
    DEVICE u32 heads_before(Third third) const {
        return GROUP == 1 || third != VALUE ? third * heads() : heads() + heads() / GROUP;
    }
    DEVICE int third_start(Third third) const { return heads_before(third) * HEAD; }
    DEVICE u32 third_head(Third third) const { return third == QUERY ? head : head / GROUP; }

    // Where the keys start that queries from `query` on can see, and where those end that earlier ones can.
    DEVICE int keys_from(int query) const { return WINDOWED ? max(query - WINDOW, 0) : 0; }
    DEVICE int keys_before(int query) const { return BOUNDED_AHEAD ? min(length, query + AHEAD) : length; }

    // The steps of the other side that a tile of queries, or of keys, has to meet: the first, and their end.
    DEVICE int first_key_step() const { return keys_from(first_row()) / STEP; }
    DEVICE int key_steps() const { return ceil_div(keys_before(first_row() + ROWS), STEP); }
    DEVICE int first_query_step() const {
        if (CUT_TILES && part.y) return part.x;
        return CAUSAL ? first_row() / STEP : WINDOWED ? max(first_row() - WINDOW, 0) / STEP : 0;
    }
    DEVICE int query_steps() const {
        if (CUT_TILES && part.y) return part.y;
        return ceil_div(WINDOWED ? min(length, first_row() + ROWS + WINDOW) : length, STEP);
    }

    // Of the tiles of keys that meet a step of queries, whether an earlier one does, and whether a later one.
    DEVICE bool met_before(int step) const {
        return index && (!WINDOWED || step * STEP < first_row() + WINDOW);
    }
    DEVICE bool meets_last(int step) const { return first_row() + ROWS >= keys_before((step + 1) * STEP); }

    // Numbers the tiles without a prefix sum, at the price of at most one spare slot for each sequence.
    DEVICE int slot(int tile) const { return start / ROWS + sequence + tile; }
    DEVICE bool has_spare_slot() const {
        return (start + length) / ROWS + 1 > start / ROWS + ceil_div(length, ROWS);
    }

    DEVICE float* lse(int query) const { return a.lse + i64(head) * a.tokens + start + query; }

    DEVICE u32* bits(int query, int key) const {
        return a.bits + 4 * ((i64(head) * a.key_blocks + key / KEY_BLOCK) * a.tokens + start + query);
    }

    DEVICE Queries* queries(const Gradients& g, u32 query) const {
        return g.queries + (i64(head) * g.slots + slot(0)) * WARPS + query / 16;
    }

    DEVICE const float* mask_row(int query) const {
        const float* mask = a.mask + sequence * a.mask_sequence_stride + head * a.mask_head_stride;
        return MASK == FULL_MASK ? mask + i64(min(query, length - 1)) * a.mask_row_stride : mask;
    }

    // This head's biases, by query less key: that distance's and the next lower one's.
    DEVICE const float2* distance_bias() const {
        return a.distance_bias + (2 * head + 1) * (a.key_blocks + 2) * KEY_BLOCK;
    }

    // Writes the fragment to a head's columns, from `first` on, of a matrix with rows of `stride`.
    template <int N>
    DEVICE void store_rows(const float (&x)[N], T* matrix, int stride, u32 head, int first = 0) const {
        UNROLL
        for (int r = 0; r < 2; r++) {
            T* to = matrix + i64(start + row(r)) * stride + head * HEAD + first;
            bool inside = row(r) < length;
            if constexpr (sizeof(T) == 2 && HEAD % 8 == 0) {
                // Neighbouring lanes trade pairs, so that four lanes fill a 32-byte sector.
                bool odd = lane_id() % 2;
                int column = 8 * odd + (lane_id() & 2) * 2;
                UNROLL
                for (int n = 0; n < N / 4; n += 2) {
                    const float* pair = x + 4 * n + 2 * r;
                    u32 left = pack<T>(pair[0], pair[1]), right = pack<T>(pair[4], pair[5]);
                    u32 other = __shfl_xor_sync(ALL_LANES, odd ? left : right, 1);
                    bool wanted = inside && (HEAD == WIDTH || first + column + 8 * n < HEAD);
                    store_if(wanted, to + column + 8 * n, odd ? other : left, odd ? right : other);
                }
            } else if constexpr (sizeof(T) == 4 && HEAD % 2 == 0) {
                UNROLL
                for (int n = 0; n < N / 4; n++) {
                    const float* pair = x + 4 * n + 2 * r;
                    int column = 8 * n + fragment_column();
                    bool wanted = inside && (HEAD == WIDTH || first + column < HEAD);
                    store_if(wanted, to + column, __float_as_uint(pair[0]), __float_as_uint(pair[1]));
                }
            } else {
                UNROLL
                for (int i = 0; i < N; i++) {
                    int column = column_offset(i) + fragment_column();
                    if (row_half(i) == r && inside && first + column < HEAD) to[column] = x[i];
                }
            }
        }
    }

    template <int N>
    DEVICE void store_gradient(float (&x)[N], float scale, const Gradients& g, Third third,
                               int first = 0) const {
        UNROLL
        for (int i = 0; i < N; i++) x[i] *= scale;
        store_rows(x, g.dqkv + third_start(third), qkv_stride(), third_head(third), first);
    }

    // Hopper's partial sums of the bias gradient, after `store_gradient`, for each four warps. `sync` joins
    // those four, and a block must not use the same `warps` for two tiles in a row.
    template <class Sync>
    DEVICE void store_column_sums(const float (&x)[WIDTH / 2], const Gradients& g, Third third,
                                  float (&warps)[WARPS][WIDTH], Sync sync) const {
        UNROLL
        for (int group = 0; group < WIDTH / 32; group++) {
            float sums[8];
            UNROLL
            for (int i = 0; i < 8; i++) {
                const float* top = x + 16 * group + i / 2 * 4 + i % 2;
                sums[i] = (row(0) < length ? top[0] : 0) + (row(1) < length ? top[2] : 0);
            }
            warps[warp][32 * group + summed_column()] = sum_over_rows(sums);
        }
        sync();
        int column = threadIdx.x % 128;
        if (column >= HEAD) return;
        float sum = 0;
        UNROLL
        for (int w = 0; w < 4; w++) sum += warps[warp / 4 * 4 + w][column];
        partial(g, index, third)[column] = sum;
        // Here a key bias shifts all of a query's scores alike, so its gradient is exactly zero.
        if (third == VALUE) partial(g, index, KEY)[column] = 0;
    }

    // In place of `store_column_sums`, for rows that no one works on: zeros, up to the `last` third.
    DEVICE void clear_column_sums(const Gradients& g, int tile, Third last) const {
#pragma unroll 1
        for (int i = threadIdx.x % 128; BIAS_SUMS && i < (last + 1) * HEAD; i += 128)
            partial(g, tile, Third(i / HEAD))[i % HEAD] = 0;
    }

    DEVICE void clear_spare_slot(const Gradients& g) const {
        if (index == 0 && has_spare_slot()) clear_column_sums(g, ceil_div(length, ROWS), VALUE);
    }

    // The row of those sums for this thread's four warps.
    DEVICE float* partial(const Gradients& g, int tile, Third third) const {
        return g.partial + (3 * i64(slot(tile) * (WARPS / 4) + warp / 4) + third) * hidden() + head * HEAD;
    }
};

// Takes a warp's rows of dq or dk back through their rotary positions. Made early, it hides their load.
struct TurnBack {
    int positions[2];
    const float* frequencies;

    DEVICE TurnBack(const Tile& tile, const Gradients& g) : frequencies(g.rotary.frequencies) {
        UNROLL
        for (int r = 0; r < 2; r++)
            if (ROTARY) positions[r] = g.rotary.positions[tile.start + min(tile.row(r), tile.length - 1)];
    }

    template <int N> DEVICE void operator()(float (&x)[N]) const {
        if constexpr (ROTARY)
            turn_fragment<HEAD>(x, {float(-positions[0]), float(-positions[1])}, frequencies, 1);
    }
};
