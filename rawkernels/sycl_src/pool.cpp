// One vector from a span of each sequence's tokens. A team takes a sequence, and a launch one mode, whose
// vectors are those from column `first_column` of a matrix that is `width` wide.
#include "tensor.hpp"

// In the order of POOLING_MODES in _records.py.
enum Mode : Index { CLS, MAX, MEAN, MEAN_SQRT_LENGTH, WEIGHTED_MEAN, LAST_TOKEN };

struct Span {
    Mode mode;
    int start, end;   // the sequence's rows
    int first, last;  // those that the mode reads, `last` excluded

    INLINE Span(Mode mode, Tensor offsets, Tensor skipped) : mode(mode) {
        start = offsets.as<int>()[team_index()];
        end = last = offsets.as<int>()[team_index() + 1];
        first = start + (skipped ? least(skipped.as<int>()[team_index()], end - start) : 0);
        if (mode == CLS && first < last) last = first + 1;
        if (mode == LAST_TOKEN && first < last) first = last - 1;
    }

    INLINE float weight(int row) const { return mode == WEIGHTED_MEAN ? row - start + 1 : 1; }

    INLINE float divisor() const {
        if (first == last) return 1.0f;
        float count = last - first;
        return mode == MEAN_SQRT_LENGTH ? sycl::sqrt(count) : count * (weight(first) + weight(last - 1)) / 2;
    }
};

KERNEL pool(Tensor x, Index columns, Tensor offsets, Tensor skipped, Mode mode, Tensor out, Index width,
            Index first_column, Tensor argmax) {
    Span span(mode, offsets, skipped);
    argmax.type = FLOAT32;  // moves any 32 bits as they are
    for (Index c : my_vectors(columns)) {
        Index n = columns - c;
        Floats result = 0.0f;
        Ints winners = -1;
        for (int row = span.first; row < span.last; ++row) {
            Floats value = x.load(row * columns + c, n);
            if (mode == MAX) {
                Ints wins = (winners < 0) | (~(value <= result) & (result == result));  // the first NaN stays
                result = wins ? value : result;
                winners = wins ? Ints(row) : winners;
            } else {
                result += span.weight(row) * value;
            }
        }
        out.store(team_index() * width + first_column + c, n, mode == MAX ? result : result / span.divisor());
        if (mode == MAX && argmax) argmax.store(team_index() * columns + c, n, same_bits<Floats>(winners));
    }
}

// Modes after the first add to `dx`.
KERNEL pool_backward(Tensor dx, Index columns, Tensor offsets, Tensor skipped, Mode mode, Tensor dout,
                     Index width, Index first_column, Tensor argmax) {
    Span span(mode, offsets, skipped);
    argmax.type = FLOAT32;  // moves any 32 bits as they are
    for (Index c : my_vectors(columns)) {
        Index n = columns - c;
        Floats dvector = dout.load(team_index() * width + first_column + c, n);
        Floats share = dvector / span.divisor();
        Ints winners = mode == MAX ? same_bits<Ints>(argmax.load(team_index() * columns + c, n)) : Ints(-1);
        for (int row = span.start; row < span.end; ++row) {
            Floats d = 0.0f;
            if (mode == MAX)
                d = where(winners == row, dvector);
            else if (row >= span.first && row < span.last)
                d = span.weight(row) * share;
            if (first_column) d += dx.load(row * columns + c, n);
            dx.store(row * columns + c, n, d);
        }
    }
}
