// Arithmetic that this crate's kernels share. `numbers.rs` has the same sums for the CPU.
#pragma once
#include "vec128.cuh"

// Each accumulator has its type, its elements' loads and stores, and its bits, which shuffles and block scans move.
struct Singles {
    typedef float Sum;
    typedef u32 Bits;

    DEVICE static float load(const void* data, u32 type, u64 at) {
        if (type == F32) {
            return ((const float*)data)[at];
        }
        u16 bits = ((const u16*)data)[at];
        return type == F16 ? from_f16(bits) : as_float((u32)bits << 16);
    }
    DEVICE static void store(void* data, u32 type, u64 at, float sum) {
        if (type == F32) {
            ((float*)data)[at] = sum;
        } else {
            ((u16*)data)[at] = (u16)(type == F16 ? to_f16_pair(sum, 0) : to_bf16_pair(sum, 0));
        }
    }
};

struct Doubles {
    typedef double Sum;
    typedef u64 Bits;

    DEVICE static double load(const void* data, u32, u64 at) { return ((const double*)data)[at]; }
    DEVICE static void store(void* data, u32, u64 at, double sum) { ((double*)data)[at] = sum; }
};

struct Integers {
    typedef u64 Sum;
    typedef u64 Bits;

    DEVICE static u64 load(const void* data, u32 type, u64 at) { return load_key(data, type == I64, at); }
    DEVICE static void store(void* data, u32 type, u64 at, u64 sum) { store_key(data, type == I64, at, sum); }
};

template <class To, class From> DEVICE To bit_cast(From from) {
    union {
        From from;
        To to;
    } both = {from};
    return both.to;
}
