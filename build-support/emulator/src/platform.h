// The prelude's primitives on the emulator. `platform_cuda.cuh` in fbgemm-gpu says what each one means.

#define DEVICE inline
#define CONSTEXPR constexpr
#define SHARED static __attribute__((section("emulated_shared")))
#define PLATFORM_KERNEL(name, THREADS_, blocks_per_sm, Params)                                                     \
    static void name##_thread(const Params& p);                                                                    \
    extern "C" __attribute__((visibility("default"))) const char* name(unsigned blocks, unsigned threads,          \
                                                                       const void* params, unsigned long size) {   \
        if (size != sizeof(Params))                                                                                \
            return #name ": the launcher's parameter has another size";                                            \
        if (threads != (THREADS_))                                                                                 \
            return #name ": the launcher's block has another size";                                                \
        return emulator::launch([](const void* p) { name##_thread(*(const Params*)p); }, blocks, threads, params); \
    }                                                                                                              \
    static void name##_thread(const Params& p)

namespace fbgemm {

constexpr unsigned WARP = FBGEMM_EMULATOR;
#if FBGEMM_EMULATOR == 64
typedef unsigned long long Lanes;
#else
typedef unsigned Lanes;
#endif

inline unsigned thread_id() { return emulator::thread; }
inline unsigned block_id() { return emulator::block; }
inline unsigned block_count() { return emulator::blocks; }

inline void sync_block() { emulator::wait_in(emulator::AT_BARRIER); }
inline void sync_warp(Lanes lanes) { emulator::warp_step(lanes, 0, thread_id() % WARP); }
inline unsigned shfl_sync(Lanes lanes, unsigned value, unsigned lane) {
    return emulator::warp_step(lanes, value, lane).taken;
}
inline unsigned shfl_xor(Lanes lanes, unsigned value, unsigned distance) {
    return shfl_sync(lanes, value, thread_id() % WARP ^ distance);
}
inline Lanes warp_ballot(bool vote) { return (Lanes)emulator::warp_step(~(Lanes)0, vote, 0).votes; }
inline unsigned popc(Lanes lanes) { return __builtin_popcountll(lanes); }

// Fibers give way only at barriers and warp steps, so plain accesses are atomic.
inline unsigned atomic_add(unsigned* at, unsigned value) { return (*at += value) - value; }
inline unsigned long long atomic_add(unsigned long long* at, unsigned long long value) {
    return (*at += value) - value;
}
inline unsigned atomic_or(unsigned* at, unsigned value) { return __atomic_fetch_or(at, value, __ATOMIC_RELAXED); }
inline unsigned atomic_exchange(unsigned* at, unsigned value) {
    return __atomic_exchange_n(at, value, __ATOMIC_RELAXED);
}
template <class T> T atomic_compare_exchange(T* at, T expected, T value) {
    return __sync_val_compare_and_swap(at, expected, value);
}
inline unsigned atomic_max(unsigned* at, unsigned value) {
    return __atomic_exchange_n(at, *at > value ? *at : value, __ATOMIC_RELAXED);
}
inline unsigned long long load_relaxed(const unsigned long long* at) { return *at; }
inline void store_relaxed(unsigned long long* at, unsigned long long value) { *at = value; }
inline void threadfence() {}
inline void prefetch(const void* at) { (void)*(const volatile char*)at; }
inline void threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline unsigned long long load_acquire(const unsigned long long* at) { return __atomic_load_n(at, __ATOMIC_ACQUIRE); }
inline void store_release(unsigned long long* at, unsigned long long value) {
    __atomic_store_n(at, value, __ATOMIC_RELEASE);
}
// The GPU that is waited for is another thread of the host, which may need this core.
inline unsigned long long waiting_nanoseconds() {
    timespec now = {0, 50000};
    nanosleep(&now, 0);
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

template <class T> T* in_global(T* pointer) { return pointer; }
template <class T> T* pin_in_registers(T* pointer) { return pointer; }

inline unsigned long long mul_wide(unsigned a, unsigned b) { return (unsigned long long)a * b; }

inline float as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned as_bits(float value) { return __builtin_bit_cast(unsigned, value); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float fmax(float a, float b) { return __builtin_fmaxf(a, b); }
inline float floor(float value) { return __builtin_floorf(value); }
inline float fast_sqrt(float value) { return __builtin_sqrtf(value); }
inline float fast_div(float a, float b) { return a / b; }
inline float exp2(float exponent) { return __builtin_exp2f(exponent); }
inline float fast_exp2(float exponent) { return __builtin_exp2f(exponent); }
inline float fast_log2(float value) { return __builtin_log2f(value); }

// Older host compilers have no half-precision type.
inline float from_f16(unsigned short bits) {
    unsigned exponent = bits >> 10 & 31;
    unsigned fraction = bits & 1023;
    float magnitude = exponent == 0    ? fraction * 0x1p-24f
                      : exponent == 31 ? as_float(0x7F800000 | fraction << 13)
                                       : as_float((exponent + 112) << 23 | fraction << 13);
    return bits >> 15 ? -magnitude : magnitude;
}
inline unsigned to_f16(float value) {
    unsigned sign = as_bits(value) >> 16 & 0x8000;
    unsigned bits = as_bits(value) & 0x7FFFFFFF;
    if (value != value) {
        return 0x7FFF;
    }
    if (as_float(bits) >= 65520.0f) {
        return sign | 0x7C00;
    }
    if (as_float(bits) < 0x1p-14f) {
        return sign | (unsigned)__builtin_rintf(as_float(bits) * 0x1p24f);
    }
    return sign | (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
}
inline unsigned to_bf16(float value) {
    return value != value ? 0x7FFF : (as_bits(value) + 0x7FFF + (as_bits(value) >> 16 & 1)) >> 16;
}
inline unsigned to_f16_pair(float low, float high) { return to_f16(low) | to_f16(high) << 16; }
inline unsigned to_bf16_pair(float low, float high) { return to_bf16(low) | to_bf16(high) << 16; }

}  // namespace fbgemm
