// Numbers of any type, read and written as doubles.
#pragma once
#include "checks.cuh"
#include "units.cuh"

constexpr u32 THREADS = 256;
constexpr u32 I8 = 7;
constexpr u32 I16 = 8;

DEVICE double load_real(const void* data, u32 type, u64 at) {
    switch (type) {
    case F32:
        return ((const float*)data)[at];
    case F16:
        return from_f16(((const u16*)data)[at]);
    case BF16:
        return as_float((u32)((const u16*)data)[at] << 16);
    case F64:
        return ((const double*)data)[at];
    case I8:
        return ((const signed char*)data)[at];
    case I16:
        return ((const short*)data)[at];
    case I32:
    case I64:
        return (double)load_index(data, type == I64, at);
    default:
        return ((const u8*)data)[at];
    }
}

DEVICE void store_real(void* data, u32 type, u64 at, double value) {
    if (type == F64) {
        ((double*)data)[at] = value;
    } else if (type == F32) {
        ((float*)data)[at] = (float)value;
    } else {
        ((u16*)data)[at] = (u16)(type == F16 ? to_f16_pair((float)value, 0) : to_bf16_pair((float)value, 0));
    }
}
