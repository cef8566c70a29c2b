// The main loop of up to 16 rows of BF16 times 4-bit integers. Dequantizing each weight would limit it, so the tensor
// cores multiply `x` by the bare codes plus 136, and by ones, and a quantization group's scale and zero point are
// applied to those two sums.
//
// It uses `mma`, whose B comes from registers and can follow the order in which the codes unpack. So that a fragment
// of `x` serves twice, a warp takes 32 rows of `w` and half of each stage's K. Pairs of warps add up at the end.
#pragma once
#include "mma.cuh"
#include "upcast.cuh"

constexpr u32 HALF_STAGE_K = STAGE_K / 2;

// Over half a stage. The indices are the tile of 16 rows of `w`, and that of 8 rows of `x`.
struct CodeSums {
    float codes[2][2][4] = {};
    float ones[2][4] = {};

    // Multiplies 16 of K.
    DEVICE void add(const FourWords (&w)[2], const TwoWords (&x)[2]) {
        constexpr u32 ONES = 0x3F803F80;
#pragma unroll
        for (u32 j = 0; j < 2; ++j) {
            mma_m16n8k16(BF16, codes[0][j], w[0], x[j]);
            mma_m16n8k16(BF16, codes[1][j], w[1], x[j]);
            mma_m16n8k16(BF16, ones[j], {ONES, ONES, ONES, ONES}, x[j]);
        }
    }
};

DEVICE const u8* swizzled_chunk(const u8* tile, u32 row, u32 chunk) {
    return tile + row * 128 + (chunk ^ row % 8) * 16;
}

// The row of `x` in a column of B. For packed codes, this order keeps the loads of `x` free of bank conflicts.
DEVICE u32 x_row_of(u32 column) { return MAINLOOP == Mainloop::PackedInt4 ? column / 2 + column % 2 * 4 : column; }

// Lane `t` of a quad has a word of eight neighbouring codes, which unpack as pairs that are four apart.
DEVICE void sum_packed(CodeSums& sums, const u8* stage, u32 first_row, u32 half) {
#pragma unroll
    for (u32 chunk = 0; chunk < 4; ++chunk) {
        // Rows g, g + 8, g + 16 and g + 24.
        u32 codes[4];
        ldmatrix_x4(codes, shared_address(swizzled_chunk(stage, first_row + lane_id(), 4 * half + chunk)));
        const u8* x_tile = stage + W_BYTES + (2 * half + chunk / 2) * X_TILE_BYTES;
        const u8* x = swizzled_chunk(x_tile, x_row_of(lane_id() / 4), chunk % 2 * 4 + lane_id() % 4);
        FourWords eight[2] = {*(const FourWords*)x, *(const FourWords*)(x + 8 * 128)};
#pragma unroll
        for (u32 k = 0; k < 2; ++k) {
            FourWords w[2];
            TwoWords b[2];
#pragma unroll
            for (u32 i = 0; i < 2; ++i) {
                u32 low = codes[2 * i] >> 8 * k;
                u32 high = codes[2 * i + 1] >> 8 * k;
                w[i] = {biased_pair(low), biased_pair(high), biased_pair(low >> 4), biased_pair(high >> 4)};
                u32 first = k ? eight[i].b : eight[i].a;
                u32 second = k ? eight[i].d : eight[i].c;
                b[i] = {__byte_perm(first, second, 0x5410), __byte_perm(first, second, 0x7632)};
            }
            sums.add(w, b);
        }
    }
}

DEVICE void sum_shuffled(CodeSums& sums, const u8* stage, u32 first_row, u32 half) {
#pragma unroll
    for (u32 k = 0; k < HALF_STAGE_K / 16; ++k) {
        FourWords w[2];
#pragma unroll
        for (u32 i = 0; i < 2; ++i) {
            u32 word = ((const u32*)stage)[(8 * half + k) * CONSUMER_THREADS + 2 * first_row + 32 * i + lane_id()];
            w[i] = {biased_pair(word), biased_pair(word >> 4), biased_pair(word >> 8), biased_pair(word >> 12)};
        }
        const u8* x_tile = stage + W_BYTES + (2 * half + k / 4) * X_TILE_BYTES;
        u32 x[4];
        ldmatrix_x4(x, shared_address(
                           swizzled_chunk(x_tile, lane_id() / 16 * 8 + lane_id() % 8, k % 4 * 2 + lane_id() / 8 % 2)));
        sums.add(w, {{x[0], x[1]}, {x[2], x[3]}});
    }
}

// Adds up two warps' halves of K, and leaves each warp its 16 rows of `w` as wgmma would.
DEVICE void join_halves(u32 (&acc)[8], const float (&halves)[2][2][4], u32 first_row, u32 half) {
    u32 consumer = warpgroup_id();
    float* joined = (float*)(shared_memory() + STAGES_OFFSET - JOIN_BYTES) + (first_row + lane_id() / 4) * JOIN_PITCH;
#pragma unroll
    for (u32 turn = 0; turn < 2; ++turn) {
        u32 w_tile = half ^ turn;
#pragma unroll
        for (u32 i = 0; i < 8; ++i) {
            float& to =
                joined[(w_tile * 16 + i / 2 % 2 * 8) * JOIN_PITCH + i / 4 * 8 + x_row_of(lane_id() % 4 * 2 + i % 2)];
            float own[2] = {halves[0][i / 4][i % 4], halves[1][i / 4][i % 4]};
            to = (w_tile ? own[1] : own[0]) + (turn ? to : 0);
        }
        sync_consumer(consumer);
    }
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
        acc[i] = as_bits(joined[(half * 16 + i / 2 % 2 * 8) * JOIN_PITCH + i / 4 * 8 + lane_id() % 4 * 2 + i % 2]);
    }
}

template <u32 COUNT>
DEVICE void mainloop_short_int4(const Operand& w, const TileScheduler& tile, u32 (&acc)[COUNT], Stages& stages) {
    u32 warp = shuffle(thread_id() / 32, 0);
    u32 first_row = warp / 2 * 32;
    u32 half = warp % 2;
    u32 halves_per_group = (u32)w.block_k / HALF_STAGE_K;
    // Of the stage's first half.
    u32 half_in_group = 2 * tile.first_step % halves_per_group;
    float halves[2][2][4] = {};
#pragma unroll 1
    for (u32 step = tile.first_step; step < tile.end_step; ++step) {
        bool spans_groups = half_in_group + 1 == halves_per_group;
        u32 first_scale = (half && spans_groups ? TILE_N : 0) + first_row + lane_id() / 4;
        stages.wait_until_full();
        CodeSums sums;
        if (MAINLOOP == Mainloop::PackedInt4) {
            sum_packed(sums, stages.data(), first_row, half);
        } else {
            sum_shuffled(sums, stages.data(), first_row, half);
        }
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            float scale = load_float(stages.data() + SCALES_OFFSET, SCALE_TYPE, first_scale + 8 * i);
            float zero = w.zeros.data ? load_float(stages.data() + ZEROS_OFFSET, SCALE_TYPE, first_scale + 8 * i) : 0;
            zero = fma(-CODE_BIAS, scale, zero);
#pragma unroll
            for (u32 j = 0; j < 4; ++j) {
                u32 e = i % 2 * 2 + j % 2;
                float& sum = halves[i / 2][j / 2][e];
                sum = fma(scale, sums.codes[i / 2][j / 2][e], fma(zero, sums.ones[j / 2][j % 2], sum));
            }
        }
        sync_warp(ALL_LANES);
        release_stage<MULTICAST_BLOCKS>(stages.empty());
        stages.advance();
        half_in_group = spans_groups ? 0 : half_in_group + 1;
        half_in_group = half_in_group + 1 == halves_per_group ? 0 : half_in_group + 1;
    }
    join_halves(acc, halves, first_row, half);
}
