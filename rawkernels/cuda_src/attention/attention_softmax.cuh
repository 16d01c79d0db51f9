// What happens to one step's scores between the products: masks, softmax, dropout and their gradients.
// Every attention kernel uses these; they differ only in how they multiply and move data.
//
// Scores stay unscaled until the exponential, which takes SCALE in the same
// instruction. Dropout only zeroes here: its 1 / (1 - p) is applied once, to the results.
#pragma once
#include "attention/attention_tile.cuh"

constexpr int SCORES = STEP / 2;  // in each thread
constexpr float SCALE_LOG2 = SCALE * LOG2_E;

using Scores = float[SCORES];
using Accumulator = float[WIDTH / 2];

DEVICE float dropout_scale(const Attention& a) { return DROPOUT ? a.dropout.scale : 1; }

// Rows are either side, and columns the other from `first_column` on.
template <int N> DEVICE void hide_beyond_window(float (&s)[N], const Tile& tile, int first_column) {
    int corner = first_column - (tile.first_row() + 16 * tile.warp);  // column less row, at the top left
    if (!WINDOWED || (corner - 15 >= -WINDOW && corner + 2 * N - 1 <= WINDOW)) return;
    int own = corner + fragment_column() - fragment_row() + WINDOW;
    UNROLL
    for (int i = 0; i < N; i++)
        if (u32(own + column_offset(i) - 8 * row_half(i)) > u32(2 * WINDOW)) s[i] = -INFINITE;
}

// Likewise. Elements 8 rows and 8 columns apart have the same distance, so they share a load.
template <Third rows, int N>
DEVICE void add_distance_bias(float (&s)[N], const Tile& tile, int first_column) {
    if (!DISTANCE_BIAS) return;
    int ahead = first_column + fragment_column() - tile.row(0);
    const float2* own = tile.distance_bias() + (rows == QUERY ? -ahead : ahead + 1);
    UNROLL
    for (int i = 0; i < N; i += 2) {
        int further = column_offset(i) - 8 * row_half(i);
        float2 bias = own[rows == QUERY ? -further : further];
        s[i] += rows == QUERY ? bias.x : bias.y;
        s[i + 1] += rows == QUERY ? bias.y : bias.x;
    }
}

// Rows are queries, and columns the keys from `first_key` on.
DEVICE void mask_scores(Scores& s, const Tile& tile, int first_key) {
    int key = first_key + fragment_column();
    add_distance_bias<QUERY>(s, tile, first_key);
    if (MASK != NO_MASK) {
        const float* rows[2] = {tile.mask_row(tile.row(0)) + key, tile.mask_row(tile.row(1)) + key};
        UNROLL
        for (int i = 0; i < SCORES; i += 2) {
            float2 mask = *reinterpret_cast<const float2*>(rows[row_half(i)] + column_offset(i));
            s[i] = fmaf(mask.x, 1 / float(SCALE), s[i]);
            s[i + 1] = fmaf(mask.y, 1 / float(SCALE), s[i + 1]);
        }
    }
    if (first_key + STEP > (CAUSAL ? tile.first_row() + 1 : tile.length)) {
        int visible[2];
        UNROLL
        for (int r = 0; r < 2; r++)
            visible[r] = (CAUSAL ? min(tile.length, tile.row(r) + 1) : tile.length) - key;
        UNROLL
        for (int i = 0; i < SCORES; i++)
            if (column_offset(i) >= visible[row_half(i)]) s[i] = -INFINITE;
    }
    hide_beyond_window(s, tile, first_key);
}

// The dropout bits of a thread's two queries. Bit n + 16e belongs to column 8n + e of the step.
struct QueryBits {
    u32 words[2];

    // Call for each step in turn; a window's may start anywhere. New words are kept for backward, if there is
    // a place for them.
    DEVICE void draw(const DropoutBits& source, const Tile& tile, int first_key) {
        if (DROPOUT) {
            UNROLL
            for (int r = 0; r < 2; r++) {
                if (!WINDOWED && STEP < KEY_BLOCK && first_key % KEY_BLOCK) {
                    words[r] >>= STEP / 8;
                    continue;
                }
                words[r] = source.keep_word(tile.start + tile.row(r),
                                            (tile.head << 16) + first_key / KEY_BLOCK * 4 + lane_id() % 4);
                if (tile.a.bits && tile.row(r) < tile.length)
                    tile.bits(tile.row(r), first_key)[lane_id() % 4] = words[r];
                if (WINDOWED) words[r] >>= first_key % KEY_BLOCK / 8;
            }
        }
    }

    // In place of `draw`, for a step that does not start a block of keys.
    DEVICE void next_step() {
        UNROLL
        for (int r = 0; r < 2; r++) words[r] >>= STEP / 8;
    }

    // `kept` points at the four words of the tile's first query.
    DEVICE void read(const u32* kept, int first_key) {
        if (DROPOUT) {
            UNROLL
            for (int r = 0; r < 2; r++)
                words[r] = kept[threadIdx.x / 32 * 64 + 32 * r + lane_id()] >> first_key % KEY_BLOCK / 8;
        }
    }

    DEVICE bool keeps(int i) const { return !DROPOUT || words[row_half(i)] & 1u << (i / 4 + i % 2 * 16); }

    DEVICE void apply(Scores& p) const {
        UNROLL
        for (int i = 0; i < SCORES; i++) p[i] = keeps(i) ? p[i] : 0;
    }

    // Drops two packed values at a time: prmt spreads the top bit of a byte over a half word.
    DEVICE void apply(u32 (&p)[SCORES / 2]) const {
        if (DROPOUT) {
            UNROLL
            for (int i = 0; i < SCORES / 2; i++) {
                int n = i / 2;
                u32 mask;
                asm("prmt.b32 %0, %1, 0, %2;"
                    : "=r"(mask)
                    : "r"(words[i % 2] << (7 - n % 8)), "r"(n < 8 ? 0xaa88 : 0xbb99));
                p[i] &= mask;
            }
        }
    }
};

// Softmax over keys that arrive a step at a time, for a thread's two queries.
struct RunningSoftmax {
    float top[2] = {-INFINITE, -INFINITE};
    float sum[2] = {};  // over this thread's columns only
    float offset[2];    // of the exponents
    float shrink[2];    // what the last rise of `top` did to everything before it

    // Turns scores into weights relative to the highest score so far.
    DEVICE void step(Scores& s) {
        float added[2][2] = {};
        raise_top(s, {true, true});
        UNROLL
        for (int i = 0; i < SCORES; i++) {
            s[i] = weight(s, i);
            added[row_half(i)][i % 2] = i < 4 ? s[i] : added[row_half(i)][i % 2] + s[i];
        }
        UNROLL
        for (int r = 0; r < 2; r++) sum[r] = fmaf(sum[r], shrink[r], added[r][0] + added[r][1]);
    }

    DEVICE void raise_top(const Scores& s, const bool (&wanted)[2]) {
        float highest[2][2] = {{top[0], top[0]}, {top[1], top[1]}};
        UNROLL
        for (int i = 0; i < SCORES; i++)
            highest[row_half(i)][i % 2] = fmaxf(highest[row_half(i)][i % 2], s[i]);
        UNROLL
        for (int r = 0; r < 2; r++) {
            float new_top = warp_max<4>(fmaxf(highest[r][0], highest[r][1]));
            if (!wanted[r]) new_top = top[r];
            float base = is_masked(new_top) ? 0 : new_top;
            shrink[r] = fast_exp2((top[r] - base) * SCALE_LOG2);
            offset[r] = -base * SCALE_LOG2;
            top[r] = new_top;
        }
    }

    // While all keys so far are masked they get no weight: some later one has a mask of 0. Relative to so
    // large a top, the rounding of `offset` alone could overflow the exponential.
    static DEVICE bool is_masked(float score) { return (MASK != NO_MASK || WINDOWED) && score < -1e7f; }

    DEVICE float weight(const Scores& s, int i) const {
        return fast_exp2(fmaf(s[i], SCALE_LOG2, offset[row_half(i)]));
    }

    DEVICE void rescale(Accumulator& out) const {
        UNROLL
        for (int i = 0; i < WIDTH / 2; i++) out[i] *= shrink[row_half(i)];
    }

    // Normalizes `out` and stores the queries' lse.
    DEVICE void finish(Accumulator& out, const Tile& tile) {
        UNROLL
        for (int r = 0; r < 2; r++) {
            float total = warp_sum<4>(sum[r]);
            shrink[r] = total == 0 ? 0 : dropout_scale(tile.a) * fast_reciprocal(total);
            if (lane_id() % 4 == 0 && tile.row(r) < tile.length)
                *tile.lse(tile.row(r)) = total == 0 ? INFINITE : fmaf(top[r], SCALE_LOG2, __log2f(total));
        }
        rescale(out);
    }
};

// Backward for a thread's two queries: ds = p * (dropout(dp) - delta), where delta = dout . out.
struct QueryGradient {
    float lse[2], delta[2];

    DEVICE QueryGradient(const Tile& tile) {
        UNROLL
        for (int r = 0; r < 2; r++) lse[r] = tile.row(r) < tile.length ? *tile.lse(tile.row(r)) : INFINITE;
    }

    // `products` is the thread's share of dout . out. Both values go on to dkv.
    DEVICE void set_delta(const float (&products)[2], const Tile& tile, const Gradients& g) {
        UNROLL
        for (int r = 0; r < 2; r++) {
            float sum = warp_sum<4>(products[r]);
            delta[r] = tile.row(r) < tile.length ? sum * fast_reciprocal(dropout_scale(tile.a)) : 0;
            Queries& to = *tile.queries(g, tile.row(0));
            int query = fragment_row() + 8 * r;
            if (lane_id() % 4 == 0) {
                Queries::of(to.lse, query) = lse[r];
                Queries::of(to.delta, query) = delta[r];
            }
        }
    }

    DEVICE void weights(Scores& s) const {
        UNROLL
        for (int i = 0; i < SCORES; i++) s[i] = fast_exp2(fmaf(s[i], SCALE_LOG2, -lse[row_half(i)]));
    }

    // dp becomes ds.
    DEVICE void gradient(const Scores& p, Scores& dp, const QueryBits& bits) const {
        UNROLL
        for (int i = 0; i < SCORES; i++) dp[i] = p[i] * ((bits.keeps(i) ? dp[i] : 0) - delta[row_half(i)]);
    }
};

// The lse or the delta of the queries in a thread's share of COUNT columns.
template <int COUNT> struct QueryColumns {
    Vector<float, 4> values[COUNT / 16];

    DEVICE void read(const Queries* queries, float (Queries::*field)[4][4]) {
        UNROLL
        for (int i = 0; i < COUNT / 16; i++) values[i] = load<4>((queries[i].*field)[lane_id() % 4]);
    }

    DEVICE float operator[](int i) const { return values[i / 8][i / 4 % 2 * 2 + i % 2]; }
};

using Columns = QueryColumns<STEP>;

// QueryGradient transposed: rows are a thread's two keys, and columns COUNT queries of a step.
struct KeyGradient {
    const Tile& tile;
    float key_mask[2];

    DEVICE KeyGradient(const Tile& tile) : tile(tile) {
        if (MASK == KEY_MASK) {
            UNROLL
            for (int r = 0; r < 2; r++) key_mask[r] = tile.mask_row(0)[tile.row(r)] * LOG2_E;
        }
    }

    template <int COUNT>
    DEVICE void weights(float (&s)[COUNT / 2], const QueryColumns<COUNT>& lse, int first_query) const {
        int query = first_query + fragment_column();
        if (CAUSAL && first_query < tile.first_row() + ROWS) {
            UNROLL
            for (int i = 0; i < COUNT / 2; i++)
                if (query + column_offset(i) < tile.row(row_half(i))) s[i] = -INFINITE;
        }
        hide_beyond_window(s, tile, first_query);
        add_distance_bias<KEY>(s, tile, first_query);
        UNROLL
        for (int i = 0; i < COUNT / 2; i++) {
            float offset = -lse[i];
            if (MASK == KEY_MASK) offset += key_mask[row_half(i)];
            if (MASK == FULL_MASK)
                offset += tile.mask_row(query + column_offset(i))[tile.row(row_half(i))] * LOG2_E;
            s[i] = fast_exp2(fmaf(s[i], SCALE_LOG2, offset));
        }
    }

    // p becomes dropout(p), and dp becomes ds. The halves of bits[n] belong to columns 8n and 8n + 1:
    // of each query's eight half words, the one numbered fragment_row().
    template <int COUNT>
    DEVICE void gradient(float (&p)[COUNT / 2], float (&dp)[COUNT / 2], const QueryColumns<COUNT>& delta,
                         const u32 (&bits)[COUNT / 8]) const {
        u32 first_bit = 1u << tile.row(0) % KEY_BLOCK / 8;
        UNROLL
        for (int i = 0; i < COUNT / 2; i++) {
            if (DROPOUT) {
                float kept = bits[i / 4] & first_bit << (row_half(i) + i % 2 * 16) ? p[i] : 0;
                dp[i] = fmaf(kept, dp[i], -p[i] * delta[i]);
                p[i] = kept;
            } else {
                dp[i] = p[i] * (dp[i] - delta[i]);
            }
        }
    }
};
