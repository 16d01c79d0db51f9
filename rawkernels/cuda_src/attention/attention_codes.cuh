// Attention's results in FP8, straight from a warpgroup's accumulators.
//
// Its 64 rows meet in shared memory, so that their transpose leaves in whole groups of tokens. A sequence
// may start and end within a group, whose other bytes are then another tile's.
//
// Constants
//     CODES    whether the results are written so
#pragma once
#include "attention/attention_tile.cuh"
#include "common/wgmma.cuh"

static_assert(!CODES || HEAD % CODE_GROUP == 0);

// The transposed codes of 64 tokens in a row. Each lies where it would among the first 64.
struct alignas(16) StagedCodes {
    u8 bytes[CODES ? WIDTH * 64 : 16];

    // Each pair of columns is permuted, so that a fragment's cover all banks.
    DEVICE u8* at(u32 column, u32 place) { return bytes + ((64 * column + place) ^ column / 2 % 4 * 32); }

    // This warpgroup's rows of an operand have room for two.
    static DEVICE StagedCodes& within(SharedTile<ROWS, WIDTH>& operand, int which) {
        int row = warp_id() / 4 * 64;
        return *reinterpret_cast<StagedCodes*>(WIDTH > 64 ? operand.panels[which][row]
                                                          : operand.panels[0][row + 32 * which]);
    }
};

// What a block knows of the matrix that it writes. It lies in shared memory, since registers are scarce.
struct CodeWriter {
    float warps[32];
    float reciprocal;
    int counted;

    // By all of a block's threads: whether this launch has work to do. The first kernel to write a part of
    // the matrix also `clears` its maxima, one for each block, and the filling of its transpose.
    template <bool E5M2> DEVICE bool begin(const Fp8& out, int rows, int columns, bool again, bool clears) {
        Quantizer<E5M2> quantizer;
        bool leader = blockIdx.x == 0 && threadIdx.x == 0;
        if (again && !quantizer.needs_new_scale(out, leader, warps)) return false;
        await_previous_kernel();
        if (!again) quantizer.try_last_scale(out, leader);
        if (!again && clears) clear(out, rows, columns);
        if (threadIdx.x == 0) {
            reciprocal = quantizer.reciprocal;
            counted = counted_rows(out, rows);
        }
        __syncthreads();
        return true;
    }

    // Stores a warp's rows from column `first` of `columns` on, and stages their transpose.
    template <bool E5M2>
    DEVICE void put(const float (&x)[WIDTH / 2], const Tile& tile, const Fp8& out, int first, int columns,
                    StagedCodes& staged) const {
        Quantizer<E5M2> quantizer = {reciprocal};
        float largest = 0;
        UNROLL
        for (int r = 0; r < 2; r++) {
            u32 token = tile.start + tile.row(r), words[WIDTH / CODE_GROUP] = {};
            bool inside = tile.row(r) < tile.length;
            float of_row = 0;
            UNROLL
            for (int n = 0; n < HEAD / CODE_GROUP; n++) {
                const float* v = x + 8 * n + 2 * r;
                words[n] = quantizer.encode(v[0], v[4], v[1], v[5]);
                of_row =
                    fmaxf(of_row, fmaxf(fmaxf(fabsf(v[0]), fabsf(v[4])), fmaxf(fabsf(v[1]), fabsf(v[5]))));
            }
            if (inside && token < counted) largest = fmaxf(largest, of_row);
            store_row(words, out.codes + i64(token) * columns + first, inside && out.codes);
            stage_row(words, token, staged);
        }
        // Floats that are not negative have the order of their bits.
        u32 bits = __reduce_max_sync(ALL_LANES, __float_as_uint(largest));
        if (lane_id() == 0)
            asm volatile(
                "red.global.max.u32 [%0], %1;" ::"l"(__cvta_generic_to_global(out.maxima + blockIdx.x)),
                "r"(bits));
    }

    // By the warpgroup, once all of its warps have `put` theirs.
    static DEVICE void send(const Tile& tile, const Fp8& out, int first, StagedCodes& staged) {
        if (!out.transposed) return;
        u32 own = threadIdx.x % 128, top = tile.start + tile.first_row() + tile.warp / 4 * 64;
        u32 end = min(top + 64, tile.start + tile.length), pitch = transposed_pitch(tile.a.tokens);
        auto token_at = [&](u32 place) { return top + (place - top) % 64; };
        auto is_whole = [&](u32 group) { return token_at(group) + CODE_GROUP <= end; };
        auto column_start = [&](u32 column) { return out.transposed + u64(first + column) * pitch; };

        if (u32 group = own % 4 * CODE_GROUP; is_whole(group)) {
            UNROLL
            for (int i = 0; i < HEAD; i += 32)
                if (u32 column = i + own / 4; HEAD % 32 == 0 || column < HEAD)
                    *reinterpret_cast<uint4*>(column_start(column) + token_at(group)) =
                        *reinterpret_cast<uint4*>(staged.at(own / 4, group) + 64 * i);
        }
        if (top % CODE_GROUP == 0 && end == top + 64) return;
#pragma unroll 1
        for (u32 group = 0; group < 64; group += CODE_GROUP) {
            u32 place = own % CODE_GROUP, column = own / CODE_GROUP,
                token = token_at(group + interleaved(place));
            if (is_whole(group) || token >= end) continue;
            u8* to = column_start(column) + token / CODE_GROUP * CODE_GROUP + place;
            UNROLL
            for (int i = 0; i < HEAD; i += 8, to += 8 * u64(pitch))
                *to = staged.at(column, group + place)[64 * i];
        }
    }

private:
    static DEVICE void clear(const Fp8& out, int rows, int columns) {
        if (threadIdx.x == 0) out.maxima[blockIdx.x] = 0;
        int place = threadIdx.x % CODE_GROUP, at_once = blockDim.x / CODE_GROUP;
        if (!out.transposed || rows % CODE_GROUP == 0 || interleaved(place) < rows % CODE_GROUP) return;
        u8* last_group = out.transposed + rows / CODE_GROUP * CODE_GROUP;
#pragma unroll 1
        for (int i = blockIdx.x * at_once + threadIdx.x / CODE_GROUP; i < columns; i += gridDim.x * at_once)
            last_group[i * transposed_pitch(rows) + place] = 0;
    }

    // Neighbouring lanes trade words, so that four lanes fill a 32-byte sector.
    static DEVICE void store_row(const u32 (&words)[WIDTH / CODE_GROUP], u8* to, bool wanted) {
        bool odd = lane_id() % 2;
        int column = CODE_GROUP * odd + (lane_id() & 2) * 4;
        UNROLL
        for (int n = 0; n < HEAD / CODE_GROUP; n += 2) {
            u32 other = __shfl_xor_sync(ALL_LANES, odd ? words[n] : words[n + 1], 1);
            store_if(wanted && (HEAD % 32 == 0 || column + CODE_GROUP * n < HEAD),
                     to + column + CODE_GROUP * n, odd ? other : words[n], odd ? words[n + 1] : other);
        }
    }

    static DEVICE void stage_row(const u32 (&words)[WIDTH / CODE_GROUP], u32 token, StagedCodes& staged) {
        u32 place = token % 64 / CODE_GROUP * CODE_GROUP + token % 8 * 2 + token / 8 % 2;
        UNROLL
        for (int i = 0; i < 4; i++) {
            u8* to = staged.at(fragment_column() + i / 2, place);
            UNROLL
            for (int n = 0; n < HEAD / CODE_GROUP; n++)
                to[64 * (CODE_GROUP * n + i % 2 * 8)] = words[n] >> 8 * i;
        }
    }
};

// One third of dqkv on its way there.
struct GradientCodes {
    const Tile& tile;
    const Gradients& g;
    Third third;
    StagedCodes& staged;

    static DEVICE bool begin(CodeWriter& writer, const Attention& a, const Gradients& g, bool again,
                             bool clears) {
        int heads = a.heads.value * TILE_HEADS;
        return writer.begin<true>(g.codes, a.tokens, (heads + 2 * heads / GROUP) * HEAD, again, clears);
    }

    // Scales `x`.
    DEVICE void put(const CodeWriter& writer, float (&x)[WIDTH / 2], float scale) const {
        UNROLL
        for (int i = 0; i < WIDTH / 2; i++) x[i] *= scale;
        writer.put<true>(x, tile, g.codes, first_column(), tile.qkv_stride(), staged);
    }

    DEVICE void send() const { CodeWriter::send(tile, g.codes, first_column(), staged); }

private:
    DEVICE int first_column() const { return tile.third_start(third) + tile.third_head(third) * HEAD; }
};
