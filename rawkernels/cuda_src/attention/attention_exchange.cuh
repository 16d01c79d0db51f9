// A matrix in shared memory with one value for each of 64 queries i and 64 keys j. Fragments pass through it
// to be transposed, or to trade one side for the distance i - j.
#pragma once
#include "attention/attention_pair_operands.cuh"

struct Cell {
    int i, j;
};

// A view is a linear map from the rows and columns of a warp's fragment to cells. `has` says whether such a
// cell exists, given its column rounded down to 8. Row 63 + i - j of a band belongs to cell (i, j).

struct ByQuery {  // the warp's queries by all keys
    DEVICE Cell operator()(int row, int column) const { return {first_of_warp() + row, column}; }
    static DEVICE bool has(Cell, int) { return true; }
};

struct ByKey {  // its keys by all queries
    DEVICE Cell operator()(int row, int column) const { return {column, first_of_warp() + row}; }
    static DEVICE bool has(Cell, int) { return true; }
};

// The next two start at the first row that the warp reaches, or 16 before it, so all cells of these exist.
constexpr DEVICE bool is_middle(int column) { return column >= 32 && column < SIDE; }

struct QueriesByBand {  // its queries by rows of the band
    int first_row;

    static DEVICE int first_reached() { return first_of_warp(); }
    static DEVICE bool has(Cell at, int column) { return is_middle(column) || u32(at.j) < SIDE; }

    DEVICE Cell operator()(int row, int column) const {
        int i = first_of_warp() + row;
        return {i, SIDE - 1 + i - (first_row + column)};
    }
};

struct KeysByBand {  // its keys by rows of the band
    int first_row;

    static DEVICE int first_reached() { return SIDE - 16 - first_of_warp(); }
    static DEVICE bool has(Cell at, int column) { return is_middle(column) || u32(at.i) < SIDE; }

    DEVICE Cell operator()(int row, int column) const {
        int j = first_of_warp() + row;
        return {first_row + column + j - (SIDE - 1), j};
    }
};

struct BandByQuery {  // 16 rows of the band by all queries
    int first_row;

    DEVICE Cell operator()(int row, int i) const { return {i, SIDE - 1 + i - (first_row + row)}; }
    static DEVICE bool has(Cell at, int) { return u32(at.j) < SIDE; }
};

struct BandByKey {  // and by all keys
    int first_row;

    DEVICE Cell operator()(int row, int j) const { return {first_row + row + j - (SIDE - 1), j}; }
    static DEVICE bool has(Cell at, int) { return u32(at.i) < SIDE; }
};

struct Exchange {
    static constexpr int PITCH = SIDE + 4;  // with which most views use all banks

    float values[SIDE * PITCH];

    template <int N, class View> DEVICE void write(const float (&x)[N], View view) {
        for_each<N>(view, [&](int n, bool exists, float* value) {
            if (exists) *value = x[n];
        });
    }

    // The whole block's scores, for any view to read.
    DEVICE void publish(const Scores& s) {
        __syncthreads();
        write(s, ByQuery());
        __syncthreads();
    }

    DEVICE void add_to(Scores& s) {
        for_each<SCORES>(ByQuery(), [&](int n, bool, float* value) { s[n] += *value; });
    }

    // With zeros where there is no cell.
    template <int N, class View> DEVICE void read(float (&x)[N], View view) {
        for_each<N>(view, [&](int n, bool exists, float* value) { x[n] = exists ? *value : 0; });
    }

    DEVICE float sum_of_band_row(int row) const {
        float sum = 0;
        for (int i = max(row - (SIDE - 1), 0); i <= min(row, SIDE - 1); i++)
            sum += values[i * PITCH + SIDE - 1 + i - row];
        return sum;
    }

private:
    // One address serves all of a thread's elements. Were it not opaque, the compiler would keep each one's
    // own through the caller's loop, and spill.
    template <int N, class View, class Visit> DEVICE void for_each(View view, Visit visit) {
        Cell corner = view(0, 0), own = view(fragment_row(), fragment_column());
        own = {opaque(own.i), opaque(own.j)};
        float* first = values + (own.i * PITCH + own.j);
        UNROLL
        for (int n = 0; n < N; n++) {
            Cell at = view(8 * row_half(n), column_offset(n));
            int down = at.i - corner.i, across = at.j - corner.j;
            visit(n, View::has({own.i + down, own.j + across}, n / 4 * 8), first + (down * PITCH + across));
        }
    }
};
