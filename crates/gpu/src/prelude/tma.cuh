// Hopper's Tensor Memory Accelerator (TMA): bulk copies between global and shared memory.
#pragma once
#include "mbarrier.cuh"

// A `CUtensorMap`, from `Stream::tensor_map`.
STRUCT(TensorMap);

// The L2 eviction policy of a copy.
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
DEVICE void tma_load_1d(u32 to, const void* from, u32 bytes, Mbarrier done) {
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

// The box at these coordinates, the contiguous one first. What lies outside the tensor is read as zeros, and is not
// written.
DEVICE void tma_load(u32 to, const TensorMap& map, u32 x, u32 y, u32 z, Mbarrier done, u64 policy) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::
            "r"(to),
        "l"(&map), "r"(x), "r"(y), "r"(z), "r"(done.address), "l"(policy)
        : "memory");
}
// Starts to fetch such a box into L2.
DEVICE void tma_prefetch(const TensorMap& map, u32 x, u32 y, u32 z, u64 policy) {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {%1, %2, %3}], %4;" ::"l"(&map),
                 "r"(x), "r"(y), "r"(z), "l"(policy));
}
// To the same address, and the same barrier, in each block of the cluster that has a bit in `blocks`.
DEVICE void tma_load_multicast(u16 blocks, u32 to, const TensorMap& map, u32 x, u32 y, u32 z, Mbarrier done) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::
            "r"(to),
        "l"(&map), "r"(x), "r"(y), "r"(z), "r"(done.address), "h"(blocks)
        : "memory");
}
DEVICE void tma_store(const TensorMap& map, u32 x, u32 y, u32 z, u32 from) {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map), "r"(x),
                 "r"(y), "r"(z), "r"(from)
                 : "memory");
}
// The same for tensors of five axes.
struct Coordinates5 {
    u32 at[5];

    // Along the box's two axes.
    DEVICE Coordinates5 moved(u32 x, u32 y) const { return {{at[0] + x, at[1] + y, at[2], at[3], at[4]}}; }
};
#define COORDINATES5(c) "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2]), "r"(c.at[3]), "r"(c.at[4])
DEVICE void tma_load(u32 to, const TensorMap& map, Coordinates5 box, Mbarrier done) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::
            "r"(to),
        "l"(&map), COORDINATES5(box), "r"(done.address)
        : "memory");
}
DEVICE void tma_store(const TensorMap& map, Coordinates5 box, u32 from) {
    asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];" ::"l"(&map),
                 COORDINATES5(box), "r"(from)
                 : "memory");
}
#undef COORDINATES5

DEVICE void prefetch_tensor_map(const TensorMap& map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Makes one group of this thread's bulk stores, and waits until all but the last `PENDING` have read their sources.
DEVICE void tma_store_commit_group() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
template <u32 PENDING> DEVICE void tma_store_wait_group() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}
