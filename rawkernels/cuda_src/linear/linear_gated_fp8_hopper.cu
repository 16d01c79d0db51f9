// linear_gated_hopper.cu with its `out` in FP8. A tile gives one panel of it.
//
// Its roles and barriers are those of linear_codes.cuh.
//
// Constants
//     SECOND_OUTPUT    whether gate and up are stored too
#include "linear/activation.cuh"
#include "linear/linear_codes.cuh"

static_assert(PAIRED && !BACKWARD);

struct Staging {
    CodePanels out;
    SharedTile<TILE_M, 64> factors[2];
};

struct Results {
    TensorMap factors[2];  // gate and up
    CodeMaps maps;
    Fp8 out;
};

struct Epilogue : CodeEpilogue {
    const Results& results;
    Staging& staging;

    DEVICE void prepare(int tile_row, int tile_column) {
        row = tile_row;
        column = tile_column / 2;
    }

    DEVICE void run(Accumulators& sums) {
        u32 stored[HALVES][32];  // gate, then up. Packed at once, they leave registers to work in
        UNROLL
        for (int h = 0; h < HALVES; h++) {
            pack_fragment(sums[h], stored[h]);
            fence_operand(stored[h]);
        }
        UNROLL
        for (int h = 0; h < HALVES; h++) {
            Words codes;
            apply_gate(stored[h], codes);
            await_panels(codes, h);
            stage(staging.out, codes, h);
            UNROLL
            for (int n = 0; n < SECOND_OUTPUT * TILE_N; n += 16)
                store_matrices(staging.factors[n / 64].fragment_address(row_in_tile(h), n % 64),
                               stored[h] + n / 4);
        }
        send([&] {
            store(results.maps, staging.out, 0);
            UNROLL
            for (int n = 0; n < SECOND_OUTPUT * 2; n++)
                store_box(results.factors[n], &staging.factors[n], column, row);
        });
        end_tile();
    }

private:
    // It activates the values as they are stored, so that backward sees the same ones. Past the last column
    // up is zero, so nothing there sets the scale.
    DEVICE void apply_gate(const u32 (&stored)[32], Words& codes) {
        UNROLL
        for (int word = 0; word < 8; word++) {
            float values[4];
            UNROLL
            for (int j = 0; j < 2; j++) {
                int pair = element_of(word, j) / 2;
                float2 gate = unpack<T>(stored[pair]), up = unpack<T>(stored[16 + pair]);
                values[j] = activate(gate.x).value * up.x;
                values[j + 2] = activate(gate.y).value * up.y;
            }
            encode(values, codes, word);
        }
    }
};

KERNEL __cluster_dims__(2, 1, 1) __launch_bounds__(THREADS, 1)
    linear_gated_fp8_hopper(const __grid_constant__ Product p, const __grid_constant__ Results results,
                            int again) {
    auto prefetch_maps = [&] {
        results.maps.prefetch();
        UNROLL
        for (int n = 0; n < SECOND_OUTPUT * 2; n++) prefetch_map(results.factors[n]);
    };
    run_with_codes<Staging>(p, results.out, again, prefetch_maps, [&](auto base, Staging& staging, auto) {
        return Epilogue{base, results, staging};
    });
}
