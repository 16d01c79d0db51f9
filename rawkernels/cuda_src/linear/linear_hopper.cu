// A matrix product with the activation or the residual in its epilogue, on wgmma and TMA.
//
//                 out                                     second input     second output
//     forward     value(x weightᵀ + bias)                                  the preactivation
//     BACKWARD    (x weight) * slope, and column sums     preactivation    its value
//     ADD         dropout(either product) + addend        addend
//
// Its roles and barriers are those of linear_pipeline.cuh.
//
// Constants
//     ADD              whether there is an addend
//     DROPOUT          whether the product is dropped before that
//     SECOND_OUTPUT    whether it is stored
#include "linear/activation.cuh"
#include "common/dropout.cuh"
#include "linear/linear_subtiles.cuh"

constexpr int PIECE = SUBTILES > 4 ? 32 : 64;  // columns of a subtile that the spare registers can work on
constexpr bool SLOPES = BACKWARD && ACTIVATION != identity, SECOND_INPUT = SLOPES || ADD;

using Subtile = SharedTile<16, 64>;

struct Subtiles {
    Subtile all[1 + SECOND_OUTPUT + 2 * SECOND_INPUT];

    DEVICE Subtile& out() { return all[0]; }
    DEVICE Subtile& second_output() { return all[SECOND_OUTPUT]; }
    DEVICE Subtile& second_input(u32 number) { return all[1 + SECOND_OUTPUT + number % 2]; }
};

struct Results {
    TensorMap second_input;
    TensorMap out;
    TensorMap second_output;
    float* partial;  // [four for each row of tiles][columns]
    Dropout dropout;
};

// One warp's way from accumulators to global memory, a subtile at a time. One lane issues the copies.
struct Epilogue {
    const Product& p;
    const Results& results;
    Subtiles& subtiles;
    Barrier (&arrived)[2];
    SchedulingFence& scheduling_fence;
    DropoutBits bits;
    int row, column;
    u32 count = 0;  // subtiles so far, over all tiles

    DEVICE int subtile_row(int i) const { return row + i % HALVES * 64; }
    DEVICE int subtile_column(int i) const { return column + i / HALVES * 64; }

    // Fetches two subtiles ahead. Asking for the whole tile at once holds up the product's loads.
    DEVICE void prepare(int tile_row, int tile_column) {
        row = tile_row + warp_id() % 4 * 16;
        column = tile_column;
        if (SECOND_INPUT && elect_one()) {
            UNROLL
            for (int i = 0; i < min(SUBTILES, 2); i++) fetch(i, count + i);
        }
    }

    DEVICE void run(Accumulators& sums) {
        float column_sums[2] = {};
#pragma unroll 1
        for (int i = 0; i < SUBTILES; i++, count++) {
            // The four lanes that share two rows draw one word each: for either row, of either half subtile.
            u32 drawn = DROPOUT ? bits.keep_word(subtile_row(i) + fragment_row() + lane_id() % 2 * 8,
                                                 subtile_column(i) / 32 + lane_id() % 4 / 2)
                                : 0;
            if (SECOND_INPUT) arrived[count % 2].wait(count / 2 % 2);
            UNROLL
            for (int first = 0; first < 64; first += PIECE) {
                u32 out[PIECE / 4], second[PIECE / 4];
                if (SECOND_INPUT) {
                    UNROLL
                    for (int n = 0; n < PIECE; n += 16)
                        load_matrices(second + n / 4,
                                      subtiles.second_input(count).fragment_address(0, first + n));
                }
                if (DROPOUT) {
                    UNROLL
                    for (int n = first; n < first + PIECE; n += 32) drop(sums[0] + n / 2, drawn, n / 32);
                }
                finish_piece(sums[0] + first / 2, out, second, column_sums + first / 32);
                if (first == 0) {
                    fence_operand(out);
                    scheduling_fence.pass();
                    await_stores<0>();
                    __syncwarp();
                }
                UNROLL
                for (int n = 0; n < PIECE; n += 16) {
                    store_matrices(subtiles.out().fragment_address(0, first + n), out + n / 4);
                    if (SECOND_OUTPUT)
                        store_matrices(subtiles.second_output().fragment_address(0, first + n),
                                       second + n / 4);
                }
            }
            fence_async();
            __syncwarp();
            if (elect_one()) {
                store_box(results.out, &subtiles.out(), subtile_column(i), subtile_row(i));
                if (SECOND_OUTPUT)
                    store_box(results.second_output, &subtiles.second_output(), subtile_column(i),
                              subtile_row(i));
                commit_stores();
                if (SECOND_INPUT && i + 2 < SUBTILES) fetch(i + 2, count + 2);
            }
            if (SLOPES && i % HALVES == HALVES - 1)
                flush_column_sums(column_sums, results.partial, p, row, subtile_column(i));
            bring_next_subtile(sums, i);
        }
    }

private:
    DEVICE void drop(float* x, u32 drawn, int half) const {
        u32 keep[2];
        UNROLL
        for (int r = 0; r < 2; r++)
            keep[r] = __shfl_sync(ALL_LANES, drawn, 2 * half + r, 4) >> fragment_column();
        UNROLL
        for (int j = 0; j < 16; j++) x[j] = bits.apply(x[j], keep[row_half(j)], column_offset(j));
    }

    // `second` brings the second input, if there is one, and leaves with the second output.
    static DEVICE void finish_piece(const float* x, u32* out, u32* second, float* column_sums) {
        float columns[8];
        UNROLL
        for (int j = 0; j < PIECE / 4; j++) {
            float2 d = {x[2 * j], x[2 * j + 1]};
            // Forward activates the values as they are stored, so that backward sees the same ones.
            u32 stored = SECOND_INPUT ? second[j] : pack<T>(d.x, d.y);
            float2 operand = unpack<T>(stored);
            Activated a = activate(operand.x), b = activate(operand.y);
            u32 values = ACTIVATION == identity ? stored : pack<T>(a.value, b.value);
            out[j] = ADD ? pack<T>(d.x + operand.x, d.y + operand.y) : values;
            second[j] = SLOPES ? values : stored;
            if (SLOPES) {
                d.x *= a.slope;
                d.y *= b.slope;
                out[j] = pack<T>(d.x, d.y);
                float* sum = columns + j % 8 / 2 * 2;
                sum[0] = j % 2 ? sum[0] + d.x : d.x;
                sum[1] = j % 2 ? sum[1] + d.y : d.y;
                if (j % 8 == 7) column_sums[j / 8] += sum_over_rows(columns);
            }
        }
    }

    DEVICE void fetch(int i, u32 number) {
        arrived[number % 2].expect(sizeof(Subtile));
        load_box(&subtiles.second_input(number), results.second_input, arrived[number % 2], subtile_column(i),
                 subtile_row(i));
    }
};

KERNEL __cluster_dims__(2, 1, 1) __launch_bounds__(THREADS, 1)
    linear_hopper(const __grid_constant__ Product p, const __grid_constant__ Results results) {
    auto& m = shared_memory<Memory<Subtiles>>();
    auto prefetch_maps = [&] {
        prefetch_map(results.out);
        if (SECOND_OUTPUT) prefetch_map(results.second_output);
        if (SECOND_INPUT) prefetch_map(results.second_input);
    };
    run_roles(m, p, prefetch_maps, [&](int warp) {
        return Epilogue{
            p, results, m.subtiles[warp], m.arrived[warp], m.scheduling_fence, DropoutBits(results.dropout)};
    });
}
