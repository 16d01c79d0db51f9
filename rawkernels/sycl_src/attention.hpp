// What attention's two passes share.
//
// A tile of scores is [keys, queries], so a vector holds one key's scores for several queries. Softmax
// then needs no sum across lanes, and one generator call draws 32 keys' dropout bits for every lane.
#pragma once

#include "dropout.hpp"
#include "tiles.hpp"

struct Attention {
    Index tokens, sequences, max_length, heads, head_size, causal;
    Index window;  // `max_length` for none
    Index group;
    Index tile;    // queries or keys in a tile: a multiple of PADDING that divides 128
    Index floats;  // the size of a team's tile memory
    Index mask_batch_stride, mask_head_stride, mask_query_stride;  // 0 where it is broadcast
    std::uint64_t offsets, mask;
    Tensor distance_bias, distance_qk;

    INLINE bool has_masks() const { return mask || causal || window < max_length; }
    INLINE int padded_size() const { return divide_up<int>(head_size, PADDING) * PADDING; }
    INLINE float scale() const { return 1.0f / sycl::sqrt(float(distance_qk ? 3 * head_size : head_size)); }
};

// Some consecutive queries or keys of a sequence.
struct Span {
    int first, count;

    INLINE int padded() const { return divide_up(count, PADDING) * PADDING; }
};

enum Part { QUERY, KEY, VALUE };

// One head of one sequence.
struct Head {
    const Attention& spec;
    Index sequence, number, first_token;
    int length;

    INLINE Head(const Attention& spec, Index index)
        : spec(spec), sequence(index / spec.heads), number(index % spec.heads) {
        const int* offsets = pointer_to<int>(spec.offsets);
        first_token = offsets[sequence];
        length = offsets[sequence + 1] - first_token;
    }

    INLINE Span span(int first) const { return {first, least<int>(spec.tile, length - first)}; }

    // Where the tiles of keys start that some of `queries` see.
    INLINE Range<int> visible_keys(Span queries) const {
        int tile = spec.tile, first = queries.first - least<int>(queries.first, spec.window);
        int end = least<int>(length, queries.first + queries.count + (spec.causal ? 0 : spec.window));
        return {first / tile * tile, end, tile};
    }

    // Where a token is in an array of [heads, tokens].
    INLINE Index place(int position) const { return number * spec.tokens + first_token + position; }

    // In an array of [tokens, hidden].
    INLINE HeadRows rows(Tensor x, Span span) const { return rows(x, span, spec.heads, number); }

    // In an array like qkv.
    INLINE HeadRows rows(Tensor qkv, Part part, Span span) const {
        Index shared = spec.heads / spec.group;
        Index own = part == QUERY ? number : spec.heads + (part - KEY) * shared + number / spec.group;
        return rows(qkv, span, spec.heads + 2 * shared, own);
    }

    // The scores of `key` for the queries from `query` on, with the masks applied.
    INLINE Floats masked(Floats scores, int key, int query) const {
        if (spec.mask) {
            const float* column = pointer_to<float>(spec.mask) + sequence * spec.mask_batch_stride +
                                  number * spec.mask_head_stride + key;
            Floats mask = *column;
            if (spec.mask_query_stride)
#pragma unroll
                for (int i = 0; i < WIDTH; ++i)
                    mask[i] = column[least(query + i, length - 1) * spec.mask_query_stride];
            scores += mask;
        }
        if (spec.causal) scores = lane_numbers() + query < key ? Floats(-INFINITE) : scores;
        if (spec.window < spec.max_length) {
            Ints distance = lane_numbers() + (query - key);
            int window = spec.window;
            scores = (distance > window) | (distance < -window) ? Floats(-INFINITE) : scores;
        }
        return scores;
    }

private:
    INLINE HeadRows rows(Tensor x, Span span, Index heads, Index own) const {
        Index start = ((first_token + span.first) * heads + own) * spec.head_size;
        return {x, start, heads * spec.head_size, span.count, int(spec.head_size)};
    }
};

// The dropout bits of a tile's queries for 128 keys, in the order of `keep_scores`.
struct ScoreDropout {
    Dropout dropout;
    Tile words;  // [4, queries]

    // Call for each tile of keys in turn, with a barrier before the bits are used.
    INLINE void draw(const Head& head, Span queries, Span keys) const {
        if (!dropout || (keys.first % 128 && keys.first != head.visible_keys(queries).first)) return;
        for_vectors(4, queries.padded(), [&](int i, int q) {
            Words rows = same_bits<Words>(lane_numbers()) + Word(head.first_token + queries.first + q);
            Word word = (head.number << 16) + keys.first / 128 * 4 + i;
            write((Word*)words.at(i, q), dropout.keep_words(rows, word));
        });
    }

    // Zeroes what is dropped, and does not scale the rest. `key` counts from the sequence's start.
    INLINE Floats operator()(Floats x, unsigned key, int q) const {
        if (!dropout) return x;
        Words bits = read((const Word*)words.at(key / 2 % 4, q));
        return where(same_bits<Ints>(bits << (31 - key % 2 * 16 - key / 8 % 16)) >> 31, x);
    }

    INLINE float scale() const { return dropout ? dropout.scale : 1.0f; }
};
