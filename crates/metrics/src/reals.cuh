// Numbers of any type, read and written as doubles.
#pragma once
#include "segments/checks.cuh"
#include "vec128.cuh"

DEVICE double load_real(const void* data, u32 dtype, u64 at) {
    switch (dtype) {
    case DType::F32:
        return ((const float*)data)[at];
    case DType::F16:
        return from_f16(((const u16*)data)[at]);
    case DType::BF16:
        return as_float((u32)((const u16*)data)[at] << 16);
    case DType::F64:
        return ((const double*)data)[at];
    case DType::I8:
        return ((const signed char*)data)[at];
    case DType::I16:
        return ((const short*)data)[at];
    case DType::I32:
    case DType::I64:
        return (double)load_index(data, dtype == I64, at);
    default:
        return ((const u8*)data)[at];
    }
}

DEVICE void store_real(void* data, u32 dtype, u64 at, double value) {
    if (dtype == F64) {
        ((double*)data)[at] = value;
    } else if (dtype == F32) {
        ((float*)data)[at] = (float)value;
    } else {
        ((u16*)data)[at] = (u16)(dtype == F16 ? to_f16_pair((float)value, 0) : to_bf16_pair((float)value, 0));
    }
}
