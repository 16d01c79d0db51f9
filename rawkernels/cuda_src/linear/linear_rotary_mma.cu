// [q, k, v] = x weightᵀ + bias, with the heads of q and k turned in the product's epilogue, on mma.sync.
//
// Constants
//     HEAD    the head size. A warp's part holds whole heads.
#include "common/rotary.cuh"
#include "linear/linear_mma.cuh"

static_assert(!BACKWARD && !PAIRED && WARP_N % HEAD == 0);

struct Results {
    T* out;
    Rotary rotary;
    int first_value;  // among the columns
};

KERNEL __launch_bounds__(THREADS, BLOCKS)
    linear_rotary_mma(const __grid_constant__ Product p, const __grid_constant__ Results r) {
    auto epilogue = [&](Sums& sums, int2 corner, Patch& patch) {
        if (int turned = (r.first_value - corner.x) / HEAD; turned > 0) {
            UNROLL
            for (int f = 0; f < FRAGMENTS; f++) {
                auto position = [&](int half) {
                    return float(
                        r.rotary.positions[min(corner.y + 16 * f + 8 * half + fragment_row(), p.rows - 1)]);
                };
                turn_fragment<HEAD>(sums[f], {position(0), position(1)}, r.rotary.frequencies, turned);
            }
        }
        Pieces pieces(sums, corner);
        pieces.for_each(patch, [&](int i, const Piece* product) {
            store_piece_if(pieces.inside(p, i), r.out + i64(pieces.row(i)) * p.columns + pieces.column(),
                           *product);
        });
    };
    run_tile(p, [](int2) {}, epilogue);
}
