// Attention's gradients, with the weights and dropout bits made again tile by tile.
// A team takes all heads that share their keys, so every sum has one owner and a fixed order, with no
// atomics.
#include "distances.hpp"

INLINE void clear(Tile tile, int rows) {
    Tensor values{std::uint64_t(tile.values), FLOAT32};
    Index count = Index(rows) * tile.pitch;
    for (Index i : my_vectors(count)) values.store(i, count - i, 0.0f);
}

// `sums` is float32 [3, heads, tokens, padded head size], where dq, dk and dv add up.
KERNEL attention_backward(Attention spec, Dropout dropout, Tensor dout, Tensor qkv, Tensor out, Tensor lse,
                          Tensor sums, Tensor distance_sums, Tensor dqkv, Tensor spill, LocalMemory local) {
    int tile = spec.tile, size = spec.head_size, padded = spec.padded_size();
    TileMemory memory(&local[0], spill, spec.floats);
    Tile q = memory.take(tile, padded), q_transposed = memory.take(padded, tile);
    Tile dy = memory.take(tile, padded), dy_transposed = memory.take(padded, tile);
    Tile k = memory.take(tile, padded), v = memory.take(tile, padded);
    Tile weights = memory.take(tile, tile), dscores = memory.take(tile, tile);
    Tile log_sum = memory.take(1, tile), mean_slope = memory.take(1, tile);
    ScoreDropout drop{dropout, memory.take(4, tile)};
    DistanceTerms distances(spec, memory);
    DistanceSums by_distance{spec, distance_sums};

    auto gradient = [&](const Head& head, Part part, int position) {
        return Tile{sums.as<float>() + (part * spec.heads * spec.tokens + head.place(position)) * padded,
                    padded};
    };
    auto store = [&](const Head& head, Part part, Span span, float scale) {
        Tile from = gradient(head, part, span.first);
        HeadRows to = head.rows(dqkv, part, span);
        for_vectors(span.count, size,
                    [&](int row, int c) { to.store(row, c, read(from.at(row, c)) * scale); });
    };

    // dq, and this head's share of dk and dv, which add up in the sums of its group's `leader`.
    auto through_head = [&](const Head& head, const Head& leader) {
        if (distance_sums) clear(by_distance.from(head, -head.length), 2 * head.length);
        for (int first_query = 0; first_query < head.length; first_query += tile) {
            Span queries = head.span(first_query);
            load_tile(q, head.rows(qkv, QUERY, queries), spec.scale());
            load_tile(dy, head.rows(dout, queries));
            team_barrier();
            transpose(q_transposed, q, queries.count, size);
            transpose(dy_transposed, dy, queries.count, size);
            HeadRows y = head.rows(out, queries);
            for (int i : my_items(queries.padded())) {
                Floats dot = 0.0f;  // dy · y is the weighted mean of the weights' gradients
                if (i < queries.count)
                    for (int c = 0; c < size; c += WIDTH) dot += read(dy.at(i, c)) * y.load(i, c);
                *mean_slope.at(0, i) = sum_lanes(dot);
                *log_sum.at(0, i) =
                    i < queries.count ? lse.as<float>()[head.place(first_query + i)] : INFINITE;
            }

            Range<int> visible = head.visible_keys(queries);
            for (int first_key : visible) {
                Span keys = head.span(first_key);
                Band band{queries, keys};
                load_tile(k, head.rows(qkv, KEY, keys));
                load_tile(v, head.rows(qkv, VALUE, keys));
                drop.draw(head, queries, keys);
                team_barrier();
                multiply<PLAIN>(weights, k, q_transposed, keys.count, queries.padded(), size);
                multiply<PLAIN>(dscores, v, dy_transposed, keys.count, queries.padded(), size);
                team_barrier();
                distances.add_to(weights, head, band, q_transposed, k);
                for_vectors(keys.count, queries.padded(), [&](int j, int i) {
                    Floats score = head.masked(read(weights.at(j, i)), first_key + j, first_query + i);
                    Floats weight = exponential(score - read(log_sum.at(0, i)));
                    Floats kept = drop(weight * drop.scale(), first_key + j, i);
                    write(weights.at(j, i), kept);
                    write(dscores.at(j, i),
                          kept * read(dscores.at(j, i)) - weight * read(mean_slope.at(0, i)));
                });
                team_barrier();
                Tile dq = gradient(head, QUERY, first_query), dk = gradient(leader, KEY, first_key);
                Tile dv = gradient(leader, VALUE, first_key);
                multiply<PLAIN>(dv, weights, dy, keys.count, padded, queries.count, dv);
                multiply<PLAIN>(dk, dscores, q, keys.count, padded, queries.count, dk);
                multiply<TRANSPOSED>(dq, dscores, k, queries.count, padded, keys.count,
                                     first_key > visible.first ? dq : Tile{});
                team_barrier();
                if (!distance_sums) continue;
                Tile of_band = by_distance.from(head, band.lowest());
                if (spec.distance_bias) distances.add_bias_gradient(dscores, band, of_band.values);
                if (spec.distance_qk) distances.add_product_gradients(dscores, band, q, k, dq, dk, of_band);
            }
            store(head, QUERY, queries, spec.scale());
        }
    };

    for (Index task : team_tasks(spec.sequences * spec.heads / spec.group)) {
        Head leader(spec, task * spec.group);
        clear(gradient(leader, KEY, 0), leader.length);
        clear(gradient(leader, VALUE, 0), leader.length);
        for (Index i = 0; i < spec.group; ++i) through_head(Head(spec, task * spec.group + i), leader);
        store(leader, KEY, {0, leader.length}, 1.0f);
        store(leader, VALUE, {0, leader.length}, 1.0f);
    }
}
