// [gate, up] = x weightᵀ + bias;  out = activation(gate) * up, in the product's epilogue.
//
// One block of a cluster loads the tile's weights for gate and the other those for up, so a thread holds
// both factors of each result. Its roles and barriers are those of linear_pipeline.cuh.
//
// Constants
//     SECOND_OUTPUT    whether gate and up are stored too
#include "linear/activation.cuh"
#include "linear/linear_outbox.cuh"

static_assert(PAIRED && !BACKWARD && TILE_N / 2 % SUBTILE == 0);

struct Results {
    TensorMap out;
    TensorMap gate;
    TensorMap up;
};

struct Epilogue {
    const Results& results;
    Outbox outbox;
    int row, column;

    DEVICE void prepare(int tile_row, int tile_column) {
        row = first_row_of_warp(tile_row);
        column = tile_column / 2;
    }

    DEVICE void run(Accumulators& sums) {
        UNROLL
        for (int h = 0; h < HALVES; h++) {
            UNROLL
            for (int first = 0; first < TILE_N / 2; first += SUBTILE) {
                const float* gate = sums[h] + first / 2;
                finish_subtile(gate, gate + TILE_N / 4, row + 64 * h, column + first);
            }
        }
    }

private:
    // It activates the values as they are stored, so that backward sees the same ones.
    DEVICE void finish_subtile(const float* gate_sums, const float* up_sums, int row, int column) {
        Packed gate, up, out;
        pack_subtile(gate_sums, gate);
        pack_subtile(up_sums, up);
        if (SECOND_OUTPUT) {
            outbox.send(gate, results.gate, row, column);
            outbox.send(up, results.up, row, column);
        }
        UNROLL
        for (int i = 0; i < SUBTILE / 4; i++) {
            float2 g = unpack<T>(gate[i]), u = unpack<T>(up[i]);
            out[i] = pack<T>(activate(g.x).value * u.x, activate(g.y).value * u.y);
        }
        outbox.send(out, results.out, row, column);
    }
};

KERNEL __cluster_dims__(2, 1, 1) __launch_bounds__(THREADS, 1)
    linear_gated_hopper(const __grid_constant__ Product p, const __grid_constant__ Results results) {
    auto& m = shared_memory<Memory<Subtile[OUTBOX]>>();
    auto prefetch_maps = [&] {
        prefetch_map(results.out);
        if (SECOND_OUTPUT) {
            prefetch_map(results.gate);
            prefetch_map(results.up);
        }
    };
    run_roles(m, p, prefetch_maps,
              [&](int warp) { return Epilogue{results, {m.subtiles[warp], m.scheduling_fence}}; });
}
