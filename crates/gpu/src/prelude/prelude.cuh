// What every kernel is written against. A platform file supplies all that differs between CUDA, HIP and the
// emulator; no kernel includes a vendor's header.
//
// Rules that keep a kernel portable:
// - It takes one struct by value, and a one-dimensional grid.
// - WARP is 32 or 64. Where the order of a sum matters, use groups of at most 32 lanes.
// - SHARED variables are declared in the KERNEL function itself, so that the emulator can poison them.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef int i32;
typedef long long i64;

#if defined(FBGEMM_EMULATOR)
// The emulator puts its platform file in front of the source.
#elif defined(__HIP__)
#include "platform_hip.cuh"
#else
#include "platform_cuda.cuh"
#endif

// The definition of a struct that has `derive(DeviceType)` in Rust. To add methods, write the struct around FIELDS.
#define STRUCT(Name)                           \
    struct alignas(ALIGNMENT_OF_##Name) Name { \
        FIELDS_OF_##Name                       \
    }
#define FIELDS(Name) FIELDS_OF_##Name static_assert(true, "")

// Opens the body of an `#[entry]` of the file's `derive(Kernel)`, whose parameter is `p`. `blocks_per_sm` is the
// occupancy to aim for, which caps the registers.
#define KERNEL(name, blocks_per_sm) PLATFORM_KERNEL(name, THREADS_OF_##name, blocks_per_sm, PARAMS_OF_##name)

using DType::BF16;
using DType::F16;
using DType::F32;

// A variant's constant, unless it says to take the value from the parameters.
DEVICE u32 chosen(u32 constant, u32 parameter) { return constant == AT_RUN_TIME ? parameter : constant; }

DEVICE u32 size_of(u32 type) { return type == F32 ? 4 : 2; }

template <class T> DEVICE T min(T a, T b) { return b < a ? b : a; }
template <class T> DEVICE T max(T a, T b) { return a < b ? b : a; }
template <class T> DEVICE T clamp(T value, T low, T high) { return min(max(value, low), high); }

DEVICE bool is_finite(float value) { return (as_bits(value) & 0x7F800000) != 0x7F800000; }

DEVICE u32 lane_id() { return thread_id() % WARP; }

// The first item of this thread, and its step, in a loop over more items than the grid has threads.
DEVICE u64 grid_thread(u32 threads) { return (u64)block_id() * threads + thread_id(); }
DEVICE u64 grid_size(u32 threads) { return (u64)block_count() * threads; }

// Division in 64 bits takes about a hundred instructions.
DEVICE u64 div_u64(u64 number, u64 divisor) {
    return divisor == 1 ? number : (number | divisor) >> 32 ? number / divisor : (u32)number / (u32)divisor;
}

DEVICE i64 load_index(const void* list, bool wide, u64 at) {
    return wide ? ((const i64*)list)[at] : ((const i32*)list)[at];
}

DEVICE u64 load_key(const void* list, bool wide, u64 at) {
    return wide ? ((const u64*)list)[at] : ((const u32*)list)[at];
}

DEVICE void store_key(void* list, bool wide, u64 at, u64 key) {
    if (wide) {
        ((u64*)list)[at] = key;
    } else {
        ((u32*)list)[at] = (u32)key;
    }
}

// The last index in [low, high] where `holds` is true, if it is true up to some index and false after it.
// The result is in that range for any predicate, and `low` is not tested.
template <class Predicate> DEVICE u32 last_where(u32 low, u32 high, Predicate holds) {
    while (low < high) {
        u32 middle = high - (high - low) / 2;
        if (holds(middle)) {
            low = middle;
        } else {
            high = middle - 1;
        }
    }
    return low;
}

constexpr Lanes ALL_LANES = ~(Lanes)0 >> (8 * sizeof(Lanes) - WARP);

// The value that `lane` holds. The whole warp calls this.
DEVICE u32 shuffle(u32 value, u32 lane) { return shfl_sync(ALL_LANES, value, lane); }
DEVICE u64 shuffle(u64 value, u32 lane) {
    return (u64)shuffle((u32)(value >> 32), lane) << 32 | shuffle((u32)value, lane);
}

// An aligned group of 1, 2, 4, 8, 16 or 32 lanes.
struct Group {
    u32 lanes;
    Lanes among;

    // For code in which the groups of a warp may take different branches.
    DEVICE static Group apart(u32 lanes) {
        return {lanes, lanes == WARP ? ALL_LANES : (((Lanes)1 << lanes) - 1) << (lane_id() & ~(lanes - 1))};
    }
    // For code that the whole warp runs, where a shuffle takes a fifth of the instructions.
    DEVICE static Group together(u32 lanes) { return {lanes, ALL_LANES}; }

    DEVICE u32 rank() const { return thread_id() & (lanes - 1); }
    DEVICE void sync() const { sync_warp(among); }

    // Every lane gets the same bits.
    DEVICE float sum(float value) const {
#pragma unroll
        for (u32 distance = 1; distance < 32; distance *= 2) {
            if (distance >= lanes) {
                break;
            }
            value += as_float(shfl_xor(among, as_bits(value), distance));
        }
        return value;
    }
};
