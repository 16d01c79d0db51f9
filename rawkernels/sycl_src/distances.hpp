// Attention's terms that depend on the distance from query to key.
//
// A tile's distances are one band of rows. With `distance_qk`, the queries and the keys each meet the whole
// band in one product, of which the scores take diagonals.
#pragma once

#include "attention.hpp"

// The distances between some queries and some keys.
struct Band {
    Span queries, keys;

    INLINE int lowest() const { return queries.first - (keys.first + keys.count - 1); }
    INLINE int count() const { return queries.count + keys.count - 1; }
    INLINE int row(int key, int query) const { return query - key + keys.count - 1; }

    // Calls `body(key, query)` for this work-item's scores.
    template <class Body> INLINE void for_scores(Body body) const {
        for (int key : my_items(keys.count))
            for (int query = 0; query < queries.count; ++query) body(key, query);
    }
};

// Each method is called by the whole team after a barrier, and ends with one.
struct DistanceTerms {
    Tile bias;              // [1, band]
    Tile band_q, band_k;    // [band, head size]; Q is scaled, as the queries are
    Tile k_transposed;      // [head size, keys]
    Tile by_query, by_key;  // [band, queries] and [band, keys]: the products, and later their gradients

    INLINE DistanceTerms(const Attention& spec, TileMemory& memory) {
        int tile = spec.tile, padded = spec.padded_size();
        if (spec.distance_bias) bias = memory.take(1, 2 * tile);
        if (!spec.distance_qk) return;
        band_q = memory.take(2 * tile, padded);
        band_k = memory.take(2 * tile, padded);
        k_transposed = memory.take(padded, tile);
        by_query = memory.take(2 * tile, tile);
        by_key = memory.take(2 * tile, tile);
    }

    INLINE void add_to(Tile scores, const Head& head, Band band, Tile q_transposed, Tile k) const {
        const Attention& spec = head.spec;
        Index first_row = spec.max_length + band.lowest();
        if (spec.distance_bias) {
            for (int row : my_items(band.count()))
                *bias.at(0, row) =
                    spec.distance_bias.load((first_row + row) * spec.heads + head.number, 1)[0];
            team_barrier();
            band.for_scores([&](int j, int i) { *scores.at(j, i) += *bias.at(0, band.row(j, i)); });
            team_barrier();
        }
        if (!spec.distance_qk) return;
        int size = spec.head_size;
        Index hidden = spec.heads * size, start = 2 * hidden * first_row + head.number * size;
        load_tile(band_q, {spec.distance_qk, start, 2 * hidden, band.count(), size}, spec.scale());
        load_tile(band_k, {spec.distance_qk, start + hidden, 2 * hidden, band.count(), size});
        transpose(k_transposed, k, band.keys.count, size);
        team_barrier();
        multiply<PLAIN>(by_query, band_k, q_transposed, band.count(), band.queries.padded(), size);
        multiply<PLAIN>(by_key, band_q, k_transposed, band.count(), band.keys.padded(), size);
        team_barrier();
        band.for_scores([&](int j, int i) {
            *scores.at(j, i) += *by_query.at(band.row(j, i), i) + *by_key.at(band.row(j, i), j);
        });
        team_barrier();
    }

    // `sums` is the band's first row.
    INLINE void add_bias_gradient(Tile dscores, Band band, float* sums) const {
        for (int row : my_items(band.count())) {
            float sum = 0.0f;
            for (int j = 0; j < band.keys.count; ++j)
                if (int i = row - band.row(j, 0); i >= 0 && i < band.queries.count) sum += *dscores.at(j, i);
            sums[row] += sum;
        }
        team_barrier();
    }

    // After `add_to` for the same band. `sums` starts at the band's first row, with dQ and then dK.
    INLINE void add_product_gradients(Tile dscores, Band band, Tile q, Tile k, Tile dq, Tile dk,
                                      Tile sums) const {
        for_vectors(band.count(), by_query.pitch, [&](int row, int c) {
            write(by_query.at(row, c), Floats(0.0f));
            write(by_key.at(row, c), Floats(0.0f));
        });
        team_barrier();
        band.for_scores([&](int j, int i) {
            *by_query.at(band.row(j, i), i) = *dscores.at(j, i);
            *by_key.at(band.row(j, i), j) = *dscores.at(j, i);
        });
        team_barrier();
        int padded = q.pitch, queries = band.queries.count, keys = band.keys.count;
        multiply<TRANSPOSED>(dq, by_query, band_k, queries, padded, band.count(), dq);
        multiply<TRANSPOSED>(dk, by_key, band_q, keys, padded, band.count(), dk);
        multiply<PLAIN>(sums, by_key, k, band.count(), padded, keys, sums);
        multiply<PLAIN>(sums.from(0, padded), by_query, q, band.count(), padded, queries,
                        sums.from(0, padded));
        team_barrier();
    }
};

// Backward's float32 sums by distance, [heads, 2 · tokens, width]. Each sequence has rows of its own.
struct DistanceSums {
    const Attention& spec;
    Tensor all;

    INLINE int width() const { return spec.distance_qk ? 2 * spec.padded_size() : 1; }
    INLINE Tile from(const Head& head, int distance) const {
        return {all.as<float>() + (2 * head.place(0) + head.length + distance) * width(), width()};
    }
};
