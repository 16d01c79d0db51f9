// Passes over the heads of q and k, in place: an RMS norm and rotary positions for products and attention
// kernels that cannot hold them in their registers, and the norm's gradient.
//
// A team of lanes takes one head of one token. Each lane has the same columns of both halves, which are
// those that turn together.
//
// Constants
//     ELEMENT    the type of q, k and the gains
//     HEAD       the head size
//     VECTOR     neighbouring values that a thread moves at once
//     TEAM       lanes that share a head: a power of two
//     NORM       whether `turn_heads` normalizes first
#include "common/rotary.cuh"

constexpr int THREADS = 256, TEAMS = THREADS / TEAM, HALF = HEAD / 2;
constexpr int CHUNKS = ceil_div(HALF, TEAM* VECTOR);  // a lane's vectors in each half
constexpr int SHARE = 2 * CHUNKS * VECTOR;            // its values in all

struct Heads {
    T* qkv;
    T* unnormed;  // [q, k], or null
    const T* query_gain;
    const T* key_gain;
    float eps;
    int tokens;
    int queries;  // heads of q
    int keys;     // heads of k, and of v

    DEVICE T* in_qkv(i64 token, int head) const { return qkv + (token * (queries + 2 * keys) + head) * HEAD; }
    DEVICE T* in_unnormed(i64 token, int head) const {
        return unnormed + (token * (queries + keys) + head) * HEAD;
    }
};

// A lane's share of a head, with zeros for what lies past the end.
struct Share {
    float values[SHARE] = {};

    static DEVICE int column_in_half(int i) {
        return (i % (SHARE / 2) / VECTOR * TEAM + threadIdx.x % TEAM) * VECTOR + i % VECTOR;
    }
    static DEVICE int column(int i) { return i / (SHARE / 2) * HALF + column_in_half(i); }
    static DEVICE bool owns(int i) { return HALF % (TEAM * VECTOR) == 0 || column_in_half(i) < HALF; }

    DEVICE float& operator[](int i) { return values[i]; }

    DEVICE void read(const T* head) {
        UNROLL
        for (int first = 0; first < SHARE; first += VECTOR) {
            if (!owns(first)) continue;
            auto vector = load<VECTOR>(head + column(first));
            UNROLL
            for (int i = 0; i < VECTOR; i++) values[first + i] = vector[i];
        }
    }

    DEVICE void write(T* head) const {
        UNROLL
        for (int first = 0; first < SHARE; first += VECTOR)
            if (owns(first)) store<VECTOR>(head + column(first), values + first);
    }

    // The mean of this * other over the head. The whole warp calls it.
    DEVICE float mean_product(const Share& other) const {
        float sum = 0;
        UNROLL
        for (int i = 0; i < SHARE; i++) sum += values[i] * other.values[i];
        return warp_sum<TEAM>(sum) * (1.f / HEAD);
    }

    // Divides by the root mean square, and returns the factor.
    DEVICE float normalize(float eps) {
        float scale = rsqrtf(mean_product(*this) + eps);
        UNROLL
        for (int i = 0; i < SHARE; i++) values[i] *= scale;
        return scale;
    }
};

// A `direction` of -1 turns back.
KERNEL __launch_bounds__(THREADS) turn_heads(const Heads h, const Rotary rotary, float direction) {
    await_previous_kernel();
    u32 item = blockIdx.x * TEAMS + threadIdx.x / TEAM;
    int token = item / (h.queries + h.keys), head = item % (h.queries + h.keys);
    bool inside = token < h.tokens;
    Share x;
    if (inside) x.read(h.in_qkv(token, head));
    if (NORM) {
        Share gain;
        gain.read(head < h.queries ? h.query_gain : h.key_gain);
        if (inside && h.unnormed) x.write(h.in_unnormed(token, head));
        x.normalize(h.eps);
        UNROLL
        for (int i = 0; i < SHARE; i++) x[i] *= gain[i];
    }
    if (!inside) return;
    float position = direction * rotary.positions[token];
    UNROLL
    for (int first = 0; first < SHARE / 2; first += VECTOR) {
        if (!Share::owns(first)) continue;
        auto frequencies = load<VECTOR>(rotary.frequencies + Share::column(first));
        UNROLL
        for (int i = first; i < first + VECTOR; i++)
            Turn(position, frequencies[i - first]).apply(x[i], x[SHARE / 2 + i]);
    }
    x.write(h.in_qkv(token, head));
}

// Adds the teams' sums, in a fixed order, into this block's row of `partial`.
DEVICE void store_partial(Share& sums, float* partial) {
    __shared__ float lanes[VECTOR][THREADS];
    UNROLL
    for (int first = 0; first < SHARE; first += VECTOR) {
        __syncthreads();
        UNROLL
        for (int i = 0; i < VECTOR; i++) lanes[i][threadIdx.x] = sums[first + i];
        __syncthreads();
        int own = threadIdx.x / TEAM;  // of the vector's values
        if (own >= VECTOR || !Share::owns(first)) continue;
        float sum = 0;
        for (int lane = threadIdx.x % TEAM; lane < THREADS; lane += TEAM) sum += lanes[own][lane];
        partial[blockIdx.x * HEAD + Share::column(first) + own] = sum;
    }
}

// `h.qkv` has the gradients. Blocks stride over the heads of q or, if blockIdx.y is 1, of k, and each
// leaves one row of partial sums for their gain.
KERNEL __launch_bounds__(THREADS)
    head_norm_backward(const Heads h, float* query_partial, float* key_partial) {
    await_previous_kernel();
    bool of_keys = blockIdx.y;
    u32 heads = of_keys ? h.keys : h.queries;
    Share gain, dgain;
    gain.read(of_keys ? h.key_gain : h.query_gain);
    for (u32 first = blockIdx.x * TEAMS; first < h.tokens * heads; first += gridDim.x * TEAMS) {
        u32 item = first + threadIdx.x / TEAM;
        int token = item / heads, head = of_keys * h.queries + item % heads;
        Share x, d;
        if (token < h.tokens) {
            x.read(h.in_unnormed(token, head));
            d.read(h.in_qkv(token, head));
        }
        float scale = x.normalize(token < h.tokens ? h.eps : 1);
        UNROLL
        for (int i = 0; i < SHARE; i++) {
            dgain[i] += d[i] * x[i];
            d[i] *= gain[i];
        }
        float along_x = d.mean_product(x);
        UNROLL
        for (int i = 0; i < SHARE; i++) d[i] = (d[i] - x[i] * along_x) * scale;
        if (token < h.tokens) d.write(h.in_qkv(token, head));
    }
    store_partial(dgain, of_keys ? key_partial : query_partial);
}
