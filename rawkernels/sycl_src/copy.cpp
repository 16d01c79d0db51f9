// Copies between any strides and types, zeros, and rows picked by index.
#include "scalars.hpp"

constexpr int AXES = 8;

// The last axis comes first. Strides are in bytes.
struct Layout {
    Index axes, shape[AXES], from[AXES], to[AXES];
};

INLINE void copy_value(Tensor x, Tensor out, Tensor factor) {
    if (factor) return out.store(0, 1, load_float(x) * *factor.as<float>());
    if (x.type == out.type) return store_bits(out, load_bits(x));
    if (out.type < FLOAT64) return out.store(0, 1, load_float(x));
    if (is_float(x.type)) {
        float value = load_float(x);
        if (out.type == FLOAT64) return store_bits(out, to_float64(value));
        return store_bits(out, out.type == BOOL ? value != 0.0f : Index(value));
    }
    Index value = load_integer(x);
    bool negative = value < 0 && x.type != UINT64;
    if (out.type == FLOAT64) return store_bits(out, to_float64(negative, negative ? 0ull - value : value, 0));
    store_bits(out, out.type == BOOL ? value != 0 : value);
}

// A task is up to `span` values along the last axis.
KERNEL copy(Tensor x, Tensor out, Tensor factor, Layout layout, Index span, Index tasks) {
    Index spans = divide_up(layout.shape[0], span), step_in = layout.from[0], step_out = layout.to[0];
    bool vectors = x.type < FLOAT64 && step_in == item_size(x.type) && out.type < FLOAT64 &&
                   step_out == item_size(out.type);
    for (Index task : team_tasks(tasks)) {
        Index first = task % spans * span, rest = task / spans, count = least(span, layout.shape[0] - first);
        Tensor from{x.address + first * step_in, x.type}, to{out.address + first * step_out, out.type};
        for (int axis = 1; axis < layout.axes; ++axis) {
            from.address += rest % layout.shape[axis] * layout.from[axis];
            to.address += rest % layout.shape[axis] * layout.to[axis];
            rest /= layout.shape[axis];
        }
        if (vectors) {
            for (Index i : my_vectors(count)) {
                Floats values = from.load(i, count - i);
                to.store(i, count - i, factor ? values * *factor.as<float>() : values);
            }
        } else {
            for (Index i : my_items(count))
                copy_value({from.address + i * step_in, x.type}, {to.address + i * step_out, out.type},
                           factor);
        }
    }
}

// Copies `bytes`, or clears them if `from` is 0. Words are moved where both addresses allow it.
INLINE void move_bytes(std::uint64_t from, std::uint64_t to, Index bytes) {
    Index words = (from | to) % 4 ? 0 : bytes / (4 * WIDTH) * WIDTH;
    for (Index i : my_vectors(words))
        write(pointer_to<std::uint32_t>(to) + i, from ? read(pointer_to<std::uint32_t>(from) + i) : Words(0));
    for (Index i : my_items(bytes - 4 * words))
        pointer_to<char>(to)[4 * words + i] = from ? pointer_to<char>(from)[4 * words + i] : 0;
}

KERNEL zero(Tensor out, Index bytes, Index span) {
    Index first = team_index() * span;
    move_bytes(0, out.address + first, least(span, bytes - first));
}

// The columns of `rows` are bytes.
KERNEL take_rows(Rows rows, Tensor x, Tensor index, Tensor out) {
    for (Index row : rows.of_team()) {
        Index source = index.as<int>()[row];
        move_bytes(source < 0 ? 0 : x.address + source * rows.columns, out.address + row * rows.columns,
                   rows.columns);
    }
}
