// Matrices in global and in shared memory, and copies from the one to the other that run beside arithmetic.
//
// Constants
//     ASYNC_COPIES  whether to use cp.async. Turing has none, so there a copy waits in registers.
//     SHARED_BYTES  of dynamic shared memory
#pragma once
#include "common/fragment.cuh"

constexpr int PIECE = 16 / sizeof(T);  // the values that a thread moves at once
using Piece = Vector<T, PIECE>;

DEVICE Piece load_piece(const T* from) {
    return __builtin_bit_cast(Piece, *reinterpret_cast<const uint4*>(from));
}

// A predicated store to global memory, where the compiler would branch around each one.
DEVICE void store_piece_if(bool wanted, T* to, const Piece& piece) {
    uint4 x = __builtin_bit_cast(uint4, piece);
    asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5};}" ::"r"(
                     int(wanted)),
                 "l"(__cvta_generic_to_global(to)), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w));
}

// Each row's pieces are permuted, so that a column of them covers all banks in any eight rows.
template <int HEIGHT, int COLUMNS> struct alignas(128) SharedMatrix {
    static constexpr u32 ROW_BYTES = COLUMNS * sizeof(T);
    static_assert(ROW_BYTES == 64 || ROW_BYTES % 128 == 0);

    u8 bytes[HEIGHT * ROW_BYTES];

    // The value that lies `down` and `across` from a corner; values are neighbours only within a piece. The
    // corner's row is a multiple of 8, and its column shares no bit with `across`. Kept apart like this, a
    // lane's share of the address is worked out once, and the corner's goes into the instruction.
    DEVICE const T* at(int row, int column, u32 down, u32 across) const {
        u32 swizzle = ROW_BYTES == 64 ? down / 2 % 4 : down % 8, column_bytes = column * sizeof(T);
        u32 own = down * ROW_BYTES + (across * u32(sizeof(T)) ^ 16 * swizzle) ^ column_bytes % 128;
        return reinterpret_cast<const T*>(bytes + own + (row * ROW_BYTES + column_bytes / 128 * 128));
    }

    DEVICE T* at(int row, int column, u32 down, u32 across) {
        return const_cast<T*>(static_cast<const SharedMatrix*>(this)->at(row, column, down, across));
    }
};

// All that lies outside reads as zero. ALIGNED says that rows consist of whole pieces. Rows before
// the first may be asked for only with an unsigned `Row`.
template <bool ALIGNED, class Row = int> struct GlobalMatrix {
    const T* data;
    int stride, rows, columns;

    DEVICE bool has(int row, int column) const { return Row(row) < Row(rows) && column < columns; }

    // In this form, a row costs one instruction.
    DEVICE const T* at(u32 row, u32 column) const {
        u32 stride_bytes = stride * sizeof(T);
        return reinterpret_cast<const T*>(reinterpret_cast<const u8*>(data + column) +
                                          u64(row) * stride_bytes);
    }

    DEVICE Piece piece(int row, int column) const {
        if constexpr (ALIGNED) {
            uint4 words = {};
            if (has(row, column)) words = *reinterpret_cast<const uint4*>(at(row, column));
            return __builtin_bit_cast(Piece, words);
        } else {
            float values[PIECE];
            UNROLL
            for (int i = 0; i < PIECE; i++) values[i] = has(row, column + i) ? float(at(row, column)[i]) : 0;
            Piece piece;
            piece.set(values);
            return piece;
        }
    }
};

// 16 bytes, or zeros, in which case `from` is not read.
DEVICE void copy_async(void* to, const void* from, bool inside = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(__cvta_generic_to_global(from)), "r"(inside ? 16 : 0)
                 : "memory");
}

// Waits for this thread's asynchronous copies. Other threads see them after a barrier.
DEVICE void await_copies() {
    if constexpr (ASYNC_COPIES) asm volatile("cp.async.wait_all;" ::: "memory");
}

// The same in groups, of which the last PENDING may still be under way.
DEVICE void end_copy_group() {
    if constexpr (ASYNC_COPIES) asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int PENDING> DEVICE void await_copy_groups() {
    if constexpr (ASYNC_COPIES) asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

DEVICE void prefetch_to_l2(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

// A block's copy of a part of a matrix. It is complete after `start`, `finish`, `await_copies` and a barrier.
// An asynchronous copy writes from `start` on, and any other only in `finish`.
template <int HEIGHT, int COLUMNS, int THREADS, bool ALIGNED> struct Copy {
    static constexpr bool ASYNC = ASYNC_COPIES && ALIGNED;
    static constexpr int ACROSS = COLUMNS / PIECE, DOWN = THREADS / ACROSS, PASSES = ceil_div(HEIGHT, DOWN);
    static_assert(THREADS % ACROSS == 0 && (HEIGHT % DOWN == 0 || HEIGHT < DOWN));

    Piece pieces[PASSES];

    template <class Row>
    DEVICE void start(SharedMatrix<HEIGHT, COLUMNS>& to, const GlobalMatrix<ALIGNED, Row>& from,
                      int first_row, int first_column = 0) {
        if (!takes_part()) return;
        UNROLL
        for (int i = 0; i < PASSES; i++) {
            int r = first_row + row(i), c = first_column + column();
            if constexpr (ASYNC) {
                copy_async(place(to, i), from.at(r, c), from.has(r, c));
            } else {
                pieces[i] = from.piece(r, c);
            }
        }
    }

    DEVICE void finish(SharedMatrix<HEIGHT, COLUMNS>& to) const {
        if (!ASYNC && takes_part()) {
            UNROLL
            for (int i = 0; i < PASSES; i++)
                *reinterpret_cast<uint4*>(place(to, i)) = __builtin_bit_cast(uint4, pieces[i]);
        }
    }

    // What this thread copied in one pass. It can read that after `await_copies`, with no `finish` or
    // barrier.
    DEVICE Piece own_piece(SharedMatrix<HEIGHT, COLUMNS>& to, int pass) const {
        return ASYNC ? load_piece(place(to, pass)) : pieces[pass];
    }

    static DEVICE bool takes_part() { return HEIGHT >= DOWN || row(0) < HEIGHT; }
    static DEVICE int row(int pass) { return threadIdx.x / ACROSS + pass * DOWN; }

private:
    static DEVICE T* place(SharedMatrix<HEIGHT, COLUMNS>& to, int pass) {
        return to.at(pass * DOWN / 8 * 8, 0, row(0) + pass * DOWN % 8, column());
    }
    static DEVICE int column() { return threadIdx.x % ACROSS * PIECE; }
};

template <class Memory> DEVICE Memory& dynamic_memory() {
    static_assert(sizeof(Memory) <= SHARED_BYTES);
    extern __shared__ __align__(128) uint4 dynamic_pieces[];
    return *reinterpret_cast<Memory*>(dynamic_pieces);
}
