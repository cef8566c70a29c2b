// The prelude's primitives on NVIDIA GPUs, sm_80 and later.
#pragma once

#define DEVICE __device__ __forceinline__
// For a function that also gives the values of constants.
#define CONSTEXPR __host__ __device__ constexpr
#define SHARED __shared__
#define PLATFORM_KERNEL(name, threads, blocks_per_sm, Params)                                      \
    extern "C" __global__ void __launch_bounds__(threads, resident_blocks(threads, blocks_per_sm)) \
        name(const __grid_constant__ Params p)

// Asked for more than a multiprocessor holds, the compiler would ignore the bound.
CONSTEXPR u32 resident_blocks(u32 threads, u32 wanted) {
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000 || __CUDA_ARCH__ == 1030
    u32 most = 2048 / threads;
#else
    u32 most = 1536 / threads < 16 ? 1536 / threads : 16;
#endif
    return wanted < most ? wanted : most;
}

// Whether `cvt` takes FP8. Before CUDA 12.1 the assembler allows that only from sm_90 on.
#if __CUDA_ARCH__ >= 900 || (__CUDA_ARCH__ >= 890 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201)
#define FP8_CONVERSIONS
#endif

constexpr u32 WARP = 32;
typedef u32 Lanes;

DEVICE u32 thread_id() { return threadIdx.x; }
DEVICE u32 block_id() { return blockIdx.x; }
DEVICE u32 block_count() { return gridDim.x; }

DEVICE void sync_block() { __syncthreads(); }
DEVICE void sync_warp(Lanes lanes) { __syncwarp(lanes); }
DEVICE u32 shfl_sync(Lanes lanes, u32 value, u32 lane) { return __shfl_sync(lanes, value, lane); }
DEVICE u32 shfl_xor(Lanes lanes, u32 value, u32 distance) { return __shfl_xor_sync(lanes, value, distance); }
DEVICE Lanes warp_ballot(bool vote) { return __ballot_sync(~0u, vote); }
DEVICE u32 popc(Lanes lanes) { return __popc(lanes); }

DEVICE u32 atomic_add(u32* at, u32 value) { return atomicAdd(at, value); }
DEVICE u64 atomic_add(u64* at, u64 value) { return atomicAdd(at, value); }
DEVICE u32 atomic_or(u32* at, u32 value) { return atomicOr(at, value); }
DEVICE u32 atomic_exchange(u32* at, u32 value) { return atomicExch(at, value); }
DEVICE u64 atomic_compare_exchange(u64* at, u64 expected, u64 value) { return atomicCAS(at, expected, value); }
DEVICE u32 atomic_compare_exchange(u32* at, u32 expected, u32 value) { return atomicCAS(at, expected, value); }
DEVICE u32 atomic_max(u32* at, u32 value) { return atomicMax(at, value); }
// A word that blocks exchange while they run. These order nothing else.
DEVICE u64 load_relaxed(const u64* at) {
    u64 value;
    asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
    return value;
}
DEVICE void store_relaxed(u64* at, u64 value) {
    asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(at), "l"(value) : "memory");
}
// Orders this thread's accesses, and those that it has waited for at a barrier, as other blocks see them.
DEVICE void threadfence() { __threadfence(); }
// Starts to fetch the cache line with this address, which must be inside a tensor.
DEVICE void prefetch(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }
DEVICE void threadfence_system() { __threadfence_system(); }
// A word that GPUs exchange while they run. Whoever loads a value also sees what was written before it was stored,
// by that thread or by those that it had waited for at a barrier.
DEVICE u64 load_acquire(const u64* at) {
    u64 value;
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
    return value;
}
DEVICE void store_release(u64* at, u64 value) {
    asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(at), "l"(value) : "memory");
}
// The clock of a loop that waits for another GPU. It may tick as seldom as once in a microsecond.
DEVICE u64 waiting_nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// Says that a pointer is to global memory, where the compiler cannot see that.
template <class T> DEVICE T* in_global(T* pointer) {
    __builtin_assume(__isGlobal(pointer));
    return pointer;
}
// Makes the compiler keep a pointer in registers, where it would work it out again at each use.
template <class T> DEVICE T* pin_in_registers(T* pointer) {
    asm("" : "+l"(pointer));
    return in_global(pointer);
}

// One instruction, where the compiler would widen a factor outside a loop and multiply in 64 bits.
DEVICE u64 mul_wide(u32 a, u32 b) {
    u64 product;
    asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
    return product;
}

DEVICE float as_float(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 as_bits(float value) { return __float_as_uint(value); }
DEVICE float fma(float a, float b, float c) { return __fmaf_rn(a, b, c); }
// NaN only if both are.
DEVICE float fmax(float a, float b) { return fmaxf(a, b); }
DEVICE float floor(float value) { return floorf(value); }
// Roots and quotients are within two units in the last place. A quotient takes subnormal numbers for zero, and a
// divisor above 2^126 for infinity.
DEVICE float fast_sqrt(float value) {
    asm("sqrt.approx.f32 %0, %0;" : "+f"(value));
    return value;
}
DEVICE float fast_div(float a, float b) {
    asm("div.approx.ftz.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
DEVICE float exp2(float exponent) { return exp2f(exponent); }
// One instruction. Results that would be subnormal may be zero.
DEVICE float fast_exp2(float exponent) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
    return exponent;
}
DEVICE float fast_log2(float value) { return __log2f(value); }

DEVICE float from_f16(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
// Two values rounded to nearest, the first in the low half.
DEVICE u32 to_f16_pair(float low, float high) {
    u32 bits;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}
DEVICE u32 to_bf16_pair(float low, float high) {
    u32 bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}
