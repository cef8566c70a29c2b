// Turns a slab of narrow weights into a thread's part of four products.
#pragma once
#include "pipeline.cuh"

struct Fragments {
    u32 words[16];
};

// Two codes, at bits 0 and 16, times a scale plus a zero point.
DEVICE u32 scaled_pair(u32 codes, u32 scale, u32 zero) {
    // Flipping a code's sign bit adds 8 to it, and those bits under the exponent of 128 make 136 more than the code.
    u32 pair;
    asm("lop3.b32 %0, %1, 0x000F000F, 0x43084308, 0x6A;" : "=r"(pair) : "r"(codes));
    asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x43084308));
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(scale), "r"(zero));
    return pair;
}

// An element of a tile of scales or zero points, twice.
DEVICE u32 doubled(const u8* tile, u32 at) {
    if (SCALE_TYPE == BF16) {
        return ((const u16*)tile)[at] * 0x10001u;
    }
    float value = SCALE_TYPE == F32 ? ((const float*)tile)[at] : from_f16(((const u16*)tile)[at]);
    return to_bf16_pair(value, value);
}

// Four codes, from the low half of `codes`, through the tables for those below zero and for the others.
DEVICE u32 looked_up(u32 codes, TwoWords negative, TwoWords positive) {
    u32 low = codes & 0x7777;
    return __byte_perm(__byte_perm(positive.a, positive.b, low), __byte_perm(negative.a, negative.b, low),
                       (codes >> 1 & 0x4444) | 0x3210);
}

// Follows the groups of places that share a scale. A stage has the scales from those of its first slab on.
struct Unpacker {
    u32 per_group;
    u32 left;
    u32 zero_mask;
    u32 slot = 0;
    u32 line = warpgroup_id() * 64 + wgmma_row();

    DEVICE Unpacker(const Operand& w, u32 step)
        : per_group(HAS_RUNS ? (u32)w.block_places / SLAB : 1), left(per_group - step * SLABS % per_group),
          zero_mask(w.zeros.data ? ~0u : 0) {}

    DEVICE Fragments unpack(const u8* stage, u32 slab) {
        if (slab == 0) {
            slot = 0;
        }
        Fragments f;
#pragma unroll
        for (u32 h = 0; h < 2; ++h) {
            u32 at = slot * FEATURES + line + 8 * h;
            if (FEED == WIDENED) {
                widen(f, h, stage, slab);
            } else if (X_TYPE == E4M3) {
                through_table(f, h, stage + slab * 8192, ((const TwoWords*)(stage + SCALES_AT))[at]);
            } else {
                scale(f, h, stage, slab, doubled(stage + SCALES_AT, at),
                      doubled(stage + SCALES_AT + SLABS * 512, at) & zero_mask);
            }
        }
        slot += left == 1;
        left = left == 1 ? per_group : left - 1;
        return f;
    }

    DEVICE const u8* in_line(const u8* stage, u32 h, u32 byte) const {
        u32 at = (line + 8 * h) * W_ROW + byte;
        return stage + (at ^ (at >> 3 & (W_ROW - 16)));
    }

    DEVICE void widen(Fragments& f, u32 h, const u8* stage, u32 slab) const {
#pragma unroll
        for (u32 i = 0; i < 8; ++i) {
            u32 pair;
            asm("cvt.rn.f16x2.e4m3x2 %0, %1;"
                : "=r"(pair)
                : "h"(*(const u16*)in_line(stage, h, slab * 64 + 8 * i + lane_id() % 4 * 2)));
            f.words[2 * i + h] = to_bf16_pair(from_f16((u16)pair), from_f16((u16)(pair >> 16)));
        }
    }

    DEVICE void scale(Fragments& f, u32 h, const u8* stage, u32 slab, u32 factor, u32 zero) const {
        if (FEED == SHUFFLED) {
            scale_shuffled(f, h, stage, slab, factor, zero);
        } else {
            scale_packed(f, h, stage, slab, factor, zero);
        }
    }

    DEVICE void scale_shuffled(Fragments& f, u32 h, const u8* stage, u32 slab, u32 factor, u32 zero) const {
#pragma unroll
        for (u32 k = 0; k < 4; ++k) {
            u32 word = ((const u32*)stage)[(4 * slab + k) * 256 + thread_id()];
            f.words[4 * k + h] = scaled_pair(word >> 4 * h, factor, zero);
            f.words[4 * k + 2 + h] = scaled_pair(word >> (8 + 4 * h), factor, zero);
        }
    }

    // The four lanes of a line read the same words, and each takes one byte of them.
    DEVICE void scale_packed(Fragments& f, u32 h, const u8* stage, u32 slab, u32 factor, u32 zero) const {
#pragma unroll
        for (u32 half = 0; half < 2; ++half) {
            FourWords four = *(const FourWords*)in_line(stage, h, slab * 32 + half * 16);
            u32 words[4] = {four.a, four.b, four.c, four.d};
#pragma unroll
            for (u32 i = 0; i < 4; ++i) {
                f.words[8 * half + 2 * i + h] =
                    scaled_pair(__byte_perm(words[i], 0, 0x4440 | lane_id() % 4) * 0x1001, factor, zero);
            }
        }
    }

    DEVICE void through_table(Fragments& f, u32 h, const u8* slab, TwoWords negative) const {
        TwoWords positive = {(negative.a ^ 0x80808080) & ~255u, negative.b ^ 0x80808080};
#pragma unroll
        for (u32 k = 0; k < 4; ++k) {
            TwoWords two = ((const TwoWords*)slab)[k * 256 + thread_id()];
            f.words[4 * k + h] = looked_up(two.a >> 16 * h, negative, positive);
            f.words[4 * k + 2 + h] = looked_up(two.b >> 16 * h, negative, positive);
        }
    }
};
