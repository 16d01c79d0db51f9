// Attention's gradients, with the weights and dropout bits made again tile by tile.
// A team takes a whole head, so every sum has one owner and a fixed order, and no atomics are needed.
#include "attention.hpp"

// `sums` is float32 [3, heads, tokens, padded head size], where dq, dk and dv add up.
KERNEL attention_backward(Attention spec, Dropout dropout, Tensor dout, Tensor qkv, Tensor out, Tensor lse,
                          Tensor sums, Tensor dqkv, Tensor spill, LocalMemory local) {
    int tile = spec.tile, size = spec.head_size, padded = spec.padded_size();
    TileMemory memory(&local[0], spill, spec.floats);
    Tile q = memory.take(tile, padded), q_transposed = memory.take(padded, tile);
    Tile dy = memory.take(tile, padded), dy_transposed = memory.take(padded, tile);
    Tile k = memory.take(tile, padded), v = memory.take(tile, padded);
    Tile weights = memory.take(tile, tile), dscores = memory.take(tile, tile);
    Tile log_sum = memory.take(1, tile), mean_slope = memory.take(1, tile);
    ScoreDropout drop{dropout, memory.take(4, tile)};

    for (Index task : team_tasks(spec.sequences * spec.heads)) {
        Head head(spec, task);
        auto gradient = [&](Part part, int position) {
            return Tile{sums.as<float>() + (part * spec.heads * spec.tokens + head.place(position)) * padded,
                        padded};
        };
        auto store = [&](Part part, Span span, float scale) {
            Tile from = gradient(part, span.first);
            HeadRows to = head.rows(dqkv, part, span);
            for_vectors(span.count, size,
                        [&](int row, int c) { to.store(row, c, read(from.at(row, c)) * scale); });
        };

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

            for (int first_key = 0; first_key < head.visible_keys(queries); first_key += tile) {
                Span keys = head.span(first_key);
                load_tile(k, head.rows(qkv, KEY, keys));
                load_tile(v, head.rows(qkv, VALUE, keys));
                drop.draw(head, queries, keys);
                team_barrier();
                multiply<PLAIN>(weights, k, q_transposed, keys.count, queries.padded(), size, false);
                multiply<PLAIN>(dscores, v, dy_transposed, keys.count, queries.padded(), size, false);
                team_barrier();
                for_vectors(keys.count, queries.padded(), [&](int j, int i) {
                    Floats score = head.masked(read(weights.at(j, i)), first_key + j, first_query + i);
                    Floats weight = exponential(score - read(log_sum.at(0, i)));
                    Floats kept = drop(weight * drop.scale(), first_key + j, i);
                    write(weights.at(j, i), kept);
                    write(dscores.at(j, i),
                          kept * read(dscores.at(j, i)) - weight * read(mean_slope.at(0, i)));
                });
                team_barrier();
                bool met = first_query > (spec.causal ? first_key : 0);  // earlier queries saw these keys
                multiply<PLAIN>(gradient(VALUE, first_key), weights, dy, keys.count, padded, queries.count,
                                met);
                multiply<PLAIN>(gradient(KEY, first_key), dscores, q, keys.count, padded, queries.count, met);
                multiply<TRANSPOSED>(gradient(QUERY, first_query), dscores, k, queries.count, padded,
                                     keys.count, first_key > 0);
                team_barrier();
            }
            store(QUERY, queries, spec.scale());
        }
        store(KEY, {0, head.length}, 1.0f);
        store(VALUE, {0, head.length}, 1.0f);
    }
}
