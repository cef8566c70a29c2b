// Packed arithmetic and conversions, on words that hold two 16-bit floats, the first in the low half.
#pragma once
#include "mma.cuh"

constexpr u32 HALF2_ONE = 0x3C003C00;

DEVICE float half_of(u32 type, u32 pair, u32 which) { return Raw<4>{{pair}}.get(type, which); }

// The same half of two words.
DEVICE u32 pick_halves(u32 first, u32 second, u32 which) {
#ifdef TENSOR_CORES
    return __byte_perm(first, second, which ? 0x7632 : 0x5410);
#else
    return which ? first >> 16 | (second & 0xFFFF0000) : (first & 0xFFFF) | second << 16;
#endif
}

// The two bytes in one half of two words, taken from each in turn.
DEVICE u32 interleave_bytes(u32 first, u32 second, u32 which) {
#ifdef TENSOR_CORES
    return __byte_perm(first, second, which ? 0x7362 : 0x5140);
#else
    u32 both = pick_halves(first, second, which);
    return (both & 0xFF0000FF) | (both >> 8 & 0xFF00) | (both << 8 & 0xFF0000);
#endif
}

// Transposes 8 by 8 elements, of which lane `4 * g + t` has columns 2t and 2t + 1 of row g. The whole warp calls this.
DEVICE u32 transpose_8x8(u32 pair) {
#ifdef TENSOR_CORES
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
#else
    Lanes warp = Group::apart(32).among;
    u32 g = thread_id() / 4 % 8;
    u32 lane = lane_id() / 32 * 32 + 8 * (thread_id() % 4) + g / 2;
    u32 first = shfl_sync(warp, pair, lane);
    u32 second = shfl_sync(warp, pair, lane + 4);
    return pick_halves(first, second, g % 2);
#endif
}

// `a * b + c` in F16.
DEVICE u32 hfma2(u32 a, u32 b, u32 c) {
#ifdef TENSOR_CORES
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
#else
    return to_f16_pair(fma(half_of(F16, a, 0), half_of(F16, b, 0), half_of(F16, c, 0)),
                       fma(half_of(F16, a, 1), half_of(F16, b, 1), half_of(F16, c, 1)));
#endif
}

// The E4M3 codes in one half of a word, as F16.
DEVICE u32 from_fp8_pair(u32 codes, u32 which) {
    u32 pair;
#ifdef FP8_CONVERSIONS
    u16 halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(codes));
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[which]));
    return pair;
#else
    codes >>= 16 * which;
    pair = (codes & 0xFF) << 8 | (codes & 0xFF00) << 16;
    // A magnitude's bits, shifted right by one, are an F16 of 1/256 its value. Only NaN's carry into the next bit.
    u32 magnitudes = (pair & 0x7F007F00) >> 1;
    u32 nans = (magnitudes + 0x00800080) & 0x40004000;
    constexpr u32 HALF2_256 = 0x5C005C00;
    constexpr u32 SIGNS = 0x80008000;
    return hfma2((pair & SIGNS) | magnitudes | nans, HALF2_256, SIGNS);
#endif
}

DEVICE u32 int4_mask(u32 which) { return which % 2 ? 0x00F000F0 : 0x000F000F; }

// The 4-bit codes number `which` and `which + 4` of a word, left where they are as subnormal F16 numbers: code * 2^-24
// if `which` is even, and 16 times that if it is odd.
DEVICE u32 subnormal_int4_pair(u32 codes, u32 which) { return codes >> which / 2 * 8 & int4_mask(which); }

// The same codes at their own value. They are put in the mantissa of 1024, which an FMA
// then takes away: `x - 1024` for a low nibble, and `x / 16 - 64` for a high one.
DEVICE u32 from_int4_pair(u32 codes, u32 which) {
    u32 mask = int4_mask(which);
    u32 pair = codes >> which / 2 * 8;
#ifdef TENSOR_CORES
    asm("lop3.b32 %0, %0, %1, 0x64006400, 0xEA;" : "+r"(pair) : "r"(mask));
#else
    pair = (pair & mask) | 0x64006400;
#endif
    return which % 2 ? hfma2(pair, 0x2C002C00, 0xD400D400) : hfma2(pair, HALF2_ONE, 0xE400E400);
}
