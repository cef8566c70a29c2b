// For a kernel that may start while the stream's previous one ends: see `Stream::launch_pdl`. Only Hopper and later do.
#pragma once
#include "prelude.cuh"

#if __CUDA_ARCH__ >= 900
constexpr bool HAS_PDL = true;

// Waits until earlier kernels have ended and their writes can be seen.
DEVICE void grid_dependency_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }

// Before that wait: a word that may still change. It is read past L1, so that no later load sees it stale.
DEVICE u32 load_past_l1(const u32* at) {
    u32 value;
    asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(at) : "memory");
    return value;
}

// Starts to fetch bytes that will be read once into L2. The address and the size are multiples of 16.
DEVICE void prefetch_once(const void* at, u32 bytes) {
    asm volatile(
        "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy; cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, policy; }" ::
            "l"(at),
        "r"(bytes));
}
#else
constexpr bool HAS_PDL = false;

DEVICE void grid_dependency_wait() {}
DEVICE void launch_dependents() {}
DEVICE u32 load_past_l1(const u32* at) { return *at; }
DEVICE void prefetch_once(const void*, u32) {}
#endif
