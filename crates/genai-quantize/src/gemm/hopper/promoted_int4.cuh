// The main loop of FP8 times 4-bit integers with scales and zero points, which would lose bits as FP8 weights.
//
// The tensor cores multiply `x` by the bare codes plus 8, and promotion applies each K-tile's scale. What is missing
// then is the GEMM of the K-tiles' sums of `x` by `zero - 8 * scale`, which further steps do in BF16.
// `prepare_int4.cu` makes their operands, and puts the columns of `x` in the order in which the codes unpack.
#pragma once
#include "upcast.cuh"

// The 16 bytes of a stage's `w` that this thread has of each of its two rows. They are in the order of `Fragments`.
DEVICE Fragments load_row_quarters(const u8* stage, u32 row) {
    u32 at = row * W_ROW_BYTES + lane_id() % 4 * 16;
    const u8* from = stage + (at ^ (at >> 3 & (W_ROW_BYTES - 16)));
    FourWords low = *(const FourWords*)from;
    FourWords high = *(const FourWords*)(from + 8 * W_ROW_BYTES);
    return {{low.a, high.a, low.b, high.b, low.c, high.c, low.d, high.d}};
}

// A low nibble under the exponent of zero is the E4M3 of itself times 2^-9.
DEVICE Fragments unpack_to_e4m3(const Fragments& packed) {
    Fragments codes;
#pragma unroll
    for (u32 i = 0; i < 16; ++i) {
        asm("lop3.b32 %0, %1, 0x0F0F0F0F, 0x08080808, 0x6A;"
            : "=r"(codes.words[i])
            : "r"(packed.words[i / 4 * 2 + i % 2] >> i / 2 % 2 * 4));
    }
    return codes;
}

// The partial sums are for 128 rows of `x` at a time.
template <u32 COUNT> DEVICE void multiply_codes(u32 (&acc)[COUNT], const Stages& stages, u32 row) {
    constexpr u32 PARTIALS = COUNT < 64 ? COUNT : 64;
    u32 partial[PARTIALS];
    Fragments codes = unpack_to_e4m3(load_row_quarters(stages.data(), row));
    pin_registers(codes.words);
    u32 scales[2];
#pragma unroll
    for (u32 first = 0; first < COUNT; first += PARTIALS) {
        u64 x = wgmma_descriptor(stages.address() + W_BYTES + 2 * first * 128);
        wgmma_fence();
#pragma unroll
        for (u32 k = 0; k < 4; ++k) {
            wgmma_rs<WgmmaTypes::E4M3, false>(partial, codes.words + 4 * k, x + k * wgmma_k_step(false), k > 0);
        }
        wgmma_commit_group();
        if (first == 0) {
            scales[0] = as_bits(0x1p9f * load_float(stages.data() + SCALES_OFFSET, SCALE_TYPE, row));
            scales[1] = as_bits(0x1p9f * load_float(stages.data() + SCALES_OFFSET, SCALE_TYPE, row + 8));
            pin_registers(scales);
        }
        wgmma_wait_group<0>();
        pin_registers(partial);
        if (first + PARTIALS == COUNT) {
            release_stage<MULTICAST_BLOCKS>(stages.empty());
        }
#pragma unroll
        for (u32 i = 0; i < PARTIALS; ++i) {
            acc[first + i] = as_bits(fma(as_float(partial[i]), as_float(scales[i / 2 % 2]), as_float(acc[first + i])));
        }
    }
}

// Both operands come as a high and a low part, and only the product of the low ones is left out.
template <u32 COUNT> DEVICE void multiply_sums(u32 (&acc)[COUNT], const Stages& stages, u32 row) {
    Fragments zeros = load_row_quarters(stages.data(), row);
    u64 sums = wgmma_descriptor(stages.address() + W_BYTES);
    wgmma_fence();
    wgmma_rs<WgmmaTypes::BF16, false>(acc, zeros.words, sums, true);
    wgmma_rs<WgmmaTypes::BF16, false>(acc, zeros.words, sums + wgmma_k_step(false), true);
    wgmma_rs<WgmmaTypes::BF16, false>(acc, zeros.words + 4, sums, true);
    wgmma_commit_group();
    wgmma_wait_group<0>();
    pin_registers(acc);
    release_stage<MULTICAST_BLOCKS>(stages.empty());
}

template <u32 COUNT> DEVICE void mainloop_promoted_int4(const TileScheduler& tile, u32 (&acc)[COUNT], Stages& stages) {
    u32 row = 64 * warpgroup_id() + wgmma_row();
    u32 step = tile.first_step;
#pragma unroll 1
    for (; step < min(tile.end_step, tile.k_steps()); ++step) {
        stages.wait_until_full();
        multiply_codes(acc, stages, row);
        stages.advance();
    }
#pragma unroll 1
    for (; step < tile.end_step; ++step) {
        stages.wait_until_full();
        multiply_sums(acc, stages, row);
        stages.advance();
    }
}
