// Scores, masks, softmax, dropout and the weighted sum, one tile at a time: no score reaches memory.
// A team takes a tile of one head's queries and walks the keys, with a running maximum and sum.
#include "distances.hpp"

// Work-items that share a vector of queries in softmax, each with every PARTS-th key.
constexpr int PARTS = FOR_GPU ? 8 : 1;

// Softmax over keys that arrive in tiles.
struct RunningSoftmax {
    Tile tile_top, top, sum;  // [PARTS, queries]
    Tile decay;               // [1, queries]: what the last tile did to the weights before it

    INLINE void start(Span queries) const {
        for_vectors(PARTS, queries.padded(), [&](int part, int q) {
            write(top.at(part, q), Floats(-INFINITE));
            write(sum.at(part, q), Floats(0.0f));
        });
    }

    // Turns scores into weights, not yet divided by their sum.
    INLINE void add(Tile scores, const Head& head, Span queries, Span keys, ScoreDropout drop) const {
        for_vectors(PARTS, queries.padded(), [&](int part, int q) {
            Floats highest = -INFINITE;
            if (head.spec.has_masks())
                for (int k = part; k < keys.count; k += PARTS)
                    write(scores.at(k, q),
                          head.masked(read(scores.at(k, q)), keys.first + k, queries.first + q));
            for (int k = part; k < keys.count; k += PARTS) highest = larger(highest, read(scores.at(k, q)));
            write(tile_top.at(part, q), highest);
        });
        team_barrier();
        for_vectors(PARTS, queries.padded(), [&](int part, int q) {
            Floats before = read(top.at(part, q)), highest = before;
            for (int other = 0; other < PARTS; ++other)
                highest = larger(highest, read(tile_top.at(other, q)));
            Floats base = where(highest > -INFINITE, highest);  // with no key so far, every weight is 0
            Floats factor = exponential(before - base), total = 0.0f;
            for (int k = part; k < keys.count; k += PARTS) {
                Floats weight = exponential(read(scores.at(k, q)) - base);
                total += weight;
                write(scores.at(k, q), weight);
            }
            if (drop.dropout)
                for (int k = part; k < keys.count; k += PARTS)
                    write(scores.at(k, q), drop(read(scores.at(k, q)), keys.first + k, q));
            write(top.at(part, q), highest);
            write(sum.at(part, q), read(sum.at(part, q)) * factor + total);
            if (part == 0) write(decay.at(0, q), factor);
        });
    }

    // Stores the log of each sum, and leaves in `decay` what turns weighted sums into means.
    // A query that saw no key gets +inf, from which backward finds weights of 0.
    INLINE void finish(Span queries, float scale, Tensor lse, Index place) const {
        for (int q : my_vectors(queries.count)) {
            Floats total = 0.0f;
            for (int part = 0; part < PARTS; ++part) total += read(sum.at(part, q));
            Floats log_sum = read(top.at(0, q)) + __builtin_elementwise_log(total);
            Tensor{lse.address, FLOAT32}.store(place + q, queries.count - q,
                                               total == 0.0f ? Floats(INFINITE) : log_sum);
            write(decay.at(0, q), where(total != 0.0f, scale / total));
        }
    }
};

KERNEL attention(Attention spec, Dropout dropout, Tensor out, Tensor qkv, Tensor lse, Tensor spill,
                 LocalMemory local) {
    int tile = spec.tile, size = spec.head_size, padded = spec.padded_size();
    TileMemory memory(&local[0], spill, spec.floats);
    Tile q_transposed = memory.take(padded, tile),
         rows = memory.take(tile, padded);  // q, then k and v in turn
    Tile result = memory.take(tile, padded), scores = memory.take(tile, tile);
    RunningSoftmax softmax{memory.take(PARTS, tile), memory.take(PARTS, tile), memory.take(PARTS, tile),
                           memory.take(1, tile)};
    ScoreDropout drop{dropout, memory.take(4, tile)};
    DistanceTerms distances(spec, memory);
    auto decay = [&](int q) { return *softmax.decay.at(0, q); };

    Index tiles = divide_up(spec.max_length, spec.tile);
    for (Index task : team_tasks(spec.sequences * spec.heads * tiles)) {
        Head head(spec, task / tiles);
        Span queries = head.span(task % tiles * tile);
        if (queries.count <= 0) continue;
        for (Part part : {QUERY, KEY, VALUE})
            head.rows(qkv, part, queries).prefetch(size);  // the next head's
        head.rows(out, queries).prefetch();
        load_tile(rows, head.rows(qkv, QUERY, queries), spec.scale());
        softmax.start(queries);
        team_barrier();
        transpose(q_transposed, rows, queries.count, size);
        team_barrier();

        Range<int> visible = head.visible_keys(queries);
        for (int first : visible) {
            Span keys = head.span(first);
            bool later = first > visible.first;
            load_tile(rows, head.rows(qkv, KEY, keys));
            drop.draw(head, queries, keys);
            team_barrier();
            multiply<PLAIN>(scores, rows, q_transposed, keys.count, queries.padded(), size);
            team_barrier();
            distances.add_to(scores, head, {queries, keys}, q_transposed, rows);
            softmax.add(scores, head, queries, keys, drop);
            load_tile(rows, head.rows(qkv, VALUE, keys));
            team_barrier();
            if (later) copy_scaled(result, result, queries.count, padded, decay);
            team_barrier();
            multiply<TRANSPOSED>(result, scores, rows, queries.count, padded, keys.count,
                                 later ? result : Tile{});
            team_barrier();
        }

        softmax.finish(queries, drop.scale(), lse, head.place(queries.first));
        team_barrier();
        HeadRows to = head.rows(out, queries);
        if (to.is_tile())
            copy_scaled(to.tile(), result, queries.count, size, decay);
        else
            for_vectors(queries.count, size,
                        [&](int q, int c) { to.store(q, c, read(result.at(q, c)) * decay(q)); });
        team_barrier();
    }
}
