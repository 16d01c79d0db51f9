// The gradients of gate and up from d = dy weight, in the product's epilogue.
//
// Each value of d costs two loads and two or three stores, so memory sets the pace. Each warp keeps two
// subtiles of gate and of up on their way. Its roles and barriers are those of linear_pipeline.cuh.
//
// Constants
//     SECOND_OUTPUT    whether activation(gate) * up is rebuilt
#include "linear/activation.cuh"
#include "linear/linear_outbox.cuh"

static_assert(BACKWARD && !PAIRED);
constexpr int SUBTILES = HALVES * TILE_N / SUBTILE;  // in a warp's share of a tile

struct Subtiles {
    Subtile gate[2], up[2], outbox[OUTBOX];
};

struct Results {
    TensorMap gate;
    TensorMap up;
    TensorMap dgate;
    TensorMap dup;
    TensorMap rebuilt;
};

struct Epilogue {
    const Results& results;
    Subtiles& subtiles;
    Barrier (&arrived)[2];
    Outbox outbox;
    int row, column;
    u32 count = 0;  // subtiles so far, over all tiles

    DEVICE void prepare(int tile_row, int tile_column) {
        row = first_row_of_warp(tile_row);
        column = tile_column;
        UNROLL
        for (int i = 0; i < min(SUBTILES, 2); i++) fetch(i, count + i);
    }

    DEVICE void run(Accumulators& sums) {
        UNROLL
        for (int i = 0; i < SUBTILES; i++, count++) {
            Packed gate, up, rebuilt;
            receive(gate, up);
            if (i + 2 < SUBTILES) fetch(i + 2, count + 2);
            differentiate(sums[i % HALVES] + i / HALVES * SUBTILE / 2, gate, up, rebuilt);
            outbox.send(gate, results.dgate, subtile_row(i), subtile_column(i));
            outbox.send(up, results.dup, subtile_row(i), subtile_column(i));
            if (SECOND_OUTPUT) outbox.send(rebuilt, results.rebuilt, subtile_row(i), subtile_column(i));
        }
    }

private:
    DEVICE int subtile_row(int i) const { return row + i % HALVES * 64; }
    DEVICE int subtile_column(int i) const { return column + i / HALVES * SUBTILE; }

    DEVICE void fetch(int i, u32 number) {
        if (!elect_one()) return;
        Barrier& done = arrived[number % 2];
        done.expect(2 * sizeof(Subtile));
        load_box(&subtiles.gate[number % 2], results.gate, done, subtile_column(i), subtile_row(i));
        load_box(&subtiles.up[number % 2], results.up, done, subtile_column(i), subtile_row(i));
    }

    // After this, their place is free for the next but one.
    DEVICE void receive(Packed& gate, Packed& up) {
        arrived[count % 2].wait(count / 2 % 2);
        UNROLL
        for (int n = 0; n < SUBTILE; n += 16) {
            load_matrices(gate + n / 4, subtiles.gate[count % 2].fragment_address(0, n));
            load_matrices(up + n / 4, subtiles.up[count % 2].fragment_address(0, n));
        }
        fence_async();
        __syncwarp();
    }

    // `gate` and `up` become their gradients.
    static DEVICE void differentiate(const float* d, Packed& gate, Packed& up, Packed& rebuilt) {
        UNROLL
        for (int i = 0; i < SUBTILE / 4; i++) {
            float2 g = unpack<T>(gate[i]), u = unpack<T>(up[i]);
            GateGradient a = gate_gradient(d[2 * i], g.x, u.x), b = gate_gradient(d[2 * i + 1], g.y, u.y);
            gate[i] = pack<T>(a.dgate, b.dgate);
            up[i] = pack<T>(a.dup, b.dup);
            rebuilt[i] = pack<T>(a.value, b.value);
        }
    }
};

KERNEL __cluster_dims__(2, 1, 1) __launch_bounds__(THREADS, 1)
    linear_grad_gated_hopper(const __grid_constant__ Product p, const __grid_constant__ Results results) {
    auto& m = shared_memory<Memory<Subtiles>>();
    auto prefetch_maps = [&] {
        prefetch_map(results.gate);
        prefetch_map(results.up);
        prefetch_map(results.dgate);
        prefetch_map(results.dup);
        if (SECOND_OUTPUT) prefetch_map(results.rebuilt);
    };
    run_roles(m, p, prefetch_maps, [&](int warp) {
        Subtiles& own = m.subtiles[warp];
        return Epilogue{results, own, m.arrived[warp], {own.outbox, m.scheduling_fence}};
    });
}
