// Asynchronous copies from global to shared memory. Off NVIDIA GPUs they are plain loads and stores.
#pragma once
#include "vectors.cuh"

// Whether the target has `cp.async`, `ldmatrix` and `mma`.
#if !defined(FBGEMM_EMULATOR) && !defined(__HIP__)
#define TENSOR_CORES
#endif

// Starts to copy up to 16 bytes to shared memory, and fills up with zeros. Both addresses are multiples of 16.
DEVICE void cp_async(u8* to, const u8* from, u32 bytes) {
#ifdef TENSOR_CORES
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"((u32)__cvta_generic_to_shared(to)), "l"(from),
                 "r"(bytes)
                 : "memory");
#else
    FourWords words = {};
    if (bytes == 16) {
        words = *(const FourWords*)from;
    }
    *(FourWords*)to = words;
    for (u32 i = 0; i < bytes % 16; ++i) {
        to[i] = from[i];
    }
#endif
}

// The same for 16 bytes that are read once, as are their neighbours. `zero` is one that the compiler cannot see
// through: ptxas 13.0 makes an illegal instruction of this one if it finds a term in `to` that all lanes share.
// Copies that differ only in `offset` share the work on `to`.
DEVICE void cp_async_streaming(u8* to, const u8* from, u32 zero, u32 offset = 0) {
#ifdef TENSOR_CORES
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2;" ::"r"(
                     ((u32)__cvta_generic_to_shared(to) ^ zero) + offset),
                 "l"(from), "l"(policy)
                 : "memory");
#else
    cp_async(to + zero + offset, from, 16);
#endif
}

// The same for one word, which is zero unless it is `wanted`.
DEVICE void cp_async_word(u8* to, const u8* from, bool wanted) {
#ifdef TENSOR_CORES
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"((u32)__cvta_generic_to_shared(to)), "l"(from),
                 "r"(wanted ? 4 : 0)
                 : "memory");
#else
    *(u32*)to = wanted ? *(const u32*)from : 0;
#endif
}

// Makes one group of the copies that this thread has started since the last group.
DEVICE void cp_async_commit_group() {
#ifdef TENSOR_CORES
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for this thread's groups, except for the last `PENDING`.
template <u32 PENDING> DEVICE void cp_async_wait_group() {
#ifdef TENSOR_CORES
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}
