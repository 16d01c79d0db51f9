// `Products` on mma.sync, for sm_80 and later. The next step's tiles load while this one's multiply.
#pragma once

static_assert(HEAD <= WIDTH && sizeof(T) == 2);
constexpr int PITCH = WIDTH + 8;  // 16 spare bytes put ldmatrix's eight rows in different banks

DEVICE void mma(float* d, const u32* a, const u32* b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." QUOTE(ELEMENT) "." QUOTE(
            ELEMENT) ".f32 "
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// 16 bytes, or zeros.
DEVICE void copy_async(T* to, const T* from, bool inside) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(inside ? 16 : 0)
                 : "memory");
}

DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

template <int COUNT> DEVICE void load_rows(T (&to)[COUNT][PITCH], const HeadMatrix& from, int first) {
    if constexpr (HEAD % 8 == 0) {
        for (int i = threadIdx.x; i < COUNT * WIDTH / 8; i += 32 * WARPS) {
            int row = i / (WIDTH / 8), column = i % (WIDTH / 8) * 8;
            bool inside = first + row < from.length && column < HEAD;
            copy_async(&to[row][column], inside ? from.at(first + row, column) : from.data, inside);
        }
    } else {
        for (int i = threadIdx.x; i < COUNT * WIDTH; i += 32 * WARPS)
            to[i / WIDTH][i % WIDTH] = from.get(first + i / WIDTH, i % WIDTH);
    }
}

template <int N> struct Products {
    struct Memory {
        T resident[N][ROWS][PITCH], streamed[2][2][STEP][PITCH];
    };
    static_assert(sizeof(Memory) <= SHARED_BYTES);

    Memory& memory = *reinterpret_cast<Memory*>(dynamic_memory);
    HeadMatrix streamed[2];
    int end, buffer;

    DEVICE Products(const Tile& tile, const HeadMatrix (&resident)[N], HeadMatrix a, HeadMatrix b, int first,
                    int end)
        : streamed{a, b}, end(end) {
        UNROLL
        for (int i = 0; i < N; i++) load_rows(memory.resident[i], resident[i], tile.first_row());
        fetch(first);
    }

    DEVICE void begin(int step) {
        await_copies();
        __syncthreads();
        if (step + 1 < end) fetch(step + 1);
        buffer = step % 2;
    }

    DEVICE void scores(Scores& s, int i) const {
        UNROLL
        for (int j = 0; j < SCORES; j++) s[j] = 0;
        int lane = lane_id();
        UNROLL
        for (int k = 0; k < HEAD; k += 16) {
            u32 a[4], b[4];
            load_matrices(
                a, shared_address(&memory.resident[i][threadIdx.x / 32 * 16 + lane % 16][k + lane / 16 * 8]));
            UNROLL
            for (int n = 0; n < STEP; n += 16) {
                load_matrices(b,
                              shared_address(
                                  &memory.streamed[buffer][i][n + lane / 16 * 8 + lane % 8][k + (lane & 8)]));
                mma(s + n / 2, a, b);
                mma(s + n / 2 + 4, a, b + 2);
            }
        }
    }

    DEVICE void accumulate(Accumulator& out, const Scores& p, int i) const {
        u32 a[SCORES / 2], b[4];
        pack_fragment(p, a);
        UNROLL
        for (int k = 0; k < STEP; k += 16) {
            UNROLL
            for (int n = 0; n < HEAD; n += 16) {
                load_matrices_transposed(
                    b,
                    shared_address(&memory.streamed[buffer][i][k + lane_id() % 16][n + lane_id() / 16 * 8]));
                mma(out + n / 2, a + k / 4, b);
                mma(out + n / 2 + 4, a + k / 4, b + 2);
            }
        }
    }

private:
    DEVICE void fetch(int step) {
        UNROLL
        for (int i = 0; i < 2; i++) load_rows(memory.streamed[step % 2][i], streamed[i], step * STEP);
    }
};
