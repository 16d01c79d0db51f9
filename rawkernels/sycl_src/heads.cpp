// What is done to each head of q and k outside attention: the bias, an RMS norm and rotary positions in one
// pass after the product, and the norm's gradient.
#include "partial_sums.hpp"

// A row of qkv. `keys` is also the number of the values' heads.
struct Heads {
    Index queries, keys, size;
};

struct Turn {
    Floats cos, sin;
};

// Within 1e-6 for angles from 0 to 2²¹. The drivers' own take one value at a time.
INLINE Turn cos_and_sin(Floats angle) {
    constexpr float ROUNDER = 0x1.8p23f;  // leaves the nearest whole number in the low bits
    Floats shifted = angle * 0.636619772f + ROUNDER, quarters = shifted - ROUNDER;
    Floats r = __builtin_elementwise_fma(quarters, Floats(-1.57079637f), angle);  // π / 2 in two parts
    r = __builtin_elementwise_fma(quarters, Floats(4.37113883e-8f), r);
    Floats square = r * r;  // Taylor series
    Floats sin =
        (((square / 362880 - 1.0f / 5040) * square + 1.0f / 120) * square - 1.0f / 6) * square * r + r;
    Floats cos = (((square / 40320 - 1.0f / 720) * square + 1.0f / 24) * square - 0.5f) * square + 1.0f;
    Ints quarter = same_bits<Ints>(shifted), odd = (quarter & 1) != 0, opposite = (quarter & 2) != 0;
    Turn turn{odd ? -sin : cos, odd ? cos : sin};
    return {opposite ? -turn.cos : turn.cos, opposite ? -turn.sin : turn.sin};
}

// qkv = [turn(norm(q)), turn(norm(k)), v] of source + bias. `qkv` may be `source`, and a `direction` of -1
// turns back. A work-item takes both values of each pair, so that it alone reads what it overwrites.
KERNEL turn_heads(Rows rows, Heads heads, Tensor source, Tensor bias, Tensor query_gain, Tensor key_gain,
                  float eps, Tensor positions, Tensor frequencies, float direction, Tensor unnormed,
                  Tensor qkv) {
    Index half = heads.size / 2, turned = heads.queries + heads.keys;
    for (Index row : rows.of_team()) {
        Index start = row * rows.columns;
        float position = positions.as<int>()[row];
        auto load = [&](Index column, Index n) {
            Floats value = source.load(start + column, n);
            return bias ? value + bias.load(column, n) : value;
        };
        for (Index head = 0; head < turned; ++head) {
            Index first = head * heads.size;
            Tensor gain = head < heads.queries ? query_gain : key_gain;
            float inverse = 0.0f;
            if (gain) {
                Floats squares = 0.0f;
                for (Index c : my_vectors(heads.size)) {
                    Floats x = qkv.rounded(load(first + c, heads.size - c));  // as backward will see it
                    if (unnormed) unnormed.store(row * turned * heads.size + first + c, heads.size - c, x);
                    squares += x * x;
                }
                inverse = 1.0f / sycl::sqrt(team_sum(sum_lanes(squares)) / heads.size + eps);
                team_barrier();
            }
            for (Index c : my_vectors(half)) {
                Index n = half - c;
                Floats u = load(first + c, n), w = load(first + half + c, n);
                if (gain) {
                    u = qkv.rounded(u) * inverse * gain.load(c, n);
                    w = qkv.rounded(w) * inverse * gain.load(half + c, n);
                }
                Turn turn = cos_and_sin(position * frequencies.load(c, n));
                qkv.store(start + first + c, n, u * turn.cos - w * turn.sin * direction);
                qkv.store(start + first + half + c, n, w * turn.cos + u * turn.sin * direction);
            }
        }
        if (source.address == qkv.address && !bias) continue;
        for (Index c : my_vectors(heads.keys * heads.size)) {
            Index column = turned * heads.size + c, n = rows.columns - column;
            qkv.store(start + column, n, load(column, n));
        }
    }
}

KERNEL head_norm_backward(Rows rows, Heads heads, Tensor dqkv, Tensor unnormed, Tensor query_gain,
                          Tensor key_gain, float eps, Tensor query_sums, Tensor key_sums) {
    PartialSums dquery_gain(query_sums, heads.size), dkey_gain(key_sums, heads.size);
    Index size = heads.size, normed_heads = heads.queries + heads.keys;
    for (Index row : rows.of_team())
        for (Index head = 0; head < normed_heads; ++head) {
            Index at = row * rows.columns + head * size, kept = (row * normed_heads + head) * size;
            Tensor gain = head < heads.queries ? query_gain : key_gain;
            PartialSums dgain = head < heads.queries ? dquery_gain : dkey_gain;
            Floats squares = 0.0f, dot = 0.0f;
            for (Index c : my_vectors(size)) {
                Floats x = unnormed.load(kept + c, size - c);
                squares += x * x;
                dot += dqkv.load(at + c, size - c) * gain.load(c, size - c) * x;
            }
            float inverse = 1.0f / sycl::sqrt(team_sum(sum_lanes(squares)) / size + eps);
            float along_normed = team_sum(sum_lanes(dot)) * inverse / size;
            for (Index c : my_vectors(size)) {
                Index n = size - c;
                Floats dy = dqkv.load(at + c, n), normed = unnormed.load(kept + c, n) * inverse;
                dgain.add(c, dy * normed);
                dqkv.store(at + c, n, (dy * gain.load(c, n) - normed * along_normed) * inverse);
            }
        }
}
