// What only `hopper_only` families use: clusters, barriers in shared memory, and the bulk copy engine.
// Places in shared memory are 32-bit addresses. `hopper.rs` is the other side.
#pragma once
#include "pdl.cuh"

struct alignas(128) TensorMap {
    u64 opaque[16];
};

// The launch's shared memory.
DEVICE u8* shared_memory() {
    extern __shared__ __align__(1024) u8 all_shared[];
    return all_shared;
}
DEVICE u32 shared_address(const void* at) { return (u32)__cvta_generic_to_shared(at); }

// Among the threads of the cluster that have not returned.
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }
// Among `threads` threads that name the same number, from 1 to 15.
DEVICE void sync_named(u32 number, u32 threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}
// The same place in another block of the cluster.
DEVICE u32 in_block(u32 address, u32 rank) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
}
// True in one lane. The whole warp calls this.
DEVICE bool elect_one() {
    u32 elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}
// Lets the copy engine and the tensor cores see what this thread has written to shared memory.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Eight bytes of shared memory. A phase ends when all have arrived and the bytes that they announced have come.
struct Barrier {
    u32 address;

    DEVICE void set_up(u32 arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;\nfence.mbarrier_init.release.cluster;" ::"r"(address),
                     "r"(arrivals)
                     : "memory");
    }
    DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }
    DEVICE void arrive_in(u32 rank) const {
        asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(address, rank)) : "memory");
    }
    DEVICE void arrive_expecting(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
    }
    // Waits for the end of a phase of this parity.
    DEVICE void await(u32 parity) const {
        asm volatile(
            "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }" ::"r"(
                address),
            "r"(parity)
            : "memory");
    }
};

// What L2 should do with the lines that a copy touches.
DEVICE u64 cache_policy(bool used_once) {
    u64 policy;
    if (used_once) {
        asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    } else {
        asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    }
    return policy;
}

// In these copies, addresses and sizes are multiples of 16.
DEVICE void tma_load_1d(u32 to, const void* from, u32 bytes, Barrier done) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(done.address)
                 : "memory");
}
DEVICE void tma_store_1d(void* to, u32 from, u32 bytes) {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from), "r"(bytes)
                 : "memory");
}
// Each element is added atomically.
DEVICE void tma_reduce_add_1d(void* to, u32 from, u32 bytes, u32 type) {
#define ADD(TYPE)                                                                                             \
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add." TYPE " [%0], [%1], %2;" ::"l"(to), \
                 "r"(from), "r"(bytes)                                                                        \
                 : "memory")
    if (type == F32) {
        ADD("f32");
    } else if (type == F16) {
        ADD("noftz.f16");
    } else {
        ADD("noftz.bf16");
    }
#undef ADD
}

// The tile at these coordinates. What lies outside the tensor is read as zeros, and is not written.
DEVICE void tma_load(u32 to, const TensorMap& map, u32 a, u32 b, u32 c, Barrier done, u64 policy) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::
            "r"(to),
        "l"(&map), "r"(a), "r"(b), "r"(c), "r"(done.address), "l"(policy)
        : "memory");
}
// To the same place, and the same barrier, in each block that has a bit in `blocks`.
DEVICE void tma_load_multicast(u16 blocks, u32 to, const TensorMap& map, u32 a, u32 b, u32 c, Barrier done) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::
            "r"(to),
        "l"(&map), "r"(a), "r"(b), "r"(c), "r"(done.address), "h"(blocks)
        : "memory");
}
DEVICE void tma_store(const TensorMap& map, u32 a, u32 b, u32 c, u32 from) {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map), "r"(a),
                 "r"(b), "r"(c), "r"(from)
                 : "memory");
}
DEVICE void prefetch_tensor_map(const TensorMap& map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Makes one batch of this thread's bulk stores, and waits until all but the last `PENDING` have read their sources.
DEVICE void tma_store_commit_group() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
template <u32 PENDING> DEVICE void tma_store_wait_group() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}
