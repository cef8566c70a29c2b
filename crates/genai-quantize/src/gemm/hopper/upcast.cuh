// Turns a K-tile of narrow weights into a thread's A fragments, in the type of `x`.
#pragma once
#include "stages.cuh"

// For the four wgmmas of a K-tile. Words `2 * i + h` are in row `wgmma_row() + 8 * h`.
struct Fragments {
    u32 words[16];
};

// Flipping a code's sign bit adds 8 to it, and those bits under the exponent of 128 make this much more than the code.
constexpr float CODE_BIAS = 136;

// Two codes, at bits 0 and 16, plus `CODE_BIAS` in BF16.
DEVICE u32 biased_pair(u32 codes) {
    u32 pair;
    asm("lop3.b32 %0, %1, 0x000F000F, 0x43084308, 0x6A;" : "=r"(pair) : "r"(codes));
    return pair;
}

// The same codes times a scale plus a zero point.
DEVICE u32 dequantize_pair(u32 codes, u32 scale, u32 zero) {
    u32 pair = biased_pair(codes);
    asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x43084308));
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(scale), "r"(zero));
    return pair;
}

// An element of a tile of scales or zero points, as BF16 in both halves of a word.
DEVICE u32 splat_bf16(const u8* tile, u32 at) {
    if (SCALE_TYPE == BF16) {
        return ((const u16*)tile)[at] * 0x10001u;
    }
    float value = SCALE_TYPE == F32 ? ((const float*)tile)[at] : from_f16(((const u16*)tile)[at]);
    return to_bf16_pair(value, value);
}

// As `__byte_perm`, for selectors whose highest bits are known to be clear.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 selectors) {
    u32 bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
    return bytes;
}

// Four codes, from one half of `codes`, through the lookup tables for those below zero and for the others. Both halves
// share the first two steps.
DEVICE u32 look_up_four(u32 codes, u32 half, TwoWords negative, TwoWords positive) {
    u32 entries;
    u32 tables;
    asm("and.b32 %0, %1, 0x77777777;" : "=r"(entries) : "r"(codes));
    asm("lop3.b32 %0, %1, 0x44444444, 0x32103210, 0xEA;" : "=r"(tables) : "r"(codes >> 1));
    entries >>= 16 * half;
    return pick_bytes(pick_bytes(positive.a, positive.b, entries), pick_bytes(negative.a, negative.b, entries),
                      tables >> 16 * half);
}

// The lookup table of the codes from zero up, from that of those below zero.
DEVICE TwoWords positive_table(TwoWords negative) {
    return {(negative.a ^ 0x80808080) & ~255u, negative.b ^ 0x80808080};
}

// Follows the quantization groups along K. A stage has the scales from those of its first K-tile on.
struct Upcaster {
    u32 k_tiles_per_group;
    u32 k_tiles_left_in_group;
    u32 zero_mask;
    u32 group_in_stage = 0;
    u32 row = warpgroup_id() * 64 + wgmma_row();

    DEVICE Upcaster(const Operand& w, u32 step)
        : k_tiles_per_group(W_IS_INT4 ? (u32)w.block_k / TILE_K : 1),
          k_tiles_left_in_group(k_tiles_per_group - step * K_TILES_PER_STAGE % k_tiles_per_group),
          zero_mask(w.zeros.data ? ~0u : 0) {}

    DEVICE Fragments upcast(const u8* stage, u32 k_tile) {
        if (k_tile == 0) {
            group_in_stage = 0;
        }
        Fragments f;
#pragma unroll
        for (u32 h = 0; h < 2; ++h) {
            u32 scale_index = group_in_stage * TILE_N + row + 8 * h;
            if (MAINLOOP == Mainloop::UpcastFp8) {
                from_e4m3(f, h, stage, k_tile);
            } else if (HAS_TABLES) {
                through_table(f, h, stage + k_tile * (TILE_N * TILE_K / 2),
                              ((const TwoWords*)(stage + SCALES_OFFSET))[scale_index]);
            } else {
                u32 scale = splat_bf16(stage + SCALES_OFFSET, scale_index);
                u32 zero = splat_bf16(stage + ZEROS_OFFSET, scale_index) & zero_mask;
                if (MAINLOOP == Mainloop::ShuffledInt4) {
                    from_shuffled_int4(f, h, stage, k_tile, scale, zero);
                } else {
                    from_packed_int4(f, h, stage, k_tile, scale, zero);
                }
            }
        }
        group_in_stage += k_tiles_left_in_group == 1;
        k_tiles_left_in_group = k_tiles_left_in_group == 1 ? k_tiles_per_group : k_tiles_left_in_group - 1;
        return f;
    }

    // Where TMA's swizzle has put a byte of one of this thread's two rows.
    DEVICE const u8* swizzled(const u8* stage, u32 h, u32 byte) const {
        u32 at = (row + 8 * h) * W_ROW_BYTES + byte;
        return stage + (at ^ (at >> 3 & (W_ROW_BYTES - 16)));
    }

    DEVICE void from_e4m3(Fragments& f, u32 h, const u8* stage, u32 k_tile) const {
#pragma unroll
        for (u32 i = 0; i < 8; ++i) {
            u32 pair;
            asm("cvt.rn.f16x2.e4m3x2 %0, %1;"
                : "=r"(pair)
                : "h"(*(const u16*)swizzled(stage, h, k_tile * 64 + 8 * i + lane_id() % 4 * 2)));
            f.words[2 * i + h] = to_bf16_pair(from_f16((u16)pair), from_f16((u16)(pair >> 16)));
        }
    }

    DEVICE void from_shuffled_int4(Fragments& f, u32 h, const u8* stage, u32 k_tile, u32 scale, u32 zero) const {
#pragma unroll
        for (u32 k = 0; k < 4; ++k) {
            u32 word = ((const u32*)stage)[(4 * k_tile + k) * CONSUMER_THREADS + thread_id()];
            f.words[4 * k + h] = dequantize_pair(word >> 4 * h, scale, zero);
            f.words[4 * k + 2 + h] = dequantize_pair(word >> (8 + 4 * h), scale, zero);
        }
    }

    // The four lanes of a row read the same words, and each takes one byte of them.
    DEVICE void from_packed_int4(Fragments& f, u32 h, const u8* stage, u32 k_tile, u32 scale, u32 zero) const {
#pragma unroll
        for (u32 half = 0; half < 2; ++half) {
            FourWords four = *(const FourWords*)swizzled(stage, h, k_tile * 32 + half * 16);
            u32 words[4] = {four.a, four.b, four.c, four.d};
#pragma unroll
            for (u32 i = 0; i < 4; ++i) {
                f.words[8 * half + 2 * i + h] =
                    dequantize_pair(__byte_perm(words[i], 0, 0x4440 | lane_id() % 4) * 0x1001, scale, zero);
            }
        }
    }

    DEVICE void through_table(Fragments& f, u32 h, const u8* codes, TwoWords negative) const {
        TwoWords positive = positive_table(negative);
#pragma unroll
        for (u32 k = 0; k < 4; ++k) {
            TwoWords two = ((const TwoWords*)codes)[k * CONSUMER_THREADS + thread_id()];
            f.words[4 * k + h] = look_up_four(two.a, h, negative, positive);
            f.words[4 * k + 2 + h] = look_up_four(two.b, h, negative, positive);
        }
    }
};
