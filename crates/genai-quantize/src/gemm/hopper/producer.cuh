// The producers of `gemm_hopper.cu`, which fill the stages. A lone thread is slow, so they are several, and their
// loops have no divisions.
#pragma once
#include "stages.cuh"

constexpr u32 PREFETCH_BYTES = (SHORT_INT4 ? 32 : 96) * 1024;

// While the stream's previous kernel ends, starts to bring the first stages of `w` into L2.
DEVICE void prefetch_weights(const HopperGemmParams& p) {
    TileScheduler tile;
    // The sizes of groups may still change.
    if (W_N_MAJOR || !p.w_is_read_once || p.gemm.problem.grouping != Grouping::Batched || !tile.advance(p.gemm)) {
        return;
    }
    if (SHORT_INT4) {
        u32 k_group = tile.first_step * STAGE_K / (u32)p.gemm.problem.w.block_k;
        tma_prefetch(p.scales, tile.first_n, k_group, (u32)tile.group.index, cache_policy(false));
        if (p.gemm.problem.w.zeros.data) {
            tma_prefetch(p.zeros, tile.first_n, k_group, (u32)tile.group.index, cache_policy(false));
        }
    }
    u64 policy = cache_policy(true);
    u32 end = min(tile.first_step + PREFETCH_BYTES / W_BYTES, min(tile.end_step, tile.k_steps()));
#pragma unroll 1
    for (u32 step = tile.first_step; step < end; ++step) {
        if (MAINLOOP == Mainloop::ShuffledInt4) {
            tma_prefetch(p.w, 2 * tile.first_n, step * K_TILES_PER_STAGE * 4, (u32)tile.group.index, policy);
        } else {
            tma_prefetch(p.w, step * STAGE_K / (W_IS_INT4 ? 2 : 1), tile.first_n, (u32)tile.group.index, policy);
        }
    }
}

// One thread loads `w` and what goes with it, and announces the bytes of the whole stage.
DEVICE void load_w(const HopperGemmParams& p, Stages stages) {
    const Operand& w = p.gemm.problem.w;
    u64 normal_policy = cache_policy(false);
    u64 w_policy = cache_policy(p.w_is_read_once || p.w_is_large);
    u32 scale_bytes = !W_IS_INT4 ? 0 : GROUPS_PER_STAGE * TILE_N * (HAS_TABLES ? 8 : size_of(SCALE_TYPE));
    bool has_zeros = W_IS_INT4 && !PROMOTED_INT4 && w.zeros.data;
    for (TileScheduler tile; tile.advance(p.gemm);) {
        u32 matrix = GROUPED_K ? 0 : (u32)tile.group.index;
        u32 bytes = W_BYTES + K_TILES_PER_STAGE * tile.boxes() * BOX_BYTES + (has_zeros ? 2 : 1) * scale_bytes;
        // The quantization group that the step starts in, and where.
        u32 k_group = W_IS_INT4 ? tile.first_step * STAGE_K / (u32)w.block_k : 0;
        u32 k_in_group = tile.first_step * STAGE_K - k_group * (u32)w.block_k;
        grid_dependency_wait();
#pragma unroll 1
        for (u32 step = tile.first_step; step < tile.end_step; ++step) {
            u32 to = stages.address();
            u32 k = tile.first_k_of(step);
            Mbarrier full = stages.full();
            stages.wait_until_empty();
            full.arrive_expect_tx(bytes);
            if (W_N_MAJOR) {
                tma_load(to, p.w, tile.first_n, k, matrix, full, w_policy);
                tma_load(to + W_BYTES / 2, p.w, tile.first_n + 64, k, matrix, full, w_policy);
            } else if (MAINLOOP == Mainloop::ShuffledInt4) {
                tma_load(to, p.w, 2 * tile.first_n, step * K_TILES_PER_STAGE * 4, matrix, full, w_policy);
            } else if (PROMOTED_INT4 && step >= tile.k_steps()) {
                tma_load(to, p.zeros, (step - tile.k_steps()) * W_ROW_BYTES, tile.first_n, matrix, full, w_policy);
            } else {
                tma_load(to, p.w, W_IS_INT4 ? k / 2 : k, tile.first_n, matrix, full, w_policy);
            }
            if (W_IS_INT4) {
                tma_load(to + SCALES_OFFSET, p.scales, tile.first_n, k_group, matrix, full, normal_policy);
                if (has_zeros) {
                    tma_load(to + ZEROS_OFFSET, p.zeros, tile.first_n, k_group, matrix, full, normal_policy);
                }
#pragma unroll
                for (u32 k_tile = 0; k_tile < K_TILES_PER_STAGE; ++k_tile) {
                    k_in_group += TILE_K;
                    k_group += k_in_group == (u32)w.block_k;
                    k_in_group = k_in_group == (u32)w.block_k ? 0 : k_in_group;
                }
            }
            stages.advance();
        }
    }
}

// A thread of another warp loads `x`. The blocks that multicast take its boxes in turn.
DEVICE void load_x(const HopperGemmParams& p, Stages stages) {
    u64 policy = cache_policy(false);
    for (TileScheduler tile; tile.advance(p.gemm);) {
        u32 matrix = GROUPED_K ? 0 : (u32)tile.group.matrix(p.gemm.problem);
        grid_dependency_wait();
#pragma unroll 1
        for (u32 step = tile.first_step; step < tile.end_step; ++step) {
            stages.wait_until_empty();
#pragma unroll
            for (u32 i = 0; i < K_TILES_PER_STAGE * TILE_M / BOX_M; ++i) {
                u32 k_tile = i / (TILE_M / BOX_M);
                u32 box = i % (TILE_M / BOX_M);
                if (box >= tile.boxes() || (MULTICAST && i % CLUSTER_SIZE != rank_in_cluster())) {
                    continue;
                }
                u32 to = stages.address() + W_BYTES + i * BOX_BYTES;
                u32 row = tile.first_m + box * BOX_M;
                u32 k = tile.first_k_of(step) + k_tile * TILE_K;
                u32 inner = GROUPED_K ? row : k;
                u32 outer = GROUPED_K ? k : row;
                if (MULTICAST) {
                    tma_load_multicast((1 << CLUSTER_SIZE) - 1, to, p.x, inner, outer, matrix, stages.full());
                } else {
                    tma_load(to, p.x, inner, outer, matrix, stages.full(), policy);
                }
            }
            // Even without a box to load, this thread must not be left a round behind.
            stages.full().arrive();
            stages.advance();
        }
    }
}

// Follows one operand's blocks along K.
struct BlockCursor {
    u32 steps_per_block;
    u32 steps_left;
    // From a scale to that of the next block.
    u64 stride;

    // A block that is no multiple of a stage is all of K.
    DEVICE BlockCursor(const Operand& operand, const TileScheduler& tile)
        : steps_per_block(((u32)operand.block_k + STAGE_K - 1) / STAGE_K),
          steps_left(steps_per_block - tile.first_step % steps_per_block),
          stride(BlockScales::of(operand, tile.group, tile.first_m).stride) {}

    DEVICE const float* first_scale(const Operand& operand, const TileScheduler& tile, u32 row) const {
        u64 block = tile.first_step / steps_per_block;
        return (const float*)operand.scales.data + BlockScales::of(operand, tile.group, row).first + block * stride;
    }

    // Returns how far the scales move.
    DEVICE u64 advance() {
        bool ends_block = --steps_left == 0;
        steps_left = ends_block ? steps_per_block : steps_left;
        return ends_block ? stride : 0;
    }
};

// One warp copies the block scales of `w` and of `x` to each stage, since they may lie at any strides.
DEVICE void load_block_scales(const HopperGemmParams& p, Stages stages) {
    const Operand& x = p.gemm.problem.x;
    const Operand& w = p.gemm.problem.w;
    // A lane's first rows are those of `w`.
    constexpr u32 LANE_ROWS = (W_SCALES + TILE_M + 31) / 32;
    constexpr u32 LANE_W_ROWS = W_SCALES / 32;
    for (TileScheduler tile; tile.advance(p.gemm);) {
        BlockCursor w_blocks(w, tile);
        BlockCursor x_blocks(x, tile);
        // Lanes that copy one word do so one after the other, which would hold up the wgmmas of a tall tile. That gets
        // each scale only once.
        u32 w_slots = UNSWAPPED ? 1 : TILE_N;
        u32 x_slots = UNSWAPPED ? x_scale_slot(x, tile, tile.m - 1) + 1 : tile.m;
        u32 rows_per_slot = UNSWAPPED ? (u32)x.block_rows : 1;
        const float* scales[LANE_ROWS];
#pragma unroll
        for (u32 i = 0; i < LANE_ROWS; ++i) {
            u32 slot = 32 * i + lane_id();
            u32 x_row = tile.first_m + min(slot - W_SCALES, x_slots - 1) * rows_per_slot;
            scales[i] = i < LANE_W_ROWS ? w_blocks.first_scale(w, tile, min(tile.first_n + slot, (u32)w.rows - 1))
                                        : x_blocks.first_scale(x, tile, x_row);
        }
        grid_dependency_wait();
#pragma unroll 1
        for (u32 step = tile.first_step; step < tile.end_step; ++step) {
            u64 w_move = w_blocks.advance();
            u64 x_move = x_blocks.advance();
            stages.wait_until_empty();
#pragma unroll
            for (u32 i = 0; i < LANE_ROWS; ++i) {
                u32 slot = 32 * i + lane_id();
                if (slot < (i < LANE_W_ROWS ? w_slots : W_SCALES + x_slots)) {
                    cp_async_word(stages.address() + SCALES_OFFSET + 4 * slot, scales[i]);
                }
                scales[i] += i < LANE_W_ROWS ? w_move : x_move;
            }
            stages.full().arrive_after_cp_async();
            stages.advance();
        }
    }
    cp_async_wait_all();
}
