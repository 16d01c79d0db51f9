// linear_grad_gated_hopper.cu with its results in FP8. The gradients of gate and up share one scale.
//
// Its roles and barriers are those of linear_codes.cuh, and:
//     arrived    each warp's first: its next subtiles of gate and up
//
// Constants
//     SECOND_OUTPUT    whether the transpose of activation(gate) * up is rebuilt
#include "linear/activation.cuh"
#include "linear/linear_codes.cuh"

static_assert(BACKWARD && !PAIRED && SUBTILES % 2 == 0);  // so that each tile starts in the same phase

using Subtile = SharedTile<16, 64>;

// Each pair has gate's, then up's.
struct Staging {
    CodePanels gradients[2];
    TransposedPanel rebuilt;
    Subtile incoming[4][2];  // for each warp
};

struct Results {
    TensorMap factors[2];
    CodeMaps gradients[2];
    TensorMap rebuilt;
    const float* rebuilt_scale;
    Fp8 out;
};

struct Epilogue : CodeEpilogue {
    const Results& results;
    Staging& staging;
    Barrier& arrived;
    Quantizer<false> of_rebuilt;

    DEVICE void prepare(int tile_row, int tile_column) {
        row = tile_row;
        column = tile_column;
        fetch(0);
    }

    DEVICE void run(Accumulators& sums) {
#pragma unroll 1
        for (int i = 0; i < SUBTILES; i++) {
            u32 factors[2][16];
            Words gradients[2], rebuilt;
            receive(factors, i);
            if (i + 1 < SUBTILES) fetch(i + 1);
            differentiate(sums[0], factors, gradients, rebuilt);
            await_panels(gradients[0], i);
            stage(staging.gradients[0], gradients[0], i);
            stage(staging.gradients[1], gradients[1], i);
            if (SECOND_OUTPUT) stage_columns(staging.rebuilt, rebuilt, i);
            if (ends_panel(i))
                send([&] {
                    store(results.gradients[0], staging.gradients[0], i);
                    store(results.gradients[1], staging.gradients[1], i);
                    if (SECOND_OUTPUT) store_box(results.rebuilt, &staging.rebuilt, row / 2, panel_column(i));
                });
            bring_next_subtile(sums, i);
        }
        end_tile();
    }

private:
    // There is room for one subtile of each, so the one after it comes only as far as L2.
    DEVICE void fetch(int i) const {
        if (!elect_one()) return;
        arrived.expect(2 * sizeof(Subtile));
        UNROLL
        for (int n = 0; n < 2; n++) {
            const TensorMap& map = results.factors[n];
            load_box(&staging.incoming[warp_in_consumer][n], map, arrived, panel_column(i),
                     row + row_in_tile(i));
            if (i + 1 < SUBTILES) prefetch_box(map, panel_column(i + 1), row + row_in_tile(i + 1));
        }
    }

    // After this, their place is free.
    DEVICE void receive(u32 (&factors)[2][16], int i) const {
        arrived.wait(i % 2);
        UNROLL
        for (int n = 0; n < 128; n += 16)
            load_matrices(factors[n / 64] + n % 64 / 4,
                          staging.incoming[warp_in_consumer][n / 64].fragment_address(0, n % 64));
        fence_async();
        __syncwarp();
    }

    DEVICE void differentiate(const float* d, const u32 (&factors)[2][16], Words (&gradients)[2],
                              Words& rebuilt) {
        UNROLL
        for (int word = 0; word < 8; word++) {
            GateGradient g[4];
            UNROLL
            for (int j = 0; j < 2; j++) {
                int first = element_of(word, j);
                float2 gate = unpack<T>(factors[0][first / 2]), up = unpack<T>(factors[1][first / 2]);
                g[j] = gate_gradient(d[first], gate.x, up.x);
                g[j + 2] = gate_gradient(d[first + 1], gate.y, up.y);
            }
            encode({g[0].dgate, g[1].dgate, g[2].dgate, g[3].dgate}, gradients[0], word);
            encode({g[0].dup, g[1].dup, g[2].dup, g[3].dup}, gradients[1], word);
            rebuilt[word] = of_rebuilt.encode(g[0].value, g[1].value, g[2].value, g[3].value);
        }
    }
};

KERNEL __cluster_dims__(2, 1, 1) __launch_bounds__(THREADS, 1)
    linear_grad_gated_fp8_hopper(const __grid_constant__ Product p, const __grid_constant__ Results results,
                                 int again) {
    auto prefetch_maps = [&] {
        UNROLL
        for (int n = 0; n < 2; n++) {
            prefetch_map(results.factors[n]);
            results.gradients[n].prefetch();
        }
        if (SECOND_OUTPUT) prefetch_map(results.rebuilt);
    };
    run_with_codes<Staging>(
        p, results.out, again, prefetch_maps, [&](auto base, Staging& staging, auto arrived) {
            Quantizer<false> of_rebuilt = {SECOND_OUTPUT ? 1 / *results.rebuilt_scale : 0};
            return Epilogue{base, results, staging, arrived[base.warp_in_consumer][0], of_rebuilt};
        });
}
