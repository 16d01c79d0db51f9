// A pair of tiles, 64 queries i by 64 keys j, for the kernels whose scores depend on the distance i - j.
//
// A pair's distances are one band of 127 rows of a table, of which row 63 + i - j belongs to score (i, j).
// So each term by distance is a product with the band, whose rows are then shifted, each by its own number.
// `PairProducts` does that, in one of two ways. All the block's threads call each of its methods:
//     await_operands()            for this thread's copies
//     set_scores(s)               s = q kᵀ and the terms by distance
//     set_dp(dp, meanwhile)       dp = dout vᵀ, beside other work
//     add_context(context, p)     context += p v
//     add_dq(dq, ds)              dq += ds k + ds K[distance]
//     add_dkv(dk, dv, p, ds)      dk += dsᵀ q + dsᵀ Q[distance];  dv += pᵀ dout
//     add_bands(sums, ds)         dQ[distance] += ds k;  dK[distance] += ds q
//
// Constants
//     WGMMA    whether the products are Hopper's
#pragma once
#if WGMMA
#include "attention/attention_pair_wgmma.cuh"
#else
#include "attention/attention_pair_warps.cuh"
#endif

struct Pair : PairProducts {
    using PairProducts::PairProducts;

    template <bool BACKWARD, class Work> DEVICE void move_to(int query_tile, int key_tile, Work meanwhile) {
        __syncthreads();
        start_copies<BACKWARD>(query_tile, key_tile);
        meanwhile();
        await_operands();
        __syncthreads();
    }

    // Masked, and not yet scaled.
    DEVICE void scores(Scores (&s)[1]) {
        set_scores(s);
        mask_scores(s[0], tile, first_key());
    }

    // Moves to a pair, for its weights after dropout and its scores' gradient, both without dropout's scale.
    DEVICE void gradient(int query_tile, int key_tile, Scores (&p)[1], Scores (&ds)[1], const Gradients& g) {
        move_to<true>(query_tile, key_tile, [] {});
        QueryGradient query(tile);
        QueryBits bits;
        bits.read(tile.bits(tile.first_row(), first_key()), first_key());
        scores(p);
        UNROLL
        for (int r = 0; r < 2; r++)  // not before, where registers are short
            query.delta[r] = Queries::of(tile.queries(g, tile.row(0))->delta, fragment_row() + 8 * r);
        set_dp(ds, [&] { query.weights(p[0]); });
        query.gradient(p[0], ds[0], bits);
        bits.apply(p[0]);
    }
};
