// Warpgroup matrix products, and the swizzled tiles in shared memory that they read.
#pragma once
#include "common/hopper.cuh"

// HEIGHT x COLUMNS values as the copy engine writes them: panels of at most 64 columns, in which each
// row's 16-byte pieces are permuted so that a column of them covers all banks.
template <int HEIGHT, int COLUMNS> struct alignas(1024) SharedTile {
    static constexpr int PANEL = COLUMNS < 64 ? COLUMNS : 64, PANELS = COLUMNS / PANEL, ROW_BYTES = 2 * PANEL;
    static_assert(PANEL == 32 || PANEL == 64);

    T panels[PANELS][HEIGHT][PANEL];

    // The operand whose top left corner is here; `row` is a multiple of 8.
    DEVICE u64 descriptor(int row, int column) const {
        constexpr u32 NEXT_PANEL = HEIGHT * ROW_BYTES, NEXT_8_ROWS = 8 * ROW_BYTES,
                      SWIZZLE = PANEL == 64 ? 1 : 2;
        u32 start = (shared_address(this) & 0x3ffff) / 16 + offset(row, column) / 16;
        return u64(NEXT_8_ROWS / 16 | SWIZZLE << 30) << 32 | (start + (NEXT_PANEL / 16 << 16));
    }

    DEVICE T at(u32 row, u32 column) const {
        static_assert(PANEL == 64);
        return panels[column / PANEL][row][column % PANEL ^ row % 8 * 8];
    }

    // This lane's address for loading or storing the 16 x 16 fragment whose top left corner is here.
    DEVICE u32 fragment_address(int row, int column) const {
        return address(row, column, lane_id() % 16, lane_id() / 16 * 8);
    }

    // The same, where the registers hold that fragment's transpose.
    DEVICE u32 transposed_address(int row, int column) const {
        return address(row, column, lane_id() / 16 * 8 + lane_id() % 8, lane_id() & 8);
    }

    // Of the eight values that lie `down` and `across` from a fragment's corner.
    DEVICE u32 address(u32 row, u32 column, u32 down, u32 across) const {
        u32 at = offset(down, across), swizzled = at ^ (at >> 3 & (ROW_BYTES - 16));
        return shared_address(this) + offset(row, column / PANEL * PANEL) + (swizzled ^ column % PANEL * 2);
    }

private:
    static DEVICE u32 offset(u32 row, u32 column) {
        return (column / PANEL * HEIGHT + row) * ROW_BYTES + column % PANEL * 2;
    }
};

// Before the first product of a group, once registers that it reads have been written.
DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Products use registers behind the compiler's back. This keeps its own accesses on their side of a wait.
template <int N> DEVICE void fence_operand(float (&x)[N]) {
    UNROLL
    for (int i = 0; i < N; i++) asm volatile("" : "+f"(x[i])::"memory");
}
template <int N> DEVICE void fence_operand(u32 (&x)[N]) {
    UNROLL
    for (int i = 0; i < N; i++) asm volatile("" : "+r"(x[i])::"memory");
}

// How an operand lies in its tile: the right one as [n][k] or [k][n], the left one as [m][k] or [k][m].
enum Layout { K_CONTIGUOUS, N_CONTIGUOUS, M_CONTIGUOUS = N_CONTIGUOUS };

#define D4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define D16(i) D4(i), D4(i + 4), D4(i + 8), D4(i + 12)
#define OUTPUTS_32 D16(0)
#define OUTPUTS_64 OUTPUTS_32, D16(16)
#define OUTPUTS_128 OUTPUTS_64, D16(32), D16(48)
#define OUTPUTS_192 OUTPUTS_128, D16(64), D16(80)
#define OUTPUTS_256 OUTPUTS_192, D16(96), D16(112)
#define TEN(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define NAMES_32 TEN() "%10,%11,%12,%13,%14,%15"
#define NAMES_64 TEN() TEN(1) TEN(2) "%30,%31"
#define NAMES_128 TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60,%61,%62,%63"
#define NINETY TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8)
#define NAMES_192 NINETY "%90,%91,%92,%93,%94,%95"
#define NAMES_256 NINETY TEN(9) TEN(10) TEN(11) "%120,%121,%122,%123,%124,%125,%126,%127"
#define INSTRUCTION(N, ADD)                             \
    "{.reg .pred add; setp.ne.b32 add, %" #ADD ", 0;\n" \
    "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." QUOTE(ELEMENT) "." QUOTE(ELEMENT) " {" NAMES_##N "}, "

// d = a b, or d += a b, for 64 x 16 by 16 x N. `a` is a descriptor or four registers. The arguments
// after N number the operands that follow the N / 2 accumulators.
#define DEFINE_WGMMA(N, ADD, B, LAYOUT, A0, A1, A2, A3)                                                      \
    template <Layout layout, Layout left = K_CONTIGUOUS>                                                     \
    DEVICE void wgmma(float (&d)[N / 2], u64 a, u64 b, bool add) {                                           \
        asm volatile(INSTRUCTION(N, ADD) "%" #A0 ", %" #B ", add, 1, 1, %" #A1 ", %" #LAYOUT ";}"            \
                     : OUTPUTS_##N                                                                           \
                     : "r"(int(add)), "l"(b), "n"(int(layout)), "l"(a), "n"(int(left)));                     \
    }                                                                                                        \
    template <Layout layout> DEVICE void wgmma(float (&d)[N / 2], const u32* a, u64 b, bool add) {           \
        asm volatile(INSTRUCTION(N, ADD) "{%" #A0 ",%" #A1 ",%" #A2 ",%" #A3 "}, %" #B                       \
                                         ", add, 1, 1, %" #LAYOUT ";}"                                       \
                     : OUTPUTS_##N                                                                           \
                     : "r"(int(add)), "l"(b), "n"(int(layout)), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])); \
    }

DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)

#define WGMMA_FP8(N, ADD, A, B, TYPE)                                                       \
    asm volatile("{.reg .pred add; setp.ne.b32 add, %" #ADD ", 0;\n"                        \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32." TYPE ".e4m3 {" NAMES_##N \
                 "}, %" #A ", %" #B ", add, 1, 1;}"                                         \
                 : OUTPUTS_##N                                                              \
                 : "r"(int(add)), "l"(a), "l"(b))

// The same for 64 x 32 by 32 x N codes, both K_CONTIGUOUS. `b` is E4M3, and so is `a` unless it is E5M2.
#define DEFINE_WGMMA_FP8(N, ADD, A, B)                                                      \
    template <bool E5M2> DEVICE void wgmma_fp8(float (&d)[N / 2], u64 a, u64 b, bool add) { \
        if constexpr (E5M2)                                                                 \
            WGMMA_FP8(N, ADD, A, B, "e5m2");                                                \
        else                                                                                \
            WGMMA_FP8(N, ADD, A, B, "e4m3");                                                \
    }

DEFINE_WGMMA_FP8(64, 32, 33, 34)
DEFINE_WGMMA_FP8(128, 64, 65, 66)
DEFINE_WGMMA_FP8(192, 96, 97, 98)
