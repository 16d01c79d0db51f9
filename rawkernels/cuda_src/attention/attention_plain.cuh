// `Products` in float32 multiply-adds, for any type, head size and architecture. Operands pass through
// shared memory WIDTH columns at a time.
#pragma once

constexpr int PITCH = WIDTH + 4;  // keeps rows aligned, and eight of them in different banks

template <int N> struct Products {
    struct Memory {
        float resident[N][ROWS][PITCH], streamed[STEP][PITCH];
    };
    static_assert(sizeof(Memory) <= SHARED_BYTES);

    Memory& memory = *reinterpret_cast<Memory*>(dynamic_memory);
    HeadMatrix resident[N], streamed[2];
    int first_row, first_streamed;

    DEVICE Products(const Tile& tile, const HeadMatrix (&matrices)[N], HeadMatrix a, HeadMatrix b, int, int)
        : streamed{a, b}, first_row(tile.first_row()) {
        UNROLL
        for (int i = 0; i < N; i++) {
            resident[i] = matrices[i];
            if (HEAD <= WIDTH) load_rows(memory.resident[i], resident[i], first_row, 0);
        }
    }

    DEVICE void begin(int step) { first_streamed = step * STEP; }

    DEVICE void scores(Scores& s, int i) const {
        UNROLL
        for (int j = 0; j < SCORES; j++) s[j] = 0;
        auto quad = [](const float& x) { return reinterpret_cast<const float4&>(x); };
#pragma unroll 1
        for (int column = 0; column < HEAD; column += WIDTH) {
            __syncthreads();
            if (HEAD > WIDTH) load_rows(memory.resident[i], resident[i], first_row, column);
            load_rows(memory.streamed, streamed[i], first_streamed, column);
            __syncthreads();
#pragma unroll 2
            for (int k = 0; k < min(HEAD, WIDTH); k += 4) {
                UNROLL
                for (int j = 0; j < SCORES; j++) {
                    float4 a =
                        quad(memory.resident[i][threadIdx.x / 32 * 16 + fragment_row() + 8 * row_half(j)][k]);
                    float4 b = quad(memory.streamed[column_offset(j) + fragment_column()][k]);
                    s[j] = fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, fmaf(a.w, b.w, s[j]))));
                }
            }
        }
    }

    DEVICE void accumulate(Accumulator& out, const Scores& p, int i) const {
        __syncthreads();
        load_rows(memory.streamed, streamed[i], first_streamed, first_column());
        __syncthreads();
#pragma unroll 1
        for (int owner = 0; owner < 4; owner++)  // a row of p is spread over four lanes
            UNROLL
        for (int j = 0; j < SCORES; j++) {
            float weight = __shfl_sync(ALL_LANES, p[j], owner, 4);
            const float* row = memory.streamed[column_offset(j) + 2 * owner] + fragment_column();
            UNROLL
            for (int n = 0; n < WIDTH / 8; n++) {
                float2 b = *reinterpret_cast<const float2*>(row + 8 * n);
                out[4 * n + 2 * row_half(j)] += weight * b.x;
                out[4 * n + 2 * row_half(j) + 1] += weight * b.y;
            }
        }
    }

private:
    template <int COUNT>
    static DEVICE void load_rows(float (&to)[COUNT][PITCH], const HeadMatrix& from, int row, int column) {
#pragma unroll 4
        for (int i = threadIdx.x; i < COUNT * WIDTH; i += 32 * WARPS)
            to[i / WIDTH][i % WIDTH] = from.get(row + i / WIDTH, column + i % WIDTH);
    }
};
