// A gated activation as passes of its own, for products that cannot hold it in their epilogue.
// A row of `preactivation` is `columns` of gate and then as many of up.
//
// Constants
//     ELEMENT    the type of all matrices
//     VECTOR     neighbouring values that a thread moves at once
//     DROPOUT    whether the result is dropped
#include "common/dropout.cuh"
#include "linear/activation.cuh"

// A thread's vector. A warp spans 32 of them in a row, and a block has eight rows.
struct Place {
    int row, column, columns;

    DEVICE Place(int columns) : columns(columns) {
        u32 across = ceil_div(columns, 32 * VECTOR);
        row = blockIdx.x / across * 8 + threadIdx.x / 32;
        column = (blockIdx.x % across * 32 + lane_id()) * VECTOR;
    }

    DEVICE i64 result() const { return i64(row) * columns + column; }
    DEVICE i64 gate() const { return 2 * i64(row) * columns + column; }
    DEVICE i64 up() const { return gate() + columns; }
};

// Dropout of a thread's vector.
struct Dropped {
    DropoutBits bits;
    u32 keep;

    DEVICE Dropped(const Dropout& dropout, Place at)
        : bits(dropout), keep(DROPOUT ? bits.keep_columns(at.row, at.column) : 0) {}

    DEVICE float operator()(float x, int i) const { return DROPOUT ? bits.apply(x, keep, i) : x; }
};

// out = dropout(activation(gate) * up)
KERNEL __launch_bounds__(256)
    gate(const T* preactivation, T* out, int rows, int columns, const __grid_constant__ Dropout dropout) {
    await_previous_kernel();
    Place at(columns);
    if (at.row >= rows || at.column >= columns) return;
    auto gates = load<VECTOR>(preactivation + at.gate()), ups = load<VECTOR>(preactivation + at.up());
    Dropped dropped(dropout, at);
    float values[VECTOR];
    UNROLL
    for (int i = 0; i < VECTOR; i++) values[i] = dropped(activate(gates[i]).value * ups[i], i);
    store<VECTOR>(out + at.result(), values);
}

// `out` gets the gradient of `preactivation`, and `rebuilt`, unless it is null, the result of `gate`.
KERNEL __launch_bounds__(256) gate_backward(const T* dy, const T* preactivation, T* out, T* rebuilt, int rows,
                                            int columns, const __grid_constant__ Dropout dropout) {
    await_previous_kernel();
    Place at(columns);
    if (at.row >= rows || at.column >= columns) return;
    auto gates = load<VECTOR>(preactivation + at.gate()), ups = load<VECTOR>(preactivation + at.up());
    auto dys = load<VECTOR>(dy + at.result());
    Dropped dropped(dropout, at);
    float dgates[VECTOR], dups[VECTOR], values[VECTOR];
    UNROLL
    for (int i = 0; i < VECTOR; i++) {
        GateGradient gradient = gate_gradient(dropped(dys[i], i), gates[i], ups[i]);
        dgates[i] = gradient.dgate;
        dups[i] = gradient.dup;
        values[i] = dropped(gradient.value, i);
    }
    store<VECTOR>(out + at.gate(), dgates);
    store<VECTOR>(out + at.up(), dups);
    if (rebuilt) store<VECTOR>(rebuilt + at.result(), values);
}
