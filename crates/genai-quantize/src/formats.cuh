// The narrow number formats. `formats.rs` is the CPU's side.
#pragma once
#include "quantize/minifloat.cuh"
#include "vectors.cuh"

using ElementType::E2M1;
using ElementType::E4M3;
using ElementType::E5M2;
using ElementType::E8M0;
using ElementType::I8;

DEVICE Minifloat minifloat(u32 type) {
    if (type == E4M3) {
        return {3, 121u << 23, 448.0f, 7};
    }
    if (type == E5M2) {
        return {2, 113u << 23, 57344.0f, 7};
    }
    return {1, 127u << 23, 6.0f, 3};
}

// The value of a code of a byte or less.
DEVICE float from_code(u32 type, u32 code) {
    if (type == I8) {
        return (float)(signed char)code;
    }
    if (type >= ElementType::Int4) {
        return (float)((i32)(code ^ 8) - 8);
    }
    if (type == E5M2) {
        return from_f16((u16)(code << 8));
    }
    if (type == E8M0) {
        return as_float(code == 255 ? 0x7FC00000 : code ? code << 23 : 1 << 22);
    }
    if (type == E2M1) {
        return minifloat(E2M1).decode(code);
    }
    return (code & 127) == 127 ? as_float(0x7FC00000) : minifloat(E4M3).decode(code);
}

// The nearest code, saturating. NaN stays so in FP8, and becomes zero elsewhere.
DEVICE u32 to_code(u32 type, float value) {
    if (value != value) {
        return type == E4M3 || type == E5M2 ? 127 : 0;
    }
    if (type != I8 && type < ElementType::Int4) {
        return minifloat(type).encode(value);
    }
    float limit = type == I8 ? 128 : 8;
    // The sum has the integer in its last bits.
    return as_bits(clamp(value, -limit, limit - 1) + 0x1.8p23f) & (type == I8 ? 255 : 15);
}

// Two codes of a byte each, the first in the low one.
DEVICE u32 to_code_pair(u32 type, float low, float high) {
#ifdef FP8_CONVERSIONS
    u16 pair;
    if (type == E4M3) {
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    }
    if (type == E5M2) {
        asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    }
    if (type == E4M3 || type == E5M2) {
        return pair;
    }
#endif
    return to_code(type, low) | to_code(type, high) << 8;
}

DEVICE float load_float(const u8* data, u32 type, u64 at) {
    if (type == F32) {
        return ((const float*)data)[at];
    }
    u16 bits = ((const u16*)data)[at];
    return type == F16 ? from_f16(bits) : as_float((u32)bits << 16);
}

DEVICE void store_float(u8* data, u32 type, u64 at, float value) {
    if (type == F32) {
        ((float*)data)[at] = value;
    } else {
        ((u16*)data)[at] = (u16)(type == F16 ? to_f16_pair(value, 0) : to_bf16_pair(value, 0));
    }
}

// Where a micro scale lies among the swizzled ones of a matrix with `blocks` of them in a row.
DEVICE u64 micro_index(u64 row, u64 block, u64 blocks) {
    return (row / 128 * ((blocks + 3) / 4) + block / 4) * 512 + row % 32 * 16 + row % 128 / 32 * 4 + block % 4;
}

// Which nibble holds an element of a shuffled matrix.
DEVICE u64 shuffled_index(u32 type, u64 rows, u64 row, u64 k) {
    u64 per_register = type == ElementType::Int4ForBf16 ? 2 : 4;
    u64 tile_k = 8 * per_register;
    u64 tile = k / tile_k * (rows / 16) + row / 16;
    u64 lane = row % 8 * 4 + k / per_register % 4;
    u64 element = (k / (4 * per_register) % 2 * 2 + row / 8 % 2) * per_register + k % per_register;
    return (tile * 32 + lane) * 4 * per_register + (per_register == 2 ? element / 2 + element % 2 * 4 : element);
}

// A lookup table holds a scale's multiples by -8 to -1 in E4M3. Codes from 1 to 7 stand for 7 to 1 beside it.
DEVICE float from_table(u64 table, u32 code) {
    if (code == 0) {
        return 0;
    }
    float value = from_code(E4M3, (u32)(table >> code % 8 * 8) & 255);
    return code < 8 ? -value : value;
}
