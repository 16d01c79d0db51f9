// Hopper's asynchronous machinery behind names: barriers, the tensor copy engine (TMA) and clusters.
//
// Constants
//     SHARED_BYTES    the launch's dynamic shared memory
#pragma once
#include "common/fragment.cuh"

struct alignas(64) TensorMap {
    u8 bytes[128];
};

// Swizzled tiles must start on 1024 bytes. Kernels that use this have no static shared memory.
extern __shared__ __align__(1024) u8 dynamic_bytes[];

template <class Memory> DEVICE Memory& shared_memory() {
    static_assert(sizeof(Memory) <= SHARED_BYTES);
    // Without the shuffle, the address is read again from a special register in every turn of a loop.
    u32 address = __shfl_sync(ALL_LANES, shared_address(dynamic_bytes), 0);
    return *static_cast<Memory*>(__cvta_shared_to_generic(address));
}

// The shuffle tells the compiler that the value is uniform, so what follows from it costs no registers.
DEVICE int warp_id() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

DEVICE bool elect_one() {
    u32 elected;
    asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
    return elected;
}

template <int N> DEVICE void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N));
}
template <int N> DEVICE void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N));
}

// Named barriers among some of a block's threads. Number 0 is __syncthreads.
DEVICE void sync_named(int id, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
DEVICE void arrive_named(int id, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }

// Orders this thread's ordinary accesses to shared memory before the copy engine's.
DEVICE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

struct Barrier {
    u64 state;

    DEVICE u32 address() const { return shared_address(this); }

    DEVICE void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
    }

    DEVICE void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
    }

    // At the same barrier in a block of the cluster.
    DEVICE void arrive_at(int block) {
        asm volatile("{.reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
                     "mbarrier.arrive.shared::cluster.b64 _, [remote];}" ::"r"(address()),
                     "r"(block)
                     : "memory");
    }

    // Arrives, and holds the phase open until copies of this many bytes have landed.
    DEVICE void expect(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                     : "memory");
    }

    // The long time limit lets the thread sleep instead of polling.
    DEVICE void wait(u32 parity) {
        asm volatile(
            "{.reg .pred done;\nagain: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1, 10000000;\n"
            "@!done bra again;}" ::"r"(address()),
            "r"(parity)
            : "memory");
    }
};

// The assembler moves a wait above arithmetic that was meant to run in its shadow, but never across
// a loop. Passing this fence is such a loop, on a barrier that is always open.
struct SchedulingFence {
    Barrier barrier;

    DEVICE void init() { barrier.init(1); }
    DEVICE void pass() { barrier.wait(1); }
};

DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// A position in a ring of N buffers.
template <int N> struct PipelineState {
    u32 index = 0, parity = 0;

    DEVICE void advance() {
        if (++index == N) {
            index = 0;
            parity ^= 1;
        }
    }

    DEVICE void skip(u32 count) {
        index += count;
        parity ^= index / N % 2;
        index %= N;
    }
};

// The barriers of such a ring: `full` counts the writers' arrivals and bytes, and `empty` the readers'
// arrivals.
template <int N> struct Ring {
    Barrier full[N], empty[N];

    DEVICE void init(int readers, int writers = 1) {
        for (int i = 0; i < N; i++) {
            full[i].init(writers);
            empty[i].init(readers);
        }
    }

    DEVICE void wait_until_free(PipelineState<N> at) { empty[at.index].wait(at.parity ^ 1); }

    // For a producer of copies: waits until the buffer is free, and returns the barrier that they signal.
    DEVICE Barrier& acquire(PipelineState<N> at, int bytes) {
        wait_until_free(at);
        full[at.index].expect(bytes);
        return full[at.index];
    }

    DEVICE void wait(PipelineState<N> at) { full[at.index].wait(at.parity); }

    // Every thread arrives for its own reads.
    DEVICE void release(u32 index) { empty[index].arrive(); }
};

// L2's priority for what a copy reads.
enum Eviction { EVICT_NORMAL, EVICT_FIRST, EVICT_LAST };

DEVICE u64 cache_policy(Eviction eviction) {
    u64 normal, first, last;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(last));
    return eviction == EVICT_FIRST ? first : eviction == EVICT_LAST ? last : normal;
}

// Coordinates come innermost first. What lies outside the tensor loads as zeros and is not stored.
DEVICE void load_box(void* to, const TensorMap& map, Barrier& done, int x, int y) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, "
                 "{%3, %4}], [%2];" ::"r"(shared_address(to)),
                 "l"(&map), "r"(done.address()), "r"(x), "r"(y)
                 : "memory");
}

DEVICE void load_box(void* to, const TensorMap& map, Barrier& done, int4 at, Eviction eviction) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(shared_address(to)),
                 "l"(&map), "r"(done.address()), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w),
                 "l"(cache_policy(eviction))
                 : "memory");
}

// One read from L2 lands at the same place in both blocks of a cluster, and signals both.
DEVICE void load_box_for_pair(void* to, const TensorMap& map, Barrier& done, int x, int y,
                              Eviction eviction) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        ".L2::cache_hint [%0], [%1, {%3, %4}], [%2], %5, %6;" ::"r"(shared_address(to)),
        "l"(&map), "r"(done.address()), "r"(x), "r"(y), "h"(u16(3)), "l"(cache_policy(eviction))
        : "memory");
}

DEVICE void load_bytes(void* to, const void* from, int bytes, Barrier& done,
                       Eviction eviction = EVICT_NORMAL) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], "
                 "[%1], %2, [%3], %4;" ::"r"(shared_address(to)),
                 "l"(from), "r"(bytes), "r"(done.address()), "l"(cache_policy(eviction))
                 : "memory");
}

DEVICE void prefetch_box(const TensorMap& map, int x, int y) {
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(x), "r"(y)
                 : "memory");
}

DEVICE void prefetch_map(const TensorMap& map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

DEVICE void store_box(const TensorMap& map, const void* from, int x, int y) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];" ::"l"(&map),
                 "r"(shared_address(from)), "r"(x), "r"(y)
                 : "memory");
}

DEVICE void store_box(const TensorMap& map, const void* from, int4 at, Eviction eviction) {
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint"
                 " [%0, {%2, %3, %4, %5}], [%1], %6;" ::"l"(&map),
                 "r"(shared_address(from)), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w),
                 "l"(cache_policy(eviction))
                 : "memory");
}

DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Until all but this thread's last PENDING groups of stores have read their shared memory.
template <int PENDING> DEVICE void await_stores() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// The inverse of `load_matrices`.
DEVICE void store_matrices(u32 address, const u32* x) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(x[0]),
                 "r"(x[1]), "r"(x[2]), "r"(x[3])
                 : "memory");
}

DEVICE void store_matrices_transposed(u32 address, const u32* x) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])
                 : "memory");
}
