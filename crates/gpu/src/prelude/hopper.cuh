// What only kernels for `sm_90a` use: dynamic shared memory, clusters and warpgroups. `mbarrier.cuh`, `tma.cuh` and
// `wgmma.cuh` build on this. In all four, a `u32` address is one in shared memory.
#pragma once
#include "pdl.cuh"
#include "vectors.cuh"

// The launch's dynamic shared memory.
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

// The same address in the cluster's block of this rank.
DEVICE u32 cluster_address(u32 address, u32 rank) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
}
// Reads 16 bytes at a `cluster_address`.
DEVICE void load_from_cluster(u32 (&words)[4], u32 address) {
    asm volatile("ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address));
}
// Writes 16 bytes there.
DEVICE void store_to_cluster(u32 address, FourWords words) {
    asm volatile("st.shared::cluster.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words.a), "r"(words.b),
                 "r"(words.c), "r"(words.d)
                 : "memory");
}

// True in one lane. The whole warp calls this.
DEVICE bool elect_one() {
    u32 elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

constexpr u32 WARPGROUP = 128;

// The shuffle tells the compiler that all lanes have the same value. The whole warp calls this.
DEVICE u32 warpgroup_id() { return shuffle(thread_id() / WARPGROUP, 0); }

// Moves registers from a producer warpgroup to the consumers. `REGISTERS` is what each thread has afterwards.
template <u32 REGISTERS> DEVICE void setmaxnreg_dec() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <u32 REGISTERS> DEVICE void setmaxnreg_inc() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Move four fragments of 8 by 8 16-bit elements. Lane `8 * i + r` gives the address of row `r` of fragment `i`.
DEVICE void ldmatrix_x4(u32* fragments, u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
                 : "r"(address)
                 : "memory");
}
DEVICE void ldmatrix_x4_trans(u32* fragments, u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
                 : "r"(address)
                 : "memory");
}
DEVICE void stmatrix_x4(u32 address, const u32 (&fragments)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(fragments[0]),
                 "r"(fragments[1]), "r"(fragments[2]), "r"(fragments[3])
                 : "memory");
}
// Stores the transposes of four fragments of 8 by 8 16-bit elements. Lane `8 * i + r` gives the address of row `r` of
// transpose `i`.
DEVICE void stmatrix_x4_trans(u32 address, const u32 (&fragments)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(fragments[0]), "r"(fragments[1]), "r"(fragments[2]), "r"(fragments[3])
                 : "memory");
}

// Lets TMA and wgmma see what this thread has written to shared memory.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
