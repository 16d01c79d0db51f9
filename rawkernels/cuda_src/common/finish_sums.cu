// The second half of every column sum. Kernels leave rows of partial sums; one launch at the end of a
// block of operations adds up all of them, in a fixed order.
#include "common/any_float.cuh"

struct Sum {
    const float* partial;  // [rows, columns]
    void* out;
    int rows;
    int columns;
    int type;
    int accumulate;
};

struct Sums {
    Sum sums[8];
};

constexpr int COLUMNS = 16, THREADS = 512, ROWS = THREADS / COLUMNS;

// A block takes COLUMNS of the first sum that has any left. Its time is that of its chain of loads, so
// blocks are narrow and keep many rows in flight.
//
// `settled` says that the kernel before wrote none of these sums, and let this one start only when all
// before it were done. Blocks then work on the multiprocessors that its last round leaves idle, and
// just one waits for it, so that the next kernel still follows both. Only L2 is current without a wait.
KERNEL __launch_bounds__(THREADS) finish_sums(const __grid_constant__ Sums all, int settled) {
    int which = 0, block = blockIdx.x;
    while (block >= ceil_div(all.sums[which].columns, COLUMNS))
        block -= ceil_div(all.sums[which++].columns, COLUMNS);
    const Sum& job = all.sums[which];
    int column = block * COLUMNS + threadIdx.x % COLUMNS;
    if (!settled) await_previous_kernel();

    float sum = 0;
    for (int first = threadIdx.x / COLUMNS; first < job.rows && column < job.columns; first += 16 * ROWS) {
        float parts[16];
        UNROLL
        for (int i = 0; i < 16; i++) {
            int row = first + i * ROWS;
            parts[i] = row < job.rows ? __ldcg(job.partial + i64(row) * job.columns + column) : 0;
        }
        UNROLL
        for (int i = 0; i < 16; i++) sum += parts[i];
    }
    __shared__ float sums[THREADS];
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (settled && blockIdx.x == gridDim.x - 1) await_previous_kernel();
    if (threadIdx.x >= COLUMNS || column >= job.columns) return;

    float total[1] = {0};
    if (job.accumulate) load_any(job.out, job.type, column, total);
    UNROLL
    for (int i = 0; i < ROWS; i++) total[0] += sums[i * COLUMNS + threadIdx.x];
    store_any(job.out, job.type, column, total);
}
