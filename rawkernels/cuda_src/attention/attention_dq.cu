// Attention backward, first half: dq for a tile of queries, with its bias sums and each query's delta.
//
// dq and dkv each compute the scores. That costs two more products than the joint kernels, but a head can
// be split over any number of blocks, still with no atomics.
#include "attention/attention_bias_sums.cuh"

static_assert(FRAGMENTS == 1);

KERNEL __launch_bounds__(THREADS, BLOCKS)
    attention_dq(const T* qkv, const T* out, const T* dout, const __grid_constant__ Attention a,
                 const __grid_constant__ Gradients g) {
    await_previous_kernel();
    Tile tile(a, blockIdx.x);
    if (tile.index == 0 && tile.has_spare_slot()) {
        for (int third = QUERY; third <= VALUE; third++)
            clear_partial_sums(g, tile, tile.slot(ceil_div(tile.length, ROWS)), Third(third));
    }
    if (tile.empty()) return;

    HeadMatrix outs = head_of(out, tile, tile.hidden()), douts = head_of(dout, tile, tile.hidden());
    Operands<2> operands{dynamic_memory<Operands<2>::Memory>(),
                         {third_of(qkv, tile, QUERY), douts},
                         {third_of(qkv, tile, KEY), third_of(qkv, tile, VALUE)}};
    operands.start_tile(tile.first_row(), tile.first_key_step());
    QueryGradient query(tile);
    query.set_delta({share_of_dot(outs, douts, tile.row(0)), share_of_dot(outs, douts, tile.row(1))}, tile,
                    g);
    Accumulator dq[1] = {};

    auto add_step = [&](int first_key) {
        Scores s[1], dp[1];
        Weights ds[1];
        QueryBits bits;
        bits.read(tile.bits(tile.first_row(), first_key), first_key);
        operands.scores(s, 0);
        mask_scores(s[0], tile, first_key);
        query.weights(s[0]);
        operands.scores(dp, 1);
        query.gradient(s[0], dp[0], bits);
        ds[0].set(dp[0]);
        operands.accumulate(dq, ds, 0);
    };

    operands.await_tile();
    for (int step = tile.first_key_step(), steps = tile.key_steps(); step < steps; step++) {
        bool more = step + 1 < steps;
        if (more) operands.start_step(step + 1);
        if (has_work(tile, step)) add_step(step * STEP);
        if (more) operands.await_step();
    }

    TurnBack turn_back(tile, g);
    turn_back(dq[0]);
    BiasSums<WIDTH> sums;
    sums.store_and_add(dq[0], SCALE * dropout_scale(a), tile, g, QUERY, first_column());
    sums.finish(partial_sums(g, tile, tile.slot(tile.index), QUERY));
}
