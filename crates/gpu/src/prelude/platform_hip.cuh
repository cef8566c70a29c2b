// The prelude's primitives on AMD GPUs, from clang's builtins alone. `platform_cuda.cuh` says what each one means.
#pragma once

#define DEVICE __attribute__((device, always_inline)) inline
#define CONSTEXPR __attribute__((host, device)) constexpr
#define SHARED __attribute__((shared))
#define PLATFORM_KERNEL(name, threads, blocks_per_sm, Params) \
    extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, threads))) void name(const Params p)

// The gfx9 family, which has all data-centre cards, runs 64 lanes. Later families default to 32.
#if defined(__GFX9__) || !defined(__HIP_DEVICE_COMPILE__)
constexpr u32 WARP = 64;
typedef u64 Lanes;
DEVICE Lanes warp_ballot(bool vote) { return __builtin_amdgcn_ballot_w64(vote); }
#else
constexpr u32 WARP = 32;
typedef u32 Lanes;
DEVICE Lanes warp_ballot(bool vote) { return __builtin_amdgcn_ballot_w32(vote); }
#endif

DEVICE u32 thread_id() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE u32 block_id() { return __builtin_amdgcn_workgroup_id_x(); }
// AMD's grid size counts threads.
DEVICE u32 block_count() { return __builtin_amdgcn_grid_size_x() / __builtin_amdgcn_workgroup_size_x(); }

DEVICE void sync_block() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
// A wavefront's lanes run in step, so only the compiler needs holding back.
DEVICE void sync_warp(Lanes) {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
DEVICE u32 shfl_sync(Lanes, u32 value, u32 lane) { return __builtin_amdgcn_ds_bpermute(lane * 4, value); }
DEVICE u32 shfl_xor(Lanes lanes, u32 value, u32 distance) {
    return shfl_sync(lanes, value, thread_id() % WARP ^ distance);
}
DEVICE u32 popc(Lanes lanes) { return __builtin_popcountll(lanes); }

DEVICE u32 atomic_add(u32* at, u32 value) {
    return __hip_atomic_fetch_add(at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
DEVICE u64 atomic_add(u64* at, u64 value) {
    return __hip_atomic_fetch_add(at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
DEVICE u32 atomic_or(u32* at, u32 value) {
    return __hip_atomic_fetch_or(at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
DEVICE u32 atomic_exchange(u32* at, u32 value) {
    return __hip_atomic_exchange(at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
template <class T> DEVICE T atomic_compare_exchange(T* at, T expected, T value) {
    __hip_atomic_compare_exchange_strong(at, &expected, value, __ATOMIC_RELAXED, __ATOMIC_RELAXED,
                                         __HIP_MEMORY_SCOPE_AGENT);
    return expected;
}
DEVICE u32 atomic_max(u32* at, u32 value) {
    return __hip_atomic_fetch_max(at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
DEVICE u64 load_relaxed(const u64* at) { return __hip_atomic_load(at, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT); }
DEVICE void store_relaxed(u64* at, u64 value) {
    __hip_atomic_store(at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
DEVICE void threadfence() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent"); }
DEVICE void prefetch(const void*) {}
DEVICE void threadfence_system() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, ""); }
DEVICE u64 load_acquire(const u64* at) { return __hip_atomic_load(at, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_SYSTEM); }
DEVICE void store_release(u64* at, u64 value) {
    __hip_atomic_store(at, value, __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_SYSTEM);
}
// Both counters run at 100 MHz.
#if defined(__GFX11__) || defined(__GFX12__)
DEVICE u64 waiting_nanoseconds() { return __builtin_amdgcn_s_sendmsg_rtnl(0x83) * 10; }
#else
DEVICE u64 waiting_nanoseconds() { return __builtin_amdgcn_s_memrealtime() * 10; }
#endif

template <class T> DEVICE T* in_global(T* pointer) { return pointer; }
template <class T> DEVICE T* pin_in_registers(T* pointer) { return pointer; }

DEVICE u64 mul_wide(u32 a, u32 b) { return (u64)a * b; }

DEVICE float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE u32 as_bits(float value) { return __builtin_bit_cast(u32, value); }
DEVICE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE float fmax(float a, float b) { return __builtin_fmaxf(a, b); }
DEVICE float floor(float value) { return __builtin_floorf(value); }
DEVICE float fast_sqrt(float value) { return __builtin_sqrtf(value); }
DEVICE float fast_div(float a, float b) { return a / b; }
DEVICE float exp2(float exponent) { return __builtin_exp2f(exponent); }
DEVICE float fast_exp2(float exponent) { return __builtin_exp2f(exponent); }
DEVICE float fast_log2(float value) { return __builtin_log2f(value); }

DEVICE float from_f16(u16 bits) { return (float)__builtin_bit_cast(_Float16, bits); }
DEVICE u32 to_f16_pair(float low, float high) {
    return __builtin_bit_cast(u16, (_Float16)low) | (u32) __builtin_bit_cast(u16, (_Float16)high) << 16;
}
DEVICE u32 to_bf16(float value) {
    u32 bits = as_bits(value);
    return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
DEVICE u32 to_bf16_pair(float low, float high) { return to_bf16(low) | to_bf16(high) << 16; }
