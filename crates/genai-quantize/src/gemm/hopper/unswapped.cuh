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

// The products of the scales of `x` and `w`, for this thread's two rows of each box. `offsets` say where in a stage
// those of `x` are.
template <u32 COUNT>
DEVICE void load_scales(const HopperGemmParams& p, u32 (&scales)[COUNT], const Stages& stages,
                        const u32 (&offsets)[COUNT]) {
#pragma unroll
    for (u32& scale : scales) {
        scale = as_bits(1.0f);
    }
    if (!has_block_scales(p)) {
        return;
    }
    float w_scale = *(const float*)(stages.data() + SCALES_OFFSET);
#pragma unroll
    for (u32 i = 0; i < COUNT; ++i) {
        scales[i] = as_bits(w_scale * *(const float*)(stages.data() + offsets[i]));
    }
    pin_registers(scales);
}

template <u32 COUNT>
DEVICE void mainloop_unswapped(const HopperGemmParams& p, const TileScheduler& tile, u32 (&acc)[COUNT],
                               Stages& stages) {
    constexpr u32 BOXES = COUNT / BOX_ACCUMULATORS;
    u32 consumer = warpgroup_id();
    u32 offsets[2 * BOXES] = {};
#pragma unroll
    for (u32 i = 0; i < 2 * BOXES; ++i) {
        if (!has_block_scales(p)) {
            break;
        }
        u32 row = first_row_of_box(i / 2, consumer) + wgmma_row() + i % 2 * 8;
        offsets[i] = SCALES_OFFSET + 4 * (W_SCALES + x_scale_slot(p.gemm.problem.x, tile, row));
    }
    pin_registers(offsets);
    u32 steps = tile.end_step - tile.first_step;
#pragma unroll 1
    do {
        u32 scales[2 * BOXES];
        stages.wait_until_full();
        u64 w = wgmma_descriptor(stages.address());
#pragma unroll
        for (u32 box = 0; box < BOXES; ++box) {
            u64 x = wgmma_descriptor(stages.address() + W_BYTES + first_row_of_box(box, consumer) * 128);
            u32 partial[BOX_ACCUMULATORS];
            wgmma_fence();
#pragma unroll
            for (u32 k = 0; k < 4; ++k) {
                wgmma_ss<WGMMA_TYPES, false, false>(partial, x + k * wgmma_k_step(false), w + k * wgmma_k_step(false),
                                                    k > 0);
            }
            wgmma_commit_group();
            // Shared memory answers slowly beside wgmmas, so all scales are loaded at once, while those run.
            if (box == 0) {
                load_scales(p, scales, stages, offsets);
            }
            wgmma_wait_group<0>();
            pin_registers(partial);
            if (box + 1 == BOXES) {
                release_stage<MULTICAST_BLOCKS>(stages.empty());
            }
#pragma unroll
            for (u32 i = 0; i < BOX_ACCUMULATORS; ++i) {
                u32& sum = acc[box * BOX_ACCUMULATORS + i];
                sum = as_bits(fma(as_float(partial[i]), as_float(scales[2 * box + i / 2 % 2]), as_float(sum)));
            }
        }
        stages.advance();
    } while (--steps > 0);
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
            float row_scales[2] = {x_scales[first_row + wgmma_row()], x_scales[first_row + wgmma_row() + 8]};
#pragma unroll
            for (u32 column = 0; column < 64; column += 16) {
                u32 fragments[4];
#pragma unroll
                for (u32 i = 0; i < 4; ++i) {
                    FourWords two = ((const FourWords*)(columns + first_column + column + i / 2 * 8))[lane_id() % 4];
                    const u32* sums = acc + first + column / 2 + 2 * i;
                    fragments[i] =
                        to_bf16_pair(fma(as_float(sums[0]) * row_scales[i % 2], as_float(two.a), as_float(two.b)),
                                     fma(as_float(sums[1]) * row_scales[i % 2], as_float(two.c), as_float(two.d)));
                }
                u32 row = thread / 32 * 16 + lane_id() % 16;
                u32 chunk = column / 8 + lane_id() / 16;
                stmatrix_x4(shared_address(box) + row * 128 + (chunk ^ row % 8) * 16, fragments);
            }
        });
    }
}
