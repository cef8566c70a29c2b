// The main loop and the epilogue of tall tiles whose FP8 accumulators are promoted, with `x` as wgmma's A.
//
// A thread's accumulators then lie in two rows of `x` and share one scale of `w`, so promotion costs one FMA for each,
// which a consumer does while the other's wgmmas run. The consumers take the boxes of `x` in turn.
#pragma once
#include "epilogue.cuh"

// A thread's accumulators for one box.
constexpr u32 BOX_ACCUMULATORS = TILE_N / 2;

// Within the tile, the first row of this consumer's box number `box`.
DEVICE u32 first_row_of_box(u32 box, u32 consumer) { return (2 * box + consumer) * BOX_M; }

// Of `x`, for each box: one for the warp, or else one for each of a thread's two rows.
constexpr u32 SCALES_PER_BOX = X_SCALE_PER_WARP ? 1 : 2;

// A thread's block scales of one stage.
template <u32 COUNT> struct StageScales {
    // Where in a stage those of `x` are. Without block scales all are its first, which is one.
    u32 offsets[COUNT];
    float x[COUNT];
    float w;

    DEVICE StageScales(const HopperGemmParams& p, const TileScheduler& tile, u32 consumer) {
#pragma unroll
        for (u32 i = 0; i < COUNT; ++i) {
            u32 row_in_box = X_SCALE_PER_WARP ? wgmma_row() / 16 * 16 : wgmma_row() + i % 2 * 8;
            u32 row = first_row_of_box(i / SCALES_PER_BOX, consumer) + row_in_box;
            offsets[i] = has_block_scales(p) ? 4 * (W_SCALES + x_scale_slot(p.gemm.problem.x, tile, row)) : 0;
        }
    }

    DEVICE void load(const Stages& stages) {
        w = *(const float*)(stages.data() + SCALES_OFFSET);
#pragma unroll
        for (u32 i = 0; i < COUNT; ++i) {
            x[i] = *(const float*)(stages.data() + SCALES_OFFSET + offsets[i]);
        }
    }

    DEVICE void multiply(u32 (&products)[COUNT]) const {
#pragma unroll
        for (u32 i = 0; i < COUNT; ++i) {
            products[i] = as_bits(w * x[i]);
            // This puts it in a uniform register, which an FMA reads for free.
            products[i] = X_SCALE_PER_WARP ? __reduce_or_sync(ALL_LANES, products[i]) : products[i];
        }
        pin_registers(products);
    }
};

// The FMAs share the register file with the other consumer's wgmmas, and take nearly as long as those. So all else
// happens while this consumer's own wgmmas run: it gets the next stage's scales, and that stage's descriptors.
template <u32 COUNT>
DEVICE void mainloop_unswapped(const HopperGemmParams& p, const TileScheduler& tile, u32 (&acc)[COUNT],
                               Stages& stages) {
    constexpr u32 BOXES = COUNT / BOX_ACCUMULATORS;
    u32 consumer = warpgroup_id();
    StageScales<SCALES_PER_BOX * BOXES> next(p, tile, consumer);
    u32 next_scales[SCALES_PER_BOX * BOXES];
    StageReleaser<MULTICAST_BLOCKS> releaser(stages);
    u32 first_w = (u32)wgmma_descriptor(stages.first);
    u32 w_to_x = (W_BYTES + first_row_of_box(0, consumer) * 128) / 16;
    u32 w = first_w + stages.stage * (STAGE_BYTES / 16);
    u32 x = w + w_to_x;
    u32 steps = tile.end_step - tile.first_step;
    stages.wait_until_full();
    next.load(stages);
    if (X_SCALE_PER_WARP) {
        next.multiply(next_scales);
    }
#pragma unroll 1
    do {
        u32 scales[SCALES_PER_BOX * BOXES];
        u32 stage = stages.stage;
#pragma unroll
        for (u32 box = 0; box < BOXES; ++box) {
            u32 partial[BOX_ACCUMULATORS];
            wgmma_fence();
#pragma unroll
            for (u32 k = 0; k < 4; ++k) {
                u32 x_at_k = x + first_row_of_box(box, 0) * 128 / 16 + k * wgmma_k_step(false);
                u32 w_at_k = w + k * wgmma_k_step(false);
                wgmma_ss<WGMMA_TYPES, false, false>(partial, WGMMA_LAYOUT | x_at_k, WGMMA_LAYOUT | w_at_k, k > 0);
            }
            wgmma_commit_group();
            if (box == 0) {
                // Uniform products are made a step ahead, or the compiler would move them to the other registers.
                if (!X_SCALE_PER_WARP) {
                    next.multiply(next_scales);
                }
#pragma unroll
                for (u32 i = 0; i < SCALES_PER_BOX * BOXES; ++i) {
                    scales[i] = next_scales[i];
                }
                stages.advance();
                if (steps > 1) {
                    stages.wait_until_full();
                }
            }
            // After the last step this loads whatever is there, and nothing uses it.
            if (box == (X_SCALE_PER_WARP ? 0 : BOXES - 1)) {
                next.load(stages);
            }
            if (box + 1 == BOXES) {
                if (X_SCALE_PER_WARP) {
                    next.multiply(next_scales);
                }
                w = first_w + stages.stage * (STAGE_BYTES / 16);
                x = w + w_to_x;
            }
            wgmma_wait_group<0>();
            pin_registers(partial);
            if (box + 1 == BOXES) {
                releaser.release(stage);
            }
#pragma unroll
            for (u32 i = 0; i < BOX_ACCUMULATORS; ++i) {
                u32& sum = acc[box * BOX_ACCUMULATORS + i];
                float scale = as_float(scales[SCALES_PER_BOX * box + i / 2 % SCALES_PER_BOX]);
                sum = as_bits(fma(as_float(partial[i]), scale, as_float(sum)));
            }
        }
    } while (--steps > 0);
}

// Writes a thread's part of 64 columns to a swizzled box. `round(i)` gives its accumulators `i` and `i + 1` as BF16.
template <class Round> DEVICE void stage_unswapped_box(u8* box, Round round) {
    u32 row = thread_id() % WARPGROUP / 32 * 16 + lane_id() % 16;
#pragma unroll
    for (u32 column = 0; column < 64; column += 16) {
        u32 fragments[4];
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            fragments[i] = round(column / 2 + 2 * i);
        }
        u32 chunk = column / 8 + lane_id() / 16;
        stmatrix_x4(shared_address(box) + row * 128 + (chunk ^ row % 8) * 16, fragments);
    }
}

template <u32 COUNT>
DEVICE void epilogue_unswapped(const HopperGemmParams& p, const TileScheduler& tile, EpilogueInputs inputs,
                               const u32 (&acc)[COUNT], u32 consumer, u32& boxes_stored) {
    u32 thread = thread_id() % WARPGROUP;
    float* x_scales = share_x_scales<2 * COUNT>(p, inputs, consumer);
    // The scale and the bias of each column.
    TwoWords* columns = (TwoWords*)(x_scales + TILE_M);
    columns[thread] = {as_bits(inputs.w_scales[0] * inputs.group_scale * p.gemm.problem.factor),
                       as_bits(inputs.bias[0])};
#pragma unroll
    for (u32 first = 0; first < COUNT; first += 32) {
        if (!stores_box(first / 32)) {
            continue;
        }
        u32 first_row = first_row_of_box(first / BOX_ACCUMULATORS, consumer);
        u32 first_column = 2 * (first % BOX_ACCUMULATORS);
        store_box(p, tile, consumer, first_row, tile.first_n + first_column, boxes_stored, [&](u8* box) {
            const u32* sums = acc + first;
            if (!p.scales_output) {
                stage_unswapped_box(box, [&](u32 i) { return to_bf16_pair(as_float(sums[i]), as_float(sums[i + 1])); });
                return;
            }
            float row_scales[2] = {x_scales[first_row + wgmma_row()], x_scales[first_row + wgmma_row() + 8]};
            stage_unswapped_box(box, [&](u32 i) {
                FourWords two = ((const FourWords*)(columns + first_column + i / 4 * 8))[lane_id() % 4];
                float row_scale = row_scales[i / 2 % 2];
                return to_bf16_pair(fma(as_float(sums[i]) * row_scale, as_float(two.a), as_float(two.b)),
                                    fma(as_float(sums[i + 1]) * row_scale, as_float(two.c), as_float(two.d)));
            });
        });
    }
}
