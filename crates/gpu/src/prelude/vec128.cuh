// Up to 16 bytes of elements of any type, moved in one access. Sizes and types fold away where they are constants.
#pragma once
#include "prelude.cuh"

using DType::F64;
using DType::I32;
using DType::I64;

struct alignas(16) Vec128 {
    u32 words[4];
};

// `bytes` is 1, 2, 4, 8 or 16, and the address is a multiple of it. The rest of the vector is zero.
DEVICE Vec128 load_vec128(const u8* from, u32 bytes) {
    if (bytes == 16) {
        return *(const Vec128*)from;
    }
    u64 bits = bytes == 8 ? *(const u64*)from : bytes == 4 ? *(const u32*)from : bytes == 2 ? *(const u16*)from : *from;
    return {{(u32)bits, (u32)(bits >> 32), 0, 0}};
}

DEVICE void store_vec128(u8* to, u32 bytes, const Vec128& vector) {
    if (bytes == 16) {
        *(Vec128*)to = vector;
    } else if (bytes == 8) {
        *(u64*)to = (u64)vector.words[1] << 32 | vector.words[0];
    } else if (bytes == 4) {
        *(u32*)to = vector.words[0];
    } else if (bytes == 2) {
        *(u16*)to = (u16)vector.words[0];
    } else {
        *to = (u8)vector.words[0];
    }
}

DEVICE u32 combine_word(u32 type, bool multiply, u32 a, u32 b) {
    auto combine = [=](float x, float y) { return multiply ? x * y : x + y; };
    if (type == F32) {
        return as_bits(combine(as_float(a), as_float(b)));
    }
    if (type == F16) {
        return to_f16_pair(combine(from_f16((u16)a), from_f16((u16)b)),
                           combine(from_f16((u16)(a >> 16)), from_f16((u16)(b >> 16))));
    }
    if (type == BF16) {
        return to_bf16_pair(combine(as_float(a << 16), as_float(b << 16)),
                            combine(as_float(a & 0xFFFF0000), as_float(b & 0xFFFF0000)));
    }
    return multiply ? a * b : a + b;
}

// The sums or the products of elements of a type up to I64, each rounded once. Integers wrap.
DEVICE Vec128 combine_vec128(u32 type, bool multiply, Vec128 a, const Vec128& b) {
#pragma unroll
    for (u32 i = 0; i < 4; i += 2) {
        if (type == F64 || type == I64) {
            union {
                u64 bits;
                double value;
            } x = {(u64)a.words[i + 1] << 32 | a.words[i]}, y = {(u64)b.words[i + 1] << 32 | b.words[i]};
            if (type == F64) {
                x.value = multiply ? x.value * y.value : x.value + y.value;
            } else {
                x.bits = multiply ? x.bits * y.bits : x.bits + y.bits;
            }
            a.words[i] = (u32)x.bits;
            a.words[i + 1] = (u32)(x.bits >> 32);
        } else {
            a.words[i] = combine_word(type, multiply, a.words[i], b.words[i]);
            a.words[i + 1] = combine_word(type, multiply, a.words[i + 1], b.words[i + 1]);
        }
    }
    return a;
}
